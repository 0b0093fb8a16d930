"""From each older saved format to the next. Names are spelt out, since the code's own may change."""

from typing import Any

import pandas as pd
import torch


def _from_format_1(contents: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one modality, no covariates and the paper's prior, and kept its results under formatted keys."""
    old, attributes = contents["model_state_dict"], dict(contents["attr_dict"])
    owners = {"encoder": "", "size_logits": "prior."}
    state = {owners.get(name.split(".")[0], "decoders.rna.") + name: tensor for name, tensor in old.items()}
    n_features, n_topics = old["encoder.batch_shifts"].shape[1], len(old["encoder.linear.bias"]) // 2
    state |= {
        "columns": torch.arange(n_topics),
        "prior.is_program": torch.zeros(n_topics, dtype=torch.bool),
        "prior.hosts": torch.zeros(n_topics, n_topics),
        "prior.full_odds": torch.ones(n_topics),
        "encoder.covariance": torch.zeros(n_features, n_features),
        "encoder.covariate_shifts": torch.zeros(0, n_features),
        "decoders.rna.covariate_weights": torch.zeros(0, *old["batch_offsets"].shape[1:]),
    }
    attributes["init_params_"]["non_kwargs"]["proportion_prior"] = "normal"
    n_batches = attributes.pop("n_reference_batches_")
    attributes["reference_sizes_"] = None if n_batches is None else {"batches": n_batches, "covariates": 0}
    if isinstance(attributes["stability_"], pd.DataFrame):
        attributes["stability_"] = attributes["stability_"].reset_index(drop=True)
    results = attributes.pop("gene_results_")
    attributes["results_"] = results and {
        "calls": {
            "rna": {
                name: {field: results[f"{name}_{field}"] for field in ("effect", "sd", "pip")}
                for name in ("beta", "rho", "delta")
                if f"{name}_pip" in results
            }
        },
        "noise": {"rna": results} if "variance_components" in results else {},
        "steady_state": results.get("steady_state"),
    }
    return contents | {"model_state_dict": state, "attr_dict": attributes, "with_data": True}


MIGRATIONS = {1: _from_format_1}

"""The seconds that each public call takes, on one shape of simulated data."""

import tempfile

import anndata
import matplotlib.pyplot as plt
import numpy as np

import deltatopic_scvi as dt
from tests.benchmarks.job import serve, timed
from tests.benchmarks.speed_data import simulated_file
from tests.benchmarks.speed_jobs import warm_up, whole_job


def every_call(cache, device, n_samples=6, **shape):
    warm_up(device)
    adata, rng = anndata.read_h5ad(simulated_file(cache, **shape)), np.random.default_rng(0)
    samples = rng.integers(n_samples, size=adata.n_obs)
    adata.obs["sample"], adata.obs["condition"] = samples.astype(str), np.where(samples % 2, "stim", "ctrl")
    adata.obs["type"] = adata.obs["label"].astype(str).astype("category")
    sets = {f"set_{i}": list(rng.choice(adata.var_names, 50, replace=False)) for i in range(50)}
    figures, model = whole_job(adata, device)
    adata.obsm["X_umap"] = adata.obsm["X_topics"] @ rng.normal(size=(model.n_topics, 2))
    loadings = model.get_loadings("rho")
    with tempfile.TemporaryDirectory() as folder:
        calls = {
            "get_proportions": model.get_proportions,
            "get_normalized_expression": model.get_normalized_expression,
            "get_elbo": model.get_elbo,
            "get_gene_table": lambda: model.get_gene_table("rho"),
            "differential_expression": lambda: model.differential_expression(groupby="condition"),
            "save": lambda: model.save(f"{folder}/model"),
            "load": lambda: dt.DeltaTopic.load(f"{folder}/model", adata),
            "tl.gsea": lambda: dt.tl.gsea(loadings, sets),
            "tl.marker_scores": lambda: dt.tl.marker_scores(loadings, sets),
            "tl.match_topics": lambda: dt.tl.match_topics(loadings, loadings),
            "tl.topic_summary": lambda: dt.tl.topic_summary(adata, groupby="type", sample_key="sample"),
            "tl.differential_usage": lambda: dt.tl.differential_usage(
                adata, "condition", sample_key="sample"
            ),
            "tl.direction_test": lambda: dt.tl.direction_test(adata),
            "tl.topic_transitions": lambda: dt.tl.topic_transitions(adata),
            "pl.structure": lambda: dt.pl.structure(adata, groupby="type"),
            "pl.top_genes": lambda: dt.pl.top_genes(loadings),
            "write_report": lambda: model.write_report(f"{folder}/report.html", groupby="type"),
        }
        figures |= {name: timed(call)[0] for name, call in calls.items()}
    plt.close("all")
    return figures


if __name__ == "__main__":
    serve(globals())

"""Simulated data annotated with its own truth, in place of a trained model's results."""

import pandas as pd

from deltatopic_scvi import _keys


def annotated_with_truth(adata):
    names = _keys.topic_names(adata.obsm["theta"].shape[1])
    adata.obsm[_keys.PROPORTIONS] = adata.obsm["theta"]
    adata.uns[_keys.TOPICS] = {"names": names, "components": ["rho", "delta"]}
    for name in ("rho", "delta"):
        adata.varm[_keys.loadings_key(name)] = pd.DataFrame(
            adata.varm[name], adata.var_names, names, copy=True
        )
    return adata

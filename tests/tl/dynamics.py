"""Simulated data annotated with its own truth, in place of a trained model's results."""

import numpy as np
import pandas as pd
from scipy import sparse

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


def with_intronic_shares(adata, seed=0, layer="unspliced"):
    """Thin a layer of `simulate_kinetics` by a factor of each gene's own in each of its stages and branches."""
    rng, time, branch = np.random.default_rng(seed), adata.obs["time"], adata.obs["branch"].cat.codes
    types = np.select([time < 0.2, time < 0.45], [0, 1], 2 + 2 * branch + (time > 0.75))
    factors = rng.lognormal(0, 0.5, (types.max() + 1, adata.n_vars))
    counts = rng.binomial(adata.layers[layer].toarray().astype(int), (factors / factors.max(0))[types])
    adata.layers[layer] = sparse.csr_matrix(counts, dtype=np.float32)
    return adata


def along_time(adata):
    """Give `simulate_kinetics` five topics, each of which blends into the next."""
    adata.obsm[_keys.PROPORTIONS] = (1 - np.abs(4 * adata.obs[["time"]].to_numpy() - np.arange(5))).clip(0)
    return adata

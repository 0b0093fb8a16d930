"""Simulated data annotated with its own truth, in place of a trained model's results."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from deltatopic_scvi import _keys
from deltatopic_scvi.datasets._kinetics import _step_response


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


def fates(n_cells=2500, n_genes=600, seed=0, shares=(0.45, 0.35, 0.12, 0.08), half_life=0.04):
    """Progenitors at rest, a trunk that forks at 0.5, and fates of unequal size that come to rest in turn.

    A gene has one role: it stays, goes off, passes through the trunk, or comes on in some of the fates. The last
    fate has genes of its own that come on early, so its cells run alongside the trunk.
    """
    rng = np.random.default_rng(seed)
    time, branch = rng.random(n_cells), rng.choice(len(shares), n_cells, p=shares)
    gamma, beta = np.log(2) / half_life * np.array([[1], [3]]) * rng.lognormal(0, 0.5, (2, n_genes))
    role = rng.choice(4, n_genes, p=[0.35, 0.2, 0.15, 0.3])
    start = np.where(role == 3, rng.uniform(0.4, 0.7, n_genes), rng.uniform(0.15, 0.4, n_genes))
    stop = np.where(role == 2, start + rng.uniform(0.1, 0.25, n_genes), 2)
    used = ((role != 3) | (rng.random((len(shares), n_genes)) < 0.4))[branch] & (role != 0)
    early = (role == 3) & (rng.random(n_genes) < 0.2)
    used[:, early], start[early] = (branch == len(shares) - 1)[:, None], start[early] - 0.25
    peak, low = rng.lognormal(0, 1.2, n_genes), np.exp(-rng.uniform(1, 4, n_genes))
    steps = used * peak * (1 - low) * np.where(role == 1, -1, 1)
    on, off = (_step_response(np.maximum(time[:, None] - at, 0), beta, gamma) for at in (start, stop))
    unspliced, spliced = (
        peak * np.where(role > 1, low, 1) / rate + steps * (rise - fall)
        for rate, rise, fall in zip((beta, gamma), on, off, strict=True)
    )
    layers = {"true_velocity": beta * unspliced - gamma * spliced}
    for name, amount, depth in (("spliced", spliced, 2000), ("unspliced", unspliced, 500)):
        seen = amount + 0.1 * rng.lognormal(0, 1, n_genes) * amount.mean(0)
        rates = depth * seen / seen.sum(1).mean() * rng.gamma(10, 0.1, seen.shape)
        layers[name] = sparse.csr_matrix(rng.poisson(rates), dtype=np.float32)
    obs = pd.DataFrame({"time": time, "branch": pd.Categorical(branch)}, np.arange(n_cells).astype(str))
    return AnnData(layers["spliced"].copy(), obs, layers=layers)

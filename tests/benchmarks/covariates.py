"""Covariates and a kept condition on real counts: `python -m tests.benchmarks.covariates [PART ...]`."""

import sys
import time
from itertools import product

import anndata
import numpy as np
import pandas as pd
import scanpy as sc
from scipy import sparse
from sklearn.metrics import average_precision_score, roc_auc_score

import deltatopic_scvi as dt
from tests.reference import shared_path

N_PLANTED, FOLD, LEAST_CELLS, N_SEEDS = 100, 4, 30, 3


def read(name):
    adata = anndata.read_h5ad(shared_path(f"data/{name}.h5ad"))
    sc.pp.filter_genes(adata, min_cells=20)
    return adata


def trained(adata, seed=0, **setup):
    dt.BALSAM.setup_anndata(adata, **setup)
    model = dt.BALSAM(adata)
    model.train(seed=seed, enable_progress_bar=False)
    return model


def proportions(adata, **setup):
    return trained(adata, **setup).get_proportions()


def cell_types(labels):
    return [
        (labels == name).to_numpy() for name, size in labels.value_counts().items() if size >= LEAST_CELLS
    ]


def identity(labels, theta):
    """How well its best topic picks out each cell type."""
    return np.mean(
        [max(average_precision_score(rows, theta[name]) for name in theta) for rows in cell_types(labels)]
    )


def planted():
    """Common genes lose molecules at random where a program is off, which a third of the cells have on."""
    adata, rng = read("pbmc_facs"), np.random.default_rng(0)
    yield {"fit": "nothing planted", "identity": identity(adata.obs["label"], proportions(adata))}
    counts = adata.X.tocoo()
    genes = rng.choice(np.flatnonzero(adata.X.getnnz(0) > 0.15 * adata.n_obs), N_PLANTED, replace=False)
    on = rng.random(adata.n_obs) < 1 / 3
    for kind, program in {"continuous": on * rng.uniform(0.4, 1, adata.n_obs), "categorical": on}.items():
        kept = np.where(np.isin(counts.col, genes), FOLD ** (program[counts.row] - 1.0), 1)
        adata.X = sparse.csr_matrix(
            (rng.binomial(counts.data.astype(int), kept), counts.coords), counts.shape
        )
        adata.obs["program"] = program
        for name, setup in {"not given": {}, "given": {f"{kind}_covariate_keys": ["program"]}}.items():
            theta = proportions(adata, **setup)
            yield {
                "fit": f"{kind}, {name}",
                "identity": identity(adata.obs["label"], theta),
                "correlation": theta.corrwith(adata.obs["program"].astype(float)).abs().max(),
            }


def interferon():
    """The best topic's AUROC for treated against control cells, within cell types."""
    adata = read("kang")
    treated, types = (adata.obs["condition"] == "stim").to_numpy(), cell_types(adata.obs["cell_type"])
    for setup in ({}, {"batch_key": "sample"}, {"batch_key": "sample", "condition_key": "condition"}):
        theta = proportions(adata, **setup)
        auroc = max(
            np.mean([roc_auc_score(treated[rows], theta[name][rows]) for rows in types]) for name in theta
        )
        yield {
            "fit": ", ".join(setup) or "plain",
            "identity": identity(adata.obs["cell_type"], theta),
            "AUROC": auroc,
        }


def cost():
    """CPU seconds of a default fit, without and with five covariates that explain nothing."""
    rng = np.random.default_rng(0)
    keys = {"continuous_covariate_keys": ["a", "b", "c"], "categorical_covariate_keys": ["d", "e"]}
    proportions(dt.datasets.simulate(500, 300, 3))  # so that no fit below compiles
    for name, adata in {"kang": read("kang"), "simulated": dt.datasets.simulate(100_000, 2000, 16)}.items():
        adata.obs[["a", "b", "c"]] = rng.normal(size=(adata.n_obs, 3))
        adata.obs[["d", "e"]] = rng.integers([2, 3], size=(adata.n_obs, 2)).astype(str)
        seconds = {"plain": 0.0, "five covariates": 0.0}
        for seed, (fit, setup) in product(range(N_SEEDS), zip(seconds, ({}, keys), strict=True)):
            start = time.process_time()
            trained(adata, seed, **setup)
            seconds[fit] += (time.process_time() - start) / N_SEEDS
        yield {"data": name, **seconds, "added": seconds["five covariates"] / seconds["plain"] - 1}


if __name__ == "__main__":
    parts = {part.__name__: part for part in (planted, interferon, cost)}
    for name in sys.argv[1:] or parts:
        print(pd.DataFrame(parts[name]()).round(3).to_string(index=False), flush=True)

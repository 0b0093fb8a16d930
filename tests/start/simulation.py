"""Cell types, and programs that multiply some genes' rates in some cells of some types."""

import numpy as np
from anndata import AnnData
from scipy import sparse


def with_programs(
    n_types,
    shares=(0.5,),
    *,
    hosts=None,
    n_cells=1200,
    n_genes=600,
    fold=3.0,
    depth=1500,
    dispersion=0.3,
    seed=0,
):
    """`obs["label"]` has the types, `obsm["activity"]` the programs, and `varm["programs"]` their genes."""
    rng = np.random.default_rng(seed)
    label = rng.integers(n_types, size=n_cells)
    types = rng.normal(0, 1.2, (n_types, n_genes)) * (rng.random((n_types, n_genes)) < 0.15)
    genes = rng.random((len(shares), n_genes)) < 0.08
    on = (rng.random((n_cells, len(shares))) < shares) & (label < (hosts or n_types))[:, None]
    activity = on * rng.uniform(0.6, 1, on.shape)
    rates = np.exp(rng.normal(0, 1.2, n_genes) + types[label] + activity @ genes * np.log(fold))
    rates *= depth * rng.lognormal(0, 0.4, (n_cells, 1)) / rates.sum(1, keepdims=True)
    adata = AnnData(
        sparse.csr_matrix(rng.poisson(rng.gamma(1 / dispersion, rates * dispersion)), dtype=np.float32)
    )
    adata.var_names = [f"gene_{gene}" for gene in range(n_genes)]
    adata.obs["label"], adata.obsm["activity"], adata.varm["programs"] = label, activity, genes.T
    return adata

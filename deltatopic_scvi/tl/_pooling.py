"""Sums of a layer's counts over weighted groups of cells."""

import numpy as np
from anndata import AnnData
from scipy import sparse

from .._checks import some
from .._keys import layer_names

_VALUES_AT_ONCE = 2**25


def pooled_counts(adata: AnnData, layer: str | None, weights: np.ndarray | sparse.csr_matrix) -> np.ndarray:
    """Genes x pools, from cells x pools `weights`. `layer=None` is `X`, and it may lie on disk."""
    if layer is not None and layer not in layer_names(adata):
        raise KeyError(
            f"There is no layer {layer!r}; `adata` has {some(layer_names(adata), 20) or 'none'}. "
            "Name the counts with `spliced_layer` and `unspliced_layer`."
        )
    counts = adata.X if layer is None else adata.layers[layer]
    counts = counts.tocsr() if sparse.issparse(counts) else counts
    sums = np.zeros((adata.n_vars, weights.shape[1]))
    step = max(_VALUES_AT_ONCE // adata.n_vars, 1)
    for first in range(0, adata.n_obs, step):
        part = counts[first : first + step].T @ weights[first : first + step]
        sums += part.toarray() if sparse.issparse(part) else part
    if not (np.isfinite(sums).all() and sums.min() >= 0 and sums.any()):
        raise ValueError(f"Layer {layer!r} is empty, or holds negative or missing values. Give raw counts.")
    return sums

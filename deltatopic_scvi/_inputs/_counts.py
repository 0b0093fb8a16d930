"""A layer's counts, checked and pooled."""

import numpy as np
from anndata import AnnData
from scipy import sparse

from .._checks import some
from .._keys import layer_names
from .._pooling import pool


def pooled_counts(adata: AnnData, layer: str | None, weights: np.ndarray | sparse.csr_matrix) -> np.ndarray:
    """Genes x pools, from cells x pools `weights`. `layer=None` is `X`, and it may lie on disk."""
    if layer is not None and layer not in layer_names(adata):
        raise KeyError(
            f"There is no layer {layer!r}; `adata` has {some(layer_names(adata), 20) or 'none'}. "
            "Name the counts with `spliced_layer` and `unspliced_layer`."
        )
    sums = pool(adata.X if layer is None else adata.layers[layer], weights)
    if not (np.isfinite(sums).all() and sums.min() >= 0 and sums.any()):
        raise ValueError(f"Layer {layer!r} is empty, or holds negative or missing values. Give raw counts.")
    return sums

"""The paper's projection of cells and their direction onto a plane."""

import numpy as np
from anndata import AnnData
from sklearn.utils.extmath import svd_flip

from .. import _keys
from .._inputs import as_proportions, numeric_table, require_delta, stored_table
from .._keys import FIELD_ARROWS, FIELD_POSITIONS


def vector_field(adata: AnnData, *, copy: bool = False) -> AnnData | None:
    """Place each cell, with an arrow, on the first two singular vectors of ρ (Zhang et al., 2023).

    With ρ = UDVᵀ, a cell lies at θ(ρ + δ)ᵀUD⁻¹, its spliced RNA, and its arrow ends at θV, its unspliced RNA.
    So arrows run forward in time, which is the reverse of the paper's.

    Parameters
    ----------
    adata
        Annotated by a DeltaTopic model.
    copy
        Whether to return a copy and leave `adata` as it is.

    Returns
    -------
    Writes `obsm["X_vector_field"]` and `obsm["vector_field_arrows"]`, both cells x 2, with NaN for a
    cell without counts. With `copy`, it returns the copy that has them.
    """
    require_delta(adata)
    theta = as_proportions(adata, keep_empty=True).to_numpy()
    rho, delta = (
        numeric_table(stored_table(adata, _keys.loadings_key(name)), "loadings").to_numpy()
        for name in ("rho", "delta")
    )
    left, sizes, right = np.linalg.svd(rho, full_matrices=False)
    if len(sizes) < 2 or sizes[1] <= 1e-8 * sizes[0]:
        raise ValueError("ρ doesn't span a plane. Fit a model in which at least two topics have genes.")
    projection = svd_flip(left, right)[0][:, :2] / sizes[:2]
    theta = np.where(theta.any(axis=1, keepdims=True), theta, np.nan)
    adata = adata.copy() if copy else adata
    adata.obsm[FIELD_POSITIONS] = theta @ ((rho + delta).T @ projection)
    adata.obsm[FIELD_ARROWS] = theta @ (-delta.T @ projection)
    return adata if copy else None

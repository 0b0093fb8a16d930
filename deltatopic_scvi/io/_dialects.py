"""Where kb-python, simpleaf, CELLxGENE and Seurat put the counts in an AnnData."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse

from .._genes import gene_names
from .._keys import AMBIGUOUS, GENE_ID, GENE_SYMBOL, MATURE, NASCENT, SPLICED, UNSPLICED, layer_names
from ._naming import are_row_numbers, gene_table

COUNTS, NORMALIZED = "counts", "normalized"
_VALUES_LOOKED_AT = 100_000


def _some_values(matrix: Any) -> np.ndarray:
    if isinstance(matrix, CSRDataset | CSCDataset):
        return matrix.group["data"][:_VALUES_LOOKED_AT]
    if sparse.issparse(matrix):
        return matrix.data[:_VALUES_LOOKED_AT]
    matrix = matrix.to_numpy() if isinstance(matrix, pd.DataFrame) else matrix
    return np.asarray(matrix[: 1 + _VALUES_LOOKED_AT // max(matrix.shape[1], 1)]).ravel()


def holds_counts(matrix: Any) -> bool:
    """Whether the first values are whole and not negative. The models judge all of them."""
    if matrix is None:
        return False
    values = _some_values(matrix)
    return values.dtype.kind in "iuf" and bool(np.all((values >= 0) & (values == np.round(values))))


def lacks_counts(adata: AnnData) -> bool:
    """Whether neither `X` nor a layer holds counts."""
    layers = layer_names(adata)
    if {SPLICED, MATURE, COUNTS} & set(layers):
        return False
    return not any(map(holds_counts, [adata.X, *(adata.layers[name] for name in layers)]))


def with_raw_counts(adata: AnnData, counts: Any, var: pd.DataFrame, *, by_symbol: bool) -> AnnData:
    """`raw` in the place of `X`, which becomes a layer if it has the same genes."""
    slots = {slot: dict(getattr(adata, slot)) for slot in ("obsm", "obsp", "uns")}
    if var.index.equals(adata.var_names):
        slots |= {slot: dict(getattr(adata, slot)) for slot in ("varm", "varp")}
        slots["layers"] = {name: adata.layers[name] for name in layer_names(adata)}
        if adata.X is not None:
            slots["layers"].setdefault(NORMALIZED, adata.X)
        var = var.assign(**{name: adata.var[name].array for name in adata.var})
    if "feature_name" in var:
        ids = gene_names(var).get(GENE_ID, var.index)
        genes = gene_table(ids, var["feature_name"], by_symbol=by_symbol)
        var = var.set_axis(genes.index if by_symbol else var.index)
        var = var.assign(**{key: genes[key].to_numpy() for key in (GENE_ID, GENE_SYMBOL)})
        slots["varm"] = {
            key: table.set_axis(var.index) if isinstance(table, pd.DataFrame) else table
            for key, table in slots.get("varm", {}).items()
        }
    return AnnData(counts, obs=adata.obs, var=var, **slots)


def adopt_splicing_layers(adata: AnnData) -> bool:
    """Take kb-python's and simpleaf's layers as ours, and say whether `ambiguous` belongs to spliced RNA."""
    layers = set(adata.layers)
    if {MATURE, NASCENT} <= layers and not {SPLICED, UNSPLICED} & layers:
        adata.layers[SPLICED], adata.layers[UNSPLICED] = adata.layers.pop(MATURE), adata.layers.pop(NASCENT)
        return AMBIGUOUS in layers
    three = {SPLICED, UNSPLICED, AMBIGUOUS}
    if not (three <= layers and ("quant_info" in adata.uns or three <= set(adata.varm))):
        return False
    _name_simpleaf(adata)
    if sparse.issparse(adata.X) and not adata.X.nnz:  # a placeholder
        adata.X = None
    spliced, ambiguous = (adata.layers[name] for name in (SPLICED, AMBIGUOUS))
    if not (sparse.issparse(spliced) and sparse.issparse(ambiguous)):
        return True
    # If spliced is nowhere the smaller, the user has added them already.
    return bool((spliced < ambiguous).nnz)


def _name_simpleaf(adata: AnnData) -> None:
    """Its first versions number the cells and genes, and keep their names in columns."""
    if "barcodes" in adata.obs and are_row_numbers(adata.obs_names):
        adata.obs_names = adata.obs["barcodes"].astype(str).to_numpy()
    names = adata.varm.get(SPLICED, adata.var)
    if isinstance(names, pd.DataFrame) and names.shape[1] and are_row_numbers(adata.var_names):
        adata.var_names = names.iloc[:, 0].astype(str).to_numpy()

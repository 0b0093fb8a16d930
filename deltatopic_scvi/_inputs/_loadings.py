"""Genes' loadings, and which topics have any."""

from typing import TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import _keys
from .._checks import require_annotated, require_choice, require_column
from ._tables import numeric_table

Loadings: TypeAlias = AnnData | pd.DataFrame | pd.Series
Components: TypeAlias = str | tuple[str, str] | None

_LEAST_LOG_FOLD = 0.1  # a change of a tenth
_LEAST_OF_LARGEST = 0.02  # the same, for loadings in smaller units


def stored_components(adata: AnnData) -> list[str]:
    """The names of the loadings in an annotated AnnData."""
    components = list(adata.uns.get(_keys.TOPICS, {}).get("components", []))
    if not components:
        raise KeyError("This AnnData holds no loadings. Call `model.annotate(adata)` first.")
    return components


def require_delta(adata: AnnData) -> None:
    """Refuse all but an AnnData with DeltaTopic's results."""
    require_annotated(adata)
    if not {"rho", "delta"} <= set(stored_components(adata)):
        raise KeyError("This needs the loadings ρ and δ. Call `annotate` of a DeltaTopic model first.")


def stored_table(adata: AnnData, key: str) -> pd.DataFrame:
    """A genes x topics table in `varm`, without the genes that the model doesn't know, which are all NaN."""
    return adata.varm[key].dropna(how="all")


def as_loadings(data: Loadings, component: str | None = None) -> pd.DataFrame:
    """Genes x topics, one row a name: where a name repeats, each topic keeps its strongest loading."""
    if isinstance(data, AnnData):
        components = stored_components(data)
        if component is None and len(components) == 1:
            component = components[0]
        require_choice("component", component, components)
        data = stored_table(data, _keys.loadings_key(str(component)))
    elif isinstance(data, pd.Series):
        data = data.to_frame(_keys.topic_names(1)[0] if data.name is None else data.name)
    if not isinstance(data, pd.DataFrame):
        raise TypeError(
            "Loadings must be a genes x topics DataFrame, as from `model.get_loadings()`, "
            f"or an annotated AnnData such as one modality of a MuData, not {type(data).__name__}."
        )
    table = numeric_table(data, "loadings")
    table = table[table.index.notna()]
    table.index = table.index.astype(str)
    if table.index.has_duplicates:
        by_name = table.groupby(level=0, sort=False)
        highest, lowest = by_name.max(), by_name.min()
        table = highest.where(highest >= -lowest, lowest)
    return table


def negligible_loading(loadings: pd.DataFrame) -> float:
    """The size up to which a loading means nothing. Non-negative factors have no common unit, so none does."""
    values = loadings.to_numpy()
    return min(_LEAST_LOG_FOLD, _LEAST_OF_LARGEST * np.abs(values).max()) if values.min() < 0 else 0.0


def topics_with_genes(loadings: pd.DataFrame) -> pd.Index:
    """All topics but the empty ones."""
    return loadings.columns[loadings.abs().max() > negligible_loading(loadings)]


def gene_symbols_of(adata: AnnData, column: str | None) -> dict[str, str]:
    """The symbols in a column of `var`, for the genes that have one."""
    if column is None:
        return {}
    symbols = require_column(adata.var, column, "var").dropna()
    return {gene: str(symbol) for gene, symbol in symbols.items() if symbol != ""}

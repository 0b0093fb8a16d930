"""Turn what users pass as proportions, loadings or cell labels into checked tables."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import _keys

Proportions = AnnData | pd.DataFrame | np.ndarray
Labels = str | Sequence[Any] | np.ndarray | pd.Series


def some(values: Iterable[Any], limit: int = 5) -> str:
    """The first few values, for a message."""
    values = list(values)
    return ", ".join(repr(str(value)) for value in values[:limit]) + (", ..." if len(values) > limit else "")


def _numeric_table(table: pd.DataFrame, what: str) -> pd.DataFrame:
    if table.empty:
        raise ValueError(f"The {what} are empty: their shape is {table.shape}.")
    if text := [name for name, dtype in table.dtypes.items() if not pd.api.types.is_numeric_dtype(dtype)]:
        raise ValueError(
            f"The {what} must hold one numeric column a topic, but {some(text)} is not numeric. "
            "If it holds the row names, read the file with `index_col=0`."
        )
    if table.columns.has_duplicates:
        raise ValueError(f"Topic names repeat: {some(table.columns[table.columns.duplicated()])}.")
    values = table.to_numpy(dtype=float, na_value=np.nan)
    if not (finite := np.isfinite(values).all(axis=0)).all():
        raise ValueError(f"The {what} of {some(table.columns[~finite])} hold NaN or infinite values.")
    return pd.DataFrame(values, index=table.index, columns=table.columns, copy=False)


def as_proportions(data: Proportions) -> pd.DataFrame:
    """Cells x topics, with rows that sum to 1."""
    if isinstance(data, AnnData):
        if _keys.PROPORTIONS not in data.obsm:
            raise KeyError(
                f"`obsm[{_keys.PROPORTIONS!r}]` is missing. Call `model.annotate(adata)` first, "
                "or pass the cells x topics proportions themselves."
            )
        stored = data.obsm[_keys.PROPORTIONS]
        if not isinstance(stored, pd.DataFrame):
            names = data.uns.get(_keys.TOPICS, {}).get("names", _keys.topic_names(stored.shape[1]))
            stored = pd.DataFrame(np.asarray(stored), index=data.obs_names, columns=list(names))
        data = stored
    elif not isinstance(data, pd.DataFrame):
        if np.ndim(data) != 2:
            raise ValueError("Expected an annotated AnnData or a cells x topics matrix of proportions.")
        data = pd.DataFrame(data, columns=_keys.topic_names(np.shape(data)[1]))
    table = _numeric_table(data, "proportions")
    if not are_proportions(table):
        raise ValueError(
            "Proportions must be cells x topics, non-negative, with rows that sum to 1. "
            "Divide non-negative factors by their row sums first."
        )
    return table


def are_proportions(table: pd.DataFrame) -> bool:
    """Whether each row is a composition, allowing for a file rounded to two decimals."""
    values = table.to_numpy()
    return bool(values.min() >= 0 and np.allclose(values.sum(axis=1), 1, atol=0.05))


def as_groups(groupby: Labels, data: Proportions, cells: pd.Index) -> pd.Categorical:
    """One label a cell, in the categories' own order, with unlabelled cells last as "NA"."""
    if isinstance(groupby, str):
        if not isinstance(data, AnnData):
            raise TypeError("Without an AnnData, `groupby` must be the labels themselves, one a cell.")
        if groupby not in data.obs:
            raise KeyError(f"`obs` has no column {groupby!r}. It has {some(data.obs.columns, 20)}.")
        groupby = data.obs[groupby]
    if isinstance(groupby, pd.Series) and not groupby.index.equals(cells):
        unnamed = isinstance(cells, pd.RangeIndex) or isinstance(groupby.index, pd.RangeIndex)
        if groupby.index.is_unique and cells.isin(groupby.index).all():
            groupby = groupby.loc[cells]
        elif not unnamed:
            raise ValueError("`groupby` is indexed by other cells. Pass `.to_numpy()` to match by position.")
    if len(groupby) != len(cells):
        raise ValueError(f"`groupby` has {len(groupby)} labels for {len(cells)} cells.")
    groups = pd.Categorical(groupby).remove_unused_categories()
    if groups.isna().any():
        groups = (groups if "NA" in groups.categories else groups.add_categories("NA")).fillna("NA")
    return groups


def pick_topics(available: pd.Index, topics: str | Sequence[str] | None) -> list[str]:
    """The topics asked for, or all of them."""
    if topics is None:
        return list(available)
    picked = list(dict.fromkeys([topics] if np.ndim(topics) == 0 else topics))
    if (unknown := [topic for topic in picked if topic not in available]) or not picked:
        raise KeyError(f"No topic named {some(unknown) or 'at all'}. The topics are {some(available)}.")
    return picked  # type: ignore[return-value]

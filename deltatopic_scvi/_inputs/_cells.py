"""Cells' proportions and labels, and which cells and topics count."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from .. import _keys
from .._checks import require_column, some
from ._tables import numeric_table

Proportions: TypeAlias = AnnData | MuData | pd.DataFrame | np.ndarray
Labels: TypeAlias = str | Sequence[Any] | np.ndarray | pd.Series

MAX_GROUPS = 200
"""More groups of cells than this can't be labelled in a plot."""

_EMBEDDINGS = ("spatial", "umap", "tsne", "mde", "draw_graph", "phate")
_MIN_CELLS = 5  # fewer may be doublets or noise
_LEAST_SHARE, _LARGE_SHARE = 0.02, 0.25
_FLOORS = 16  # where a prior leaves every topic a floor, idle topics reach about this many times it
_CELLS_FOR_FLOOR = 10_000


def _given_proportions(data: Proportions) -> pd.DataFrame | np.ndarray:
    if not isinstance(data, AnnData | MuData):
        return data
    if _keys.PROPORTIONS not in data.obsm:
        raise KeyError(
            f"`obsm[{_keys.PROPORTIONS!r}]` is missing. Call `model.annotate(adata)` first, "
            "or pass the cells x topics proportions themselves."
        )
    stored = data.obsm[_keys.PROPORTIONS]
    if isinstance(stored, pd.DataFrame):
        return stored
    names = data.uns.get(_keys.TOPICS, {}).get("names", _keys.topic_names(stored.shape[1]))
    return pd.DataFrame(np.asarray(stored), index=data.obs_names, columns=list(names), copy=False)


def has_counts(data: Proportions) -> np.ndarray:
    """For each cell, whether it counts: one without counts has no label, or no proportions."""
    values = np.asarray(_given_proportions(data))
    counted: Any = np.ones(len(values), bool)
    if values.ndim == 2 and values.dtype.kind in "fiu":
        counted = ((values > 0) | (values < 0)).any(axis=1)
    if isinstance(data, AnnData | MuData) and _keys.DOMINANT_TOPIC in data.obs and _keys.TOPICS in data.uns:
        labels = data.obs[_keys.DOMINANT_TOPIC]
        # Gaps in labels of the user's own say nothing about counts.
        if set(labels.dropna().unique()) <= set(data.uns[_keys.TOPICS].get("names", [])):
            counted &= labels.notna().to_numpy()
    return counted


def as_proportions(data: Proportions, *, keep_empty: bool = False) -> pd.DataFrame:
    """Cells x topics, with rows that sum to 1. Cells without counts are left out, or kept as rows of zeros."""
    given = _given_proportions(data)
    if np.ndim(given) != 2 or (counted := has_counts(data)).all():
        return _summing_to_one(numeric_table(given, "proportions"))
    if not counted.any():
        raise ValueError("No cell has a topic: all are without counts, or their proportions are zero or NaN.")
    whole = (
        given
        if isinstance(given, pd.DataFrame)
        else pd.DataFrame(given, columns=_keys.topic_names(len(given[0])))
    )
    table = _summing_to_one(numeric_table(whole[counted], "proportions"))
    if keep_empty:
        return (
            table.set_axis(np.flatnonzero(counted))
            .reindex(range(len(whole)), fill_value=0.0)
            .set_axis(whole.index)
        )
    return table


def _summing_to_one(table: pd.DataFrame) -> pd.DataFrame:
    # The tolerance lets through a file that was rounded to two decimals.
    if table.to_numpy().min() < 0 or not np.allclose(table.to_numpy().sum(axis=1), 1, atol=0.05):
        raise ValueError(
            "Proportions must be cells x topics, non-negative, with rows that sum to 1. "
            "Divide non-negative factors by their row sums first."
        )
    return table


def holds_topic(proportions: pd.DataFrame) -> np.ndarray:
    """Cells x topics: whether the topic is the cell's largest, or has a share that is clear of the floor."""
    theta = proportions.to_numpy()
    floor = np.quantile(theta[:: max(len(theta) // _CELLS_FOR_FLOOR, 1)], 0.25)
    holds = theta > min(_LEAST_SHARE + _FLOORS * floor, _LARGE_SHARE)
    holds[np.arange(len(theta)), theta.argmax(axis=1)] = True
    return holds


def used_topics(proportions: pd.DataFrame) -> pd.Index:
    """All topics but those with practically no share of any cell."""
    enough = min(_MIN_CELLS, len(proportions) / proportions.shape[1])
    return proportions.columns[holds_topic(proportions).sum(axis=0) >= enough]


def embedding_key(adata: AnnData | MuData, basis: str | None) -> str | None:
    """The key in `obsm` of the coordinates named, or of the first usual ones; None if there are none."""
    usable = [
        key
        for key, value in adata.obsm.items()
        if value.ndim == 2 and value.shape[1] >= 2 and key != _keys.PROPORTIONS
    ]
    if basis is None:
        return next(
            (key for word in _EMBEDDINGS for key in sorted(usable, key=len) if word in key.lower()), None
        )
    for key in (basis, f"X_{basis}"):
        if key in usable:
            return key
    raise KeyError(f"`obsm` has no coordinates named {basis!r}. It has {some(usable, 10) or 'none'}.")


def as_groups(groupby: Labels, data: Proportions, cells: pd.Index) -> pd.Categorical:
    """One label per cell, in the categories' own order, with unlabelled cells last as "NA"."""
    if isinstance(groupby, str):
        if not isinstance(data, AnnData | MuData):
            raise TypeError("Without an AnnData, `groupby` must be the labels themselves, one per cell.")
        groupby = require_column(data.obs, groupby, "obs")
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


def counted_groups(groupby: Labels, data: Proportions) -> pd.Categorical:
    """One label for each row of `as_proportions(data)`."""
    given = _given_proportions(data)
    cells = given.index if isinstance(given, pd.DataFrame) else pd.RangeIndex(len(given))
    return as_groups(groupby, data, cells)[has_counts(data)].remove_unused_categories()

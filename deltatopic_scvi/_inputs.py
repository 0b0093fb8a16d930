"""Turn what users pass as proportions, loadings or cell labels into checked tables."""

import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from . import _keys
from ._checks import require_choice, require_column, some

Proportions: TypeAlias = AnnData | pd.DataFrame | np.ndarray
Loadings: TypeAlias = AnnData | pd.DataFrame | pd.Series
Labels: TypeAlias = str | Sequence[Any] | np.ndarray | pd.Series


def numeric_table(table: pd.DataFrame | np.ndarray, what: str) -> pd.DataFrame:
    """Finite floats, with one named column a topic."""
    if not isinstance(table, pd.DataFrame):
        if np.ndim(table) != 2:
            raise ValueError(f"The {what} must be an annotated AnnData, or a matrix with one column a topic.")
        table = pd.DataFrame(table, columns=_keys.topic_names(np.shape(table)[1]))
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
    table = numeric_table(data, "proportions")
    # The tolerance lets through a file that was rounded to two decimals.
    if table.to_numpy().min() < 0 or not np.allclose(table.to_numpy().sum(axis=1), 1, atol=0.05):
        raise ValueError(
            "Proportions must be cells x topics, non-negative, with rows that sum to 1. "
            "Divide non-negative factors by their row sums first."
        )
    return table


def stored_components(adata: AnnData) -> list[str]:
    """The names of the loadings in an annotated AnnData."""
    components = list(adata.uns.get(_keys.TOPICS, {}).get("components", []))
    if not components:
        raise KeyError("This AnnData holds no loadings. Call `model.annotate(adata)` first.")
    return components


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
            f"or an annotated AnnData, not {type(data).__name__}."
        )
    table = numeric_table(data, "loadings")
    table = table[table.index.notna()]
    table.index = table.index.astype(str)
    if table.index.has_duplicates:
        by_name = table.groupby(level=0, sort=False)
        highest, lowest = by_name.max(), by_name.min()
        table = highest.where(highest >= -lowest, lowest)
    return table


def without_ensembl_version(names: pd.Index) -> pd.Index:
    """`ENSG00000254647.7` as `ENSG00000254647`, and other names as they are."""
    return names.str.replace(r"^(ENS[A-Z]*\d+)\.\d+$", r"\1", regex=True)


def match_genes(genes: pd.Index, wanted: pd.Index, source: str) -> np.ndarray:
    """The position of each wanted name among the unique `genes`, or -1.

    Letter case and Ensembl versions are ignored only where the two lists plainly differ in them,
    since some species have genes that differ by case alone.
    """
    exact = genes.get_indexer(wanted)
    ours, theirs = (
        without_ensembl_version(names.astype(str).str.strip().str.upper()) for names in (genes, wanted)
    )
    unambiguous = ~ours.duplicated(keep=False)
    loose = np.append(np.flatnonzero(unambiguous), -1)[ours[unambiguous].get_indexer(theirs)]
    gained = (exact < 0) & (loose >= 0)
    if gained.sum() <= 0.1 * (exact >= 0).sum():
        return exact
    example = gained.argmax()
    warnings.warn(
        f"Matched {gained.sum()} genes of {source} by ignoring case or Ensembl version, such as "
        f"{wanted[example]!r} to {genes[loose[example]]!r}. Between species, orthologues are more exact.",
        stacklevel=4,
    )
    return np.where(gained, loose, exact)


def as_groups(groupby: Labels, data: Proportions, cells: pd.Index) -> pd.Categorical:
    """One label a cell, in the categories' own order, with unlabelled cells last as "NA"."""
    if isinstance(groupby, str):
        if not isinstance(data, AnnData):
            raise TypeError("Without an AnnData, `groupby` must be the labels themselves, one a cell.")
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


def pick_topics(available: pd.Index, topics: str | Sequence[str] | None) -> list[str]:
    """The topics asked for, or all of them."""
    if topics is None:
        return list(available)
    picked: list[Any] = list(dict.fromkeys([topics] if np.ndim(topics) == 0 else topics))
    if (unknown := [topic for topic in picked if topic not in available]) or not picked:
        raise KeyError(f"No topic named {some(unknown) or 'at all'}. The topics are {some(available)}.")
    return picked

"""Mending what anndata reads but refuses to write."""

from collections.abc import MutableMapping
from typing import Any

import pandas as pd
from anndata import AnnData

from ._naming import are_row_numbers

_RESERVED = "_index"


def make_writable(adata: AnnData) -> None:
    """Mend the tables in place."""
    mend(adata.obs)
    mend(adata.var)
    if adata.raw is not None:
        mend(adata.raw.var)
    for slot in (adata.obsm, adata.varm, adata.uns):
        _mend_within(slot)


def _mend_within(mapping: MutableMapping[str, Any]) -> None:
    for key, value in list(mapping.items()):
        if isinstance(value, pd.DataFrame):
            mend(value)
        elif isinstance(value, MutableMapping):
            _mend_within(value)
        elif _is_new_text(value):
            mapping[key] = value.to_numpy(object, na_value="")


def _is_new_text(values: Any) -> bool:
    """Whether these are pandas' nullable strings, which anndata writes only where they are the default."""
    dtype = getattr(values, "dtype", None)
    return isinstance(dtype, pd.StringDtype) and dtype != pd.Index([""]).dtype


def _as_text(names: pd.Index) -> pd.Index:
    return pd.Index(names.to_numpy(object, na_value=""), name=names.name) if _is_new_text(names) else names


def mend(table: pd.DataFrame) -> pd.DataFrame:
    """Mend one table in place, and return it."""
    if _RESERVED in table:  # SeuratDisk leaves the names of `raw` in this column
        names = table.pop(_RESERVED).astype(str).to_numpy()
        if are_row_numbers(table.index):
            table.index = pd.Index(names)
        elif list(names) != list(table.index):
            table["index"] = names
    table.index = _as_text(table.index)
    table.columns = pd.Index([str(name).replace("/", "_") for name in table.columns])
    for name in table.columns[~table.columns.duplicated(keep=False)]:
        column = table[name]
        if _is_new_text(column):
            column = column.astype("category") if column.hasnans else column.astype(str)
            table[name] = column
        if isinstance(column.dtype, pd.CategoricalDtype) and _is_new_text(column.cat.categories):
            categories = _as_text(column.cat.categories)
            table[name] = pd.Categorical.from_codes(column.cat.codes, categories, column.cat.ordered)
    if table.index.name in table and not table.index.to_series().equals(table[table.index.name]):
        table.index = table.index.rename(None)
    return table

"""A table that says more about each sample or each cell."""

import os
from pathlib import Path
from typing import Any

import pandas as pd
from anndata.utils import make_index_unique

from .._checks import some
from .._keys import SAMPLE
from ._lists import read_table

_MISSING = ("", "na", "n/a", "nan", "#n/a")  # but "None" is a treatment
_LOCAL_NUMBER = r"-?\d[\d.,\s]*"


def attach_metadata(adata: Any, path: str | os.PathLike[str], *, sample_key: str = SAMPLE) -> None:
    """Add the columns of a sample sheet, or of a table of cells, to `adata.obs`.

    Parameters
    ----------
    adata
        An AnnData or MuData. Its `obs` gains each of the table's columns, as numbers or as categories.
    path
        A CSV or TSV file with a header. One of its columns must name every sample, or every cell.
    sample_key
        The `obs` column with the samples' names.

    Returns
    -------
    None

    Examples
    --------
    >>> adata = read_counts(["wt1/outs", "wt2/outs", "ko1/outs", "ko2/outs"])
    >>> attach_metadata(adata, "samples.csv")
    """
    path, obs = Path(path).expanduser(), adata.obs
    table = _read(path)
    keys = {"cells": obs.index} | (
        {"samples": pd.Index(obs[sample_key].astype(str))} if sample_key in obs else {}
    )
    kind, column = max(
        ((kind, column) for kind in keys for column in table),
        key=lambda pair: keys[pair[0]].isin(table[pair[1]]).mean(),
    )
    names = keys[kind]
    table = table[table[column].isin(names)].set_index(column)
    if not len(table):
        wanted = " or ".join(f"the {kind} ({some(names.unique(), 3)})" for kind, names in keys.items())
        raise ValueError(f"No column of {path} names {wanted}.")
    if len(lacking := names.difference(table.index)):
        raise ValueError(f"{path} lacks the {kind} {some(lacking)}. Add them.")
    if len(repeated := table.index[table.index.duplicated()]):
        raise ValueError(f"{path} lists the {kind} {some(repeated)} more than once. Keep one row of each.")
    columns = {name: _typed(values, path).reindex(names) for name, values in table.items()}
    for name, values in columns.items():
        if name in obs and list(obs[name].astype(str)) != list(values.astype(str)):
            raise ValueError(
                f"The data already has another column {name!r}. Rename it in {path}, or remove it."
            )
    for name, values in columns.items():
        obs[name] = values.array


def _read(path: Path) -> pd.DataFrame:
    table = read_table(path)
    n_filled = (table != "").sum(axis=1).to_numpy()
    # A title has fewer fields than the rows. R's and pandas' headers have none for the rows' names.
    top = int((n_filled >= max(2, pd.Series(n_filled).median() - 1)).argmax())
    labels = list(table.iloc[top])
    if len(table) <= top + 1 or table.shape[1] < 2:
        raise ValueError(
            f"{path} needs a header, and rows of two or more fields that commas or tabs separate."
        )
    labels = ["", *labels[:-1]] if labels[-1] == "" else labels
    if "" in labels[1:]:
        raise ValueError(f"The header of {path} ({some(labels)}) must be one row that names every column.")
    return table.iloc[top + 1 :].set_axis(
        make_index_unique(pd.Index([name or "name" for name in labels])), axis=1
    )


def _typed(values: pd.Series, path: Path) -> pd.Series:
    """Numbers or categories. A slip must not turn a dose into categories, or one condition into two."""
    values = values.mask(values.str.lower().isin(_MISSING))
    numbers, levels = pd.to_numeric(values, errors="coerce"), pd.Index(values.dropna().unique())
    if numbers.count() == values.count():
        return numbers
    if levels.str.fullmatch(_LOCAL_NUMBER).all():
        raise ValueError(
            f"Column {values.name!r} of {path} has {some(values[numbers.isna()].dropna(), 2)}. Write numbers with a "
            "decimal point, and no sign between the thousands."
        )
    if len(alike := levels[levels.str.lower().duplicated(keep=False)]):
        raise ValueError(
            f"Column {values.name!r} of {path} has {some(alike)}, which differ only in case. Spell them alike."
        )
    return values.astype("category")

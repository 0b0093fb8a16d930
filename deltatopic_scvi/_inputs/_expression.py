"""Each gene's mean expression, which travels with its loadings so that enrichment can allow for it."""

import json

import numpy as np
import pandas as pd
from anndata import AnnData

from .._checks import some
from ._loadings import Loadings

EXPRESSION = "topics_mean_expression"
"""The column of `var`, and the key in the `attrs` of a table of loadings."""

_LEAST_KNOWN = 0.9  # merging repeated symbols changes a few rows; the rest are taken as typical
_DIGITS = 8


def with_expression(loadings: pd.DataFrame, expression: np.ndarray) -> pd.DataFrame:
    """The loadings, with one mean expression for each row noted in their `attrs`."""
    note = {
        "gene": loadings.index.astype(str).tolist(),
        "row_sum": _row_sums(loadings).tolist(),
        "expression": np.asarray(expression, float).tolist(),
    }
    # pandas copies `attrs` at every step, compares them in `concat` and saves them as JSON. Text suits all three.
    loadings.attrs[EXPRESSION] = json.dumps(note)
    return loadings


def _row_sums(loadings: pd.DataFrame) -> np.ndarray:
    return loadings.to_numpy(float).sum(axis=1).round(_DIGITS)


def gene_expression(source: Loadings, table: pd.DataFrame, given: pd.Series | None) -> np.ndarray | None:
    """The expression of each gene of `table`, which was made from `source`, or None if it isn't known."""
    if given is not None:
        if not isinstance(given, pd.Series):
            raise TypeError("`expression` must be a Series of mean expression, indexed by gene.")
        if (found := _look_up(given.rename(str), table.index)) is None:
            raise ValueError(
                f"`expression` ({some(given.index, 3)}) lacks many of the loadings' genes ({some(table.index, 3)})."
            )
        return found
    if isinstance(source, AnnData):
        return _look_up(source.var[EXPRESSION], table.index) if EXPRESSION in source.var else None
    if EXPRESSION not in source.attrs:
        return None
    note = json.loads(source.attrs[EXPRESSION])
    found = _look_up(pd.Series(note["expression"], note["gene"]), table.index)
    if found is None:  # ids were renamed to symbols, but a row is still known by its values
        found = _look_up(pd.Series(note["expression"], note["row_sum"]), pd.Index(_row_sums(table)))
    return found


def _look_up(expression: pd.Series, keys: pd.Index) -> np.ndarray | None:
    found = expression.astype(float).groupby(level=0).mean().reindex(keys)
    return found.fillna(found.median()).to_numpy() if found.notna().mean() >= _LEAST_KNOWN else None

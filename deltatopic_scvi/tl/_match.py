"""Pair the topics of two models."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.optimize import linear_sum_assignment

from .._checks import some
from .._inputs import Components, Proportions, as_loadings, as_proportions, numeric_table


def match_topics(first: Proportions, second: Proportions, *, component: Components = None) -> pd.DataFrame:
    """Pair the topics of two models one to one, so that the pairs' correlations have the largest sum.

    Parameters
    ----------
    first, second
        Both cells x topics proportions, or both genes x topics loadings, or annotated AnnData. Rows are
        matched by name, and those of an array by position.
    component
        Compare these loadings of the AnnData rather than their proportions. A pair, such as
        `("rho", "beta")`, gives one for each.

    Returns
    -------
    `first`, `second` and their Pearson `correlation`, best pair first. Topics left without a partner,
    because one model has more or because they are constant, come last with the other columns missing.
    """
    return _best_pairs(topic_correlations(first, second, component=component))


def _table(data: Proportions, component: str | None) -> pd.DataFrame:
    if isinstance(data, AnnData):
        return as_proportions(data, keep_empty=True) if component is None else as_loadings(data, component)
    return numeric_table(data, "topics")


def topic_correlations(
    first: Proportions, second: Proportions, *, component: Components = None
) -> pd.DataFrame:
    """Correlate every topic of one model with every topic of another.

    Parameters
    ----------
    first, second, component
        As in :func:`match_topics`.

    Returns
    -------
    The first model's topics x the second's: Pearson correlations, NaN for a constant or empty topic.
    """
    components = (component, component) if component is None or isinstance(component, str) else component
    one, other = _table(first, components[0]), _table(second, components[1])
    if isinstance(one.index, pd.RangeIndex) != isinstance(other.index, pd.RangeIndex) or not all(
        isinstance(data, AnnData | pd.DataFrame) for data in (first, second)
    ):
        if len(one) != len(other):
            raise ValueError(
                f"Rows without names match by position, but there are {len(one)} and {len(other)}."
            )
    elif not one.index.equals(other.index):
        # A repeated name could be either row.
        one, other = (table[~table.index.duplicated(keep=False)] for table in (one, other))
        shared = one.index.intersection(other.index)
        if len(shared) < max(3, 0.1 * min(len(one), len(other))):
            raise ValueError(
                f"Only {len(shared)} row names match ({some(one.index, 3)} and {some(other.index, 3)}). "
                "Compare proportions of the same cells, or loadings of the same genes with `component=`."
            )
        one, other = one.loc[shared], other.loc[shared]
    for side, data in enumerate((first, second)):
        if isinstance(data, AnnData) and components[side] is None:
            counted = (one, other)[side].to_numpy().any(axis=1)
            one, other = one[counted], other[counted]
    return pd.DataFrame(_unit_columns(one).T @ _unit_columns(other), one.columns, other.columns).clip(-1, 1)


def _unit_columns(table: pd.DataFrame) -> np.ndarray:
    values = table.to_numpy()
    centred = values - values.mean(axis=0)
    return centred / np.where(np.ptp(values, axis=0) > 0, np.linalg.norm(centred, axis=0), np.nan)


def _best_pairs(correlations: pd.DataFrame) -> pd.DataFrame:
    varying = correlations.dropna(how="all").dropna(how="all", axis=1)
    rows, columns = linear_sum_assignment(varying, maximize=True)
    pairs = list(
        zip(varying.index[rows], varying.columns[columns], varying.to_numpy()[rows, columns], strict=True)
    )
    pairs.sort(key=lambda pair: -pair[2])
    pairs += [(topic, None, np.nan) for topic in correlations.index.drop(varying.index[rows])]
    pairs += [(None, topic, np.nan) for topic in correlations.columns.drop(varying.columns[columns])]
    return pd.DataFrame(pairs, columns=["first", "second", "correlation"])

"""Whether a topic is a cell type's own, or a program that several types share."""

import numpy as np
import pandas as pd

from .._inputs import holds_topic

_OWN, _SHARED = "own", "shared"
_MOST_CELLS = 50_000  # more don't change the answer
_PEAK_CELLS = 5  # a topic's peak is its share of this cell from the top
_TRACE = 0.2  # of the peak
_STANDS_ALONE = (
    0.62  # of a topic and the next largest, in cells with over half of its peak; an even mixture has a half
)
_SEVERAL_HOSTS = 1.6  # the effective number when a second host has a quarter of the topic
_SIZEABLE = 0.3  # of a topic's mean in its top group; cell types answer one stimulus with unequal strength
_MIN_CELLS = 10  # in a smaller group, one doublet would decide


def _peaks(theta: np.ndarray) -> np.ndarray:
    place = max(len(theta) - _PEAK_CELLS, 0)
    return np.partition(theta, place, axis=0)[place]


def without_traces(used: pd.DataFrame) -> pd.DataFrame:
    """With zero for the little of a topic that a prior or noise leaves in a cell, which looks widespread."""
    return used.where(holds_topic(used) & (used >= _TRACE * _peaks(used.to_numpy())), 0)


def _has_several_hosts(hosted: np.ndarray) -> bool:
    return bool(hosted.sum() ** 2 >= _SEVERAL_HOSTS * (hosted**2).sum() > 0)


def kinds_without_labels(used: pd.DataFrame, is_program: np.ndarray) -> pd.Series:
    """A program is shared if it comes on top of several types. If the model names none, proportions must tell."""
    if is_program.all() or not is_program.any():
        return _kinds_by_company(used)
    host = used.loc[:, ~is_program].to_numpy().argmax(1)
    hosted = without_traces(used).groupby(host).sum()
    is_shared = is_program & hosted.apply(_has_several_hosts).to_numpy()
    return pd.Series(np.where(is_shared, _SHARED, _OWN), used.columns, object)


def _kinds_by_company(used: pd.DataFrame) -> pd.Series:
    """A topic is shared if it seldom stands alone, and the topics beside it differ from cell to cell."""
    sample = used.iloc[:: max(len(used) // _MOST_CELLS, 1)]
    theta, kinds = sample.to_numpy().copy(), pd.Series(_OWN, used.columns, object)
    weights = without_traces(sample).to_numpy()
    peaks = _peaks(theta)
    while (kinds == _OWN).sum() > 2:
        order = np.argpartition(-theta, 1, axis=1)[:, :2]
        candidates = {}
        for topic in np.flatnonzero((kinds == _OWN) & weights.any(axis=0)):
            cells = np.flatnonzero(weights[:, topic])
            host = np.where(order[cells, 0] == topic, order[cells, 1], order[cells, 0])
            own, beside = weights[cells, topic], theta[cells, host]
            alone = np.average(own / (own + beside), weights=own * (own >= min(peaks[topic], own.max()) / 2))
            hosted = np.bincount(host, own * beside)
            if alone < _STANDS_ALONE and _has_several_hosts(hosted):
                candidates[topic] = alone
        if not candidates:
            break
        # One at a time: a type's own topic may stand alone only once the shared ones are out of the way.
        clearest = min(candidates, key=candidates.__getitem__)
        kinds.iloc[clearest], theta[:, clearest] = _SHARED, 0
    return kinds


def kinds_by_label(used: pd.DataFrame, groups: pd.Categorical, is_program: np.ndarray) -> pd.DataFrame:
    """A topic is shared if it is sizeable in groups that different topics lead. Also each topic's top group."""
    sizes = groups.value_counts()
    large = sizes.index[sizes >= min(_MIN_CELLS, sizes.max())]
    means = used.groupby(groups, observed=True).mean()
    held = without_traces(used).groupby(groups, observed=True).mean()
    sizeable = (held.loc[large] >= _SIZEABLE * held.max()) & (held.loc[large] > 0)
    # Groups that one topic leads are one family, so finer labels don't make a T-cell topic shared.
    leaders = means.loc[large].idxmax(axis=1)
    n_families = sizeable.groupby(leaders.to_numpy()).any().sum()
    # Related types borrow a little of each other's topics, which stay their own unless most families do.
    is_identity = (
        used.columns.isin(leaders)
        & (kinds_without_labels(used, is_program) == _OWN)
        & (n_families <= leaders.nunique() / 2)
    ) | (is_program.any() & ~is_program)
    kinds = pd.Series(np.where((n_families > 1) & ~is_identity, _SHARED, _OWN), used.columns, object)
    return pd.DataFrame({"kind": kinds, "top_group": means.idxmax().astype(object)})

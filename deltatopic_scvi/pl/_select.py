"""Held-out fit against the number of topics."""

from matplotlib.axes import Axes

from ..tl import TopicSelection


def select_n_topics(result: TopicSelection, *, ax: Axes | None = None) -> Axes:
    """Each fit's held-out gain, a line through the means for each π, and a ring on the recommendation.

    Parameters
    ----------
    result
        From :func:`deltatopic_scvi.tl.select_n_topics`.
    ax
        The axes to draw on; by default a new figure's.

    Returns
    -------
    The axes.
    """
    if not isinstance(result, TopicSelection):
        raise TypeError(f"Pass the result of `dt.tl.select_n_topics`, not a {type(result).__name__}.")
    return result.plot(ax=ax)

"""Held-out fit against the number of topics."""

from matplotlib.axes import Axes

from ..tl import TopicSelection
from ._axes import new_axes


def select_n_topics(result: TopicSelection, *, ax: Axes | None = None) -> Axes:
    """Each fit's held-out gain, a line through the means for each π, and a ring on the recommendation.

    Parameters
    ----------
    result
        From :func:`deltatopic_scvi.tl.select_n_topics`.
    ax
        The axes to draw on; by default a new figure's.
    """
    if not isinstance(result, TopicSelection):
        raise TypeError(f"Pass the result of `dt.tl.select_n_topics`, not a {type(result).__name__}.")
    ax = new_axes(ax, 4.8, 3.4)
    for prior, fits in result.fits.groupby(result.fits.get("inclusion_prior", lambda _: 0)):
        means = fits.groupby("n_topics")["gain"].mean()
        (line,) = ax.plot(means.index, means, label=f"π = {prior:g}" if prior else "mean over seeds")
        ax.scatter(fits["n_topics"], fits["gain"], s=14, color=line.get_color(), alpha=0.6, lw=0)
    chosen = result.table[result.table["recommended"]]
    label = f"recommended: {result.n_topics}"
    ax.scatter(chosen["n_topics"], chosen["gain"], s=130, facecolor="none", edgecolor="black", label=label)
    tried = result.table["n_topics"].unique()
    ax.set_xscale("log")
    ax.set_xticks(tried, map(str, tried))
    ax.minorticks_off()
    ax.margins(y=0.08)
    ax.set(xlabel="topics", ylabel="held-out gain (nats a molecule)")
    ax.legend(frameon=False, fontsize=8)
    return ax

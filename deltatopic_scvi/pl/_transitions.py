"""The graph of which topic becomes which."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch
from scipy.sparse.csgraph import connected_components

from .._checks import require_column, require_positive
from ._axes import longest_inches, new_axes, plain
from ._palette import Palette, colors_for

_WIDEST_ARROW = 6  # points


def topic_transitions(
    transitions: pd.DataFrame, *, fdr: float = 0.05, palette: Palette = None, ax: Axes | None = None
) -> Axes:
    """Draw the flows between topics as a graph, with early topics on the left. A wider arrow carries more cells.

    Parameters
    ----------
    transitions
        The table of :func:`deltatopic_scvi.tl.topic_transitions`, or some of its rows.
    fdr
        Only flows with a q-value up to this are drawn, and only the topics that they join.
    palette
        Colours by topic; see :func:`topic_colors`. Pass the AnnData to get those of the other plots.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    if not isinstance(transitions, pd.DataFrame):
        raise TypeError("Pass the table that `dt.tl.topic_transitions(adata)` returns.")
    for column in ("source", "target", "flow", "qvalue"):
        require_column(transitions, column, "transitions")
    require_positive("fdr", fdr, at_most=1)
    edges = transitions[(transitions["qvalue"] <= fdr) & (transitions["flow"] > 0)]
    if edges.empty:
        ax = new_axes(ax, 5, 1.5)
        ax.text(0.5, 0.5, f"No transition at {100 * fdr:g}% FDR", ha="center", va="center")
        ax.set_axis_off()
        return ax

    ends, topics = pd.factorize(edges[["source", "target"]].to_numpy().ravel())
    ends, flows = ends.reshape(-1, 2), np.zeros((len(topics), len(topics)))
    flows[ends[:, 0], ends[:, 1]] = edges["flow"] / edges["flow"].max()
    places = _layout(flows)
    width, height = np.ptp(places, axis=0) + 1
    ax = new_axes(ax, min(width * max(1.2, longest_inches(topics) + 0.3), 24), 0.9 * height + 0.6)
    for source, target in ends:
        share, span = flows[source, target], places[target, 0] - places[source, 0]
        # An arrow that skips a column, or runs back, bends around what lies between.
        arrow = FancyArrowPatch(
            places[source], places[target], arrowstyle="-|>", connectionstyle=f"arc3,rad={-0.25 * (span != 1)}",
            lw=0.6 + _WIDEST_ARROW * share, mutation_scale=12 + 10 * share, shrinkA=13, shrinkB=13,
            color="#777777", joinstyle="miter", capstyle="butt",
        )  # fmt: skip
        ax.add_patch(arrow)
    known = sorted(
        {*transitions["source"], *transitions["target"]}, key=lambda name: (len(str(name)), str(name))
    )
    ax.scatter(
        places[:, 0], places[:, 1], s=380, c=colors_for(topics, known, palette), edgecolor="white", zorder=3
    )
    backdrop = {"facecolor": "white", "alpha": 0.8, "lw": 0, "pad": 1}
    for topic, place in zip(topics, places, strict=True):
        ax.annotate(
            plain(topic),
            place,
            (0, -13),
            textcoords="offset points",
            ha="center",
            va="top",
            size=9,
            bbox=backdrop,
        )
    ax.set(xlim=(-0.5, width - 0.5), ylim=(places[:, 1].min() - 0.7, places[:, 1].max() + 0.7))
    ax.set_axis_off()
    return ax


def _layout(flows: np.ndarray) -> np.ndarray:
    """Topics x 2. Each topic lies right of all that flow into it; a cycle is cut at its weakest flow."""
    forward = flows.copy()
    while True:
        loops = connected_components(forward, connection="strong")[1]
        if not (cyclic := (loops[:, None] == loops) & (forward > 0)).any():
            break
        forward.flat[np.where(cyclic, forward, np.inf).argmin()] = 0
    columns, rows = np.zeros(len(flows)), np.zeros(len(flows))
    for _ in range(len(flows)):
        columns = ((columns[:, None] + 1) * (forward > 0)).max(0)
    for start in np.flatnonzero(~forward.any(0) & forward.any(1)):  # or its arrow would cross the whole graph
        columns[start] = columns[forward[start] > 0].min() - 1
    for column in np.unique(columns):
        here = np.flatnonzero(columns == column)
        pull = rows @ forward[:, here] / forward[:, here].sum(0).clip(1e-30)
        rows[here[np.argsort(pull, kind="stable")]] = np.arange(len(here)) - (len(here) - 1) / 2
    return np.column_stack([columns, rows])

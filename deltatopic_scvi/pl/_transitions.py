"""The graph of which topic becomes which."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch
from matplotlib.patheffects import withStroke
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from .._checks import require_column, require_positive
from ._axes import longest_inches, new_axes, plain
from ._palette import Palette, colors_for

_WIDEST_ARROW = 6  # points
_BENDS = (0, -0.15, 0.15, -0.3, 0.3, -0.45, 0.45)
_CLEAR_INCHES = 0.25  # from a topic's centre, so that an arrow doesn't seem to end there
_ROW_INCHES = 0.9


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
    column_inches = min(max(1.2, longest_inches(topics) + 0.3), 24 / width)
    ax = new_axes(ax, width * column_inches, _ROW_INCHES * height + 0.9)
    inches, paths = places * [column_inches, _ROW_INCHES], []
    for source, target in ends:
        share, (bend, path) = flows[source, target], _route(inches, source, target, flows[target, source] > 0)
        arrow = FancyArrowPatch(
            places[source], places[target], arrowstyle="-|>", connectionstyle=f"arc3,rad={bend}",
            lw=0.6 + _WIDEST_ARROW * share, mutation_scale=12 + 10 * share, shrinkA=13, shrinkB=13,
            color="#777777", joinstyle="miter", capstyle="butt",
        )  # fmt: skip
        ax.add_patch(arrow)
        paths.append(path)
    ax.legend(
        [Line2D([], [], lw=0.6 + _WIDEST_ARROW, color="#777777", solid_capstyle="butt")],
        [f"{100 * edges['flow'].max():.2g}% of all cells per mRNA lifetime"],
        loc="lower left", fontsize=8, frameon=False, borderpad=0,
    )  # fmt: skip
    known = sorted(
        {*transitions["source"], *transitions["target"]}, key=lambda name: (len(str(name)), str(name))
    )
    ax.scatter(
        places[:, 0], places[:, 1], s=380, c=colors_for(topics, known, palette), edgecolor="white", zorder=3
    )
    widths = np.repeat([flows[source, target] for source, target in ends], len(paths[0]))
    halo = [withStroke(linewidth=2, foreground="white")]
    for topic, place, centre in zip(topics, places, inches, strict=True):
        # The name goes on the side with fewer and thinner arrows in it.
        x, y = (np.concatenate(paths) - centre).T
        in_the_way = (
            np.sign(y) * (np.abs(x) < longest_inches([topic]) / 2 + 0.1) * (np.abs(np.abs(y) - 0.25) < 0.12)
        )
        side = 1 if in_the_way @ widths < 0 else -1
        ax.annotate(
            plain(topic), place, (0, 13 * side), textcoords="offset points", ha="center",
            va="bottom" if side > 0 else "top", size=9, path_effects=halo,
        )  # fmt: skip
    ax.set(xlim=(-0.5, width - 0.5), ylim=(places[:, 1].min() - 0.9, places[:, 1].max() + 0.7))
    ax.set_axis_off()
    return ax


def _route(inches: np.ndarray, source: int, target: int, is_two_way: bool) -> tuple[float, np.ndarray]:
    """The least bend that keeps an arrow clear of the other topics, and points along that arrow."""
    start, end, others = inches[source], inches[target], np.delete(inches, [source, target], 0)
    along, normal = np.linspace(0, 1, 60)[:, None], (end - start)[::-1] * [1, -1]
    paths = {
        bend: start + along * (end - start) + 2 * along * (1 - along) * bend * normal
        for bend in _BENDS[int(is_two_way) :]
    }
    return max(paths.items(), key=lambda route: cdist(route[1], others).min(initial=_CLEAR_INCHES))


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

"""The structure plot: each cell as a stacked bar of its topics."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.ndimage import maximum_filter1d, median_filter, minimum_filter1d

from .._inputs import (
    MAX_GROUPS,
    Labels,
    Proportions,
    as_proportions,
    counted_groups,
    pick_topics,
    used_topics,
)
from ._axes import OTHER_COLOR, inches_of, longest_inches, new_axes, plain, plain_all, side_legend
from ._palette import Palette, colors_for

_DISTINCT_COLORS = 9  # with more, a legend alone leaves the reader guessing
_STEPS_PER_INCH, _TEXT_INCHES = 100, 0.11


def structure(
    adata: Proportions,
    *,
    groupby: Labels | None = None,
    topics: Sequence[str] | None = None,
    n_cells: int = 2000,
    palette: Palette = None,
    legend: bool = True,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw each cell as a stacked bar of its topic proportions, with similar cells side by side.

    Parameters
    ----------
    adata
        An annotated AnnData, or cells x topics proportions as a DataFrame or an array.
    groupby
        A column of `obs`, or one label per cell. Groups follow the order of the categories. Their widths
        follow their sizes, but a rare group is widened until its label fits.
    topics
        The topics to colour, from the bottom up; by default those in use. The rest are grey.
    n_cells
        About how many cells to draw. Larger groups are sampled at random.
    palette
        Colours by topic; see :func:`topic_colors`.
    legend
        Whether to name the colours beside the plot. With over nine, the larger blocks are named in place too.
    seed
        Seeds the sample of cells.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    if n_cells < 1:
        raise ValueError(f"`n_cells` must be at least 1, not {n_cells}.")
    table = as_proportions(adata)
    shown = pick_topics(table.columns, topics, used_topics(table))
    groups = pd.Categorical(np.zeros(len(table), int)) if groupby is None else counted_groups(groupby, adata)
    if (n_groups := len(groups.categories)) > MAX_GROUPS:
        raise ValueError(f"`groupby` has {n_groups} groups, and {MAX_GROUPS} fit. Pass a coarser label.")

    plot_inches = max(8, 0.25 * n_groups)
    widths = np.maximum(np.bincount(groups.codes) / len(table), 0.2 / plot_inches)
    widths /= widths.sum()
    gap = min(0.006, 0.1 / n_groups)
    starts = np.cumsum(widths + gap) - widths - gap
    rng, values = np.random.default_rng(seed), table.to_numpy()
    edges, bars = [], []
    for code, (start, width) in enumerate(zip(starts, widths, strict=True)):
        members = np.flatnonzero(groups.codes == code)
        cells = values[rng.choice(members, min(len(members), int(np.ceil(width * n_cells))), replace=False)]
        edges.append(np.linspace(start, start + width, len(cells) + 1))
        bars += [cells[_similar_together(cells)], np.zeros((1, cells.shape[1]))]  # the empty bar is the gap
    x, stacked = np.concatenate(edges), np.concatenate(bars)

    colors = dict(zip(shown, colors_for(shown, table.columns, palette, adata), strict=True))
    heights = stacked[:, table.columns.get_indexer(shown)]
    if stacked[:, ~table.columns.isin(shown)].any():
        colors["other topics"] = OTHER_COLOR
        heights = np.column_stack([heights, stacked.sum(axis=1) - heights.sum(axis=1)])

    legend_inches = legend * -(-len(colors) // 16) * (0.4 + longest_inches(colors))
    label_inches = np.array([longest_inches([group]) for group in groups.categories])
    level = (label_inches + 0.05 < widths * plot_inches).all() and ax is None  # users' axes may be narrower
    ax = new_axes(ax, plot_inches + 0.7 + legend_inches, 3 + (0.2 if level else label_inches.max()))
    ax.stackplot(x, heights.T, colors=list(colors.values()), step="post", lw=0, aa=False, rasterized=True)
    ax.set(xlim=(0, x[-1]), ylim=(0, 1), ylabel="Topic proportion", xticks=[])
    if groupby is None:
        ax.set_xlabel("Cells")
    else:
        ax.set_xticks(
            starts + widths / 2, plain_all(groups.categories), rotation=0 if level else 90, fontsize=9
        )
    ax.spines[["top", "right", "bottom"]].set_visible(False)
    if legend:
        side_legend(ax, dict(reversed(colors.items())))  # top down, as they are stacked
        if len(shown) > _DISTINCT_COLORS:
            _name_blocks(ax, x, heights, colors)
    return ax


def _name_blocks(ax: Axes, x: np.ndarray, heights: np.ndarray, colors: dict[str, str]) -> None:
    """Write each topic's name where its band has most room, level or else upright."""
    width, height = inches_of(ax)
    places = np.linspace(0, x[-1], int(width * _STEPS_PER_INCH), endpoint=False)
    bars = heights[np.searchsorted(x, places, side="right") - 1]
    # Single cells may poke into a name, but the gaps between groups may not.
    tops = median_filter(np.pad(bars.cumsum(1), ((0, 0), (1, 0))), (5, 1)) * bars.any(1, keepdims=True)
    for column, (topic, color) in enumerate(colors.items()):
        size = 0.9 * longest_inches([topic]), _TEXT_INCHES
        for rotation, (across, up) in {0: size, 90: size[::-1]}.items():
            steps = int(across * _STEPS_PER_INCH) + 1
            floor = maximum_filter1d(tops[:, column], steps)
            room = minimum_filter1d(tops[:, column + 1], steps, mode="constant") - floor
            if room[best := room.argmax()] * height > up:
                is_light = np.dot(to_rgb(color), (0.3, 0.6, 0.1)) > 0.5
                ax.text(
                    places[best], floor[best] + room[best] / 2, plain(topic), size=7, rotation=rotation,
                    ha="center", va="center", color="black" if is_light else "white",
                )  # fmt: skip
                break


def _similar_together(cells: np.ndarray) -> np.ndarray:
    """An order of cells: blocks by dominant topic, like beside like, each fading into the next."""
    dominant = cells.argmax(axis=1)
    blocks = [np.flatnonzero(dominant == topic) for topic in np.unique(dominant)]
    centres = np.array([cells[block].mean(axis=0) for block in blocks])
    if len(blocks) > 2:
        path = leaves_list(linkage(np.sqrt(centres), "average", optimal_ordering=True))
        blocks, centres = [blocks[step] for step in path], centres[path]
    neighbours = np.pad(centres, ((1, 1), (0, 0)), mode="edge")
    # A block with no neighbour starts from its purest cells.
    directions = neighbours[2:] - neighbours[:-2] if len(blocks) > 1 else -centres
    order = []
    for block, centre, onward in zip(blocks, centres, directions, strict=True):
        centred = cells[block] - centre
        gradient = np.linalg.svd(centred, full_matrices=False)[2][0]
        order.append(block[np.argsort(centred @ gradient * np.copysign(1, gradient @ onward))])
    return np.concatenate(order)

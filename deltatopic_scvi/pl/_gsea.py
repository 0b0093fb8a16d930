"""The topic-by-set plot of enrichment."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from .._inputs import pick_topics
from ._axes import new_axes
from ._grid import add_colorbar, grid_axes, inches_from, signed_scale
from ._palette import Palette, colors_for


def gsea(
    result: pd.DataFrame,
    *,
    n_sets: int = 3,
    fdr: float = 0.05,
    topics: Sequence[str] | None = None,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a dot for each significant pair of topic and gene set: red at the high end, blue at the low.

    Parameters
    ----------
    result
        The table from :func:`deltatopic_scvi.tl.gsea`.
    n_sets
        How many of each topic's most significant sets get a row.
    fdr
        The largest q-value that gets a dot.
    topics
        The topics to show, in order. By default all but the empty ones.
    palette
        Colours by topic; see :func:`topic_colors`.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    if not {"topic", "gene_set", "nes", "pvalue", "qvalue"} <= set(getattr(result, "columns", ())):
        raise TypeError("`result` must be the table that `tl.gsea` returns.")
    all_topics = pd.Index(list(result["topic"].unique()))
    shown = pd.Index(
        pick_topics(all_topics, topics, all_topics[all_topics.isin(result["topic"][result["nes"] != 0])])
    )
    hits = result.assign(column=shown.get_indexer(result["topic"]))
    hits = hits[(hits["column"] >= 0) & (hits["qvalue"] <= fdr)].sort_values(["column", "pvalue"])
    sets = pd.Index(list(hits.groupby("column").head(n_sets)["gene_set"].unique()))
    if sets.empty:
        ax = new_axes(ax, 4, 1)
        ax.text(0.5, 0.5, f"No gene set at FDR {fdr:g}", ha="center", va="center", transform=ax.transAxes)
        ax.set_axis_off()
        return ax
    hits = hits[hits["gene_set"].isin(sets)]

    ax = grid_axes(ax, sets, shown, colors_for(shown, all_topics, palette), min_inches=2.5)
    ax.grid(color="#eeeeee", lw=0.6, visible=True)
    ax.set_axisbelow(True)
    scale = signed_scale(
        hits["nes"], hits["nes"].abs().quantile(0.9, "higher")
    )  # one would wash out the rest
    x, y = hits["column"], sets.get_indexer(hits["gene_set"])
    ax.scatter(x, y, s=_area(hits["qvalue"]), c=scale.to_rgba(hits["nes"]), edgecolors="#444444", lw=0.4)
    add_colorbar(
        ax,
        scale,
        "Normalised enrichment",
        "both" if hits["nes"].abs().max() > scale.get_clim()[1] else "neither",
    )
    levels = np.array([0.05, 1e-4, 1e-10])
    ax.legend(
        [Line2D([], [], marker="o", ls="", color="grey", mew=0, ms=area**0.5) for area in _area(levels)],
        ["0.05", "1e-4", "≤ 1e-10"],
        title="FDR",
        loc="upper left",
        bbox_to_anchor=(0, -1.5),
        bbox_transform=inches_from(ax, 1, 1),
        fontsize=8,
        title_fontsize=8,
        labelspacing=0.8,
        frameon=False,
    )
    return ax


def _area(qvalues: np.ndarray) -> np.ndarray:
    return 10 - 12 * np.log10(np.maximum(qvalues, 1e-10))

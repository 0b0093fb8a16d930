"""The plot of dispersion against mean."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke

from .._checks import some
from .._inputs import as_loadings, numeric_table, pick_topics, stored_table, topics_with_genes
from .._keys import DISPERSIONS, MEANS, TOPICS
from ..stats import dispersion_trend
from ._axes import name_points, new_axes, plain, side_legend
from ._palette import Palette, colors_for

_MAX_POINTS = 30_000
_MAX_NAMED_GENES = 50
_LEAST_SHARE = 1e-7


def mean_dispersion(
    data: Any,
    dispersions: pd.DataFrame | None = None,
    *,
    topics: str | Sequence[str] | None = None,
    genes: str | Sequence[str] = (),
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each gene's dispersion against its mean, a colour and a trend line for each topic.

    Genes under one in ten million of a topic's counts are left out: their dispersion is only the prior's.

    Parameters
    ----------
    data
        A NoisyTopic, an AnnData that it has annotated, or a genes x topics table of means.
    dispersions
        With a table of means, the table of dispersions.
    topics
        The topics to show; by default those in use.
    genes
        Genes to name, such as the first of `get_differential_noise`. A line joins each one's topics.
    palette
        Colours by topic; see :func:`topic_colors`.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    means, dispersions = _tables(data, dispersions)
    shown, named = (
        pick_topics(means.columns, topics, _in_use(data)),
        list(dict.fromkeys([genes] if isinstance(genes, str) else genes)),
    )
    if unknown := [gene for gene in named if gene not in means.index]:
        raise KeyError(f"No gene named {some(unknown)}. The genes are {some(means.index)}.")
    if len(named) > _MAX_NAMED_GENES:
        raise ValueError(
            f"{len(named)} names can't be read in one plot. Give at most {_MAX_NAMED_GENES} genes."
        )
    colors = colors_for(shown, means.columns, palette, data)
    x, y = means[shown].to_numpy(), dispersions[shown].to_numpy()
    drawable = (x > _LEAST_SHARE * x.sum(0)) & (y > 0)
    if not drawable.any():
        raise ValueError("Every dispersion is zero. Train NoisyTopic with a `dispersion` other than None.")

    ax = new_axes(ax, 5.2 + 1.1 * -(-len(shown) // 16), 4.2)
    # In random order, so that the last topic doesn't cover the others.
    rows, columns = np.random.default_rng(0).permutation(np.argwhere(drawable))[:_MAX_POINTS].T
    size = np.clip(12_000 / len(rows), 2, 16)
    shades = [colors[column] for column in columns]
    ax.scatter(x[rows, columns], y[rows, columns], size, shades, alpha=0.4, lw=0, rasterized=True)
    halo = [withStroke(linewidth=3, foreground="white")]
    for column in np.flatnonzero(drawable.any(0)):
        order = np.flatnonzero(drawable[:, column])
        order = order[x[order, column].argsort()]
        trend = np.exp(dispersion_trend(np.log(x[order, column]), np.log(y[order, column])))
        # The ends rest on a few genes.
        inner = slice(len(order) // 100, len(order) - len(order) // 100)
        ax.plot(x[order, column][inner], trend[inner], color=colors[column], path_effects=halo)
    tops = []
    for row in np.flatnonzero(means.index.isin(named)):
        order = x[row].argsort()  # or the line would zigzag
        ax.plot(x[row, order], y[row, order], color="black", lw=0.6, zorder=3)
        ax.scatter(x[row], y[row], 24, colors, edgecolors="black", lw=0.6, zorder=4)
        tops.append((plain(means.index[row]), x[row, y[row].argmax()], y[row].max()))
    ax.set(xscale="log", yscale="log", xlabel="Mean μ (share of a cell's counts)", ylabel="Dispersion φ")
    name_points(ax, tops, path_effects=halo, zorder=5)
    ax.spines[["top", "right"]].set_visible(False)
    side_legend(ax, dict(zip(shown, colors, strict=True)))
    return ax


def _in_use(data: Any) -> pd.Index | None:
    """An empty topic has the baseline's means, so only loadings tell it from the others."""
    if isinstance(data, AnnData):
        return topics_with_genes(as_loadings(data)) if TOPICS in data.uns else None
    return topics_with_genes(data.get_loadings()) if hasattr(data, "get_loadings") else None


def _tables(data: Any, dispersions: pd.DataFrame | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    if isinstance(data, AnnData):
        if DISPERSIONS not in data.varm:
            raise KeyError("This AnnData holds no dispersions. Call a NoisyTopic's `annotate(adata)` first.")
        data, dispersions = (stored_table(data, key) for key in (MEANS, DISPERSIONS))
    elif hasattr(data, "get_dispersions"):
        data, dispersions = data.get_topic_means(), data.get_dispersions()
    elif dispersions is None:
        raise TypeError("Pass a NoisyTopic, an AnnData that it has annotated, or both means and dispersions.")
    means, dispersions = numeric_table(data, "means"), numeric_table(dispersions, "dispersions")
    if not (means.index.equals(dispersions.index) and means.columns.equals(dispersions.columns)):
        raise ValueError(
            "The means and the dispersions must have the same genes and topics, in the same order."
        )
    return means, dispersions

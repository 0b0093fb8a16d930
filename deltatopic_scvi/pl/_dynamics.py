"""Plots of the direction of change: arrows, and spliced against unspliced RNA."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from scipy import sparse

from .._checks import some
from .._inputs import (
    MAX_GROUPS,
    Labels,
    as_proportions,
    counted_groups,
    has_counts,
    pick_topics,
    pooled_counts,
    require_delta,
)
from .._keys import FIELD_ARROWS, FIELD_POSITIONS, SPLICED, UNSPLICED, loadings_key
from ..stats import FEWEST_MOLECULES
from ._axes import OTHER_COLOR, Panels, longest_inches, new_axes, panels, plain, side_legend
from ._palette import Palette, colors_for

_MAX_POINTS = 20_000
_MAX_PANELS = 36
_NEAR_PEAK = 0.6
_CELLS_A_POOL, _MAX_POOLS = 20, 400


def vector_field(
    adata: AnnData,
    *,
    groupby: Labels | None = None,
    topics: Sequence[str] | None = None,
    n_arrows: int = 300,
    scale: float = 1.0,
    palette: Palette = None,
    legend: bool = True,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw the cells and arrows of :func:`deltatopic_scvi.tl.vector_field`, coloured by largest topic.

    Parameters
    ----------
    adata
        Annotated by a DeltaTopic model, and passed through `dt.tl.vector_field`.
    groupby
        Colour by this instead: a column of `obs`, or one label per cell.
    topics
        The topics, or with `groupby` the groups, to colour. The rest are grey.
    n_arrows
        About how many arrows to draw. They are sampled in each colour, so a rare one has some.
    scale
        Multiplies the arrows' lengths. At 1, each ends at the cell's unspliced RNA.
    palette
        Colours by topic or group; see :func:`topic_colors`.
    legend
        Whether to name the colours beside the plot.
    seed
        Seeds the sample of cells.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    require_delta(adata)
    if FIELD_ARROWS not in adata.obsm:
        raise KeyError(f"`obsm[{FIELD_ARROWS!r}]` is missing. Call `dt.tl.vector_field(adata)` first.")
    if n_arrows < 1 or not scale > 0:
        raise ValueError(f"`n_arrows` and `scale` must be positive, not {n_arrows} and {scale}.")
    if groupby is None:
        theta = as_proportions(adata)
        groups = pd.Categorical.from_codes(theta.to_numpy().argmax(1), theta.columns)
    else:
        groups = counted_groups(groupby, adata)
        if len(groups.categories) > MAX_GROUPS:
            raise ValueError(f"`groupby` has over {MAX_GROUPS} groups. Pass a coarser label.")
    present = groups.remove_unused_categories().categories
    shown = list(present) if topics is None else pick_topics(groups.categories, topics)
    source = adata if groupby is None else None
    colors = dict(zip(shown, colors_for(shown, groups.categories, palette, source), strict=True))
    cell_colors = np.array([colors.get(group, OTHER_COLOR) for group in groups.categories])[groups.codes]

    shuffled = np.random.default_rng(seed).permutation(len(groups))
    codes = pd.Series(groups.codes[shuffled])
    quotas = np.ceil(np.bincount(codes) * n_arrows / len(groups))
    drawn = shuffled[codes.groupby(codes).cumcount().to_numpy() < quotas[codes]]
    drawn = drawn[np.argsort(cell_colors[drawn] != OTHER_COLOR, kind="stable")]  # grey underneath
    positions, moves = (
        np.asarray(adata.obsm[key])[has_counts(adata)] for key in (FIELD_POSITIONS, FIELD_ARROWS)
    )
    points, starts, arrows = shuffled[:_MAX_POINTS], positions[drawn], scale * moves[drawn]

    ax = new_axes(ax, 6 + legend * -(-len(colors) // 16) * (0.4 + longest_inches(colors)), 5.5)
    x, y = positions[points].T
    ax.scatter(x, y, s=5, c=cell_colors[points], alpha=0.25, lw=0, rasterized=True)
    ax.quiver(
        *starts.T, *arrows.T, color=cell_colors[drawn], angles="xy", scale_units="xy", scale=1, width=0.003,
        headwidth=4.5, edgecolor="#00000080", lw=0.25,
    )  # fmt: skip
    ax.update_datalim(starts + arrows)
    ax.autoscale_view()
    ax.set(xlabel="Singular vector 1 of ρ", ylabel="Singular vector 2 of ρ")
    ax.spines[["top", "right"]].set_visible(False)
    if legend:
        side_legend(ax, colors)
    return ax


def spliced_unspliced(
    adata: AnnData,
    topic: str,
    *,
    genes: str | Sequence[str] | None = None,
    n_genes: int = 4,
    spliced_layer: str | None = SPLICED,
    unspliced_layer: str = UNSPLICED,
    palette: Palette = None,
    ax: Panels = None,
) -> np.ndarray:
    """Draw unspliced against spliced RNA for a topic's top δ genes, one panel per gene.

    A point sums the observed counts of similar cells, and has the topic's colour where that is their
    largest or near its peak. The dashed line is the usual ratio: above it, unspliced RNA is ahead.

    Parameters
    ----------
    adata
        Annotated by a DeltaTopic model.
    topic
        The topic's name.
    genes
        The genes to draw. By default those with the largest δ of either sign, first among those of which
        the topic's cells have 20 counts in each layer.
    n_genes
        How many genes to pick.
    spliced_layer, unspliced_layer
        The layers with counts. `spliced_layer=None` takes `adata.X`.
    palette
        Colours by topic; see :func:`topic_colors`.
    ax
        The axes to draw on, one per gene. On a single one, the top gene is drawn.

    Returns
    -------
    The axes, one per gene.
    """
    require_delta(adata)
    theta = as_proportions(adata, keep_empty=True)
    (topic,) = pick_topics(theta.columns, [topic])
    delta = adata.varm[loadings_key("delta")][topic]
    if not theta[topic].any():
        raise ValueError(f"{topic!r} is empty, so it has no cells or genes to draw.")
    members, leading = _pools(theta.to_numpy(), theta.columns.get_loc(topic))
    pooled = [pooled_counts(adata, layer, members) for layer in (spliced_layer, unspliced_layer)]
    seen = np.minimum(*(counts[:, leading].sum(1) for counts in pooled)) >= FEWEST_MOLECULES
    places = _gene_places(delta, seen, genes, 1 if isinstance(ax, Axes) else n_genes)
    spliced, unspliced = (1e4 * counts[places] / counts.sum(0).clip(1e-12) for counts in pooled)
    (color,) = colors_for([topic], theta.columns, palette, adata)
    axes = panels(ax, len(places), 4, 2.8, 2.8)
    for panel, place, x, y in zip(axes, places, spliced, unspliced, strict=True):
        panel.scatter(x[~leading], y[~leading], s=12, color=OTHER_COLOR, lw=0, label="other topics")
        panel.scatter(x[leading], y[leading], s=18, color=color, lw=0, label=plain(topic))
        panel.plot([0, x.max()], [0, x.max() * (x @ y) / max(x @ x, 1e-12)], "k--", lw=0.8)
        panel.set(xlabel="Spliced per 10,000", ylabel="Unspliced per 10,000")
        panel.set_title(f"{plain(delta.index[place], 24)} (δ = {delta.iloc[place]:+.2f})", fontsize=10)
        panel.locator_params(nbins=4)
        panel.spines[["top", "right"]].set_visible(False)
    # Above the title, since points may lie anywhere in the panel.
    axes[0].legend(
        loc="lower left",
        bbox_to_anchor=(0, 1.14),
        fontsize=8,
        handletextpad=0,
        borderaxespad=0,
        frameon=False,
    )
    return axes


def _gene_places(
    delta: pd.Series, seen: np.ndarray, genes: str | Sequence[str] | None, n_genes: int
) -> np.ndarray:
    if genes is None:
        places = np.lexsort((-delta.abs().to_numpy(), ~seen))[: max(n_genes, 0)]
    else:
        wanted = pd.Index([genes] if isinstance(genes, str) else genes)
        places, unknown = delta.index.get_indexer_non_unique(wanted)
        if len(unknown):
            raise KeyError(f"No gene is named {some(wanted[unknown])}. See `adata.var_names`.")
    if not 1 <= len(places) <= _MAX_PANELS:
        raise ValueError(f"Ask for 1 to {_MAX_PANELS} genes, not {len(places)}.")
    return places


def _pools(theta: np.ndarray, topic: int) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Cells x pools, cut from each topic's cells by their share of `topic`; and which pools it leads."""
    n_cells, counted = len(theta), np.flatnonzero(theta.any(axis=1))
    theta = theta[counted]
    # A shared program may be no cell's largest, so it also takes the cells where it is near its own peak.
    largest = np.where(theta[:, topic] >= _NEAR_PEAK * theta[:, topic].max(), topic, theta.argmax(1))
    ranks = pd.Series(theta[:, topic]).groupby(largest).rank(method="first").to_numpy(int) - 1
    sizes = np.bincount(largest)
    n_pools = np.maximum(sizes // max(_CELLS_A_POOL, len(theta) // _MAX_POOLS), sizes > 0)
    pool = (np.cumsum(n_pools) - n_pools)[largest] + ranks * n_pools[largest] // sizes[largest]
    members = sparse.csr_matrix((np.ones(len(pool)), (counted, pool)), (n_cells, n_pools.sum()))
    return members, np.repeat(np.arange(len(sizes)), n_pools) == topic

"""Heatmaps that say what topics are: their genes, their cells and their twins in another model."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import PowerNorm
from matplotlib.patches import Rectangle
from scipy import sparse

from .. import stats, tl
from .._checks import require_choice
from .._inputs import (
    Components,
    Labels,
    Loadings,
    Proportions,
    as_loadings,
    as_proportions,
    gene_symbols_of,
    pick_topics,
    pooled_counts,
    stored_components,
    topics_with_genes,
    used_topics,
)
from .._keys import SPLICED, UNSPLICED
from ..tl import GeneSets
from ._axes import OTHER_COLOR, plain_all
from ._grid import along_diagonal, grid_axes, heatmap, signed_scale
from ._palette import Palette, colors_for

_SYMBOLS = {"rho": "ρ (rho)", "delta": "δ (delta)", "beta": "β (beta)"}


def top_genes(
    loadings: Loadings | Mapping[str, pd.DataFrame],
    *,
    component: str | None = None,
    n_genes: int | None = None,
    direction: Literal["up", "down", "both"] = "up",
    topics: Sequence[str] | None = None,
    gene_symbols: str | None = None,
    vmax: float | None = None,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each topic's top genes, with their loadings in every component side by side.

    Parameters
    ----------
    loadings
        An annotated AnnData, a genes x topics DataFrame, or such DataFrames by component, as in
        `{"delta": ..., "rho": ..., "beta": ...}`. A gene that a component lacks is grey there.
    component
        The component that picks the genes and is drawn first. By default the first one. With an AnnData, a δ
        counts only if the topic's cells have 20 molecules of the gene in each layer.
    n_genes
        Genes per topic; by default up to 10, and about 64 in all. A gene is drawn once, and a zero never.
    direction
        Pick the highest loadings, the lowest, or the largest of either sign.
    topics
        The topics to show; by default all but the empty ones. A component with none of them, from
        another model, is shown whole.
    gene_symbols
        The column of an AnnData's `var` to name the genes by.
    vmax
        Where the colours end. By default a few extreme loadings are clipped.
    palette
        Colours by topic; see :func:`topic_colors`.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    if isinstance(loadings, AnnData):
        tables = {name: as_loadings(loadings, name) for name in stored_components(loadings)}
    else:
        named = loadings if isinstance(loadings, Mapping) else {component or "": loadings}
        tables = {name: as_loadings(table) for name, table in named.items()}
    component = next(iter(tables), "") if component is None else component
    require_choice("component", component, tables)
    tables = {component: tables[component]} | tables
    shown = pick_topics(tables[component].columns, topics, topics_with_genes(tables[component]))
    ranked = tables[component][shown]
    if (
        component == "delta"
        and isinstance(loadings, AnnData)
        and {SPLICED, UNSPLICED} <= set(loadings.layers)
    ):
        ranked = ranked.where(_scarcer_molecules(loadings, shown) >= stats.FEWEST_MOLECULES, 0)
    genes = _pick_genes(ranked, n_genes, direction)

    blocks, colors = [], []
    for table in tables.values():
        same_model = topics is not None or table.columns.equals(tables[component].columns)
        columns = [topic for topic in shown if topic in table and same_model]
        blocks.append(
            table.reindex(
                index=genes, columns=columns or pick_topics(table.columns, None, topics_with_genes(table))
            )
        )
        colors += colors_for(blocks[-1].columns, table.columns, palette, loadings)
    values = pd.concat(blocks, axis=1)
    if gene_symbols is not None:
        if not isinstance(loadings, AnnData):
            raise TypeError("`gene_symbols` needs an AnnData. Rename a table's rows instead.")
        values = values.rename(gene_symbols_of(loadings, gene_symbols))
    ax = grid_axes(ax, values.index, values.columns, colors)
    widths = np.array([block.shape[1] for block in blocks])
    ends = np.cumsum(widths) - 0.5
    for end in ends[:-1]:
        ax.axvline(end, color="black", lw=1)
    titles = ax.secondary_xaxis("top")
    titles.set_ticks(ends - widths / 2, plain_all(_SYMBOLS.get(name, name) for name in tables))
    titles.tick_params(length=0)
    vmax = vmax or np.quantile(blocks[0].abs().max(axis=1), 0.9, method="higher")
    return heatmap(ax, values, signed_scale(values, vmax), "Loading")


def _scarcer_molecules(adata: AnnData, topics: Sequence[str]) -> pd.DataFrame:
    """Genes x topics: the fewer of the spliced and the unspliced molecules in each topic's cells."""
    theta = as_proportions(adata, keep_empty=True)[topics]
    members = sparse.csr_matrix(theta >= theta.max() / 2, dtype=float)
    molecules = np.minimum(*(pooled_counts(adata, layer, members) for layer in (SPLICED, UNSPLICED)))
    return as_loadings(pd.DataFrame(molecules, adata.var_names, topics))


def _pick_genes(table: pd.DataFrame, n_genes: int | None, direction: str) -> list[str]:
    if n_genes is None:
        n_genes = int(np.clip(64 // table.shape[1], 1, 10))
    ranked, signs = (
        stats.top_genes(table, n_genes, direction),
        {"up": [1], "down": [-1], "both": [1, -1]}[direction],
    )
    best = (table[topic][names.dropna()] for topic, names in ranked.items())
    genes = list(dict.fromkeys(gene for top in best for gene in top.index[np.sign(top).isin(signs)]))
    if not genes:
        raise ValueError(f"No gene to draw with `direction={direction!r}` and `n_genes={n_genes}`.")
    return genes


def topics_by_group(
    adata: Proportions,
    groupby: Labels | pd.DataFrame,
    *,
    topics: Sequence[str] | None = None,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each topic's mean proportion in each group of cells, such as cell types.

    Parameters
    ----------
    adata, groupby
        As in :func:`deltatopic_scvi.tl.topics_by_group`.
    topics
        The topics to show, in order. By default those in use, ordered by the group where each peaks.
    palette
        Colours by topic; see :func:`topic_colors`.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    means = tl.topics_by_group(adata, groupby)
    shown = means[pick_topics(means.columns, topics, used_topics(as_proportions(adata)))]
    shown = along_diagonal(shown) if topics is None else shown
    rows = [", ".join(map(str, row)) for row in shown.index] if shown.index.nlevels > 1 else shown.index
    ax = grid_axes(ax, rows, shown.columns, colors_for(shown.columns, means.columns, palette, adata))
    if shown.index.nlevels > 1:
        for row in np.flatnonzero(np.diff(shown.index.codes[0])):
            ax.axhline(row + 0.5, color=OTHER_COLOR, lw=0.6)
    # On a root scale, so that a shared program shows beside the types' own topics.
    scale = ScalarMappable(PowerNorm(0.5, 0, shown.to_numpy().max() or 1), "Blues")
    return heatmap(ax, shown, scale, "Mean proportion")


def marker_scores(
    loadings: Loadings,
    markers: GeneSets,
    *,
    component: str | None = None,
    topics: Sequence[str] | None = None,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw how far each topic raises or lowers each list of markers.

    Parameters
    ----------
    loadings, markers, component
        As in :func:`deltatopic_scvi.tl.marker_scores`.
    topics
        The topics to show, in order. By default all but the empty ones, ordered by the list where each peaks.
    palette
        Colours by topic; see :func:`topic_colors`.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    means = tl.marker_scores(loadings, markers, component=component)
    shown = means[pick_topics(means.columns, topics, topics_with_genes(as_loadings(loadings, component)))]
    shown = along_diagonal(shown) if topics is None else shown
    ax = grid_axes(
        ax, shown.index, shown.columns, colors_for(shown.columns, means.columns, palette, loadings)
    )
    return heatmap(ax, shown, signed_scale(shown), "Marker score")


def match_topics(
    first: Proportions,
    second: Proportions,
    *,
    component: Components = None,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the correlations between two models' topics, with the pairs boxed along the diagonal.

    Parameters
    ----------
    first, second, component
        As in :func:`deltatopic_scvi.tl.match_topics`.
    palette
        Colours of the first model's topics; see :func:`topic_colors`.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    correlations = tl.topic_correlations(first, second, component=component)
    pairs = tl.match_topics(first, second, component=component)
    shown = correlations.loc[pairs["first"].dropna(), pairs["second"].dropna()].T
    shown = shown.dropna(how="all").dropna(how="all", axis=1)
    if shown.empty:
        raise ValueError("No topic varies in both models, so there is nothing to compare.")
    colors = colors_for(shown.columns, correlations.index, palette, first)
    ax = grid_axes(ax, shown.index, shown.columns, colors)
    ax.set(xlabel="First model", ylabel="Second model")
    for step in range(pairs["correlation"].count()):
        ax.add_patch(Rectangle((step - 0.5, step - 0.5), 1, 1, fill=False, edgecolor="black", lw=1))
    return heatmap(ax, shown, signed_scale(shown, 1), "Correlation")

"""A topic's genes: effect against evidence."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .._checks import require_count, require_positive
from .._inputs import gene_symbols_of, pick_topics
from ._axes import OTHER_COLOR, longest_inches, name_in_column, new_axes, plain, plain_all

_RAISED, _LOWERED = "#c0392b", "#2166ac"
_POINTS_INCHES, _LINE_INCHES = 3.6, 0.35
_TICKS = np.array([0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000])


def gene_calls(
    genes: Any,
    topic: str,
    *,
    component: str | None = None,
    modality: str | None = None,
    fdr: float = 0.05,
    n_labels: int = 12,
    gene_symbols: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each gene's effect in a topic against the evidence for it, with the calls in colour.

    The evidence is the effect in standard deviations, since the q-values of strong genes are all zero.

    Parameters
    ----------
    genes
        A trained BALSAM or DeltaTopic, or the table of `get_gene_table(fdr=1)`. If the table has a `symbol`
        column, genes are named by it.
    topic
        The topic's name.
    component
        Which of a model's loadings to draw, such as `"delta"`.
    modality
        Which features of a model of several modalities, such as `"protein"`; by default the genes.
    fdr
        The largest q-value of a call.
    n_labels
        How many calls to name: those far out on both axes, two raised for each lowered.
    gene_symbols
        The column of `var`, in a model's data, to name the genes by.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> dt.pl.gene_calls(model, "topic_3")
    """
    require_positive("fdr", fdr, at_most=1)
    require_count("n_labels", n_labels, at_least=0)
    table = (
        genes.get_gene_table(component, fdr=1, modality=modality)
        if hasattr(genes, "get_gene_table")
        else genes
    )
    if not {"topic", "gene", "effect", "sd", "qvalue"} <= set(getattr(table, "columns", ())):
        raise TypeError(
            "`genes` must be a BALSAM or DeltaTopic, or the table of its `get_gene_table(fdr=1)`."
        )
    known = pd.Index(getattr(genes, "topics", None) or list(table["topic"].unique()))
    table = table[table["topic"] == pick_topics(known, [topic])[0]]
    effect, called = table["effect"].to_numpy(float), table["qvalue"].to_numpy() <= fdr
    sd = table["sd"].to_numpy(float)
    # On a root scale, so that a few abundant genes don't flatten the rest.
    height = np.sqrt(np.abs(effect) / np.where(sd > 0, sd, np.inf))

    raised, lowered = called & (effect > 0), called & (effect < 0)
    order = np.argsort(-np.abs(effect) * height)
    left = order[lowered[order]][: n_labels // 3]
    right = order[raised[order]][: n_labels - len(left)]
    names = table.get("symbol", table["gene"])
    if gene_symbols is not None:
        if not hasattr(genes, "registration"):
            raise TypeError("`gene_symbols` needs a model. Give a table a `symbol` column instead.")
        data = genes.registration.part(genes.data(), genes.registration.modality(modality))
        names = names.map(gene_symbols_of(data, gene_symbols)).fillna(names)
    margins = np.array([_LINE_INCHES + longest_inches(["", *names.iloc[side]]) for side in (left, right)])
    ax = new_axes(ax, _POINTS_INCHES + margins.sum() + 0.9, 4.4)
    for rows, color, name in (
        (~called, OTHER_COLOR, "not called"),
        (lowered, _LOWERED, "lowered"),
        (raised, _RAISED, "raised"),
    ):
        ax.scatter(
            effect[rows],
            height[rows],
            9,
            color,
            lw=0,
            alpha=0.8,
            rasterized=True,
            label=f"{rows.sum():,} {name}",
        )
    top, ends = 1.08 * height.max(initial=2), np.array([effect.min(initial=-1), effect.max(initial=1)])
    ticks = _TICKS[(np.sqrt(_TICKS) <= top) & ((_TICKS == 0) | (np.sqrt(_TICKS) >= top / 8))]
    ax.set_yticks(np.sqrt(ticks), map(str, ticks))
    outward = np.ptp(ends) / _POINTS_INCHES * np.array([-1, 1])
    ax.set(xlim=ends + (margins + 0.1) * outward, ylim=(0, top))
    ax.locator_params(axis="x", nbins=7)
    ax.set(xlabel="Effect (natural-log fold change)", ylabel="Evidence (|effect| / SD)")
    ax.set_title(f"{plain(topic)}, at FDR {fdr:g}", pad=22)
    ax.legend(
        loc="lower center",
        bbox_to_anchor=(0.5, 0.99),
        ncols=3,
        fontsize=8,
        frameon=False,
        markerscale=2,
        handletextpad=0,
    )
    ax.spines[["top", "right"]].set_visible(False)

    for side, edge in zip((left, right), ends + _LINE_INCHES * outward, strict=True):
        if len(side):
            name_in_column(ax, plain_all(names.iloc[side]), effect[side], height[side], edge)
    return ax

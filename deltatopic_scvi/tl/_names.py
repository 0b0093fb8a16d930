"""Names for topics, from their top genes and from users' gene sets."""

from collections import Counter

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import special, stats

from .._checks import require_count
from .._gene_sets import GeneSets, membership
from .._inputs import (
    Loadings,
    as_loadings,
    gene_symbols_of,
    negligible_loading,
    stored_components,
    topics_with_genes,
)
from ..stats import top_genes

_TINY = np.finfo(float).tiny
_N_TOP = 50
_ENOUGH_GENES = 15  # of the top ones, for a large set to name the topic; a marker list needs half of its own
_LEVEL = 0.05  # that any of the sets overlaps this much by chance


def suggest_names(
    loadings: Loadings,
    gene_sets: GeneSets | None = None,
    *,
    component: str | None = None,
    gene_symbols: str | None = None,
    n_genes: int = 3,
) -> dict[str, str]:
    """Suggest a name for each topic, from its top genes and from the gene sets given.

    A set names a topic if 15 of its genes, or half of them, are among the topic's 50 most raised genes, and
    chance doesn't explain that. Any other topic is named after its top genes.

    Parameters
    ----------
    loadings
        Genes x topics, or an annotated AnnData.
    gene_sets
        Marker lists or pathways, in any form that :func:`gsea` takes.
    component
        Which loadings of an AnnData to use; by default the first.
    gene_symbols
        The column of an AnnData's `var` with the names to use, if genes are named by id.
    n_genes
        How many genes make a name.

    Returns
    -------
    A distinct name for each topic's present name. A topic with no raised gene keeps its own.

    Examples
    --------
    >>> dt.tl.suggest_names(adata, {"Beta": ["Ins1", "Ins2"], "Alpha": ["Gcg", "Arx"]})
    """
    require_count("n_genes", n_genes)
    if isinstance(loadings, AnnData):
        table = as_loadings(loadings, component or stored_components(loadings)[0])
        table = as_loadings(table.rename(gene_symbols_of(loadings, gene_symbols)))
    elif gene_symbols is not None:
        raise TypeError(
            "`gene_symbols` needs an AnnData. Rename a table's genes with `loadings.rename(symbols)`."
        )
    else:
        table = as_loadings(loadings)
    least, live = negligible_loading(table), topics_with_genes(table)
    if not least and len(live) > 1:
        # Factors such as NMF's are levels, in which abundant genes would lead every topic.
        table = special.rel_entr(table, table[live].mean(axis=1).to_numpy()[:, None] + _TINY)
    tops = {
        topic: pd.Index([gene for gene in genes.dropna() if table.at[gene, topic] > least])
        for topic, genes in top_genes(table, _N_TOP, "up").items()
    }
    by_set = {} if gene_sets is None else _best_sets(tops, table.index, gene_sets)
    uses = Counter(by_set.values())
    names: dict[str, str] = {}
    for topic, genes in tops.items():
        name = " ".join(genes[:n_genes]) or str(topic)
        if topic in by_set:
            name = by_set[topic] if uses[by_set[topic]] == 1 else f"{by_set[topic]} ({genes[0]})"
        name = name.replace("/", "-")  # h5ad takes a slash in a column's name for a folder
        names[topic] = f"{name} ({topic})" if name in names.values() else name
    return names


def _readable(name: str) -> str:
    return name.removeprefix("HALLMARK_").replace("_", " ") if name.startswith("HALLMARK_") else name


def _best_sets(tops: dict[str, pd.Index], genes: pd.Index, gene_sets: GeneSets) -> dict[str, str]:
    names, members = membership(gene_sets, genes)
    sizes, best = np.diff(members.indptr), {}
    for topic, top in tops.items():
        overlap = members @ genes.isin(top).astype(float)
        pvalues = stats.hypergeom.sf(overlap - 1, len(genes), sizes, len(top))
        fitting = (overlap >= np.clip(sizes / 2, 1, _ENOUGH_GENES)) & (pvalues * len(names) < _LEVEL)
        # One marker can't beat chance among fifty genes, but can by being the first.
        fitting |= (sizes == 1) & (members @ genes.isin(top[:1]).astype(float) == 1)
        if fitting.any():
            best[topic] = _readable(str(names[np.where(fitting, pvalues, np.inf).argmin()]))
    return best

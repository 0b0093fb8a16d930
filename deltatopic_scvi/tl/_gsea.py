"""Gene set enrichment of each topic's loadings."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import optimize, sparse, stats

from .._compiled import numba_thread_limit
from .._gene_sets import GeneSets, membership
from .._inputs import Loadings, as_loadings, gene_expression, negligible_loading, topics_with_genes
from ._matched import matched_tails, strata_of
from ._running_sum import MIN_PVALUE, N_PERMUTATIONS, Ranking, enrichment, null_scores, tail_probabilities

_MIN_SPREAD = 1 / 3
_MIN_EXCEEDANCES = 10  # with fewer permutations beyond a score, splitting is the more precise
_MIN_OTHER_TOPICS = 3  # fewer say too little about how readily a gene gets a loading


def gsea(
    loadings: Loadings,
    gene_sets: GeneSets,
    *,
    component: str | None = None,
    expression: pd.Series | None = None,
    min_size: int = 15,
    max_size: int = 500,
    seed: int = 0,
) -> pd.DataFrame:
    """Test which gene sets gather at either end of each topic's loadings (preranked GSEA).

    Tied genes are passed in one step, so their order never matters. In a sparse topic, the loadings near
    zero are one such tie and keep a small weight, so that one strong gene doesn't score like twenty.
    A dense ranking gets the usual weighted score.

    Abundant genes get loadings more readily than rare ones. So a set must stand out both against random sets
    and against random sets of genes with its own expression, and the larger of the two p-values is given.

    Parameters
    ----------
    loadings
        Genes x topics, one ranking as a Series, or an annotated AnnData. Its genes are the background.
    gene_sets
        A GMT file, MSigDB's or Spectra's JSON, a dict of gene lists, or a table with `source` and `target` (or
        `geneset` and `genesymbol`). Letter case and Ensembl versions are ignored, with a warning, if that matches over
        a tenth more genes. Where the loadings repeat a name, each topic keeps its strongest value.
    component
        Which loadings of an AnnData to use, such as `"delta"`.
    expression
        Each gene's mean expression, by name. Loadings from this package's models bring their own. Without any,
        genes are matched by the size of their loadings in the other topics, if there are at least three.
    min_size, max_size
        Only sets with this many genes among the loadings are tested.
    seed
        Seeds the random sets behind the p-values.

    Returns
    -------
    One row per topic and set, each topic's best first: `topic`, `gene_set`, `size`, `es` (positive at the
    high end), `nes`, `pvalue` (down to 1e-50), `qvalue` (FDR over the whole table) and `leading_edge`.
    An empty topic isn't tested: its scores are 0, and its p- and q-values 1.

    Examples
    --------
    >>> result = dt.tl.gsea(model.get_loadings(), "h.all.v7.0.symbols.gmt")
    >>> result.query("qvalue < 0.05")
    """
    table = as_loadings(loadings, component).sort_index()
    names, members = membership(gene_sets, table.index)
    sizes = np.diff(members.indptr)
    tested = np.flatnonzero((sizes >= max(min_size, 1)) & (sizes <= min(max_size, len(table) - 1)))
    if not len(tested):
        raise ValueError(
            f"No gene set has {min_size} to {max_size} of the loadings' {len(table)} genes; they have "
            f"{sizes.min()} to {sizes.max()}. Check the gene names, or change `min_size` or `max_size`."
        )

    members, live, negligible = members[tested], topics_with_genes(table), negligible_loading(table)
    levels = gene_expression(loadings, table, expression)
    # The root keeps one large loading from outweighing a gene's many small ones.
    readiness = np.sqrt(table[live].abs())

    def test(topic: str) -> pd.DataFrame:
        values = table[topic] * (topic in live)
        result = _test_topic(values, members, np.random.default_rng(seed))
        level = levels
        if level is None and topic in live and len(live) > _MIN_OTHER_TOPICS:
            level = readiness.drop(columns=topic).sum(axis=1).to_numpy()
        if level is not None:
            matched = _matched_pvalues(values.to_numpy(), negligible, members, result["es"].to_numpy(), level)
            result["pvalue"] = np.maximum(result["pvalue"], matched)
        result.insert(0, "gene_set", names[tested])
        result.insert(0, "topic", topic)
        return result.iloc[np.lexsort((-result["nes"].abs(), result["pvalue"]))]

    with ThreadPoolExecutor(numba_thread_limit()) as pool:
        result = pd.concat(pool.map(test, table.columns), ignore_index=True)
    result.insert(result.shape[1] - 1, "qvalue", 1.0)
    is_live = result["topic"].isin(live)
    result.loc[is_live, "qvalue"] = stats.false_discovery_control(result.loc[is_live, "pvalue"])
    return result


def gene_set_sizes(gene_sets: GeneSets, genes: Iterable[str]) -> pd.Series:
    """Count how many genes of each set the data has, to check a file before any fit.

    Parameters
    ----------
    gene_sets
        The sets, in any form that :func:`gsea` takes.
    genes
        The data's genes, such as `adata.var_names`.

    Returns
    -------
    One count per set.
    """
    names, members = membership(gene_sets, pd.Index(list(genes)).astype(str).unique())
    return pd.Series(np.diff(members.indptr), names, name="size")


def _matched_pvalues(
    values: np.ndarray, negligible: float, members: sparse.csr_array, scores: np.ndarray, level: np.ndarray
) -> np.ndarray:
    """Two-sided, for the weight that each set has at the end where its enrichment score lies."""
    pvalues, strata = np.ones(len(scores)), strata_of(level)
    if not strata.any():  # a small panel is one stratum, whose matched sets are the plain random ones
        return np.zeros(len(scores))
    for sign in (1, -1):
        rows = np.flatnonzero(sign * scores > 0)
        weights = np.sqrt(np.maximum(sign * values - negligible, 0))
        pvalues[rows] = np.minimum(2 * matched_tails(weights, members[rows], strata), 1)
    return pvalues


def _floor(weights: np.ndarray) -> float:
    """The least floor under the weights that spreads them over, in effect, a third of the genes."""

    def excess_spread(floor: float) -> float:
        raised = np.maximum(weights, floor)
        return raised.mean() ** 2 / (raised**2).mean() - _MIN_SPREAD

    return 0.0 if excess_spread(0) >= 0 else optimize.brentq(excess_spread, 0, 1)


def _rank(values: np.ndarray) -> tuple[Ranking, np.ndarray]:
    """The ranking, and which of the values it lists, in its order."""
    if not values.any():
        return Ranking(np.empty(0), np.empty(0), np.empty(0), len(values), 0.0), np.empty(0, int)
    values = values / np.abs(values).max()
    floor = _floor(np.abs(values))
    from_top, from_bottom = (stats.rankdata(sign * values, "max").astype(float) for sign in (-1, 1))
    order = np.argsort(-values, kind="stable")
    if floor:
        order = order[np.abs(values[order]) > floor / 4]
        # Merely lacking genes at one end is no enrichment at the other.
        from_top[values < 0] = from_bottom[values > 0] = np.inf
    weight = np.maximum(np.abs(values[order]), floor)
    return Ranking(weight, from_top[order], from_bottom[order], len(values), floor), order


def _test_topic(values: pd.Series, members: sparse.csr_array, rng: np.random.Generator) -> pd.DataFrame:
    ranking, order = _rank(values.to_numpy())
    genes, sizes = values.index.to_numpy()[order], np.diff(members.indptr).astype(np.int64)
    listed = members[:, order].sorted_indices()
    scores, leading_edges = np.zeros(len(sizes)), []
    for row, positions in enumerate(np.split(listed.indices.astype(np.int64), listed.indptr[1:-1])):
        scores[row], peak = enrichment(ranking, positions, sizes[row])
        edge = positions[: peak + 1] if scores[row] > 0 else positions[peak:][::-1]
        leading_edges.append(";".join(genes[edge]) if scores[row] else "")

    normalised, pvalues = np.zeros(len(sizes)), np.ones(len(sizes))
    distinct, size_row = np.unique(sizes, return_inverse=True)
    null = null_scores(ranking, distinct, rng)
    for sign in (1.0, -1.0):
        rows = np.flatnonzero(sign * scores > 0)
        own, same_side, at = sign * scores[rows], sign * null > 0, size_row[rows]
        n_same = same_side.sum(axis=1)
        typical = (np.abs(null) * same_side).sum(axis=1) / np.maximum(n_same, 1)
        normalised[rows] = scores[rows] / np.where(n_same[at] > 0, typical[at], own)

        beyond = ((sign * null)[at] >= own[:, None] - 1e-12).sum(axis=1)
        tails, rare = (beyond + 1) / (N_PERMUTATIONS + 1), beyond < _MIN_EXCEEDANCES
        tails[rare] = _small_tails(ranking, sizes[rows][rare], sign, own[rare], rng)
        # As in fgsea, a p-value is conditional on the sign. Scores of zero count half for each.
        side = (n_same + (null == 0).sum(axis=1) / 2 + 1) / (N_PERMUTATIONS + 1)
        pvalues[rows] = np.clip(tails / side[at], MIN_PVALUE, 1)
    return pd.DataFrame(
        {"size": sizes, "es": scores, "nes": normalised, "pvalue": pvalues, "leading_edge": leading_edges}
    )


def _small_tails(
    ranking: Ranking, sizes: np.ndarray, sign: float, scores: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Each set's tail probability by splitting, which large sets of like size share.

    Splitting costs the square of the size, and once a set holds many listed genes its log tail is close
    to linear in the size. So only some sizes are run, and those between are interpolated.
    """
    distinct = np.unique(sizes)
    anchors = list(distinct[:1])
    for size, following in pairwise([*distinct[1:], np.inf]):
        if size * len(ranking.weight) < 30 * ranking.n_genes or following > 1.25 * anchors[-1]:
            anchors.append(size)
    log_tails = np.zeros(len(sizes))
    for anchor, is_anchor in zip(anchors, np.eye(len(anchors)), strict=True):
        share = np.interp(sizes, anchors, is_anchor)
        rows = np.flatnonzero(share)
        rows = rows[np.argsort(scores[rows])]
        tails = tail_probabilities(ranking, anchor, sign, scores[rows], rng)
        log_tails[rows] += share[rows] * np.log(np.maximum(tails, MIN_PVALUE / 100))
    return np.exp(log_tails)

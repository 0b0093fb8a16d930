"""Gene set enrichment of each topic's loadings."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numba
import numpy as np
import pandas as pd
from scipy import optimize, sparse, stats

from .._inputs import Loadings, as_loadings
from ._gene_sets import GeneSets, membership
from ._running_sum import MIN_PVALUE, N_PERMUTATIONS, Ranking, enrichment, null_scores, tail_probabilities

_MIN_SPREAD = 1 / 3
_MIN_EXCEEDANCES = 10  # with fewer permutations beyond a score, splitting is the more precise


def gsea(
    loadings: Loadings,
    gene_sets: GeneSets,
    *,
    component: str | None = None,
    min_size: int = 15,
    max_size: int = 500,
    seed: int = 0,
) -> pd.DataFrame:
    """Test which gene sets gather at either end of each topic's loadings (preranked GSEA).

    Tied genes are passed in one step, so their order never matters. In a sparse topic, the loadings near
    zero are one such tie and keep a small weight, so that one strong gene doesn't score like twenty.
    A dense ranking gets the usual weighted score.

    Parameters
    ----------
    loadings
        Genes x topics, one ranking as a Series, or an annotated AnnData. Its genes are the background.
    gene_sets
        The path of a GMT file, a dict of gene lists, or a table with `source` and `target` columns.
    component
        Which loadings of an AnnData to use, such as `"delta"`.
    min_size, max_size
        Only sets with this many genes among the loadings are tested.
    seed
        Seeds the random sets behind the p-values.

    Returns
    -------
    One row a topic and set, each topic's best first: `topic`, `gene_set`, `size`, `es` (positive at the
    high end), `nes`, `pvalue` (down to 1e-50), `qvalue` (FDR over the whole table) and `leading_edge`.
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

    def test(topic: str) -> pd.DataFrame:
        result = _test_topic(table[topic], members[tested], np.random.default_rng(seed))
        result.insert(0, "gene_set", names[tested])
        result.insert(0, "topic", topic)
        return result.iloc[np.lexsort((-result["nes"].abs(), result["pvalue"]))]

    with ThreadPoolExecutor(numba.get_num_threads()) as pool:
        result = pd.concat(pool.map(test, table.columns), ignore_index=True)
    result.insert(result.shape[1] - 1, "qvalue", stats.false_discovery_control(result["pvalue"]))
    return result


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

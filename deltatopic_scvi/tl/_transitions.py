"""Which topic becomes which."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from .._checks import require_annotated, require_count
from .._genes import is_gene
from .._inputs import as_proportions, has_counts, used_topics
from .._keys import SPLICED, TOPICS, UNSPLICED
from .._pooling import members
from ..stats import CELLS_FOR_STATES, Flow, Levels, find_states, fit_flow, pool_states, zscores

_LEAST_FLOW = 0.003
"""Of the smaller topic's cells, per mRNA lifetime. Differences in splicing alone can feign a slower flow."""

_LEAST_MIXING = 0.03
"""Of the smaller topic, how much must lie in cells of the other. No flow is seen without cells on the way."""


def topic_transitions(
    adata: AnnData,
    *,
    spliced_layer: str | None = SPLICED,
    unspliced_layer: str = UNSPLICED,
    n_genes: int = 10,
) -> pd.DataFrame:
    """Test which topic's cells are turning into which other's, and name the genes that show it.

    Unspliced RNA runs ahead of spliced RNA, so every gene has a say on the way that cells move. Genes are the
    replicates: a flow counts if they agree on it. Programs that come on top of a cell's type, such as the cell
    cycle, have no flow. Large data sets are sampled.

    Parameters
    ----------
    adata
        Annotated by any topic model, with raw spliced and unspliced counts.
    spliced_layer, unspliced_layer
        The layers with the counts. `spliced_layer=None` takes `adata.X`.
    n_genes
        How many rising and how many falling genes to list for each pair.

    Returns
    -------
    One row per pair of topics, the surest first. `flow` is the net share of all cells that passes from `source`
    to `target` in a typical mRNA's lifetime, and `se` its standard error. `qvalue` is the lowest false discovery
    rate at which the flow counts. `rising` and `falling` list the genes that add most to it, separated by `;`.
    Topics that no cells lie between have a flow of 0 and a q-value of 1.

    Examples
    --------
    >>> model.annotate(adata)
    >>> transitions = dt.tl.topic_transitions(adata)
    >>> transitions.query("qvalue <= 0.05")
    >>> dt.pl.topic_transitions(transitions)
    """
    from ..data import Cells  # torch and scvi take seconds to import, which the other tools need not pay

    require_annotated(adata)
    require_count("n_genes", n_genes)
    if spliced_layer == unspliced_layer:
        raise ValueError(
            f"`spliced_layer` and `unspliced_layer` are both {spliced_layer!r}. Name two layers."
        )
    theta, cells = (
        as_proportions(adata, keep_empty=True),
        Cells.of_layers(adata, (spliced_layer, unspliced_layer)),
    )
    rows = cells.sample(np.flatnonzero(has_counts(adata)), CELLS_FOR_STATES, np.random.default_rng(0))
    sample = cells.read(rows)
    whole = np.flatnonzero(np.minimum(*(counts.totals.numpy() for counts in sample.counts.values())))
    if not whole.size:
        raise ValueError("No cell has both spliced and unspliced counts. Check the two layers.")
    theta, sample = theta.iloc[rows[whole]], sample.take(whole)
    codes = find_states(theta.to_numpy())[1]
    spliced, unspliced = (pool_states(counts.to_scipy(), codes) for counts in sample.counts.values())
    sizes = np.bincount(codes)

    is_type = theta.columns.isin(used_topics(theta))
    is_type &= ~theta.columns.isin(list(adata.uns.get(TOPICS, {}).get("programs", ())))
    types = members(codes, len(sizes)).T @ theta.to_numpy() * is_type
    types /= types.sum(1, keepdims=True).clip(1e-30)
    shares, topics = sizes / sizes.sum(), theta.columns.to_numpy(object)
    first, second = np.triu_indices(len(topics), 1)
    table = pd.DataFrame(
        {"source": topics[first], "target": topics[second], "flow": 0.0, "qvalue": 1.0, "se": 0.0}
        | {"rising": "", "falling": ""}
    )
    smaller = np.minimum((shares @ types)[first], (shares @ types)[second])
    pairs = np.flatnonzero(((types.T * shares) @ types)[first, second] > _LEAST_MIXING * smaller)
    if not len(pairs) or (flow := fit_flow(spliced, unspliced, sizes)) is None:
        return table

    first, second = first[pairs], second[pairs]
    terms, *evidence = _fluxes(flow, types, shares, first, second)
    signs = np.where(terms.sum(1) < 0, -1, 1)[:, None]
    terms = signs * terms
    weaker = np.minimum(*(zscores(signs * part, _LEAST_FLOW * smaller[pairs]) for part in evidence))
    backward = pairs[signs[:, 0] < 0]
    table.loc[backward, ["source", "target"]] = table.loc[backward, ["target", "source"]].to_numpy()
    table.loc[pairs, "flow"], table.loc[pairs, "se"] = terms.sum(1), np.linalg.norm(evidence[0], axis=1)
    # Twice the tail, since the data picked the direction.
    table.loc[pairs, "qvalue"] = stats.false_discovery_control((2 * stats.norm.sf(weaker)).clip(max=1))
    names = adata.var_names[is_gene(adata.var)][flow.genes].astype(str)
    between, velocities = (types[:, first] * types[:, second]).T * shares, _velocities(flow, spliced)
    # A gene that peaks on the way adds to the flow, but is neither rising nor falling.
    changes = between @ velocities / (between @ np.abs(velocities)).clip(1e-30)
    for column, sign in (("rising", 1), ("falling", -1)):
        table.loc[pairs, column] = [_top(names, row, n_genes) for row in terms * (sign * changes > 0.5)]
    return table.sort_values(["qvalue", "flow"], ascending=[True, False], ignore_index=True)


def _fluxes(
    flow: Flow, types: np.ndarray, shares: np.ndarray, first: np.ndarray, second: np.ndarray
) -> list[np.ndarray]:
    """Pairs x genes, for the estimate and both tests: each gene's term of the flow from `first` to `second`.

    That from i to j is θᵢ dθⱼ/dt − θⱼ dθᵢ/dt, whose sum over i is the growth of j.
    """
    slopes, held = flow.geometry.slopes @ types, (types * shares[:, None])[:, None]
    fluxes = held[..., first] * slopes[..., second] - held[..., second] * slopes[..., first]
    return [np.tensordot(fluxes, terms, ((0, 1), (0, 1))) for terms in (flow.terms, *flow.evidence)]


def _velocities(flow: Flow, spliced: Levels) -> np.ndarray:
    """States x the flow's genes."""
    return np.einsum("md,mdj->mj", flow.terms.sum(2), flow.geometry.slopes) @ spliced.mean[:, flow.genes]


def _top(names: pd.Index, scores: np.ndarray, n_genes: int) -> str:
    best = np.argsort(-scores, kind="stable")[:n_genes]
    return ";".join(names[best[scores[best] > 0]])

"""`differential_expression`: scvi's test, on draws from a topic model's posterior."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from numpy.typing import ArrayLike, NDArray
from scipy import stats
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager
from scvi.data.fields import LayerField
from scvi.model.base import DifferentialComputation
from scvi.utils import track

from .._checks import require_choice, require_count, require_positive
from .._inputs import as_groups
from ..calls import q_values
from ..data import Cells, Rows, Tensors
from ..tl._intervals import outside_interval
from ._group_counts import GroupCounts
from ._predictive import perturb, spreads

if TYPE_CHECKING:
    from ._topic_model import TopicModel

Batches = list[int | None] | None

_REST = "Rest"


def differential_expression(
    self: "TopicModel",
    adata: AnnData | None = None,
    groupby: str | None = None,
    group1: Any = None,
    group2: Any = None,
    idx1: ArrayLike | str | None = None,
    idx2: ArrayLike | str | None = None,
    mode: Literal["vanilla", "change"] = "vanilla",
    delta: float | None = 0.25,
    batch_size: int | None = None,
    all_stats: bool = True,
    batch_correction: bool = False,
    batchid1: Sequence[str] | None = None,
    batchid2: Sequence[str] | None = None,
    fdr_target: float = 0.05,
    silent: bool = False,
    *,
    layer: str | None = None,
    n_samples_overall: int = 5000,
    seed: int = 0,
    **kwargs: Any,
) -> pd.DataFrame:
    """Compare the expected gene frequencies of two groups of cells, as `SCVI.differential_expression` does.

    Parameters
    ----------
    groupby, group1, group2
        A column of `obs`; its groups to test, by default all; and the reference group, by default the rest.
    idx1, idx2
        Instead of groups: positions, masks, lists of names, or queries for `obs.query`.
    mode, delta, fdr_target
        `"vanilla"` gives the probability that a gene is higher in group 1. `"change"` gives the probability
        that its log2 fold change exceeds `delta`, the fold change itself, and calls at this error rate.
        A call also needs enough counts in the two groups to rule out chance.
    all_stats
        Whether to add summaries of the layer's raw counts.
    batch_correction, batchid1, batchid2
        Whether to show both groups as measured in the same batches, by default all, or in these.
    silent
        Whether to hide the progress bar.
    layer
        DeltaTopic's `"spliced"`, the default, or `"unspliced"`.
    n_samples_overall, seed
        The number of draws from each group, and their seed.
    **kwargs
        For `scvi.model.base.DifferentialComputation.get_bayes_factors`.

    Returns
    -------
    One row a gene and comparison, with scvi's columns.
    """
    if kwargs.pop("weights", None) not in (None, "uniform") or kwargs.pop("filter_outlier_cells", False):
        raise NotImplementedError(
            "Importance `weights` and `filter_outlier_cells` don't apply to topic models. Leave them out."
        )
    require_choice("mode", mode, ("vanilla", "change"))
    require_positive("fdr_target", fdr_target, at_most=1)
    require_count("n_samples_overall", n_samples_overall)
    self._require_trained()
    adata, name = self._data(adata), self._layer(layer)
    cells, rng = self._cells(adata), np.random.default_rng(seed)
    groups, comparisons = _comparisons(adata, cells, groupby, group1, group2, idx1, idx2)
    batches = _batch_codes(self, batch_correction, batchid1, batchid2)
    raw = GroupCounts(cells, name, groups, batch_size)
    drawn = [
        [rng.choice(np.flatnonzero(groups.isin(side)), n_samples_overall) for side in sides]
        for sides in comparisons.values()
    ]
    posterior = _Posterior(self, adata, name, np.unique(drawn), cells.batch, batch_size, seed)
    measured = cells.read(cells.rows([0]))["measured"].numpy() > 0

    results = []
    for number, ((first, second), sides) in enumerate(
        track(list(comparisons.items()), description="DE...", disable=silent)
    ):
        means = [raw.means(side) for side in sides]
        mean_counts = np.stack([side["raw_mean"] for side in means])
        columns = posterior.test(drawn[number], mean_counts, batches, mode=mode, delta=delta, **kwargs)
        if all_stats:
            columns |= {f"{name}{i}": side[name] for name in means[0] for i, side in enumerate(means, 1)}
        result = pd.DataFrame(columns, self.genes)[measured]
        if mode == "change":
            qvalues = q_values(result["proba_de"].to_numpy())
            if not any(callable(kwargs.get(name)) for name in ("change_fn", "m1_domain_fn")):
                variance = raw.log2_variance(sides[0]) + raw.log2_variance(sides[1])
                qvalues = np.maximum(qvalues, _beyond_chance(result, np.sqrt(variance[measured])))
            result[f"is_de_fdr_{fdr_target}"] = qvalues <= fdr_target
        if idx1 is None:
            result = result.assign(comparison=f"{first} vs {second}", group1=first, group2=second)
        results.append(result.sort_values("bayes_factor", ascending=False, kind="stable"))
    return pd.concat(results)


def _beyond_chance(result: pd.DataFrame, sd: NDArray[np.float64]) -> NDArray[np.float64]:
    """Q-values for fold changes beyond `delta`, given how far the groups' counts could stray.

    scvi's probabilities take the loadings for known, and those of a rare gene are mostly noise.
    """
    pvalues = outside_interval(result["lfc_mean"].to_numpy(), sd, result["delta"].to_numpy())
    return stats.false_discovery_control(pvalues)


def _comparisons(
    adata: AnnData, cells: Cells, groupby: str | None, group1: Any, group2: Any, idx1: Any, idx2: Any
) -> tuple[pd.Categorical, dict[tuple[Any, Any], tuple[list[Any], list[Any]]]]:
    """Each cell's group, and for each comparison its two sides' names and the groups that make them up."""
    if (groupby is None) == (idx1 is None) or (idx1 is None and idx2 is not None):
        raise ValueError("Give either `groupby`, a column of `obs`, or the cells `idx1` and perhaps `idx2`.")
    if groupby is not None:
        groups = as_groups(groupby, adata, adata.obs_names)
    else:
        codes = np.zeros(len(cells), int)
        for code, index in enumerate([idx1] if idx2 is None else [idx1, idx2], 1):
            rows = cells.rows(adata.obs.eval(index) if isinstance(index, str) else index)
            if codes[rows].any():
                raise ValueError("`idx1` and `idx2` share cells. Put each cell in one of them.")
            codes[rows] = code
        groups, group1, group2 = pd.Categorical(codes), 1, None if idx2 is None else 2
    names = groups.categories.tolist()
    if group2 is not None:
        require_choice("group2", group2, names)
    if group1 is None:
        group1 = [name for name in names if name != group2]
    comparisons = {}
    for first in group1 if pd.api.types.is_list_like(group1) else [group1]:
        require_choice("group1", first, names)
        if others := [name for name in (names if group2 is None else [group2]) if name != first]:
            comparisons[first, _REST if group2 is None else group2] = ([first], others)
    if not comparisons:
        raise ValueError("There is only one group of cells. Give two different ones to compare.")
    return groups, comparisons


def _batch_codes(model: "TopicModel", correct: bool, *chosen: Sequence[str] | None) -> list[Batches]:
    """For each side, the batches in which to show its cells, or None for their own."""
    if not correct:
        if any(batches is not None for batches in chosen):
            raise ValueError("`batchid1` and `batchid2` apply only with `batch_correction=True`.")
        return [None, None]
    everything = model._categories(REGISTRY_KEYS.BATCH_KEY)
    return [[model._batch_code(name) for name in (everything if ids is None else ids)] for ids in chosen]


class _Posterior:
    """The topics of the cells that were drawn, inferred once for all comparisons."""

    def __init__(
        self,
        model: "TopicModel",
        adata: AnnData,
        layer: str,
        rows: Rows,
        batch: Rows,
        batch_size: int | None,
        seed: int,
    ) -> None:
        self._module, self._weights, self._layer = model.module, model._weights(), layer
        self._rows, self._batch, self._generator = rows, batch, torch.Generator().manual_seed(seed)

        def infer(cells: Tensors) -> torch.Tensor:
            theta = model.module.proportions(cells, self._weights, refine=True)
            return torch.stack([theta, spreads(model.module, cells)], 1)

        self._inferred = torch.from_numpy(model._per_cell(infer, adata, rows, batch_size)[0])

    def test(
        self, drawn: list[Rows], mean_counts: NDArray, batches: list[Batches], **kwargs: Any
    ) -> dict[str, Any]:
        """Scvi's statistics for two sets of cells.

        It reads the data only for each side's mean counts, so it gets those as two rows: that way any layer
        works, in any gene order and from disk.
        """

        def frequencies(
            _: AnnData, indices: Rows, transform_batch: int | None, n_samples_overall: int
        ) -> Any:
            order = torch.randperm(len(drawn[0]), generator=self._generator)
            rows = drawn[indices[0]][order[:n_samples_overall].numpy()]
            batch = self._batch[rows] if transform_batch is None else np.full_like(rows, transform_batch)
            theta, spread = self._inferred[np.searchsorted(self._rows, rows)].unbind(1)
            theta = perturb(theta, spread, self._generator).to(self._module.device)
            codes = torch.from_numpy(batch).to(theta.device)
            return self._module.frequencies(self._layer, theta, codes, self._weights).cpu().numpy()

        manager = AnnDataManager([LayerField(REGISTRY_KEYS.X_KEY, None, is_count_data=False)])
        manager.register_fields(AnnData(mean_counts))
        return DifferentialComputation(frequencies, None, manager).get_bayes_factors(
            np.array([0]),
            np.array([1]),
            batchid1=batches[0],
            batchid2=batches[1],
            use_observed_batches=batches[0] is None,
            n_samples_overall=len(drawn[0]),
            **kwargs,
        )

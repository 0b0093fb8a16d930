"""`differential_expression`: scvi's test, on draws from a topic model's posterior."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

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

from .._checks import require_choice, require_column, require_count, require_positive
from .._inputs import as_groups
from ..data import Cells, Data, Minibatch, Registration, Rows
from ..stats import outside_interval, q_values
from ._group_counts import GroupCounts
from ._model import Model
from ._predictive import in_batch

Batches = list[int | None] | None

_REST = "Rest"
_OWN_FUNCTIONS = ("change_fn", "m1_domain_fn")
_RARE_COUNT, _RARE_QUANTILE, _LEAST_PSEUDOCOUNT = 0.01, 0.9, 1e-10  # scvi's
_VALUES_AT_ONCE = 2**22
"""Of draws x genes. scvi's test holds about eight arrays of that size."""


@torch.no_grad()
def differential_expression(
    self: Model,
    adata: Data | None = None,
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
    modality: str | None = None,
    n_samples_overall: int = 5000,
    seed: int = 0,
    **kwargs: Any,
) -> pd.DataFrame:
    """Compare the expected gene frequencies of two groups of cells, as `SCVI.differential_expression` does.

    Parameters
    ----------
    adata, batch_size
        As in `get_latent_representation`.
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
    layer, modality
        Which counts: DeltaTopic's `"spliced"`, the default, or `"unspliced"`; and a modality of the MuData.
    n_samples_overall, seed
        The number of draws from each group, and their seed.
    **kwargs
        For `scvi.model.base.DifferentialComputation.get_bayes_factors`.

    Returns
    -------
    One row per gene and comparison, with scvi's columns.
    """
    if kwargs.pop("weights", None) not in (None, "uniform") or kwargs.pop("filter_outlier_cells", False):
        raise NotImplementedError(
            "Importance `weights` and `filter_outlier_cells` don't apply to topic models. Leave them out."
        )
    require_choice("mode", mode, ("vanilla", "change"))
    require_positive("fdr_target", fdr_target, at_most=1)
    require_count("n_samples_overall", n_samples_overall)
    known, adata = self.registration, self.data(adata)
    name, cells, rng = known.layer(layer, modality), self.read(adata), np.random.default_rng(seed)
    groups, comparisons = _comparisons(adata, cells, groupby, group1, group2, idx1, idx2)
    batches = _batch_codes(known, batch_correction, batchid1, batchid2)
    raw = GroupCounts(cells, name, groups, batch_size)
    drawn = [
        [rng.choice(raw.rows(side), n_samples_overall) for side in sides] for sides in comparisons.values()
    ]
    posterior = _Posterior(self, adata, cells, name, np.unique(drawn), batch_size, rng)
    measured = cells.layers[name].measured.numpy() > 0

    results = []
    for number, ((first, second), sides) in enumerate(
        track(list(comparisons.items()), description="DE...", disable=silent)
    ):
        means = [raw.means(side) for side in sides]
        mean_counts = np.stack([side["raw_mean"] for side in means])
        columns = posterior.test(drawn[number], mean_counts, batches, mode=mode, delta=delta, **kwargs)
        if all_stats:
            columns |= {f"{name}{i}": side[name] for name in means[0] for i, side in enumerate(means, 1)}
        result = pd.DataFrame(columns, known.features(modality).index)[measured]
        if mode == "change":
            qvalues = q_values(result["proba_de"].to_numpy())
            if not any(callable(kwargs.get(name)) for name in _OWN_FUNCTIONS):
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
    adata: Data, cells: Cells, groupby: str | None, group1: Any, group2: Any, idx1: Any, idx2: Any
) -> tuple[pd.Categorical, dict[tuple[Any, Any], tuple[list[Any], list[Any]]]]:
    """Each cell's group, and for each comparison its two sides' names and the groups that make them up."""
    if (groupby is None) == (idx1 is None) or (idx1 is None and idx2 is not None):
        raise ValueError("Give either `groupby`, a column of `obs`, or the cells `idx1` and perhaps `idx2`.")
    if groupby is not None:
        groups = as_groups(
            require_column(adata.obs, groupby, "obs") if isinstance(groupby, str) else groupby,
            adata,
            adata.obs_names,
        )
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


def _batch_codes(known: Registration, correct: bool, *chosen: Sequence[str] | None) -> list[Batches]:
    """For each side, the batches in which to show its cells, or None for their own."""
    if not correct:
        if any(batches is not None for batches in chosen):
            raise ValueError("`batchid1` and `batchid2` apply only with `batch_correction=True`.")
        return [None, None]
    everything = known.categories(known.batch)
    return [[known.batch_code(name) for name in (everything if ids is None else ids)] for ids in chosen]


class _Posterior:
    """The topics of the cells that were drawn, inferred once for all comparisons."""

    def __init__(
        self,
        model: Model,
        adata: Data,
        cells: Cells,
        layer: str,
        rows: Rows,
        batch_size: int | None,
        rng: np.random.Generator,
    ) -> None:
        self._module, self._weights, self._layer = model.module, model.module.weights()[0], layer
        self._cells, self._rows, self._rng = cells, rows, rng

        def infer(chunk: Minibatch) -> torch.Tensor:
            return torch.stack(model.module.best_logits(chunk, self._weights), 1)

        self._logits = torch.from_numpy(model.map_cells(infer, adata, rows, batch_size)[0])

    def _draw(self, rows: Rows, batch: int | None, parts: list[slice]) -> Callable[[slice], NDArray]:
        """Draw the cells' topics once, and return what gives their frequencies for a part of the genes."""
        module, decoder = self._module, self._module.decoder_of(self._layer)
        cells = in_batch(self._cells.read(rows, counts=False), batch).to(module.device)
        mean, sd = self._logits[np.searchsorted(self._rows, rows)].to(module.device).unbind(1)
        rates = partial(
            decoder.rates,
            self._layer,
            cells,
            module.draw_mixtures(mean, sd, self._rng),
            self._weights,
        )
        totals = sum(rates(part).sum(1, keepdim=True) for part in parts)
        return lambda part: rates(part).div_(totals).cpu().numpy()

    def test(
        self, drawn: list[Rows], mean_counts: NDArray, batches: list[Batches], **kwargs: Any
    ) -> dict[str, Any]:
        """Scvi's statistics for two sets of cells, a part of the genes at a time."""
        n_draws, n_genes = len(drawn[0]), mean_counts.shape[1]
        # These make a gene's result depend on all the others.
        together = kwargs["delta"] is None or any(callable(kwargs.get(name)) for name in _OWN_FUNCTIONS)
        step = n_genes if together else max(_VALUES_AT_ONCE // n_draws, 1)
        parts = [slice(first, first + step) for first in range(0, n_genes, step)]
        draws = [
            {
                batch: self._draw(
                    self._rng.permutation(rows)[: max(n_draws // len(codes or [0]), 2)], batch, parts
                )
                for batch in codes or [None]
            }
            for rows, codes in zip(drawn, batches, strict=True)
        ]
        if kwargs["mode"] == "change" and kwargs.get("pseudocounts") is None and len(parts) > 1:
            rare = mean_counts < kwargs.get("threshold_counts", _RARE_COUNT)
            kwargs["pseudocounts"] = _pseudocount([list(side.values()) for side in draws], parts, rare)

        def test_part(part: slice) -> pd.DataFrame:
            # scvi reads the data only for each side's mean counts, so it gets those as two rows: that way any
            # layer works, in any gene order and from disk.
            manager = AnnDataManager([LayerField(REGISTRY_KEYS.X_KEY, None, is_count_data=False)])
            manager.register_fields(AnnData(mean_counts[:, part].copy()))
            computation = DifferentialComputation(
                lambda _, indices, transform_batch, **__: draws[indices[0]][transform_batch](part),
                None,
                manager,
            )
            options = {"use_observed_batches": batches[0] is None, "n_samples_overall": n_draws, **kwargs}
            return pd.DataFrame(
                computation.get_bayes_factors(
                    np.array([0]), np.array([1]), batchid1=batches[0], batchid2=batches[1], **options
                )
            )

        return {name: column.to_numpy() for name, column in pd.concat(map(test_part, parts)).items()}


def _pseudocount(
    sides: list[list[Callable[[slice], NDArray]]], parts: list[slice], rare: NDArray[np.bool_]
) -> float:
    """What scvi would choose if it saw all genes at once: it follows the highest draws of the rare genes."""
    levels = [_LEAST_PSEUDOCOUNT]
    for draws, is_rare in zip(sides, rare, strict=True):
        if is_rare.any():
            highest = np.concatenate([np.max([draw(part).max(0) for draw in draws], 0) for part in parts])
            levels.append(np.quantile(highest[is_rare], _RARE_QUANTILE) / len(highest))
    return max(levels)

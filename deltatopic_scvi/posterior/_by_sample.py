"""Gene calls with samples as the replicates: which of the pooled effects would hold in another donor.

Each sample gives its own estimate of each effect. An effect is then one sample's, or scatters around zero from sample
to sample, or is shared, and how common each kind is comes from the genes themselves.
"""

from typing import NamedTuple

import numpy as np
import torch

from ..data import Cells, Rows
from ..module import TopicModule
from ..nn import SparseDecoder
from ..start import reach
from ._evidence import layer_evidence
from ._panel_levels import sample_levels
from ._pools import cross_fit
from ._results import GeneCalls

_MOST_CELLS, _ENOUGH_CELLS = 65_536, 256
"""In all, and the least that a sample is cut down to."""
_LEAST_CELLS, _LEAST_TOPIC_CELLS = 10, 3
"""For a sample to count at all, and for it to speak for a topic."""
_HOLDS = 0.5
"""A topic's cells have at least this share of the weight that it reaches."""
_LEAST_PIP = 0.01
_ZERO_GENES = 600
_FLOOR_VARIANCE = 0.01
"""Of any estimate, for what a sample's fit gets wrong however many molecules it has."""
_CHANGED_TYPE_VOICE = 0.02
"""In a gene's baseline, the say of a type that changes the gene, against one that doesn't."""
_SIZES = (0.0, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0)
"""Standard deviations of effects that are not shared, as log fold changes."""
_SHARED_SIZES, _SHARED_WIDTH = (0.25, 0.5, 1.0, 2.0, 4.0), 0.35
"""Shared effects lie around these sizes, with a standard deviation of this share of them. Kinds centred on zero would
infer many small effects from the large ones, and take in the chance agreement of a few samples."""
_SHARED_SCATTERS = (0.0, 0.15, 0.3)
"""How much samples differ in a shared effect, as a share of its size."""
_EM_STEPS = 100
_DOUBTS = 1.0
"""Each way of not being shared is taken to have occurred this often, so that few genes can't rule it out."""
_SHOWS = 0.5
"""An effect shows in a sample whose own estimate reaches this share of it."""
_UNKNOWN = 1e4


class SampleCalls(NamedTuple):
    """Features x topics, on the CPU."""

    pip: torch.Tensor
    """The probability that a loading is on, and that the samples share it."""
    n_samples: torch.Tensor
    """In how many samples the effect shows."""
    n_samples_tested: torch.Tensor
    """How many samples have the topic."""


@torch.no_grad()
def call_by_sample(
    module: TopicModule,
    decoder: SparseDecoder,
    cells: Cells,
    samples: Rows,
    calls: dict[str, GeneCalls],
    component: str,
) -> SampleCalls:
    """Judge the pooled `calls` on one component, given each cell's sample as a code, or -1 to leave it out."""
    groups, rng, weights = [], np.random.default_rng(0), module.weights()[0]
    codes, mixtures = np.unique(samples[samples >= 0]), []
    for code in codes:
        rows = cells.sample(
            np.flatnonzero(samples == code), max(_MOST_CELLS // len(codes), _ENOUGH_CELLS), rng
        )
        parts = [
            (
                module.mixtures(chunk, weights, refine=False),
                sum(chunk.counts[layer].totals for layer in decoder.layers),
            )
            for chunk in cells.chunks(rows, module.device)
        ]
        theta, totals = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
        if (totals > 0).sum() >= _LEAST_CELLS:
            groups.append(rows[(totals > 0).numpy()])
            mixtures.append(theta[totals > 0])
    if len(groups) < 2:
        raise ValueError(
            f"Samples are the replicates, so at least two need {_LEAST_CELLS} cells with counts, and {len(groups)} of "
            f"{len(codes)} have. Name the column of donors or samples as `sample_key`."
        )
    top, own = reach(torch.cat(mixtures)), calls[component]
    has_topic = torch.stack([(theta >= _HOLDS * top).sum(0) >= _LEAST_TOPIC_CELLS for theta in mixtures], 1)
    pooled = _Pooled(decoder, calls, top, module.prior.is_program.cpu())
    genes, topics = (own.pip >= _LEAST_PIP).nonzero(as_tuple=True)
    by_sample = [
        pooled.estimate(component, genes, topics, *_levels(module, decoder, cells, rows)) for rows in groups
    ]
    estimates, variances = (torch.stack(part, 1) for part in zip(*by_sample, strict=True))
    estimates, variances = estimates * has_topic[topics], variances.where(has_topic[topics], _UNKNOWN)

    effects = (own.plain_effect / top)[genes, topics, None]
    shows = (estimates * effects.sign() >= _SHOWS * effects.abs()) & has_topic[topics]
    pip, n_samples = torch.zeros_like(own.pip), torch.zeros_like(own.pip, dtype=torch.int64)
    n_samples[genes, topics] = shows.sum(1)
    shared = share_probability(estimates, variances, n_without=pip.numel() - len(genes))
    pip[genes, topics] = own.pip[genes, topics] * shared * (shows.sum(1) >= 2)
    return SampleCalls(pip, n_samples, has_topic.sum(1).expand_as(pip))


def _levels(
    module: TopicModule, decoder: SparseDecoder, cells: Cells, rows: Rows
) -> tuple[torch.Tensor, torch.Tensor]:
    """Layers x genes x topics: each gene's level in one sample, and its variance."""
    if levels := sample_levels(module, decoder, cells, rows):
        return levels
    means, variances = torch.zeros(2, len(decoder.layers), decoder.n_features, module.n_topics)
    for pools in cross_fit(module, decoder, cells, rows).folds:
        for index, part in enumerate(pools.values()):
            if len(part.design):
                evidence, genes = layer_evidence(part, module.prior.is_program), part.genes.cpu()
                means[index, genes] = (evidence.level + evidence.slope / evidence.curvature).cpu()
                variances[index, genes] = 1 / evidence.curvature.cpu()
    return means, variances.where(variances > 0, _UNKNOWN)


class _Pooled:
    """The pooled calls, as components x genes x topics, from which a sample's levels depart."""

    def __init__(
        self, decoder: SparseDecoder, calls: dict[str, GeneCalls], top: torch.Tensor, is_program: torch.Tensor
    ) -> None:
        self._names, self._is_type = list(decoder.modality.components), ~is_program
        self._effects = torch.stack([calls[name].plain_effect / top for name in self._names])
        self._pips = torch.stack([calls[name].pip for name in self._names])
        self._design = torch.tensor(
            [[float(name in names) for name in self._names] for names in decoder.modality.design.values()]
        )

    def estimate(
        self,
        component: str,
        genes: torch.Tensor,
        topics: torch.Tensor,
        levels: torch.Tensor,
        variances: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """One sample's estimates of some loadings, and their variances."""
        departures, variances = (part[:, genes, topics].T for part in self._departures(levels, variances))
        index = self._names.index(component)
        # Where another component is on, it may differ in this sample too, and takes its part of the layers.
        freedom = self._pips[:, genes, topics].T * (torch.arange(len(self._names)) != index)
        covariance = variances.diag_embed() + (self._design * freedom[:, None]) @ self._design.T
        column = self._design[:, index]
        voices = torch.linalg.solve(covariance, column.expand_as(departures)[:, :, None])[:, :, 0]
        variance = 1 / (voices @ column)
        return self._effects[index, genes, topics] + (voices * departures).sum(1) * variance, variance

    def _departures(self, levels: torch.Tensor, variances: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From the pooled effects, against the gene's baseline in the sample's other types, and their variances."""
        residuals = levels - torch.einsum("lc,cgk->lgk", self._design, self._effects)
        off = 1 - torch.einsum("lc,cgk->lgk", self._design, self._pips).clamp_max(1)
        variances = variances + _FLOOR_VARIANCE
        voices = (off + _CHANGED_TYPE_VOICE) / variances * self._is_type
        others = (1 - torch.eye(len(self._is_type))) * self._is_type
        total = (voices @ others).clamp_min(1e-12)
        departures = residuals - (voices * residuals) @ others / total
        variances = variances + (voices.square() * variances) @ others / total.square()
        # Frequencies don't change when all of a topic's levels move together.
        best = variances.argsort(1)[:, :_ZERO_GENES]
        return departures - departures.gather(1, best).quantile(0.5, 1, True), variances


def share_probability(estimates: torch.Tensor, variances: torch.Tensor, n_without: int = 0) -> torch.Tensor:
    """For each row of effects x samples `estimates`, the probability that the samples share an effect.

    `n_without` further rows are known to have none. All rows count alike in learning how common each kind is: those
    that the pooled cells favour are those whose samples agree, if only by chance.
    """
    estimates, variances = estimates.double(), variances.double()

    def log_normal(variance: torch.Tensor, mean: float = 0.0) -> torch.Tensor:
        return -0.5 * ((estimates - mean).square() / variance + variance.log())

    def log_shared(mean: float, scatter: float) -> torch.Tensor:
        spread, prior = variances + (scatter * mean) ** 2, (_SHARED_WIDTH * mean) ** 2
        precision = (1 / spread).sum(1) + 1 / prior
        gain = ((estimates - mean) / spread).sum(1).square() / precision - (precision * prior).log()
        return log_normal(spread, mean).sum(1) + 0.5 * gain

    null, known, unshared = log_normal(variances), variances < _UNKNOWN, []
    for size in _SIZES:
        wide = log_normal(variances + size**2)
        one = (wide - null).where(known, -_UNKNOWN).logsumexp(1) - known.sum(1).clamp_min(1).log()
        unshared += [wide.sum(1), null.sum(1) + one]
    shared = [
        log_shared(size, scatter).logaddexp(log_shared(-size, scatter)) - np.log(2)
        for size in _SHARED_SIZES
        for scatter in _SHARED_SCATTERS
    ]
    likelihoods = torch.stack([*unshared, *shared], 1).softmax(1)
    given = torch.tensor([_DOUBTS + n_without] + [_DOUBTS] * (len(unshared) - 1) + [1e-3] * len(shared))
    kinds = torch.ones_like(given).double()
    for _ in range(_EM_STEPS):
        kinds = kinds * (1 / (likelihoods @ kinds) @ likelihoods) + given
    return (likelihoods[:, len(unshared) :] @ kinds[len(unshared) :] / (likelihoods @ kinds)).float()

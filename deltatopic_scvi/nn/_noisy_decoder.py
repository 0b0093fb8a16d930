"""A mean and a dispersion for each gene and topic under a Gamma-Poisson, as in NoisyTopic."""

from typing import ClassVar, cast

import numpy as np
import torch
from pyro.distributions import Distribution, GammaPoisson, Poisson
from torch import nn
from torch.nn.functional import one_hot, pad

from ..data import Minibatch
from ..kernels import NoisyWeights, gamma_poisson
from ._decoder import ALL, Decoder, Estimates, Weights
from ._spec import Modality, Spec

_LEVEL_VARIANCE, _DEVIATION_VARIANCE = 2.0, 1.0
"""During training, of the priors on a gene's log dispersion and on its topics' departures from that."""

_TYPICAL_DISPERSION, _TYPICAL_CELLS, _START_DISPERSIONS = 0.3, 50, (0.03, 3.0)
"""The start is as if this many cells with a mean count of 1 had shown a typical dispersion."""

_NEGLIGIBLE = 1e-8


class NoisyDecoder(Decoder):
    """One layer, whose counts are Poisson around depth x frequency x Gamma noise."""

    loading_variance: ClassVar = 9.0
    """Of the normal prior on a topic's log fold changes."""

    learning_rates: ClassVar = Decoder.learning_rates | {"noise_levels": 8.0, "noise_deviations": 8.0}
    topic_axes: ClassVar = {"loadings": (1,), "noise_deviations": (1,), "topic_scales": (0,)}

    topic_scales: torch.Tensor
    """Each topic's expected counts over its depth. It departs from 1 only in fits of one gene at a time."""

    def __init__(self, modality: Modality, spec: Spec, columns: torch.Tensor) -> None:
        super().__init__(modality, spec, columns)
        (self.layer,), self.dispersion, shape = (
            self.layers,
            modality.dispersion,
            (self.n_features, len(columns)),
        )
        self._single = spec.membership == "single"
        # The links agree on cells with one topic.
        self._link = modality.link if spec.membership == "mixed" else "log"
        self.loadings = nn.Parameter(torch.zeros(shape))
        self.noise_levels = nn.Parameter(torch.zeros(shape[0])) if self.dispersion else None
        self.noise_deviations = nn.Parameter(torch.zeros(shape)) if self.dispersion == "gene-topic" else None
        self.register_buffer("topic_scales", torch.ones(shape[1]))

    def learning_rate(self, parameter: str) -> float:
        """Loadings have furthest to go when no noise absorbs outliers."""
        return (self.learning_rates | {"loadings": 10.0 if self.dispersion else 25.0})[parameter]

    def log_folds(self) -> torch.Tensor:
        """Genes x topics: the loadings, shifted so that with the bias each topic's frequencies sum to 1."""
        return self.loadings - (self.loadings + self.bias.T).logsumexp(0)

    def topic_means(self) -> torch.Tensor:
        """Genes x topics: the expected counts per molecule of depth, in a pure cell of an average batch."""
        return (self.log_folds() + self.bias.T).exp() * self.topic_scales

    def log_dispersions(self) -> torch.Tensor:
        """Genes x topics, or one column if the topics share them."""
        levels = cast(torch.Tensor, self.noise_levels)[:, None]
        return levels if self.noise_deviations is None else levels + self.noise_deviations

    def set_log_dispersions(self, values: torch.Tensor) -> None:
        """Split what `log_dispersions` gives into the genes' levels and the topics' deviations."""
        if self.noise_deviations is not None:
            self.noise_deviations.copy_(values - values.mean(1, keepdim=True))
        cast(torch.Tensor, self.noise_levels).copy_(values.mean(1))

    def weights(self, generator: torch.Generator | None = None) -> tuple[Weights, torch.Tensor]:
        """Point estimates, with the bias of an average batch, and their priors' penalty."""
        logs, linear = (self.loadings, None) if self._link == "log" else (None, self.log_folds().exp())
        penalty = self.loadings.square().sum() / self.loading_variance
        if self.noise_levels is not None:
            penalty = (
                penalty + (self.noise_levels - self.noise_levels.mean()).square().sum() / _LEVEL_VARIANCE
            )
        if self.noise_deviations is not None:
            penalty = penalty + self.noise_deviations.square().sum() / _DEVIATION_VARIANCE
        return {
            self.layer: NoisyWeights(self.bias, logs, linear, self.noise_levels, self.noise_deviations)
        }, penalty / 2

    def _for_cells(
        self, cells: Minibatch, theta: torch.Tensor, weights: NoisyWeights, *, masked: bool = True
    ) -> tuple[torch.Tensor, NoisyWeights]:
        """With the batches' biases, and the covariates as further columns that only the log weights use."""
        weights = weights._replace(
            bias=self.layer_bias(self.layer, cells.measured[self.layer] if masked else None)
        )
        if not (extra := len(self.covariate_weights)):
            return theta, weights
        logs = (
            self.bias.new_zeros(self.n_features, theta.shape[1])
            if weights.log_weights is None
            else weights.log_weights
        )
        theta, logs = self.with_covariates(self.layer, cells, theta, logs)
        linear, noise = (
            None if part is None else pad(part, (0, extra))
            for part in (weights.linear_weights, weights.noise_weights)
        )
        return theta, weights._replace(log_weights=logs, linear_weights=linear, noise_weights=noise)

    def scales(self, theta: torch.Tensor) -> torch.Tensor:
        """What each cell's expected counts sum to, over its depth."""
        return 1 + theta @ (self.topic_scales - 1)

    def _depths(self, cells: Minibatch, theta: torch.Tensor) -> torch.Tensor:
        """What each cell's expected counts sum to."""
        return cells.counts[self.layer].totals * self.scales(theta.detach())

    def cases(self, cells: Minibatch, theta: torch.Tensor) -> tuple[Minibatch, torch.Tensor, torch.Tensor]:
        """The cells, their proportions and their weights, as sums over cells should take them.

        A cell with a single topic comes once for each that it may have, weighted by the probability.
        """
        if not self._single:
            return cells, theta, torch.ones_like(theta[:, 0])
        rows, topics = _plausible(theta)
        pure = one_hot(topics, theta.shape[1]).to(theta.dtype)
        return cells.take(np.ascontiguousarray(rows.cpu())), pure, theta[rows, topics]

    def log_likelihood(
        self, layer: str, cells: Minibatch, theta: torch.Tensor, weights: Weights
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The Gamma-Poisson of the counts, averaged over a cell's topic if it has a single one.

        Under the exact posterior, that average has the gradient of the likelihood with the topic summed out.
        """
        cases, mixtures, shares = self.cases(cells, theta)
        factors, depths = self._for_cells(cases, mixtures, weights[layer]), self._depths(cases, mixtures)
        summed, by_case = gamma_poisson(cases.counts[layer], *factors, cases.batch, depths, shares)
        if self._single:
            by_case = (
                torch.zeros_like(theta).index_put_(_plausible(theta), (by_case * shares).to(theta)).sum(1)
            )
        return summed, by_case

    def pure_log_likelihoods(self, cells: Minibatch, weights: Weights) -> torch.Tensor:
        """Cells x topics: the log-likelihood if the cell had that topic alone."""
        counts, own, scores = cells.counts[self.layer], weights[self.layer], []
        no_topics, shared = self._for_cells(cells, own.bias.new_zeros(len(counts), 0), NoisyWeights(own.bias))
        for topic, scale in enumerate(self.topic_scales):
            noise = (
                own.noise_bias if own.noise_weights is None else own.noise_bias + own.noise_weights[:, topic]
            )
            pure = shared._replace(bias=shared.bias + own.log_weights[:, topic], noise_bias=noise)
            scores.append(gamma_poisson(counts, no_topics, pure, cells.batch, counts.totals * scale)[1])
        return torch.stack(scores, 1)

    def rates(
        self,
        layer: str,
        cells: Minibatch | None,
        theta: torch.Tensor,
        weights: Weights,
        features: slice = ALL,
    ) -> torch.Tensor:
        """Averaged over a cell's topic if it has a single one."""
        own = NoisyWeights(self.bias, None, self.log_folds().exp()) if self._single else weights[layer]
        if cells is not None:
            theta, own = self._for_cells(cells, theta, own, masked=False)
        logs, linear = (
            None if part is None else part[features] for part in (own.log_weights, own.linear_weights)
        )
        return NoisyWeights(own.bias[:, features], logs, linear).rates(
            theta, None if cells is None else cells.batch
        )

    def count_parameters(
        self, layer: str, cells: Minibatch, theta: torch.Tensor, weights: Weights
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The means and the dispersions."""
        design, own = self._for_cells(cells, theta, weights[layer])
        return own.frequencies(design, cells.batch) * self._depths(cells, theta)[:, None], own.dispersions(
            design
        )

    def count_distribution(self, rates: torch.Tensor, spread: torch.Tensor) -> Distribution:
        """A Gamma-Poisson, or without dispersions a Poisson."""
        return (
            GammaPoisson(1 / spread, 1 / (spread * rates)) if self.dispersion else Poisson(rates)
        ).to_event(1)

    def sample(
        self, layer: str, cells: Minibatch, theta: torch.Tensor, weights: Weights, rng: np.random.Generator
    ) -> np.ndarray:
        """A Gamma-Poisson draw, whose totals scatter around the cells' own."""
        if self._single:
            chances = theta.cpu().double().numpy()
            theta = torch.from_numpy(rng.multinomial(1, chances / chances.sum(1, keepdims=True))).to(theta)
        rates, dispersions = (
            x.detach().cpu().numpy() for x in self.count_parameters(layer, cells, theta, weights)
        )
        return rng.poisson(rates * rng.gamma(1 / dispersions, dispersions) if self.dispersion else rates)

    def start(self, estimates: dict[str, Estimates], cells: Minibatch, theta: torch.Tensor) -> None:
        """Loadings from the estimates, and dispersions from the cells' moments."""
        self.loadings.copy_(estimates[self.layer].change)
        self.set_nuisance(estimates)
        if self.noise_levels is None:
            return
        means = self.count_parameters(self.layer, cells, theta, self.weights()[0])[0]
        excess = ((cells.counts[self.layer].to_dense() - means).square() - means).sum(0)
        dispersions = (excess + _TYPICAL_DISPERSION * _TYPICAL_CELLS) / (
            means.square().sum(0) + _TYPICAL_CELLS
        )
        self.noise_levels.copy_(dispersions.clamp(*_START_DISPERSIONS).log())


def _plausible(theta: torch.Tensor) -> tuple[torch.Tensor, ...]:
    # Written so that NaN stays in, for the training plan to see.
    return (~(theta < _NEGLIGIBLE)).nonzero(as_tuple=True)

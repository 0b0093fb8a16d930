"""NoisyTopic's module: topics with a mean and a dispersion for each gene."""

from typing import Any, cast

import torch
from pyro.distributions import Distribution, GammaPoisson, Poisson
from torch import nn

from ..data import Tensors
from ..kernels import Decoder, gamma_poisson
from ._topic import ClusterCounts, TopicModule

LOADING_VARIANCE = 9.0
"""Of the normal prior on a topic's log fold changes."""

LEVEL_VARIANCE, DEVIATION_VARIANCE = 2.0, 1.0
"""During training, of the priors on a gene's log dispersion and on its topics' departures from that."""


class NoisyTopicModule(TopicModule):
    """Counts are Poisson around depth x frequency x Gamma noise, and cells are mixtures of topics.

    Parameters
    ----------
    link
        Whether topics mix on the `"log"` scale or on their own (`"identity"`).
    dispersion
        One for each `"gene-topic"` pair, for each `"gene"`, or `None`.
    shrinkage
        Whether the priors, which always steady training, stay on for the steps that finish the fit.
    """

    topic_scales: torch.Tensor
    """Each topic's expected counts over its depth. It departs from 1 only in fits of one gene at a time."""

    def __init__(
        self,
        n_genes: int,
        n_topics: int,
        *,
        link: str,
        dispersion: str | None,
        shrinkage: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(("counts",), n_genes, n_topics, **kwargs)
        self.link, self.dispersion, self.shrinkage = link, dispersion, shrinkage
        self.loadings = nn.Parameter(torch.zeros(n_genes, n_topics))
        self.noise_levels = nn.Parameter(torch.zeros(n_genes)) if dispersion else None
        self.noise_deviations = (
            nn.Parameter(torch.zeros(n_genes, n_topics)) if dispersion == "gene-topic" else None
        )
        self.register_buffer("topic_scales", torch.ones(n_topics))

    def log_folds(self) -> torch.Tensor:
        """Genes x topics: the loadings, shifted so that with the bias each topic's frequencies sum to 1."""
        return self.loadings - (self.loadings + self.bias.T).logsumexp(0)

    def topic_means(self) -> torch.Tensor:
        """Genes x topics: the expected counts a molecule of depth, in a pure cell of an average batch."""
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

    def cases(self, tensors: Tensors, theta: torch.Tensor) -> tuple[Tensors, torch.Tensor, torch.Tensor]:
        """The cells, their topic proportions and their weights, as sums over cells should take them."""
        return tensors, theta, torch.ones_like(theta[:, 0])

    def weights(self, *, sample: bool = False) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        """The parts of the `Decoder`, which are point estimates, and their priors' penalty."""
        weights: dict[str, torch.Tensor] = (
            {"log_weights": self.loadings}
            if self.link == "log"
            else {"linear_weights": self.log_folds().exp()}
        )
        penalty = self.loadings.square().sum() / LOADING_VARIANCE
        if self.noise_levels is not None:
            weights["noise_bias"] = self.noise_levels
            penalty = penalty + (self.noise_levels - self.noise_levels.mean()).square().sum() / LEVEL_VARIANCE
        if self.noise_deviations is not None:
            weights["noise_weights"] = self.noise_deviations
            penalty = penalty + self.noise_deviations.square().sum() / DEVIATION_VARIANCE
        return weights, 0.5 * penalty

    def decoder(self, weights: dict[str, torch.Tensor], measured: torch.Tensor | None = None) -> Decoder:
        """The weights with the batches' biases."""
        return Decoder(self.layer_bias("counts", measured), **weights)

    def depths(self, tensors: Tensors, theta: torch.Tensor) -> torch.Tensor:
        """What each cell's expected counts sum to."""
        return tensors["counts"]["counts"].totals * (theta.detach() * self.topic_scales).sum(1)

    def frequencies(
        self, layer: str, theta: torch.Tensor, batch: torch.Tensor, weights: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        """Cells x genes: the expected share of each gene."""
        return self.decoder(weights).frequencies(theta, batch)

    def layer_log_likelihood(
        self, layer: str, tensors: Tensors, theta: torch.Tensor, weights: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The Gamma-Poisson of the counts."""
        decoder, depths = self.decoder(weights, tensors["measured"]), self.depths(tensors, theta)
        return gamma_poisson(tensors["counts"][layer], theta, decoder, tensors["batch"], depths)

    def count_parameters(
        self, layer: str, tensors: Tensors, theta: torch.Tensor, weights: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The means and the dispersions."""
        decoder = self.decoder(weights, tensors["measured"])
        means = decoder.frequencies(theta, tensors["batch"]) * self.depths(tensors, theta)[:, None]
        return means, decoder.dispersions(theta)

    def count_distribution(self, first: torch.Tensor, second: torch.Tensor) -> Distribution:
        """A Gamma-Poisson, or without dispersions a Poisson."""
        by_gene = GammaPoisson(1 / second, 1 / (second * first)) if self.dispersion else Poisson(first)
        return by_gene.to_event(1)

    @torch.no_grad()
    def sample(
        self, layer: str, tensors: Tensors, theta: torch.Tensor, weights: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        """A Gamma-Poisson draw, whose totals scatter around the cells' own."""
        rates, dispersions = (part.cpu() for part in self.count_parameters(layer, tensors, theta, weights))
        if self.dispersion:
            shape = 1 / dispersions
            rates = rates * torch.distributions.Gamma(shape, shape).sample()
        return torch.poisson(rates).to(theta)

    def relative_learning_rate(self, parameter: str) -> float:
        """The decoder learns faster than the encoder. Loadings have furthest to go when no noise absorbs outliers."""
        rates = {"loadings": 10.0 if self.dispersion else 25.0, "noise_levels": 8.0, "noise_deviations": 8.0}
        return rates.get(parameter) or super().relative_learning_rate(parameter)

    def start_decoder(
        self, clusters: dict[str, ClusterCounts], tensors: Tensors, theta: torch.Tensor
    ) -> None:
        """Loadings from the clusters' shrunken log fold changes, and dispersions from the cells' moments."""
        cluster = clusters["counts"]
        change = cluster.log_fold_changes()
        typical = change.mean(1, keepdim=True)
        self.loadings.copy_(change - typical)
        self.set_biases({"counts": cluster.frequencies.log() + typical.T})
        if self.noise_levels is None:
            return
        frequencies = self.frequencies("counts", theta, tensors["batch"], self.weights()[0])
        means, counts = frequencies * self.depths(tensors, theta)[:, None], tensors["counts"]["counts"]
        excess, squares = ((counts.to_dense() - means).square() - means).sum(0), means.square().sum(0)
        # As if 50 cells with a mean count of 1 had shown a typical dispersion.
        self.noise_levels.copy_(((excess + 0.3 * 50) / (squares + 50)).clamp(0.03, 3).log())

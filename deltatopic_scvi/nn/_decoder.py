"""What every likelihood's decoder has: biases, batch offsets and the effects of covariates."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import torch
from pyro.distributions import Distribution
from torch import nn

from ..data import Minibatch
from ..kernels import ABSENT
from ._spec import Modality, Spec

Weights: TypeAlias = dict[str, Any]
"""For each layer, its decoder's features x topics matrix or matrices."""

ALL = slice(None)


class Estimates(NamedTuple):
    """A first look at one layer's counts, from which a decoder starts."""

    change: torch.Tensor
    """Genes x topics: log fold changes over the typical type."""
    precision: torch.Tensor
    bias: torch.Tensor
    """Batches x genes: the log frequencies of the typical type."""
    covariates: torch.Tensor
    """Covariates x genes: their effects."""


class Pace(NamedTuple):
    """How a fit with some likelihood is best trained."""

    encoder_rate: float
    """As a multiple of the plan's. A faster encoder would wander along directions that fit no better."""
    adam_memory: tuple[float, float]
    tolerance: float


class Decoder(nn.Module, ABC):
    """From topic proportions to the counts of one modality. `columns` are its topics' places in the results."""

    learning_rates: ClassVar[dict[str, float]] = {"bias": 3.0, "batch_offsets": 3.0, "covariate_weights": 3.0}
    """By the last part of a parameter's name, as multiples of the plan's."""

    pace: ClassVar = Pace(0.4, (0.9, 0.99), 3e-3)

    _same_condition: torch.Tensor

    def __init__(self, modality: Modality, spec: Spec, columns: torch.Tensor) -> None:
        super().__init__()
        self.modality, self.layers, self.n_features = modality, tuple(modality.design), modality.n_features
        shape = (len(self.layers), self.n_features)
        self.bias = nn.Parameter(torch.zeros(1 if modality.shared_bias else shape[0], shape[1]))
        self.batch_offsets = nn.Parameter(torch.zeros(spec.n_batches, *shape), spec.n_batches > 1)
        self.covariate_weights = nn.Parameter(torch.zeros(spec.n_covariates, *shape), spec.n_covariates > 0)
        codes = torch.tensor(spec.batch_conditions)
        groups = (codes[codes >= 0].unique()[:, None] == codes).float()
        groups = groups[: len(groups) * (len(groups) > 1)]
        self.register_buffer("_same_condition", groups / groups.sum(1, keepdim=True).sqrt(), persistent=False)

    @abstractmethod
    def weights(self, generator: torch.Generator | None = None) -> tuple[Weights, torch.Tensor]:
        """The weights, drawn with a `generator` or else at their mean, and their divergence from the prior."""

    @abstractmethod
    def log_likelihood(
        self, layer: str, cells: Minibatch, theta: torch.Tensor, weights: Weights
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer's log-likelihood summed over cells, which carries the gradient, and each cell's own."""

    @abstractmethod
    def rates(
        self,
        layer: str,
        cells: Minibatch | None,
        theta: torch.Tensor,
        weights: Weights,
        features: slice = ALL,
    ) -> torch.Tensor:
        """Cells x features, in proportion to the expected counts; with no `cells`, in an average batch."""

    @abstractmethod
    def count_parameters(
        self, layer: str, cells: Minibatch, theta: torch.Tensor, weights: Weights
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The two arguments of `count_distribution`, which broadcast to cells x features."""

    @abstractmethod
    def count_distribution(self, rates: torch.Tensor, spread: torch.Tensor) -> Distribution:
        """Pyro's distribution of each cell's counts."""

    @abstractmethod
    def sample(
        self, layer: str, cells: Minibatch, theta: torch.Tensor, weights: Weights, rng: np.random.Generator
    ) -> np.ndarray:
        """Cells x features: new counts for a layer, at the depths of `cells`."""

    @abstractmethod
    def start(self, estimates: dict[str, Estimates], cells: Minibatch, theta: torch.Tensor) -> None:
        """Take up the estimates. `cells` and `theta` are a few cells, to fit the noise on."""

    def learning_rate(self, parameter: str) -> float:
        """A parameter's learning rate, as a multiple of the plan's."""
        return self.learning_rates[parameter]

    def nuisance_penalty(self) -> torch.Tensor | float:
        """Minus the log of the standard normal prior on batch offsets and covariates' effects."""
        parts = [self.batch_offsets] * (len(self.batch_offsets) > 1)
        parts += [self.covariate_weights] * (len(self.covariate_weights) > 0)
        return sum(0.5 * part.square().sum() for part in parts)

    def without_conditions(self, by_batch: torch.Tensor) -> torch.Tensor:
        """Batches x anything, less what the batches of each condition have in common."""
        groups = self._same_condition
        return by_batch - groups.T @ (groups @ by_batch) if len(groups) else by_batch

    def layer_bias(self, layer: str, measured: torch.Tensor | None = None) -> torch.Tensor:
        """Batches x features: the bias plus each batch's offsets, with features that weren't measured shut off."""
        index = self.layers.index(layer)
        bias = self.bias[index % len(self.bias)] + self.without_conditions(self.batch_offsets[:, index])
        return bias if measured is None else bias + ABSENT * (1 - measured)

    @torch.no_grad()
    def set_nuisance(self, estimates: dict[str, Estimates]) -> None:
        """Split each layer's bias into a shared part and the batches' offsets, and set the covariates' effects."""
        self.covariate_weights.copy_(torch.stack([estimates[layer].covariates for layer in self.layers], 1))
        stacked = torch.stack([estimates[layer].bias for layer in self.layers], 1)
        by_layer = stacked.mean(0)
        self.batch_offsets.copy_(stacked - by_layer)
        self.bias.copy_(by_layer if len(self.bias) == len(by_layer) else by_layer.mean(0, keepdim=True))

    def with_covariates(
        self, layer: str, cells: Minibatch, theta: torch.Tensor, matrix: torch.Tensor, features: slice = ALL
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The proportions and a features x topics `matrix`, with the covariates as further columns of both."""
        if not len(self.covariate_weights):
            return theta, matrix[features]
        effects = self.covariate_weights[:, self.layers.index(layer), features].T
        return torch.cat([theta, cells.covariates.to(theta)], 1), torch.cat([matrix[features], effects], 1)

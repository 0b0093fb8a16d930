"""Spike-and-slab loadings under a Dirichlet-multinomial, as in BALSAM and DeltaTopic."""

from functools import reduce
from typing import ClassVar

import numpy as np
import torch
from pyro.distributions import DirichletMultinomial, Distribution
from scipy.optimize import minimize_scalar

from ..data import Minibatch
from ..kernels import SparseCounts, dirichlet_multinomial, log_rates, project
from ._decoder import ALL, Decoder, Estimates, Pace, Weights
from ._spec import Modality, Spec
from ._spike_slab import SpikeSlab
from ._typed_dict import TypedModuleDict

_LOG_CONCENTRATIONS = (3.0, 15.0)
_FEATURES_AT_ONCE = 512


class SparseDecoder(Decoder):
    """A layer's log rates are its bias plus the topic proportions times the sum of its components."""

    # Loadings learn faster than the encoder, and their logits, which have far to go, fastest.
    learning_rates: ClassVar = Decoder.learning_rates | {
        "bias": 8.0,
        "mean": 6.0,
        "logit": 30.0,
        "log_variance": 15.0,
    }
    # The gene calls work the loadings out afresh, so a couple of hundred brisk steps are enough.
    pace: ClassVar = Pace(0.7, (0.7, 0.9), 6e-3)

    def __init__(self, modality: Modality, spec: Spec, columns: torch.Tensor) -> None:
        super().__init__(modality, spec, columns)
        shape = (self.n_features, len(columns))
        priors = {name: torch.full(shape, modality.inclusion_prior) for name in modality.components}
        if modality.seeds is not None:  # that a gene marks a topic says nothing about its δ
            seeded = columns < modality.seeds.shape[1]
            priors[modality.components[0]][:, seeded] = modality.seeds[:, columns[seeded]]
        self.loadings = TypedModuleDict[SpikeSlab](
            {name: SpikeSlab(prior, modality.slab_variance) for name, prior in priors.items()}
        )

    def weights(self, generator: torch.Generator | None = None) -> tuple[Weights, torch.Tensor]:
        """Each layer's summed loadings, and their KL divergence."""
        draws = {name: loadings(generator) for name, loadings in self.loadings.items()}
        summed = {
            layer: reduce(torch.add, (draws[name][0] for name in names))
            for layer, names in self.modality.design.items()
        }
        return summed, reduce(torch.add, (kl for _, kl in draws.values()))

    def log_likelihood(
        self, layer: str, cells: Minibatch, theta: torch.Tensor, weights: Weights
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The Dirichlet-multinomial of the layer's counts."""
        factors = self.with_covariates(layer, cells, theta, weights[layer])
        bias = self.layer_bias(layer, cells.measured[layer])
        return dirichlet_multinomial(cells.counts[layer], *factors, bias, cells.batch)

    def compare(self, layer: str, cells: Minibatch, thetas: torch.Tensor, weights: Weights) -> torch.Tensor:
        """Cells x `thetas`: about each one's log-likelihood, but for a constant per cell.

        It is the multinomial's, less the share of the molecules that overdispersion makes redundant.
        """
        counts, loadings = cells.counts[layer], weights[layer]
        kinds, kind_of = (
            torch.cat([cells.batch[:, None], cells.covariates], 1).cpu().unique(dim=0, return_inverse=True)
        )
        kinds = kinds.to(loadings)
        baselines = self.baselines(layer, kinds[:, 0].long(), kinds[:, 1:]).exp() * cells.measured[layer]
        parts = zip(baselines.split(_FEATURES_AT_ONCE, 1), loadings.split(_FEATURES_AT_ONCE), strict=True)
        sums = reduce(torch.add, (base @ (part @ thetas.T).exp_() for base, part in parts))
        sums, totals = sums[kind_of.to(sums.device)] + 1e-30, counts.totals[:, None]
        gains = project(counts, counts.values, torch.zeros_like(loadings[:, 0]), loadings) @ thetas.T
        concentration = sums.mean(1, True)
        return (gains - totals * sums.log()) * (concentration + 1) / (concentration + totals)

    def baselines(self, layer: str, batch: torch.Tensor, covariates: torch.Tensor) -> torch.Tensor:
        """Cells x features: the log rates without any topic."""
        return (
            self.layer_bias(layer)[batch] + covariates @ self.covariate_weights[:, self.layers.index(layer)]
        )

    def rates(
        self,
        layer: str,
        cells: Minibatch | None,
        theta: torch.Tensor,
        weights: Weights,
        features: slice = ALL,
    ) -> torch.Tensor:
        """The Dirichlet's."""
        bias = self.layer_bias(layer)[:, features]
        if cells is None:
            return log_rates(theta, weights[layer][features], bias.mean(0, keepdim=True), None).exp_()
        return log_rates(
            *self.with_covariates(layer, cells, theta, weights[layer], features), bias, cells.batch
        ).exp_()

    def count_parameters(
        self, layer: str, cells: Minibatch, theta: torch.Tensor, weights: Weights
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The Dirichlet's rates, and each cell's whole number of molecules."""
        rates = self.rates(layer, cells, theta, weights) * cells.measured[layer]
        return rates, cells.counts[layer].totals.round()[:, None]

    def count_distribution(self, rates: torch.Tensor, spread: torch.Tensor) -> Distribution:
        """A Dirichlet-multinomial, whose spread is set by the totals."""
        return DirichletMultinomial(rates, spread[:, 0])

    def sample(
        self, layer: str, cells: Minibatch, theta: torch.Tensor, weights: Weights, rng: np.random.Generator
    ) -> np.ndarray:
        """A Dirichlet-multinomial draw. Pyro's and torch's samplers need equal totals, so numpy deals the counts."""
        rates, totals = (part.detach().cpu() for part in self.count_parameters(layer, cells, theta, weights))
        shares = rng.gamma(rates.double().numpy()) + np.finfo(float).tiny
        return rng.multinomial(totals[:, 0].long().numpy(), shares / shares.sum(1, keepdims=True))

    def start(self, estimates: dict[str, Estimates], cells: Minibatch, theta: torch.Tensor) -> None:
        """Share the layers' estimates out among the components, and find each layer's concentration."""
        changes = {layer: estimates[layer].change for layer in self.layers}
        precisions = {layer: estimates[layer].precision for layer in self.layers}
        # The last layer's own component explains how it differs from the layer before; the rest is pooled.
        *earlier, last = self.layers
        change, precision, components = changes[last], precisions[last], self.modality.components
        for layer, name in zip(reversed(earlier), reversed(components[1:]), strict=False):
            change = change - self.loadings[name].start_from(
                change - changes[layer], 1 / (1 / precision + 1 / precisions[layer])
            )
            change = torch.lerp(change, changes[layer], precisions[layer] / (precision + precisions[layer]))
            precision = precision + precisions[layer]
        self.loadings[components[0]].start_from(change, precision)
        self.set_nuisance(estimates)
        self._start_noise(estimates, cells, theta)

    def _start_noise(self, estimates: dict[str, Estimates], cells: Minibatch, theta: torch.Tensor) -> None:
        weights, concentrated = self.weights()[0], {}
        for layer in self.layers:
            bias, factors = estimates[layer].bias, self.with_covariates(layer, cells, theta, weights[layer])
            shift = _best_log_concentration(cells.counts[layer], *factors, bias, cells.batch)
            concentrated[layer] = estimates[layer]._replace(bias=bias + shift)
        self.set_nuisance(concentrated)


def _best_log_concentration(
    counts: SparseCounts, theta: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor, batch: torch.Tensor
) -> float:
    """The shift of all biases that fits best, which gradient steps would take long to find."""

    def loss(shift: float) -> float:
        return -float(dirichlet_multinomial(counts, theta, weights, bias + float(shift), batch)[0])

    return float(minimize_scalar(loss, bounds=_LOG_CONCENTRATIONS, options={"xatol": 0.1}).x)

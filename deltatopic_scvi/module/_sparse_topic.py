"""BALSAM's and DeltaTopic's modules: spike-and-slab loadings under a Dirichlet-multinomial."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, ClassVar

import numpy as np
import torch
from pyro.distributions import DirichletMultinomial, Distribution
from scipy.optimize import linear_sum_assignment, minimize_scalar

from .._keys import SPLICED, UNSPLICED
from ..data import Tensors
from ..kernels import SparseCounts, dirichlet_multinomial, log_rates
from ..nn import Named, SpikeSlab
from ._topic import ClusterCounts, TopicModule

_EFFICIENCY = 0.7
"""Roughly the share of a multinomial's information that overdispersion leaves."""

_LOG_CONCENTRATIONS = (3.0, 15.0)


class SparseTopicModule(TopicModule):
    """A layer's log rates are its bias plus the topic proportions times the sum of its loadings.

    Parameters
    ----------
    inclusion_priors
        For each component, the genes x topics prior probability that a loading is not zero.
    """

    design: ClassVar[dict[str, tuple[str, ...]]]
    """The components that sum into each layer. Each layer adds one to those before it."""

    def __init__(
        self, inclusion_priors: Mapping[str, torch.Tensor], *, slab_variance: float = 1.0, **kwargs: Any
    ) -> None:
        n_genes, n_topics = next(iter(inclusion_priors.values())).shape
        super().__init__(tuple(self.design), n_genes, n_topics, **kwargs)
        self.loadings = Named[SpikeSlab](
            {name: SpikeSlab(inclusion_priors[name], slab_variance) for name in self.components()}
        )

    @classmethod
    def components(cls) -> tuple[str, ...]:
        """The names of the loading matrices."""
        return tuple(names[-1] for names in cls.design.values())

    def weights(self, *, sample: bool = False) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        """Each layer's summed loadings, and their KL divergence."""
        draws = {name: loadings(sample=sample) for name, loadings in self.loadings.items()}
        summed = {
            layer: reduce(torch.add, (draws[name][0] for name in names))
            for layer, names in self.design.items()
        }
        return summed, reduce(torch.add, (kl for _, kl in draws.values()))

    def layer_log_likelihood(
        self, layer: str, tensors: Tensors, theta: torch.Tensor, weights: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The Dirichlet-multinomial of the layer's counts."""
        bias = self.layer_bias(layer, tensors["measured"])
        return dirichlet_multinomial(tensors["counts"][layer], theta, weights[layer], bias, tensors["batch"])

    def count_parameters(
        self, layer: str, tensors: Tensors, theta: torch.Tensor, weights: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The Dirichlet's rates, and each cell's whole number of molecules."""
        rates = log_rates(
            theta, weights[layer], self.layer_bias(layer, tensors["measured"]), tensors["batch"]
        )
        return rates.exp(), tensors["counts"][layer].totals.round()[:, None]

    def count_distribution(self, first: torch.Tensor, second: torch.Tensor) -> Distribution:
        """A Dirichlet-multinomial."""
        return DirichletMultinomial(first, second[:, 0])

    @torch.no_grad()
    def sample(
        self, layer: str, tensors: Tensors, theta: torch.Tensor, weights: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        """A Dirichlet-multinomial draw. Pyro's and torch's samplers need equal totals, so numpy deals the counts."""
        rates, totals = (part.cpu() for part in self.count_parameters(layer, tensors, theta, weights))
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        shares = rng.gamma(rates.double().numpy()) + np.finfo(float).tiny
        counts = rng.multinomial(totals[:, 0].long().numpy(), shares / shares.sum(1, keepdims=True))
        return torch.from_numpy(counts).to(theta)

    def relative_learning_rate(self, parameter: str) -> float:
        """Loadings learn faster than the encoder, and their logits, which have far to go, fastest."""
        if parameter.startswith("loadings."):
            return 8.0 if parameter.endswith(".mean") else 30.0
        return super().relative_learning_rate(parameter)

    def arrange_clusters(
        self, labels: torch.Tensor, summarise: Callable[[], dict[str, ClusterCounts]]
    ) -> torch.Tensor:
        """Give each topic with a prior of its own the cluster in which its likely genes are highest."""
        prior = self.loadings[self.components()[0]].prior_logit.sigmoid()
        contrast = prior - prior.mean(0)
        if contrast.abs().max() < 1e-4:
            return labels
        change = torch.stack([cluster.log_fold_changes() for cluster in summarise().values()]).sum(0)
        affinity = change.T @ (contrast / contrast.norm(dim=0).clamp_min(0.1))
        topic_of_cluster = linear_sum_assignment(affinity.cpu().numpy(), maximize=True)[1]
        return torch.from_numpy(topic_of_cluster).to(labels)[labels]

    def start_decoder(
        self, clusters: dict[str, ClusterCounts], tensors: Tensors, theta: torch.Tensor
    ) -> None:
        """Loadings from the clusters' shrunken log fold changes, and biases from the typical cluster."""
        changes, precisions, biases = {}, {}, {}
        for layer, cluster in clusters.items():
            change = cluster.log_fold_changes()
            # Sparse loadings are relative to the typical topic, not to the average cell.
            typical = change.median(1, keepdim=True).values * cluster.expected.sum(1, keepdim=True).div(
                self.n_topics
            ).clamp_max(1)
            changes[layer] = change - typical
            precisions[layer] = (
                _EFFICIENCY * ((cluster.observed + 0.5) * (cluster.expected * typical.exp() + 0.5)).sqrt()
            )
            biases[layer] = cluster.frequencies.log() + typical.T
        # The last layer's own component explains how it differs from the layer before; the rest is pooled.
        *earlier, last = self.layers
        change, precision = changes[last], precisions[last]
        for layer, name in zip(reversed(earlier), reversed(self.components()), strict=False):
            loadings = self.loadings[name]
            change = change - loadings.start_from(
                change - changes[layer], 1 / (1 / precision + 1 / precisions[layer])
            )
            change = torch.lerp(change, changes[layer], precisions[layer] / (precision + precisions[layer]))
            precision = precision + precisions[layer]
        self.loadings[self.components()[0]].start_from(change, precision)
        weights = self.weights()[0]
        for layer, bias in biases.items():
            bias += _best_log_concentration(
                tensors["counts"][layer], theta, weights[layer], bias, tensors["batch"]
            )
        self.set_biases(biases)


def _best_log_concentration(
    counts: SparseCounts, theta: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor, batch: torch.Tensor
) -> float:
    """The shift of all biases that fits best, which gradient steps would take long to find."""

    def loss(shift: float) -> float:
        return -float(dirichlet_multinomial(counts, theta, weights, bias + float(shift), batch)[0])

    return float(minimize_scalar(loss, bounds=_LOG_CONCENTRATIONS, options={"xatol": 0.1}).x)


class BALSAMModule(SparseTopicModule):
    """One count matrix, with the loadings β."""

    design: ClassVar = {"counts": ("beta",)}


class DeltaTopicModule(SparseTopicModule):
    """Unspliced counts follow ρ, and spliced counts ρ + δ."""

    design: ClassVar = {UNSPLICED: ("rho",), SPLICED: ("rho", "delta")}

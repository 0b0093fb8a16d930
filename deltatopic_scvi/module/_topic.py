"""The inference, generative pass and loss that every model shares."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from pyro.distributions import Distribution
from scvi.module.base import BaseModuleClass, LossOutput
from torch import nn

from ..data import Tensors
from ..kernels import ABSENT, log_rates
from ..nn import Encoder
from ._refine import minimise


class ClusterCounts(NamedTuple):
    """One layer's counts in a hard clustering, from which a decoder starts."""

    observed: torch.Tensor
    """Genes x clusters: the summed counts."""
    expected: torch.Tensor
    """Genes x clusters: the sums if depth and batch explained everything."""
    frequencies: torch.Tensor
    """Batches x genes: each batch's gene frequencies in an average cluster."""

    def log_fold_changes(self) -> torch.Tensor:
        """Genes x clusters, shrunken by a pseudocount."""
        return ((self.observed + 1) / (self.expected + 1)).log()


class TopicModule(BaseModuleClass):
    """Cells are logistic-normal mixtures of topics. A subclass gives the loadings and the likelihood.

    Parameters
    ----------
    layers
        The names of the count matrices, each with an encoder branch and a likelihood term.
    shared_bias
        Whether the layers share one bias a gene.
    """

    amortised: ClassVar[bool] = True
    """Whether the encoder infers the cells' topics."""

    knows_topics: ClassVar[bool] = False
    """Whether each cell's label is its topic."""

    def __init__(
        self,
        layers: tuple[str, ...],
        n_genes: int,
        n_topics: int,
        *,
        n_batches: int = 1,
        n_hidden: int = 128,
        shared_bias: bool = False,
    ) -> None:
        super().__init__()
        self.layers, self.n_genes, self.n_topics, self.n_batches = layers, n_genes, n_topics, n_batches
        self.encoder = Encoder(layers, n_genes, n_topics, n_batches, n_hidden)
        self.bias = nn.Parameter(torch.zeros(1 if shared_bias else len(layers), n_genes))
        self.batch_offsets = nn.Parameter(
            torch.zeros(n_batches, len(layers), n_genes), requires_grad=n_batches > 1
        )

    @abstractmethod
    def weights(self, *, sample: bool = False) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        """The decoder's genes x topics matrices, drawn or at their mean, and their divergence from the prior."""

    @abstractmethod
    def layer_log_likelihood(
        self, layer: str, tensors: Tensors, theta: torch.Tensor, weights: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A layer's log-likelihood summed over cells, which carries the gradient, and each cell's own."""

    @abstractmethod
    def start_decoder(
        self, clusters: dict[str, ClusterCounts], tensors: Tensors, theta: torch.Tensor
    ) -> None:
        """Make each topic describe one cluster. `tensors` and `theta` are a few cells, to fit the noise on."""

    @abstractmethod
    def count_parameters(
        self, layer: str, tensors: Tensors, theta: torch.Tensor, weights: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The two parameters of the distribution of a layer's counts, which broadcast to cells x genes."""

    @abstractmethod
    def count_distribution(self, first: torch.Tensor, second: torch.Tensor) -> Distribution:
        """Pyro's distribution of each cell's counts, given `count_parameters`."""

    @abstractmethod
    def sample(
        self, layer: str, tensors: Tensors, theta: torch.Tensor, weights: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        """Cells x genes: new counts for a layer, at the depths of the cells in `tensors`."""

    def relative_learning_rate(self, parameter: str) -> float:
        """A named parameter's learning rate, as a multiple of the encoder's."""
        return 3.0 if parameter in ("bias", "batch_offsets") else 1.0

    def arrange_clusters(
        self, labels: torch.Tensor, summarise: Callable[[], dict[str, ClusterCounts]]
    ) -> torch.Tensor:
        """The topic at which each cell starts, given its cluster; a model with prior knowledge overrides it."""
        return labels

    def layer_bias(self, layer: str, measured: torch.Tensor | None = None) -> torch.Tensor:
        """Batches x genes: the bias plus each batch's offsets, with genes that weren't measured shut off."""
        index = self.layers.index(layer)
        bias = self.bias[index % len(self.bias)] + self.batch_offsets[:, index]
        return bias if measured is None else bias + ABSENT * (1 - measured)

    @torch.no_grad()
    def set_biases(self, biases: dict[str, torch.Tensor]) -> None:
        """Split each layer's batches x genes bias into a shared part and the batches' offsets."""
        stacked = torch.stack([biases[layer] for layer in self.layers], 1)
        by_layer = stacked.mean(0)
        self.batch_offsets.copy_(stacked - by_layer)
        self.bias.copy_(by_layer if len(self.bias) == len(by_layer) else by_layer.mean(0, keepdim=True))

    def frequencies(
        self, layer: str, theta: torch.Tensor, batch: torch.Tensor, weights: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        """Cells x genes: the expected share of each gene."""
        return log_rates(theta, weights[layer], self.layer_bias(layer), batch).softmax(1)

    def log_likelihood(
        self, tensors: Tensors, theta: torch.Tensor, weights: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The log-likelihood summed over cells and layers, and each cell's own in each layer."""
        terms = {layer: self.layer_log_likelihood(layer, tensors, theta, weights) for layer in self.layers}
        total = torch.stack([summed for summed, _ in terms.values()]).sum()
        return total, {layer: per_cell for layer, (_, per_cell) in terms.items()}

    @torch.no_grad()
    def proportions(
        self, tensors: Tensors, weights: dict[str, torch.Tensor], *, refine: bool
    ) -> torch.Tensor:
        """Each cell's topic proportions: the encoder's, or those at its posterior mode given `weights`."""
        z, sd = self.encoder(tensors)
        if not refine:
            return z.softmax(1)

        def negative_log_posterior(z: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            with torch.enable_grad():
                free = z.detach().requires_grad_()
                total, by_layer = self.log_likelihood(tensors, free.softmax(1), weights)
                (slope,) = torch.autograd.grad(total, free)
            return 0.5 * z.square().sum(1) - sum(by_layer.values()), z - slope

        with self.frozen():
            return minimise(negative_log_posterior, z, sd.square().clamp_max(1)).softmax(1)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Spare the kernels the gradients of the parameters."""
        learning = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in learning:
                parameter.requires_grad_(True)

    def _get_inference_input(self, tensors: Tensors, **_: Any) -> dict[str, Any]:
        return {"tensors": tensors}

    def _get_generative_input(
        self, tensors: Tensors, inference_outputs: dict[str, Any], **_: Any
    ) -> dict[str, Any]:
        return {"z": inference_outputs["z"]}

    def inference(self, tensors: Tensors) -> dict[str, Any]:
        """The posterior of each cell's logits, and a draw from it."""
        mean, sd = self.encoder(tensors)
        # Validating would wait for the GPU.
        qz = torch.distributions.Normal(mean, sd, validate_args=False)
        return {"qz": qz, "z": qz.rsample()}

    def generative(self, z: torch.Tensor) -> dict[str, Any]:
        """Topic proportions and a draw of the loadings. Rates are left to the likelihood, which tiles them."""
        weights, kl = self.weights(sample=True)
        if self.n_batches > 1:
            kl = kl + 0.5 * self.batch_offsets.square().sum()
        return {"theta": z.softmax(-1), "weights": weights, "kl_global": kl}

    def local_divergence(self, inference_outputs: dict[str, Any]) -> torch.Tensor:
        """Each cell's KL divergence from the prior of its topics."""
        qz = inference_outputs["qz"]
        return (0.5 * (qz.loc.square() + qz.scale.square() - 1) - qz.scale.log()).sum(1)

    def loss(
        self,
        tensors: Tensors,
        inference_outputs: dict[str, Any],
        generative_outputs: dict[str, Any],
        kl_weight: float | torch.Tensor = 1.0,
        n_obs: int = 1,
    ) -> LossOutput:
        """The negative ELBO a cell, with the loadings' KL spread over the `n_obs` training cells."""
        total, by_layer = self.log_likelihood(
            tensors, generative_outputs["theta"], generative_outputs["weights"]
        )
        kl_local, kl_global = self.local_divergence(inference_outputs), generative_outputs["kl_global"]
        loss = -total / len(kl_local) + kl_weight * (kl_local.mean() + kl_global / n_obs)
        reconstruction = {layer: -per_cell for layer, per_cell in by_layer.items()}
        return LossOutput(
            loss=loss, reconstruction_loss=reconstruction, kl_local=kl_local, kl_global=kl_global
        )

    @torch.no_grad()
    def marginal_ll(self, tensors: Tensors, n_mc_samples: int) -> torch.Tensor:
        """Each cell's log-likelihood with its logits integrated out by importance sampling, at the mean loadings."""
        qz, weights = self.inference(tensors)["qz"], self.weights()[0]
        log_sum = torch.full_like(qz.loc[:, 0], -torch.inf)
        for _ in range(n_mc_samples):
            noise = torch.randn_like(qz.loc)
            z = qz.loc + qz.scale * noise
            prior_over_proposal = (0.5 * (noise.square() - z.square()) + qz.scale.log()).sum(1)
            log_likelihood = sum(self.log_likelihood(tensors, z.softmax(1), weights)[1].values())
            log_sum = log_sum.logaddexp(log_likelihood + prior_over_proposal)
        return log_sum - math.log(n_mc_samples)

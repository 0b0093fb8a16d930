"""NoisyTopic's modules for cells that have one topic each, which is either inferred or known."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn
from torch.nn.functional import one_hot

from ..data import Tensors, take
from ..kernels import Decoder, gamma_poisson
from ._noisy_topic import NoisyTopicModule
from ._topic import ClusterCounts

_NEGLIGIBLE = 1e-8


class ConditionModule(NoisyTopicModule):
    """Each cell's label is its topic. The links agree on such cells, and no encoder is needed."""

    amortised: ClassVar[bool] = False
    knows_topics: ClassVar[bool] = True

    def __init__(self, n_genes: int, n_topics: int, **kwargs: Any) -> None:
        kwargs["link"] = "log"
        super().__init__(n_genes, n_topics, **kwargs)
        self.encoder.requires_grad_(False)

    @torch.no_grad()
    def proportions(
        self, tensors: Tensors, weights: dict[str, torch.Tensor], *, refine: bool
    ) -> torch.Tensor:
        """The probability that each cell belongs to each topic."""
        return one_hot(tensors["labels"], self.n_topics).to(self.bias.dtype)

    def inference(self, tensors: Tensors) -> dict[str, Any]:
        """The exact posterior of each cell's topic, as logits."""
        return {"z": self.proportions(tensors, self.weights()[0], refine=False).log()}

    def local_divergence(self, inference_outputs: dict[str, Any]) -> torch.Tensor:
        """Zero, since the topics are given."""
        return torch.zeros_like(inference_outputs["z"][:, 0])

    @torch.no_grad()
    def marginal_ll(self, tensors: Tensors, n_mc_samples: int) -> torch.Tensor:
        """Each cell's log-likelihood. The posterior is exact, so the ELBO is too, without any draw."""
        posterior = self.inference(tensors)
        by_layer = self.log_likelihood(tensors, posterior["z"].softmax(1), self.weights()[0])[1]
        return by_layer["counts"] - self.local_divergence(posterior)


class ClusterModule(ConditionModule):
    """Each cell has one unknown topic, which is summed out."""

    knows_topics: ClassVar[bool] = False

    def __init__(self, n_genes: int, n_topics: int, **kwargs: Any) -> None:
        super().__init__(n_genes, n_topics, **kwargs)
        self.size_logits = nn.Parameter(torch.zeros(n_topics))

    @torch.no_grad()
    def proportions(
        self, tensors: Tensors, weights: dict[str, torch.Tensor], *, refine: bool
    ) -> torch.Tensor:
        """The probability that each cell belongs to each topic."""
        counts, decoder = tensors["counts"]["counts"], self.decoder(weights, tensors["measured"])
        no_topics, scores = decoder.bias.new_zeros(len(counts), 0), []
        for topic, scale in enumerate(self.topic_scales):
            noise = decoder.noise_bias
            if "noise_weights" in weights:
                noise = weights["noise_bias"] + weights["noise_weights"][:, topic]
            pure = Decoder(decoder.bias + weights["log_weights"][:, topic], noise_bias=noise)
            scores.append(gamma_poisson(counts, no_topics, pure, tensors["batch"], counts.totals * scale)[1])
        return (torch.stack(scores, 1) + self.size_logits).softmax(1)

    def local_divergence(self, inference_outputs: dict[str, Any]) -> torch.Tensor:
        """Each cell's KL divergence from the clusters' sizes."""
        shares = inference_outputs["z"].exp()
        return (shares.xlogy(shares) - shares * self.size_logits.log_softmax(0)).sum(1)

    def layer_log_likelihood(
        self, layer: str, tensors: Tensors, theta: torch.Tensor, weights: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The log-likelihood averaged over each cell's topic, of which few are ever plausible.

        Under the exact posterior, its gradient is that of the likelihood with the topic summed out.
        """
        pairs, pure, shares = self.cases(tensors, theta)
        decoder, depths = self.decoder(weights, tensors["measured"]), self.depths(pairs, pure)
        summed, by_pair = gamma_poisson(pairs["counts"][layer], pure, decoder, pairs["batch"], depths, shares)
        return summed, torch.zeros_like(theta[:, 0]).index_add(0, _plausible(theta)[0], by_pair * shares)

    def cases(self, tensors: Tensors, theta: torch.Tensor) -> tuple[Tensors, torch.Tensor, torch.Tensor]:
        """Each cell once for each topic that it may have, weighted by the probability."""
        cells, topics = _plausible(theta)
        pairs = take(tensors, np.ascontiguousarray(cells.cpu()))
        return pairs, one_hot(topics, self.n_topics).to(theta.dtype), theta[cells, topics]

    @torch.no_grad()
    def sample(
        self, layer: str, tensors: Tensors, theta: torch.Tensor, weights: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        """A draw of each cell's topic, and then of its counts."""
        topics = one_hot(torch.multinomial(theta, 1)[:, 0], self.n_topics).to(theta)
        return super().sample(layer, tensors, topics, weights)

    def frequencies(
        self, layer: str, theta: torch.Tensor, batch: torch.Tensor, weights: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        """Cells x genes: the expected share of each gene, averaged over the cell's topic."""
        folds = self.log_folds().exp()
        return Decoder(self.layer_bias(layer), linear_weights=folds).frequencies(theta, batch)

    def start_decoder(
        self, clusters: dict[str, ClusterCounts], tensors: Tensors, theta: torch.Tensor
    ) -> None:
        """The clusters' sizes too."""
        super().start_decoder(clusters, tensors, theta)
        self.size_logits.copy_((theta.sum(0) + 1).log())


def _plausible(theta: torch.Tensor) -> tuple[torch.Tensor, ...]:
    # Written so that NaN stays in, for the training plan to see.
    return (~(theta < _NEGLIGIBLE)).nonzero(as_tuple=True)

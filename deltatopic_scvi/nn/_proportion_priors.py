"""Priors on a cell's topics, as functions of its logits."""

import math
from typing import ClassVar

import torch
from torch import nn

from ._spec import Spec


class ProportionPrior(nn.Module):
    """The base class is the prior of topics that are given, which cost nothing."""

    topic_axes: ClassVar[dict[str, int]] = {}
    """For each tensor with a value per topic, the axis of the topics."""

    def __init__(self, n_topics: int) -> None:
        super().__init__()

    def kl(self, mean: torch.Tensor, sd: torch.Tensor) -> torch.Tensor:
        """Each cell's KL divergence from the prior, given the normal posterior of its logits."""
        return torch.zeros_like(mean[:, 0])

    def log_density(self, logits: torch.Tensor) -> torch.Tensor:
        """Each cell's normalised log density, for refinement and importance sampling. Only mixtures have one."""
        raise NotImplementedError


class NormalPrior(ProportionPrior):
    """The paper's N(0, I)."""

    def kl(self, mean: torch.Tensor, sd: torch.Tensor) -> torch.Tensor:
        """In closed form."""
        return (0.5 * (mean.square() + sd.square() - 1) - sd.log()).sum(1)

    def log_density(self, logits: torch.Tensor) -> torch.Tensor:
        """Of independent standard normals."""
        return -0.5 * (logits.square() + math.log(2 * math.pi)).sum(1)


class ClusterSizes(ProportionPrior):
    """For cells with a single topic, whose logits are the log of its exact posterior."""

    topic_axes: ClassVar = {"size_logits": 0}

    def __init__(self, n_topics: int) -> None:
        super().__init__(n_topics)
        self.size_logits = nn.Parameter(torch.zeros(n_topics))

    def kl(self, mean: torch.Tensor, sd: torch.Tensor) -> torch.Tensor:
        """From the clusters' learnt sizes."""
        shares = mean.exp()
        return (shares.xlogy(shares) - shares * self.size_logits.log_softmax(0)).sum(1)


PROPORTION_PRIORS: dict[str, type[ProportionPrior]] = {"normal": NormalPrior}
"""The choices of `proportion_prior`, for mixtures."""

DEFAULT_PROPORTION_PRIOR = "normal"


def proportion_prior(spec: Spec, n_topics: int) -> ProportionPrior:
    """The prior that a spec asks for."""
    kinds = {
        "mixed": PROPORTION_PRIORS[spec.proportion_prior],
        "single": ClusterSizes,
        "given": ProportionPrior,
    }
    return kinds[spec.membership](n_topics)

"""Priors on a cell's topics, and how its logits turn into what the decoders and the users get."""

import math
from typing import ClassVar

import torch
from torch import nn
from torch.nn.functional import softplus

from ._spec import Spec

_LOGIT_SD = 5.0
"""At the paper's 1, a pure cell pays about 20 nats, so proportions drift toward even and loadings grow to match."""
FULL_ACTIVITY = 4.0
"""The logit of a program that is fully on. Its activity is linear there, and fades out below zero."""
_FAINT_ACTIVITY, _FAINT_SLOPE = 0.1, 10.0


class ProportionPrior(nn.Module):
    """The base class is the prior of topics that are given, which cost nothing.

    Types share a cell, so their weights sum to 1. A program comes on top, and takes nothing from the type.
    """

    topic_axes: ClassVar[dict[str, tuple[int, ...]]] = {
        "is_program": (0,),
        "full_odds": (0,),
        "hosts": (0, 1),
    }
    """For each tensor with a value per topic, the axes of the topics."""
    hosts: torch.Tensor
    """Topics x topics: 1 where a program, in the column, can be on in the cells of a type."""
    is_program: torch.Tensor
    full_odds: torch.Tensor
    """In the proportions that users get, a program's odds against the cell's type at an activity of 1."""

    def __init__(self, n_topics: int) -> None:
        super().__init__()
        self.register_buffer("is_program", torch.zeros(n_topics, dtype=torch.bool))
        self.register_buffer("full_odds", torch.ones(n_topics))
        self.register_buffer("hosts", torch.zeros(n_topics, n_topics))

    def start(self, types: torch.Tensor, hosts: torch.Tensor) -> None:
        """Take note of the cells x types weights, and the types x programs `hosts`. Programs come after the types."""
        self.is_program[len(hosts) :] = True
        self.hosts[: len(hosts), len(hosts) :] = hosts

    def mix(self, logits: torch.Tensor) -> torch.Tensor:
        """The weight of each topic's loadings in each cell."""
        types = logits.masked_fill(self.is_program, -torch.inf).softmax(-1)
        return types + softplus(logits) / FULL_ACTIVITY * (types @ self.hosts)

    def shares(self, mixtures: torch.Tensor) -> torch.Tensor:
        """The proportions, which sum to 1."""
        odds = mixtures * self.full_odds
        return odds / (1 + (odds * self.is_program).sum(-1, keepdim=True))

    def kl(self, mean: torch.Tensor, sd: torch.Tensor) -> torch.Tensor:
        """Each cell's KL divergence from the prior, given the normal posterior of its logits."""
        return torch.zeros_like(mean[:, 0])

    def log_density(self, logits: torch.Tensor) -> torch.Tensor:
        """Each cell's normalised log density, for refinement and importance sampling. Only mixtures have one."""
        raise NotImplementedError


def activity_logits(activity: torch.Tensor) -> torch.Tensor:
    """The inverse of `mix` for programs, continued in a straight line where noise makes the activity negative."""
    logits = (activity.clamp_min(_FAINT_ACTIVITY) * FULL_ACTIVITY).clamp_max(30).expm1().log()
    return logits + _FAINT_SLOPE * (activity - _FAINT_ACTIVITY).clamp(-0.5, 0)


class NormalPrior(ProportionPrior):
    """The paper's N(0, I)."""

    centre: float | torch.Tensor
    sd: ClassVar = 1.0

    def __init__(self, n_topics: int) -> None:
        super().__init__(n_topics)
        self.centre = self._centre(n_topics)

    def _centre(self, n_topics: int) -> float | torch.Tensor:
        return 0.0

    def kl(self, mean: torch.Tensor, sd: torch.Tensor) -> torch.Tensor:
        """In closed form."""
        squares = ((mean - self.centre).square() + sd.square()) / self.sd**2
        return (0.5 * (squares - 1) - (sd / self.sd).log()).sum(1)

    def log_density(self, logits: torch.Tensor) -> torch.Tensor:
        """Of independent normals."""
        return -0.5 * (((logits - self.centre) / self.sd).square() + math.log(2 * math.pi * self.sd**2)).sum(
            1
        )


class SparsePrior(NormalPrior):
    """Wide enough for pure cells, and with a centre for each topic that learns how rare it is."""

    topic_axes: ClassVar = NormalPrior.topic_axes | {"centre": (0,)}
    sd: ClassVar = _LOGIT_SD

    def _centre(self, n_topics: int) -> torch.Tensor:
        return nn.Parameter(torch.zeros(n_topics))


class ClusterSizes(ProportionPrior):
    """For cells with a single topic, whose logits are the log of its exact posterior."""

    topic_axes: ClassVar = ProportionPrior.topic_axes | {"size_logits": (0,)}

    def __init__(self, n_topics: int) -> None:
        super().__init__(n_topics)
        self.size_logits = nn.Parameter(torch.zeros(n_topics))

    def start(self, types: torch.Tensor, hosts: torch.Tensor) -> None:
        """At the clusters' sizes."""
        self.size_logits.copy_((types.sum(0) + 1).log())

    def kl(self, mean: torch.Tensor, sd: torch.Tensor) -> torch.Tensor:
        """From the clusters' learnt sizes."""
        shares = mean.exp()
        return (shares.xlogy(shares) - shares * self.size_logits.log_softmax(0)).sum(1)


PROPORTION_PRIORS: dict[str, type[ProportionPrior]] = {"sparse": SparsePrior, "normal": NormalPrior}
"""The choices of `proportion_prior`, for mixtures."""
DEFAULT_PROPORTION_PRIOR = "sparse"


def proportion_prior(spec: Spec, n_topics: int) -> ProportionPrior:
    """The prior that a spec asks for."""
    kinds = {
        "mixed": PROPORTION_PRIORS[spec.proportion_prior],
        "single": ClusterSizes,
        "given": ProportionPrior,
    }
    return kinds[spec.membership](n_topics)

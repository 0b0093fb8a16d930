"""A genes x topics matrix of loadings with a spike-and-slab prior."""

from typing import ClassVar

import torch
from torch import nn

from ..kernels import spike_slab

_START_LOG_VARIANCE = -4.0
_MAX_PRIOR_LOGIT = 14.0


class SpikeSlab(nn.Module):
    """Each loading is on with its prior probability and then normal, or else zero; so is its posterior."""

    topic_axes: ClassVar = dict.fromkeys(("prior_logit", "logit", "mean", "log_variance"), (1,))

    prior_logit: torch.Tensor
    _noise: torch.Tensor

    def __init__(self, inclusion_prior: torch.Tensor, slab_variance: float) -> None:
        super().__init__()
        self.slab_variance = slab_variance
        prior_logit = inclusion_prior.double().logit().clamp(-_MAX_PRIOR_LOGIT, _MAX_PRIOR_LOGIT).float()
        self.register_buffer("prior_logit", prior_logit.contiguous())
        self.logit = nn.Parameter(self.prior_logit.clone())
        self.mean = nn.Parameter(torch.zeros_like(self.prior_logit))
        self.log_variance = nn.Parameter(torch.full_like(self.prior_logit, _START_LOG_VARIANCE))
        # Fresh normal numbers would cost more than the rest of a draw, so each one reads a window of these.
        noise = torch.randn(self.mean.numel() + 2**16, generator=torch.Generator().manual_seed(0))
        self.register_buffer("_noise", noise, persistent=False)

    def forward(self, generator: torch.Generator | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """A draw of the loadings with a `generator`, or else their mean, and their KL divergence from the prior."""
        if generator is not None:
            first = int(
                torch.randint(len(self._noise) - self.mean.numel(), (), generator=generator, device="cpu")
            )
            noise = self._noise[first : first + self.mean.numel()].view_as(self.mean)
        else:
            noise = torch.zeros_like(self.mean)
        return spike_slab(
            self.logit, self.mean, self.log_variance, self.prior_logit, noise, self.slab_variance
        )

    @torch.no_grad()
    def start_from(self, estimate: torch.Tensor, precision: torch.Tensor) -> torch.Tensor:
        """Take the posterior given independent normal estimates, and return its mean."""
        variance = 1 / (precision + 1 / self.slab_variance)
        self.mean.copy_(estimate * precision * variance)
        evidence = 0.5 * ((variance / self.slab_variance).log() + self.mean**2 / variance)
        # A saturated logit would take many steps to change its mind.
        self.logit.copy_(self.prior_logit + evidence.clamp_max(6))
        self.log_variance.copy_(variance.log().clamp_max(_START_LOG_VARIANCE))
        return self.logit.sigmoid() * self.mean

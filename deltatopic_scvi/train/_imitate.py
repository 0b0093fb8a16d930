"""Starting a module again, from proportions that were found some other way."""

import numpy as np
import torch

from ..data import Tensors, take
from ..module import TopicModule
from ._start import start_decoder

_SHARPNESS = 4
_STEPS = 400
_CELLS_A_STEP = 256
_LEARNING_RATE = 0.005


def start_from_proportions(module: TopicModule, sample: Tensors, theta: torch.Tensor) -> None:
    """Forget the loadings, which would carry the last fit's quirks over, and teach the encoder `theta`."""
    # A topic's loadings start from the cells that have the most of it.
    members = theta**_SHARPNESS
    start_decoder(module, sample, members / members.sum(1, keepdim=True))
    if module.amortised:
        _imitate(module, sample, theta)


def _imitate(module: TopicModule, sample: Tensors, theta: torch.Tensor) -> None:
    """Move the encoder's means toward `theta`, and keep its standard deviations."""
    encoder, rng = module.encoder, np.random.default_rng(0)
    with torch.no_grad():
        log_sd = encoder(sample)[1].log()
    optimizer = torch.optim.Adam(encoder.parameters(), _LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, _STEPS)
    for _ in range(_STEPS):
        rows = rng.integers(len(theta), size=_CELLS_A_STEP)
        mean, sd = encoder(take(sample, rows))
        # Proportions leave the level of the logits open, and the prior puts it at zero.
        drift = mean.mean(1).square().mean() + (sd.log() - log_sd[rows]).square().mean()
        (torch.nn.functional.cross_entropy(mean, theta[rows]) + 0.1 * drift).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

"""Starting a module again, from proportions that were found some other way."""

import numpy as np
import torch

from ..data import Minibatch
from ..module import TopicModule
from ._start import start_decoder, start_from_data

_SHARPNESS = 4
_STEPS = 400
_CELLS_A_STEP = 256
_LEARNING_RATE = 0.005


def start_from_proportions(
    module: TopicModule, sample: Minibatch, theta: torch.Tensor, *, trained: bool
) -> None:
    """Forget the loadings, which would carry the last fit's quirks over, and teach the encoder `theta`.

    Its columns are those of the results, and one of zeros is an empty topic.
    """
    columns = theta.any(0).nonzero()[:, 0].tolist()
    theta = theta[:, columns]
    if not trained or columns != module.columns.tolist():
        module.resize(len(columns), columns)
        start_from_data(module, sample, torch.Generator().manual_seed(0), theta)
    # A topic's loadings start from the cells that have the most of it.
    members = theta**_SHARPNESS
    start_decoder(module, sample, members / members.sum(1, keepdim=True).clamp_min(1e-30))
    if module.amortised:
        _imitate(module, sample, theta)


def _imitate(module: TopicModule, sample: Minibatch, theta: torch.Tensor) -> None:
    """Move the encoder's means toward `theta`, and keep its standard deviations."""
    encoder, rng = module.encoder, np.random.default_rng(0)
    with torch.no_grad():
        log_sd = encoder(sample)[1].log()
    optimizer = torch.optim.Adam(encoder.parameters(), _LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, _STEPS)
    for _ in range(_STEPS):
        rows = rng.integers(len(theta), size=_CELLS_A_STEP)
        mean, sd = encoder(sample.take(rows))
        # Proportions leave the level of the logits open, and the prior puts it at zero.
        drift = mean.mean(1).square().mean() + (sd.log() - log_sd[rows]).square().mean()
        (torch.nn.functional.cross_entropy(mean, theta[rows]) + 0.1 * drift).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

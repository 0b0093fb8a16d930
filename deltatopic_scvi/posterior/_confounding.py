"""What it costs a topic's levels that the batches' offsets are estimates too."""

import torch

from ..nn import Decoder

_LEAST_FREE_SHARE = 0.1
"""Of a topic's variance. The prior on offsets keeps even a topic that is a whole batch from having none."""


def variance_inflation(design: torch.Tensor, by_batch: torch.Tensor, decoder: Decoder) -> torch.Tensor:
    """For each column of the pools' `design`, one over the share of its variance that batches leave.

    `by_batch` is pools x batches, in molecules. What whole conditions differ in is not the batches'.
    """
    molecules, in_batch = by_batch.sum(1), by_batch.sum(0)
    centred = design - molecules @ design / molecules.sum().clamp_min(1e-12)
    means = decoder.without_conditions(by_batch.T @ centred / in_batch.clamp_min(1e-12)[:, None])
    told = in_batch @ means.square() / (molecules @ centred.square() + 1e-12)
    return 1 / (1 - told).clamp_min(_LEAST_FREE_SHARE)

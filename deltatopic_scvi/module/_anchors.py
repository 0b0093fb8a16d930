"""Placing a cell that lacks a modality among training cells that had several.

Eighty counts of chromatin, or ten proteins, fit many mixtures that no real cell has. With the anchors' mixtures as the
prior, such a cell gets the average of those that it could be.
"""

from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from ..data import Minibatch
from ..kernels import to_device
from ..nn import SparseDecoder, Weights, activity_logits

if TYPE_CHECKING:
    from ._module import TopicModule

_TINY = 1e-6
_NEIGHBOURS = 16


def _n_modalities(module: "TopicModule", cells: Minibatch) -> np.ndarray:
    return np.sum([cells.has_layers(decoder.layers).any(1) for decoder in module.decoders.values()], 0)


@torch.no_grad()
def set_anchors(module: "TopicModule", sample: Minibatch) -> None:
    """Keep the mixtures of cells from all over `sample` that have more than one modality."""
    if not len(rows := np.flatnonzero(_n_modalities(module, sample) > 1)):
        return
    anchors = module.encoder.anchors.zero_()
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), anchors.shape[1])).astype(np.int64)]
    anchors[:, : len(rows)] = module.mixtures(
        sample.take(rows).to(module.device), module.weights()[0], refine=True
    ).T


def toward_anchors(
    module: "TopicModule", cells: Minibatch, weights: Weights, logits: torch.Tensor
) -> torch.Tensor:
    """The logits, with those of cells that lack a modality moved to their posterior mean over the anchors.

    A cell whose counts single out one anchor knows more than the anchors do, and stays near its own best fit.
    """
    anchors, present = module.encoder.anchors.T, _n_modalities(module, cells)
    rows = np.flatnonzero((present > 0) & (present < len(module.decoders)))
    if not len(rows) or not len(anchors := anchors[anchors.any(1)]):
        return logits
    some, index, prior = cells.take(rows), to_device(torch.from_numpy(rows), logits.device), module.prior
    fits = [
        cast(SparseDecoder, module.decoder_of(layer)).compare(layer, some, anchors, weights)
        for layer, has in zip(module.layers, some.has_layers(module.layers).T, strict=True)
        if has.any()
    ]
    fit = torch.stack(fits).sum(0)
    chances, own = fit.softmax(1), _with_neighbours(prior.mix(logits[index]), anchors, fit, prior.is_program)
    mixtures = torch.lerp(chances @ anchors, own, chances.square().sum(1, True))
    types = (mixtures + _TINY).log()
    types = types - types[:, ~prior.is_program].mean(1, True)
    programs = activity_logits(mixtures / (mixtures @ prior.hosts + _TINY))
    return logits.index_copy(0, index, torch.where(prior.is_program, programs, types))


def _with_neighbours(
    own: torch.Tensor, anchors: torch.Tensor, fit: torch.Tensor, is_program: torch.Tensor
) -> torch.Tensor:
    """Up to halfway to the anchors that fit best, which know what the missing modality tells apart.

    It goes only as far as they are of the cell's own types, so a type without anchors keeps its place.
    """
    best, places = fit.topk(min(_NEIGHBOURS, len(anchors)), 1)
    votes = best - best[:, -1:] + _TINY
    near = (votes[:, :, None] * anchors[places]).sum(1) / votes.sum(1, True)
    return torch.lerp(own, near, (own.minimum(near) * ~is_program).sum(1, True) / 2)

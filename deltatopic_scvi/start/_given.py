"""Starting a module from proportions that were found some other way."""

import torch

from ..data import Minibatch
from ..module import TopicModule
from ._start import spectrum_of, start_at
from ._topics import Topics, full_strength

_HEAD_STEPS = 400
_LEADING_SHARE = 0.5
"""A topic that stays below this in the cells that have most of it comes on top of a type."""


def start_from_proportions(module: TopicModule, sample: Minibatch, theta: torch.Tensor) -> None:
    """Forget the last fit, and start at `theta`. Its columns are those of the results, and may be empty."""
    generator, strength = torch.Generator().manual_seed(0), full_strength(theta)
    is_program = (strength < _LEADING_SHARE * strength.max()) & module.spec.adds_programs
    types, programs = ((theta.any(0) & kind).nonzero()[:, 0] for kind in (~is_program, is_program))
    in_types = theta[:, types] + 1e-6
    odds = theta[:, programs] / in_types.sum(1, keepdim=True).clamp_min(1 - _LEADING_SHARE)
    topics = Topics.of_types(in_types / in_types.sum(1, keepdim=True)).with_shared(odds / full_strength(odds))
    with torch.no_grad():
        spectrum = spectrum_of(module, sample, theta.shape[1] - 1, generator)
    start_at(module, sample, spectrum, topics, [*types.tolist(), *programs.tolist()], _HEAD_STEPS, generator)
    module.prior.full_odds[len(types) :] = full_strength(odds)

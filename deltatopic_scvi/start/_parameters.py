"""Setting every parameter of a module so that it describes given topics."""

import math

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from ..data import Minibatch
from ..kernels import log_normalise, sum_by_gene
from ..module import TopicModule
from ..nn import activity_logits
from ._algebra import least_squares, with_constant
from ._clusters import members
from ._estimates import estimate
from ._spectrum import Basis
from ._topics import Topics

_CELLS_FOR_NOISE = 256
_RIDGE = 0.01
_MAIN_TYPE_SHARE = 0.95
_START_LOG_SD = -1.2
_HEAD_CELLS, _HEAD_RATE = 512, 0.02
_LEVEL_WEIGHT, _PROGRAM_WEIGHT = 0.1, 0.2
"""Of the squared errors in the logits, beside the cross entropy of the types."""


@torch.no_grad()
def start_decoders(module: TopicModule, sample: Minibatch, topics: Topics) -> None:
    """Set the loadings, the biases and the noise."""
    mixtures = topics.mixtures()
    few = np.unique(np.linspace(0, len(sample) - 1, _CELLS_FOR_NOISE).astype(np.int64))
    batches = members(sample.batch, module.n_batches, mixtures)
    estimates = {
        layer: estimate(counts, topics, batches, sample.covariates) for layer, counts in sample.counts.items()
    }
    for decoder in module.decoders.values():
        decoder.start(estimates, sample.take(few), mixtures[few])
    module.prior.start(topics.types, topics.hosts)


@torch.no_grad()
def start_branches(module: TopicModule, sample: Minibatch, bases: dict[str, Basis]) -> None:
    """Give the encoder's branches the principal axes, and learn how one layer predicts another."""
    encoder = module.encoder
    for layer, (table, spread) in bases.items():
        branch, counts = encoder.branches[layer], sample.counts[layer]
        seen, spread = (counts.totals > 0).to(table), spread.clamp_min(1e-2 * spread.max() + 1e-3)
        branch.depth.copy_(torch.where(seen > 0, counts.totals, torch.nan).nanquantile(0.5).nan_to_num(1.0))
        sums = sum_by_gene(counts, log_normalise(counts, branch.depth), seen[:, None])
        branch.centre.copy_(sums[:, 0] / seen.sum().clamp_min(1))
        branch.table[:, : len(spread)] = table
        # Weak components are boosted only halfway, since they are noisy.
        branch.gain[: len(spread)] = (spread * spread[: max(module.n_topics - 1, 1)].mean()).rsqrt()
    encoder.relate_layers(sample)


def start_head(
    module: TopicModule, sample: Minibatch, topics: Topics, n_steps: int, generator: torch.Generator
) -> None:
    """Teach the encoder to give the topics: a ridge regression, and then some steps of its small network."""
    encoder, n_topics, n_types = module.encoder, module.n_topics, topics.types.shape[1]
    types = torch.lerp(topics.types, torch.full_like(topics.types, 1 / n_types), 1 - _MAIN_TYPE_SHARE)
    programs = activity_logits(topics.programs)
    with torch.no_grad():
        features = _without_nuisance(module, sample, topics)
        height = math.log(_MAIN_TYPE_SHARE / (1 - _MAIN_TYPE_SHARE) * n_types)
        logits = torch.cat([height * (topics.types - 1 / n_types), programs], 1)
        solution = least_squares(with_constant(features), logits, _RIDGE)
        for weights in encoder.hidden.parameters():
            weights.copy_((2 * torch.rand(weights.shape, generator=generator) - 1) / features.shape[1] ** 0.5)
        encoder.output.weight.zero_()
        encoder.linear.weight.zero_()
        encoder.linear.weight[:n_topics] = solution[:-1].T
        encoder.linear.bias[:n_topics] = solution[-1]
        encoder.linear.bias[n_topics:] = _START_LOG_SD
    head = [p for part in (encoder.linear, encoder.hidden, encoder.output) for p in part.parameters()]
    optimizer = torch.optim.Adam(head, lr=_HEAD_RATE, fused=True)
    for step in range(n_steps):
        optimizer.param_groups[0]["lr"] = _HEAD_RATE * min(1, 2 * (1 - step / n_steps))
        rows = torch.randint(len(features), (_HEAD_CELLS,), generator=generator).to(features.device)
        of_types, of_programs = encoder.head(features[rows])[0].split([n_types, n_topics - n_types], 1)
        # Proportions leave the level of the logits open, and the prior puts it at zero.
        loss = cross_entropy(of_types, types[rows]) + _LEVEL_WEIGHT * of_types.mean(1).square().mean()
        (loss + _PROGRAM_WEIGHT * (of_programs - programs[rows]).square().sum(1).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()


def _without_nuisance(module: TopicModule, sample: Minibatch, topics: Topics) -> torch.Tensor:
    """Set the encoder's shifts to what batches and covariates add beside the topics, and give the features left."""
    encoder, main = module.encoder, next(iter(module.decoders.values()))
    features, mixtures = encoder.features(sample), topics.mixtures()
    batches = members(sample.batch, module.n_batches, mixtures)
    nuisance = torch.cat([main.without_conditions(batches.T).T, sample.covariates], 1)
    if module.n_batches > 1 or sample.covariates.shape[1]:
        # What the topics explain too is left to them.
        nuisance = nuisance - mixtures @ least_squares(mixtures, nuisance)
        shifts = least_squares(nuisance, features, 1 / len(nuisance))
        encoder.batch_shifts.copy_(shifts[: module.n_batches])
        encoder.covariate_shifts.copy_(shifts[module.n_batches :])
    return encoder.corrected(features, sample)

"""Starting a module from a sample of its training cells."""

from dataclasses import replace

import torch

from ..data import Minibatch
from ..module import TopicModule
from ._algebra import principal, with_constant
from ._batches import across_batches
from ._clusters import members
from ._interactions import Interactions, free_of_batches
from ._joint import JointSpectrum, damping
from ._parameters import start_branches, start_decoders, start_head
from ._residuals import Residuals
from ._sample import with_counts, without_copies
from ._seeds import match_seeds
from ._settle import measure_shares
from ._spectrum import Axes, Spectrum
from ._topics import Topics, fewer_axes, find_clusters, find_topics

_HEAD_STEPS = 60
_MIXED_PROGRAM_ODDS = 0.5
"""Where all topics share a cell, a program that is fully on starts with a third of it."""


def start_from_data(module: TopicModule, sample: Minibatch) -> None:
    """Choose the topics and set every parameter. The same cells always give the same start."""
    sample, spec, generator = (
        without_copies(with_counts(sample)),
        module.spec,
        torch.Generator().manual_seed(0),
    )
    limit = spec.n_topics or spec.max_topics
    with torch.no_grad():
        spectrum = spectrum_of(module, sample, 0 if spec.membership == "given" else limit - 1, generator)
        if spec.membership == "given":
            topics, columns = Topics.of_types(members(sample.labels, limit, sample.covariates)), None
        elif spec.membership == "single":
            topics, columns = find_clusters(_axes(module, sample, spectrum, limit - 1)), None
        else:
            topics, columns = _seeded_topics(module, sample, spectrum, limit)
        if topics.programs.shape[1] and not spec.adds_programs:
            mixed = topics.mixtures() + 1e-4
            mixed[:, topics.types.shape[1] :] *= _MIXED_PROGRAM_ODDS
            topics = Topics.of_types(mixed / mixed.sum(1, keepdim=True))
    start_at(module, sample, spectrum, topics, columns, _HEAD_STEPS, generator)
    measure_shares(module, topics.mixtures())


def spectrum_of(module: TopicModule, sample: Minibatch, n_axes: int, generator: torch.Generator) -> Spectrum:
    """Of what batches and covariates leave, where a condition that whole batches have is not theirs to take."""
    batches = members(sample.batch, module.n_batches, sample.covariates)
    batches = next(iter(module.decoders.values())).without_conditions(batches.T).T
    nuisance, modalities = with_constant(torch.cat([batches, sample.covariates], 1)), module.spec.modalities
    if len(modalities) > 1:
        return JointSpectrum(sample, modalities, nuisance, n_axes, generator)
    return Spectrum(
        sample, nuisance, n_axes, generator, damping(next(iter(modalities.values())), len(sample))
    )


def start_at(
    module: TopicModule,
    sample: Minibatch,
    spectrum: Spectrum,
    topics: Topics,
    columns: list[int] | None,
    n_head_steps: int,
    generator: torch.Generator,
) -> None:
    """Build the module afresh for these topics, which go in `columns` of the results."""
    bases = spectrum.bases()
    module.resize(len(topics), columns, max(len(basis.spread) for basis in bases.values()))
    start_decoders(module, sample, topics)
    start_branches(module, sample, bases)
    if module.amortised:
        start_head(module, sample, topics, n_head_steps, generator)


def _axes(module: TopicModule, sample: Minibatch, spectrum: Spectrum, limit: int) -> Axes:
    """The strongest axes. Where those left out are many and nearly as strong, they help to place the types."""
    n_axes = spectrum.n_real if spectrum.goes_on_after(limit) else limit
    return fewer_axes(
        _across_batches(module, sample, spectrum, _strongest(module, sample, spectrum, n_axes)), limit
    )


def _strongest(module: TopicModule, sample: Minibatch, spectrum: Spectrum, limit: int) -> Axes:
    """Of the axes that are not one type's differences between batches."""
    if module.n_batches > 1 and spectrum.n_real:
        axes = spectrum.strongest(spectrum.n_real)
        moved = _across_batches(module, sample, spectrum, axes)
        free = free_of_batches(
            moved, axes.scores, sample.batch, module.spec.batch_conditions, spectrum.matrix
        )
        if free.shape[1] < len(free):
            return axes.rotated(
                free @ principal(axes.scores @ free * axes.weights.sqrt()[:, None])[1][:, :limit]
            )
    return spectrum.strongest(limit)


def _across_batches(module: TopicModule, sample: Minibatch, spectrum: Spectrum, axes: Axes) -> Axes:
    if module.n_batches == 1 or not axes.scores.shape[1]:
        return axes
    allowed = next(iter(module.decoders.values())).without_conditions
    batch_means = allowed(spectrum.nuisance_effects(axes)[: module.n_batches])
    scores = across_batches(axes.scores, batch_means, sample.batch, axes.weights, allowed)
    scores = scores - axes.weights @ scores / axes.weights.sum()
    return replace(axes, scores=scores, halves=axes.halves + (scores - axes.scores) / 2)


def _seeded_topics(
    module: TopicModule, sample: Minibatch, spectrum: Spectrum, limit: int
) -> tuple[Topics, list[int]]:
    """The topics and their columns. Each seed has a column, even if it stays empty, so others may have to make room."""
    main, n_seeds = next(iter(module.spec.modalities.values())), module.spec.n_seeded
    seeds = torch.zeros(main.n_features, 0) if main.seeds is None else main.seeds
    seeds = (seeds > main.inclusion_prior).to(sample.batch.device)
    for n_axes in range(min(limit - 1, spectrum.n_real), -1, -1):
        topics = find_topics(_axes(module, sample, spectrum, n_axes))
        matched = match_seeds(spectrum, topics, seeds, len(main.design)) if n_seeds else {}
        if (room := limit - n_seeds - (len(topics) - len(matched))) >= 0:
            break
    else:
        raise ValueError(
            f"The seeds take all {limit} topics, and no cell type of this data fits one of them. Leave out `n_topics`."
        )
    interactions = Interactions(topics.types.argmax(1), sample.batch, module.spec.batch_conditions)
    residuals = Residuals(spectrum, topics, interactions)
    for seed in sorted(set(range(n_seeds)) - set(matched)):
        direction = torch.zeros_like(spectrum.loadings[:, :1])
        direction[: len(seeds) * len(main.design), 0] = seeds[:, seed].repeat(len(main.design))
        if residuals.supports(direction):
            matched[seed], topics = len(topics), residuals.add(topics, direction)
            residuals = Residuals(spectrum, topics, interactions)
    topics = residuals.add(topics, residuals.search(room))
    column_of, free = {topic: seed for seed, topic in matched.items()}, iter(range(n_seeds, limit))
    return topics, [column_of[topic] if topic in column_of else next(free) for topic in range(len(topics))]

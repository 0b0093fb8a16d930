"""Plain counts in each topic's cells, which a marker list shows beside the model's effects."""

from typing import NamedTuple

import torch

from ..data import Cells, Rows
from ..kernels import sum_by_gene
from ..module import TopicModule
from ..start import means, reach
from ._results import TopicCounts

_LEAST_CELLS_A_CHUNK = 1024
"""Each chunk costs a pass over all features, of which chromatin has 200,000."""
_HOLDS = 0.5
"""A topic's cells have at least this share of the weight that it reaches."""


class Extent(NamedTuple):
    """Where the topics are, on the CPU."""

    is_program: torch.Tensor
    reach: torch.Tensor
    """Each topic's weight in the cells that have most of it."""
    together: torch.Tensor
    """Topics x topics: the mean weights of all topics in the cells of each. Those of the types sum to 1."""


@torch.no_grad()
def count_by_topic(module: TopicModule, cells: Cells, rows: Rows) -> tuple[Extent, dict[str, TopicCounts]]:
    """The topics' extent, and each layer's counts in their cells."""
    weights, size = module.weights()[0], max(cells.chunk_size(module.device), _LEAST_CELLS_A_CHUNK)
    parts = [
        module.mixtures(chunk, weights, refine=False) * (chunk.totals() > 0)[:, None]
        for chunk in cells.chunks(rows, module.device, size)
    ]
    every = torch.cat(parts)
    top = reach(every)
    together = means(every, (every >= _HOLDS * top).to(every))
    sums = {layer: top.new_zeros(2, width, len(top)) for layer, width in module.spec.n_features.items()}
    sizes = {layer: torch.zeros_like(top) for layer in sums}
    for chunk, mixtures in zip(cells.chunks(rows, module.device, size), parts, strict=True):
        for layer, counts in chunk.counts.items():
            # A cell with no unspliced molecules is evidence, but one that lacks the whole modality is not.
            measured = torch.stack(
                [chunk.counts[name].totals for name in module.decoder_of(layer).layers]
            ).any(0)
            holds = ((mixtures >= _HOLDS * top) & measured[:, None]).to(top)
            sums[layer][0] += sum_by_gene(counts, counts.values, holds)
            sums[layer][1] += sum_by_gene(counts, counts.values.sign(), holds)
            sizes[layer] += holds.sum(0)
    averages = {layer: (sums[layer] / sizes[layer].clamp_min(1)).cpu().clone() for layer in sums}
    counted = {
        layer: TopicCounts(averages[layer][0], averages[layer][1], sizes[layer].cpu()) for layer in sums
    }
    return Extent(module.prior.is_program.cpu(), top.cpu(), together.cpu()), counted

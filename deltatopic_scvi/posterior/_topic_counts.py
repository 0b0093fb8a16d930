"""Plain counts in each topic's cells, which a marker list shows beside the model's effects."""

import torch

from ..data import Cells, Rows
from ..kernels import sum_by_gene
from ..module import TopicModule
from ..start import reach
from ._results import TopicCounts

_LEAST_CELLS_A_CHUNK = 1024
"""Each chunk costs a pass over all features, of which chromatin has 200,000."""
_HOLDS = 0.5
"""A topic's cells have at least this share of the weight that it reaches."""


@torch.no_grad()
def count_by_topic(
    module: TopicModule, cells: Cells, rows: Rows
) -> tuple[torch.Tensor, dict[str, TopicCounts]]:
    """The topics' reach, and each layer's counts in their cells."""
    weights, size = module.weights()[0], max(cells.chunk_size(module.device), _LEAST_CELLS_A_CHUNK)
    parts = [
        module.mixtures(chunk, weights, refine=False) * (chunk.totals() > 0)[:, None]
        for chunk in cells.chunks(rows, module.device, size)
    ]
    top = reach(torch.cat(parts))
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
    means = {layer: (sums[layer] / sizes[layer].clamp_min(1)).cpu().clone() for layer in sums}
    return top, {layer: TopicCounts(means[layer][0], means[layer][1], sizes[layer].cpu()) for layer in sums}

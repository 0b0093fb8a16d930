"""How the loadings scatter over the genes that a cell holds, which is about the curvature of its likelihood."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from ._counts import SparseCounts
from ._jit import empty, is_tuned_for, kernel, share
from ._projection import plain_project
from ._simd import WIDTH, accumulate, address, load, product, splat, store
from ._tiles import GENES_IN_CACHE, accumulate_rows, clear, floats

_NO_WEIGHT = 1e-20
_GENES_A_STRIDE, _LONGEST_STRIDE = 200, 8
_FEW_MOLECULES = 2
"""A cell with many genes needs only some of those that it holds so seldom, which are the most and matter least."""


def plain_scatter(counts: SparseCounts, repeats: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Cells x topics x topics: the weighted sum of squares of the genes' `weights` around their mean.

    A gene's first molecule has a weight of 1, and each further one that of the cell's `repeats`. Of the genes
    with few molecules, every so many-th stands for those in between.
    """
    cells, values = counts.cells(), counts.values
    strides = (1 + counts.offsets.diff() // _GENES_A_STRIDE).clamp_max(_LONGEST_STRIDE)[cells]
    chosen = (torch.arange(len(values), device=counts.device) - counts.offsets[cells]) % strides == 0
    votes = torch.where(values > 1, 1 + (values - 1) * repeats[cells], values)
    votes = torch.where(values > _FEW_MOLECULES, votes, votes * strides * chosen)
    none = torch.zeros_like(weights[:, 0])
    sums, totals = plain_project(counts, votes, none, weights), counts.sum_by_cell(votes) + _NO_WEIGHT
    squares = [plain_project(counts, votes, none, weights * column[:, None]) for column in weights.T]
    return torch.stack(squares, 1) - sums[:, None] * (sums / totals[:, None])[:, :, None]


def scatter(counts: SparseCounts, repeats: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The same as `plain_scatter`, by the fastest means."""
    if not is_tuned_for(repeats, weights):
        return plain_scatter(counts, repeats, weights)
    n_topics = weights.shape[1]
    out = empty(len(counts), n_topics, n_topics)
    _scatter(counts.offsets, counts.genes, counts.values, repeats, pad(weights, (0, -n_topics % WIDTH)), out)
    return out


@kernel
def _scatter(
    thread: int, n_threads: int, offsets: Any, genes: Any, values: Any, repeats: Any, weights: Any, out: Any
) -> None:
    n_topics, width, block = out.shape[1], weights.shape[1], GENES_IN_CACHE * weights.shape[1]
    memory = floats(2 * block + (width + 1) * width)
    rows, voted, sums = address(memory), address(memory[block:]), address(memory[2 * block :])
    squares, index, x, table = (
        address(memory[2 * block + width :]),
        address(genes),
        address(values),
        address(weights),
    )
    first, last = share(len(out), thread, n_threads)
    kept_genes, kept_votes = np.empty(len(weights) + 1, np.int32), np.empty(len(weights) + 1, np.float32)
    for cell in range(first, last):
        kept, votes = address(kept_genes), address(kept_votes)
        clear(sums, (width + 1) * width)
        total, repeat, result = np.float32(_NO_WEIGHT), repeats[cell], address(out[cell])
        stride, n_kept, phase = (
            min(1 + (offsets[cell + 1] - offsets[cell]) // _GENES_A_STRIDE, _LONGEST_STRIDE),
            0,
            0,
        )
        for i in range(offsets[cell], offsets[cell + 1]):
            # Written in any case, and kept or not without a branch.
            vote, is_few = (
                np.float32(1) + (x[i] - np.float32(1)) * repeat if x[i] > 1 else x[i],
                x[i] <= _FEW_MOLECULES,
            )
            kept[n_kept], votes[n_kept] = index[i], vote * np.float32(stride) if is_few else vote
            n_kept += (not is_few) | (phase == 0)
            phase = 0 if phase + 1 == stride else phase + 1
        for start in range(0, n_kept, GENES_IN_CACHE):
            n = min(GENES_IN_CACHE, n_kept - start)
            for j in range(n):
                total += votes[start + j]
            for column in range(0, width, WIDTH):
                partial = splat(0)
                for j in range(n):
                    vote, row = votes[start + j], load(table, kept[start + j] * width + column)
                    store(rows, j * width + column, row)
                    store(voted, j * width + column, vote * row)
                    partial += vote * row
                accumulate(sums, column, partial)
            for column in range(0, width, WIDTH):
                # Blocks below the diagonal are mirrored later.
                for topic in range(0, min(column + WIDTH, n_topics), 4):
                    four = product(rows, topic, 1, width, voted, column, width, n)
                    accumulate_rows(squares, topic * width + column, width, four)
        for topic in range(n_topics):
            mean = sums[topic] / total
            for other in range(topic, n_topics):
                value = squares[topic * width + other] - mean * sums[other]
                result[topic * n_topics + other] = result[other * n_topics + topic] = value
    memory[0] = kept_genes[0] = kept_votes[0] = 0  # the pointers alone wouldn't keep them alive

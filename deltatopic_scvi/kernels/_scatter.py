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


def plain_scatter(counts: SparseCounts, repeats: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Cells x topics x topics: the weighted sum of squares of the genes' `weights` around their mean.

    A gene's first molecule has a weight of 1, and each further one that of the cell's `repeats`.
    """
    votes = counts.values.clamp_max(1) + (counts.values - 1).relu() * repeats[counts.cells()]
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
    for cell in range(first, last):
        clear(sums, (width + 1) * width)
        total, repeat, result = np.float32(_NO_WEIGHT), repeats[cell], address(out[cell])
        for start in range(offsets[cell], offsets[cell + 1], GENES_IN_CACHE):
            n = min(GENES_IN_CACHE, offsets[cell + 1] - start)
            for column in range(0, width, WIDTH):
                partial, votes = splat(0), np.float32(0)
                for j in range(n):
                    once = min(x[start + j], np.float32(1))
                    vote, row = (
                        once + (x[start + j] - once) * repeat,
                        load(table, index[start + j] * width + column),
                    )
                    store(rows, j * width + column, row)
                    store(voted, j * width + column, vote * row)
                    partial += vote * row
                    votes += vote
                accumulate(sums, column, partial)
            total += votes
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
    memory[0] = 0  # the pointers alone wouldn't keep it alive

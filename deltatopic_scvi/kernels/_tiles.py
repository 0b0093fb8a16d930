"""The decoder's three matrix products, on a tile of cells that stays in the cache.

A tile holds one cell a lane, so its arrays are genes x lanes or topics x lanes. Weights are genes x topics,
both padded to a multiple of four. A tile's cells come from few batches, and a mask picks each one's lanes.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from ._jit import empty, inline, thread_count, worker
from ._simd import WIDTH, Pointer, Vector, accumulate, address, load, product, round_up, store, total

ABSENT = -1e4
"""The bias of a gene that must not count. It is finite so that a mask can zero it."""

GENES_IN_CACHE = 64


class Linear(NamedTuple):
    """Padded weights and bias, with one copy of their gradients a thread, or none."""

    weights: Any
    bias: Any
    d_weights: Any
    d_bias: Any

    @classmethod
    def prepare(cls, weights: torch.Tensor, bias: torch.Tensor, *, with_gradients: bool) -> "Linear":
        """Lay out a genes x topics and a batches x genes tensor for a kernel."""
        n_genes, n_topics = weights.shape
        extra_genes, copies = -n_genes % 4, thread_count() * with_gradients
        tensors = (
            pad(weights, (0, -n_topics % 4, 0, extra_genes)) if extra_genes or n_topics % 4 else weights,
            pad(bias, (0, extra_genes), value=ABSENT),
            empty(copies, n_genes + extra_genes, round_up(n_topics)),
            empty(copies, len(bias), n_genes + extra_genes),
        )
        return cls(*(tensor.detach().contiguous().numpy() for tensor in tensors))

    def gradients(self, n_genes: int, n_topics: int) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The gradients of the weights and the bias, summed over threads."""
        if not len(self.d_weights):
            return None, None
        d_weights, d_bias = torch.from_numpy(self.d_weights), torch.from_numpy(self.d_bias)
        for thread in range(1, len(d_weights)):
            d_weights[0].add_(d_weights[thread])
        return d_weights[0, :n_genes, :n_topics], d_bias.sum(0)[:, :n_genes]


class Tile(NamedTuple):
    """One thread's working memory."""

    values: Any
    """Genes x lanes: the log rates, which a likelihood turns into their gradients over `scales`."""
    scales: Any
    theta: Any
    scaled_theta: Any
    d_theta: Any
    batches: Any
    """How many batches the tile holds, then which."""
    masks: Any


@worker
def floats(n: int) -> Any:
    """Zeros that start on a cache line, since a vector that straddles two costs double."""
    memory = np.zeros(n + 16, np.float32)
    skip = -np.int64(memory.ctypes.data) % 64 // 4
    return memory[skip : skip + n]


@worker
def new_tile(linear: Linear, thread: int) -> Tile:
    """Allocate a thread's tile and clear its gradients."""
    n_genes, n_topics = linear.weights.shape
    if len(linear.d_weights):
        clear(address(linear.d_weights[thread]), linear.d_weights[thread].size)
        clear(address(linear.d_bias[thread]), linear.d_bias[thread].size)
    return Tile(
        floats(n_genes * WIDTH),
        floats(WIDTH),
        floats(n_topics * WIDTH),
        floats(linear.d_weights.shape[2] * WIDTH),
        floats(n_topics * WIDTH),
        np.empty(WIDTH + 1, np.int64),
        floats(WIDTH * WIDTH),
    )


@inline
def clear(pointer: Pointer, n: int) -> None:
    """Write `n` zeros."""
    for i in range(n):
        pointer[i] = 0


@worker
def load_cells(tile: Tile, cells: Any, theta: Any, batch: Any) -> None:
    """Put up to `WIDTH` cells, sorted by batch, into the lanes."""
    clear(address(tile.scales), WIDTH)
    clear(address(tile.masks), WIDTH * WIDTH)
    n_batches = 0
    for lane in range(len(cells)):
        cell = cells[lane]
        if n_batches == 0 or batch[cell] != tile.batches[n_batches]:
            n_batches += 1
            tile.batches[n_batches] = batch[cell]
        tile.masks[(n_batches - 1) * WIDTH + lane] = 1
        for topic in range(theta.shape[1]):
            tile.theta[topic * WIDTH + lane] = theta[cell, topic]
    tile.batches[0] = n_batches


@worker
def predict(tile: Tile, linear: Linear, first: int, last: int) -> None:
    """Fill a range of genes with `weights @ theta + bias`."""
    n_genes, n_topics = linear.weights.shape
    out, weights, bias = address(tile.values), address(linear.weights), address(linear.bias)
    batches, masks = address(tile.batches), address(tile.masks)
    for gene in range(first, last, 4):
        c0, c1, c2, c3 = product(
            weights, gene * n_topics, n_topics, 1, address(tile.theta), 0, WIDTH, n_topics
        )
        for j in range(batches[0]):
            mask, at = load(masks, j * WIDTH), batches[j + 1] * n_genes + gene
            c0 += bias[at] * mask
            c1 += bias[at + 1] * mask
            c2 += bias[at + 2] * mask
            c3 += bias[at + 3] * mask
        store(out, gene * WIDTH, c0)
        store(out, (gene + 1) * WIDTH, c1)
        store(out, (gene + 2) * WIDTH, c2)
        store(out, (gene + 3) * WIDTH, c3)


@inline
def accumulate_rows(out: Pointer, at: int, stride: int, rows: tuple[Vector, Vector, Vector, Vector]) -> None:
    """Add four rows of a product to a matrix."""
    accumulate(out, at, rows[0])
    accumulate(out, at + stride, rows[1])
    accumulate(out, at + 2 * stride, rows[2])
    accumulate(out, at + 3 * stride, rows[3])


@worker
def backpropagate(tile: Tile, linear: Linear, thread: int, cells: Any, d_theta: Any) -> None:
    """Add the tile's part to the gradients of `theta` and, if they are wanted, the weights and bias."""
    n_genes, n_topics = linear.weights.shape
    width = linear.d_weights.shape[2]
    slopes, weights, scaled_theta = address(tile.values), address(linear.weights), address(tile.scaled_theta)
    clear(address(tile.d_theta), n_topics * WIDTH)
    for lane in range(WIDTH):
        for topic in range(n_topics):
            scaled_theta[lane * width + topic] = tile.theta[topic * WIDTH + lane] * tile.scales[lane]
    for first in range(0, n_genes, GENES_IN_CACHE):
        last = min(first + GENES_IN_CACHE, n_genes)
        for topic in range(0, n_topics, 4):
            rows = product(
                weights, first * n_topics + topic, 1, n_topics, slopes, first * WIDTH, WIDTH, last - first
            )
            accumulate_rows(address(tile.d_theta), topic * WIDTH, WIDTH, rows)
        if not len(linear.d_weights):
            continue
        d_weights, d_bias = address(linear.d_weights[thread]), address(linear.d_bias[thread])
        for gene in range(first, last, 4):
            for topic in range(0, width, WIDTH):
                rows = product(slopes, gene * WIDTH, WIDTH, 1, scaled_theta, topic, width, len(cells))
                accumulate_rows(d_weights, gene * width + topic, width, rows)
        for j in range(tile.batches[0]):
            mask = load(address(tile.masks), j * WIDTH) * load(address(tile.scales), 0)
            at = tile.batches[j + 1] * n_genes
            for gene in range(first, last):
                d_bias[at + gene] += total(load(slopes, gene * WIDTH) * mask)
    for lane in range(len(cells)):
        for topic in range(d_theta.shape[1]):
            d_theta[cells[lane], topic] += tile.d_theta[topic * WIDTH + lane] * tile.scales[lane]

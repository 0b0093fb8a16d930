"""Passes over sparse rows. One program takes a whole row, so every sum has one order."""

import torch
import triton
import triton.language as tl

from .. import _scatter as plain
from .._counts import SparseCounts
from ._jit import Block, kernel

_VALUES_TO_COPY, _VALUES_TO_SCATTER = tl.constexpr(512), tl.constexpr(64)
_FLOATS_A_STEP, _COLUMNS = 2048, 64
_NO_WEIGHT, _FEW_MOLECULES = tl.constexpr(plain.NO_WEIGHT), tl.constexpr(plain.FEW_MOLECULES)
_GENES_A_STRIDE, _LONGEST_STRIDE = tl.constexpr(plain.GENES_A_STRIDE), tl.constexpr(plain.LONGEST_STRIDE)


def copy_rows(source: SparseCounts, rows: torch.Tensor, target: SparseCounts) -> None:
    """Fill `target`'s genes and values with those of `source`'s rows."""
    arrays = (source.offsets, source.genes, source.values, target.offsets, target.genes, target.values)
    _copy((len(rows),), rows, *arrays)


@kernel
def _copy(
    rows: Block, offsets: Block, genes: Block, values: Block, new_offsets: Block, new_genes: Block, new_values: Block
) -> None:  # fmt: skip
    row = tl.program_id(0)
    start, stop = tl.load(new_offsets + row), tl.load(new_offsets + row + 1)
    shift = tl.load(offsets + tl.load(rows + row)) - start
    for first in range(start, stop, _VALUES_TO_COPY):
        at = first + tl.arange(0, _VALUES_TO_COPY)
        tl.store(new_genes + at, tl.load(genes + at + shift, at < stop), at < stop)
        tl.store(new_values + at, tl.load(values + at + shift, at < stop), at < stop)


def times(
    offsets: torch.Tensor, indices: torch.Tensor, values: torch.Tensor, table: torch.Tensor
) -> torch.Tensor:
    """A CSR matrix times a dense one."""
    out, columns = table.new_empty(len(offsets) - 1, table.shape[1]), _COLUMNS if table.shape[1] > 1 else 1
    grid, step = (len(out), triton.cdiv(out.shape[1], columns)), min(_FLOATS_A_STEP // columns, 512)
    _times(grid, offsets, indices, values, table, out, out.shape[1], step=step, columns=columns)
    return out


@kernel
def _times(
    offsets: Block, indices: Block, values: Block, table: Block, out: Block, width: Block,
    step: tl.constexpr, columns: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * columns + tl.arange(0, columns)
    stop, sums = tl.load(offsets + row + 1), tl.zeros((step, columns), tl.float32)
    for first in range(tl.load(offsets + row), stop, step):
        at = first + tl.arange(0, step)[:, None]
        places = table + tl.load(indices + at, at < stop, 0).to(tl.int64) * width + column[None, :]
        sums += tl.load(values + at, at < stop, 0.0) * tl.load(
            places, (at < stop) & (column[None, :] < width), 0.0
        )
    tl.store(out + row * width + column, tl.sum(sums, 0), column < width)


def scatter(counts: SparseCounts, repeats: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """As `plain_scatter`."""
    n_topics = weights.shape[1]
    out, size = weights.new_empty(len(counts), n_topics, n_topics), max(triton.next_power_of_2(n_topics), 32)
    rows = (counts.offsets, counts.genes, counts.values)
    _scatter(
        (len(out),), *rows, repeats, weights, out, n_topics, size=size, num_warps=size // 16, num_stages=1
    )
    return out


@kernel
def _scatter(
    offsets: Block, genes: Block, values: Block, repeats: Block, weights: Block, out: Block, n_topics: Block,
    size: tl.constexpr,
) -> None:  # fmt: skip
    cell, topic = tl.program_id(0).to(tl.int64), tl.arange(0, size)
    start, repeat = tl.load(offsets + cell), tl.load(repeats + cell)
    length = (tl.load(offsets + cell + 1) - start).to(tl.int32)
    stride = tl.minimum(1 + length // _GENES_A_STRIDE, _LONGEST_STRIDE)
    squares, sums = tl.zeros((size, size), tl.float32), tl.zeros((size,), tl.float32)
    totals = tl.zeros((_VALUES_TO_SCATTER,), tl.float32)
    for first in range(0, length, _VALUES_TO_SCATTER):
        at = first + tl.arange(0, _VALUES_TO_SCATTER)
        count = tl.load(values + start + at, at < length, 0.0)
        votes = tl.where(count > 1, 1 + (count - 1) * repeat, count)
        votes = tl.where(count > _FEW_MOLECULES, votes, tl.where(at % stride == 0, votes * stride, 0.0))
        places = weights + tl.load(genes + start + at, at < length, 0)[:, None] * n_topics + topic[None, :]
        rows = tl.load(places, (votes[:, None] > 0) & (topic[None, :] < n_topics), 0.0)
        voted = rows * votes[:, None]
        squares = tl.dot(tl.trans(rows), voted, squares, input_precision="ieee")
        sums += tl.sum(voted, 0)
        totals += votes
    squares -= sums[:, None] * (sums / (tl.sum(totals) + _NO_WEIGHT))[None, :]
    places = out + (cell * n_topics + topic[:, None]) * n_topics + topic[None, :]
    tl.store(places, squares, (topic[:, None] < n_topics) & (topic[None, :] < n_topics))

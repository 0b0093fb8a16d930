"""Log-normalised sparse counts times a dense table: the encoder's first layer, and the start's SVD."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import embedding_bag, pad

from ._counts import SparseCounts
from ._jit import empty, inline, is_tuned_for, kernel, share, thread_count, worker
from ._simd import (
    WIDTH,
    accumulate,
    address,
    load,
    load_before,
    log1p,
    prefetch,
    round_up,
    splat,
    store,
    store_before,
)

_STEP = 2 * WIDTH
_TABLE_FLOATS_IN_CACHE = 2**16
_CELLS_AHEAD, _VALUES_AHEAD, _VALUES_A_LINE = 2, 128, 16


def plain_log_normalise(
    counts: SparseCounts, depth: torch.Tensor, sizes: torch.Tensor | None = None
) -> torch.Tensor:
    """`log1p` of the stored values, with each cell scaled from its size, by default its total, to `depth`."""
    return torch.log1p(counts.values * _scales(counts, depth, sizes)[counts.cells()])


def log_normalise(
    counts: SparseCounts, depth: torch.Tensor, sizes: torch.Tensor | None = None
) -> torch.Tensor:
    """The same as `plain_log_normalise`, by the fastest means."""
    if not is_tuned_for(counts.values, depth):
        return plain_log_normalise(counts, depth, sizes)
    features = empty(len(counts.values))
    _log_normalise(counts.offsets, counts.values, _scales(counts, depth, sizes), features)
    return features


def _scales(counts: SparseCounts, depth: torch.Tensor, sizes: torch.Tensor | None) -> torch.Tensor:
    return depth / (counts.totals if sizes is None else sizes).clamp_min(1e-6)


def plain_project(
    counts: SparseCounts, features: torch.Tensor, centre: torch.Tensor, table: torch.Tensor
) -> torch.Tensor:
    """`(F - centre) @ table`, where `F` holds `features` in place of the counts' values."""
    if not table.shape[1]:  # on which `embedding_bag` sometimes fails
        return table.new_zeros(len(counts), 0)
    summed = embedding_bag(
        counts.genes.long(),
        table,
        counts.offsets[:-1],
        mode="sum",
        per_sample_weights=features.to(table.dtype),
    )
    return summed - centre @ table


def project(
    counts: SparseCounts, features: torch.Tensor, centre: torch.Tensor, table: torch.Tensor
) -> torch.Tensor:
    """The same as `plain_project`, by the fastest means, and without a gradient."""
    if not is_tuned_for(table):
        return plain_project(counts, features, centre, table).detach()
    if table.shape[1] == 1:
        product = empty(len(counts))
        _times_vector(counts.offsets, counts.genes, features, table[:, 0], product)
        return product[:, None] - centre @ table
    product = empty(len(counts), round_up(table.shape[1], _STEP))
    _multiply(counts.offsets, counts.genes, features, centre, _padded(table), product, False)
    return product[:, : table.shape[1]]


def sum_by_gene(
    counts: SparseCounts, features: torch.Tensor, by_cell: torch.Tensor, centre: torch.Tensor | None = None
) -> torch.Tensor:
    """The transpose of `project`: `(F - centre).T @ by_cell`, genes x columns."""
    centre = by_cell.new_zeros(counts.n_genes) if centre is None else centre
    if not is_tuned_for(by_cell):
        with torch.enable_grad():
            table = by_cell.new_zeros(counts.n_genes, by_cell.shape[1], requires_grad=True)
            return torch.autograd.grad(plain_project(counts, features, centre, table), table, by_cell)[0]
    if by_cell.shape[1] == 1:
        by_thread = empty(thread_count(), counts.n_genes).zero_()
        _vector_times(counts.offsets, counts.genes, features, by_cell[:, 0], by_thread)
        return (by_thread.sum(0) - centre * by_cell.sum())[:, None]
    product = empty(counts.n_genes, round_up(by_cell.shape[1], _STEP))
    _multiply(counts.offsets, counts.genes, features, centre, product, _padded(by_cell), True)
    return product[:, : by_cell.shape[1]]


def _padded(matrix: torch.Tensor) -> torch.Tensor:
    extra = -matrix.shape[1] % _STEP
    return pad(matrix, (0, extra)) if extra else matrix


@kernel
def _times_vector(
    thread: int, n_threads: int, offsets: Any, genes: Any, features: Any, by_gene: Any, out: Any
) -> None:
    index, x, vector = address(genes), address(features), address(by_gene)
    first, last = share(len(out), thread, n_threads)
    for cell in range(first, last):
        # Two sums hide the latency of adding.
        start, stop = offsets[cell], offsets[cell + 1]
        even, odd = np.float32(0), x[start] * vector[index[start]] if (stop - start) % 2 else np.float32(0)
        for i in range(start + (stop - start) % 2, stop, 2):
            even += x[i] * vector[index[i]]
            odd += x[i + 1] * vector[index[i + 1]]
        out[cell] = even + odd


@kernel
def _vector_times(
    thread: int, n_threads: int, offsets: Any, genes: Any, features: Any, by_cell: Any, out: Any
) -> None:
    index, x, sums = address(genes), address(features), address(out[thread])
    first, last = share(len(by_cell), thread, n_threads)
    for cell in range(first, last):
        weight = by_cell[cell]
        for i in range(offsets[cell], offsets[cell + 1]):
            sums[index[i]] += x[i] * weight


@worker
def _log_normalise_rows(first: int, last: int, offsets: Any, values: Any, scales: Any, out: Any) -> None:
    for row in range(first, last):
        stop = offsets[row + 1]
        for i in range(offsets[row], stop, WIDTH):
            store_before(address(out), i, stop, log1p(load_before(address(values), i, stop) * scales[row]))


@kernel
def _log_normalise(thread: int, n_threads: int, offsets: Any, values: Any, scales: Any, out: Any) -> None:
    first, last = share(len(scales), thread, n_threads)
    _log_normalise_rows(first, last, offsets, values, scales, out)


@inline
def _fetch_ahead(index: Any, x: Any, cursors: Any, place: int) -> None:
    """A cell's values in one range of genes are too few for the processor to see the next ones coming."""
    start = cursors[min(place + _CELLS_AHEAD, len(cursors) - 1)]
    for i in range(0, _VALUES_AHEAD, _VALUES_A_LINE):
        prefetch(index, start + i)
        prefetch(x, start + i)


@worker
def _forward(
    first: int, last: int, offsets: Any, genes: Any, features: Any, centre: Any, table: Any, out: Any
) -> None:
    """Some cells' rows of the product. Genes go by in ranges whose part of the table fits in the cache."""
    n_genes, width = table.shape
    index, x, rows, sums = address(genes), address(features), address(table), address(out)
    cursors, span = np.empty(last - first, np.int64), _TABLE_FLOATS_IN_CACHE // _STEP
    for column in range(0, width, _STEP):
        left = right = splat(0)
        for gene in range(n_genes):
            left -= centre[gene] * load(rows, gene * width + column)
            right -= centre[gene] * load(rows, gene * width + column + WIDTH)
        for cell in range(first, last):
            cursors[cell - first] = offsets[cell]
            store(sums, cell * width + column, left)
            store(sums, cell * width + column + WIDTH, right)
        for limit in range(span, n_genes + span, span):
            for cell in range(first, last):
                _fetch_ahead(index, x, cursors, cell - first)
                i, stop = cursors[cell - first], offsets[cell + 1]
                left = right = splat(0)
                while i < stop and index[i] < limit:
                    left += x[i] * load(rows, index[i] * width + column)
                    right += x[i] * load(rows, index[i] * width + column + WIDTH)
                    i += 1
                cursors[cell - first] = i
                accumulate(sums, cell * width + column, left)
                accumulate(sums, cell * width + column + WIDTH, right)


@worker
def _backward(
    first: int, last: int, offsets: Any, genes: Any, features: Any, centre: Any, d_table: Any, upstream: Any
) -> None:
    """Some genes' rows of the transposed product."""
    n_cells, width = upstream.shape
    index, x, rows, slopes = address(genes), address(features), address(d_table), address(upstream)
    cursors, span = np.empty(n_cells, np.int64), _TABLE_FLOATS_IN_CACHE // _STEP
    for column in range(0, width, _STEP):
        left_sum = right_sum = splat(0)
        for cell in range(n_cells):
            left_sum -= load(slopes, cell * width + column)
            right_sum -= load(slopes, cell * width + column + WIDTH)
            low, high = offsets[cell], offsets[cell + 1]
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if index[middle] < first else (low, middle)
            cursors[cell] = low
        for start in range(first, last, span):
            limit = min(start + span, last)
            for gene in range(start, limit):
                store(rows, gene * width + column, centre[gene] * left_sum)
                store(rows, gene * width + column + WIDTH, centre[gene] * right_sum)
            for cell in range(n_cells):
                _fetch_ahead(index, x, cursors, cell)
                i, stop = cursors[cell], offsets[cell + 1]
                left, right = load(slopes, cell * width + column), load(slopes, cell * width + column + WIDTH)
                while i < stop and index[i] < limit:
                    at, value = index[i] * width + column, x[i]
                    accumulate(rows, at, value * left)
                    accumulate(rows, at + WIDTH, value * right)
                    i += 1
                cursors[cell] = i


@kernel
def _multiply(
    thread: int,
    n_threads: int,
    offsets: Any,
    genes: Any,
    features: Any,
    centre: Any,
    by_gene: Any,
    by_cell: Any,
    transposed: bool,
) -> None:
    first, last = share(len(by_gene) if transposed else len(by_cell), thread, n_threads)
    if transposed:
        _backward(first, last, offsets, genes, features, centre, by_gene, by_cell)
    else:
        _forward(first, last, offsets, genes, features, centre, by_gene, by_cell)

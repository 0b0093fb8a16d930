"""Cholesky factors of many small regressions, one a lane. LAPACK would take them one by one, on one thread."""

from typing import Any

import torch
from torch.nn.functional import pad

from ._jit import empty, inline, is_tuned_for, kernel, share, worker
from ._simd import WIDTH, Pointer, address, dot_by_lane, load, product, splat, sqrt, store
from ._tiles import accumulate_rows, clear, floats

_MARGIN = 1e-5
"""Added to the diagonal, as a share of it, so that float32's rounding can't make a matrix indefinite."""
_ROWS_IN_CACHE = 128


class PlainFactors:
    """Of `design.T @ diag(w) @ design + diag(r)`, for each row `w` of `weights` and `r` of `ridges`."""

    def __init__(self, design: torch.Tensor, weights: torch.Tensor, ridges: torch.Tensor) -> None:
        matrices = torch.stack([weights @ (design * column[:, None]) for column in design.T], 1)
        matrices.diagonal(0, 1, 2).mul_(1 + _MARGIN).add_(ridges)
        self._roots = torch.linalg.cholesky_ex(matrices)[0]

    def solve(self, vectors: torch.Tensor) -> torch.Tensor:
        """Each matrix's inverse times its row of `vectors`."""
        return torch.cholesky_solve(vectors[:, :, None], self._roots)[:, :, 0]

    def inverse_diagonals(self) -> torch.Tensor:
        """Matrices x size."""
        identity = torch.eye(self._roots.shape[1]).to(self._roots)
        return torch.linalg.solve_triangular(self._roots, identity, upper=False).square().sum(1)


class _TunedFactors(PlainFactors):
    def __init__(self, design: torch.Tensor, weights: torch.Tensor, ridges: torch.Tensor) -> None:
        self._n_matrices, self._size = ridges.shape
        self._roots = empty(-(-self._n_matrices // WIDTH), self._size * (self._size + 1) // 2 * WIDTH)
        _factorise(pad(design.T, (0, 0, 0, -self._size % 4)), _tiles(weights), _tiles(ridges), self._roots)

    def solve(self, vectors: torch.Tensor) -> torch.Tensor:
        return self._run(_tiles(vectors), invert=False)

    def inverse_diagonals(self) -> torch.Tensor:
        return self._run(empty(len(self._roots), self._size, WIDTH), invert=True)

    def _run(self, tiles: torch.Tensor, *, invert: bool) -> torch.Tensor:
        _substitute(self._roots, tiles, invert)
        return tiles.mT.flatten(0, 1)[: self._n_matrices]


def factors(design: torch.Tensor, weights: torch.Tensor, ridges: torch.Tensor) -> PlainFactors:
    """The same as `PlainFactors`, by the fastest means."""
    return (_TunedFactors if is_tuned_for(design, weights, ridges) else PlainFactors)(design, weights, ridges)


def _tiles(rows: torch.Tensor) -> torch.Tensor:
    """A copy as tiles x columns x lanes."""
    tiles = pad(rows, (0, 0, 0, -len(rows) % WIDTH)).unflatten(0, (-1, WIDTH)).mT
    return empty(*tiles.shape).copy_(tiles)


@inline
def _place(row: int, column: int) -> int:
    return (row * (row + 1) // 2 + column) * WIDTH


@inline
def _forward(root: Pointer, x: Pointer, first: int, stop: int) -> None:
    """Divide by the factor, in place, a vector that is zero before `first`."""
    for i in range(first, stop):
        known = dot_by_lane(root, x, (i - first) * WIDTH, _place(i, first), first * WIDTH)
        store(x, i * WIDTH, (load(x, i * WIDTH) - known) * load(root, _place(i, i)))


@worker
def _fill_row(i: int, by_column: Any, weights: Pointer, scaled: Pointer, out: Pointer) -> None:
    """One row of the weighted products of the design's columns, up to the diagonal and a little past it."""
    n_rows, columns = by_column.shape[1], address(by_column)
    clear(out, (i + 4) * WIDTH)
    for first in range(0, n_rows, _ROWS_IN_CACHE):
        n = min(_ROWS_IN_CACHE, n_rows - first)
        for row in range(n):
            store(
                scaled, row * WIDTH, columns[i * n_rows + first + row] * load(weights, (first + row) * WIDTH)
            )
        for j in range(0, i + 1, 4):
            four = product(columns, j * n_rows + first, n_rows, 1, scaled, 0, WIDTH, n)
            accumulate_rows(out, j * WIDTH, WIDTH, four)


@kernel
def _factorise(thread: int, n_threads: int, by_column: Any, weights: Any, ridges: Any, roots: Any) -> None:
    """The diagonals hold reciprocals."""
    first, last = share(len(roots), thread, n_threads)
    scaled, entries = floats(_ROWS_IN_CACHE * WIDTH), floats((len(by_column) + 4) * WIDTH)
    for tile in range(first, last):
        root, row = address(roots[tile]), address(entries)
        for i in range(ridges.shape[1]):
            _fill_row(i, by_column, address(weights[tile]), address(scaled), row)
            _forward(root, row, 0, i)
            for j in range(i):
                store(root, _place(i, j), load(row, j * WIDTH))
            diagonal = load(row, i * WIDTH) * (1 + _MARGIN) + load(address(ridges[tile]), i * WIDTH)
            store(root, _place(i, i), 1 / sqrt(diagonal - dot_by_lane(row, row, i * WIDTH)))
    scaled[0] = entries[0] = 0  # the pointers alone wouldn't keep them alive


@kernel
def _substitute(thread: int, n_threads: int, roots: Any, tiles: Any, invert: bool) -> None:
    first, last = share(len(roots), thread, n_threads)
    size = tiles.shape[1]
    column = floats(size * WIDTH)
    for tile in range(first, last):
        root, x, unit = address(roots[tile]), address(tiles[tile]), address(column)
        if invert:
            for i in range(size):
                for j in range(i, size):
                    store(unit, j * WIDTH, splat(1.0 if i == j else 0.0))
                _forward(root, unit, i, size)
                store(x, i * WIDTH, dot_by_lane(unit, unit, (size - i) * WIDTH, i * WIDTH, i * WIDTH))
            continue
        _forward(root, x, 0, size)
        for i in range(size - 1, -1, -1):
            solved = load(x, i * WIDTH) * load(root, _place(i, i))
            store(x, i * WIDTH, solved)
            for j in range(i):
                store(x, j * WIDTH, load(x, j * WIDTH) - solved * load(root, _place(i, j)))

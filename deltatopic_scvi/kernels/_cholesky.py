"""Cholesky factors of many small matrices, one a lane. LAPACK would take them one by one, on one thread."""

from typing import Any

import torch
from torch.nn.functional import pad

from ._jit import empty, inline, is_tuned_for, kernel, share
from ._simd import WIDTH, Pointer, address, dot_by_lane, load, load_before, splat, sqrt, store
from ._tiles import floats


class PlainFactors:
    """Of positive definite matrices, each a column of `packed` in the order of `torch.tril_indices`."""

    def __init__(self, packed: torch.Tensor, size: int) -> None:
        rows, columns = torch.tril_indices(size, size, device=packed.device)
        matrices = packed.new_zeros(packed.shape[1], size, size)
        matrices[:, rows, columns] = matrices[:, columns, rows] = packed.T
        self._roots = torch.linalg.cholesky_ex(matrices)[0]

    def solve(self, vectors: torch.Tensor) -> torch.Tensor:
        """Each matrix's inverse times its row of `vectors`."""
        return torch.cholesky_solve(vectors[:, :, None], self._roots)[:, :, 0]

    def inverse_diagonals(self) -> torch.Tensor:
        """Matrices x size."""
        identity = torch.eye(self._roots.shape[1]).to(self._roots)
        return torch.linalg.solve_triangular(self._roots, identity, upper=False).square().sum(1)


class _TunedFactors(PlainFactors):
    def __init__(self, packed: torch.Tensor, size: int) -> None:
        self._n_matrices, self._size = packed.shape[1], size
        self._roots = empty(-(-self._n_matrices // WIDTH), len(packed) * WIDTH)
        _factorise(packed, size, self._roots)

    def solve(self, vectors: torch.Tensor) -> torch.Tensor:
        tiles = pad(vectors, (0, 0, 0, -len(vectors) % WIDTH)).unflatten(0, (-1, WIDTH)).mT
        return self._run(empty(*tiles.shape).copy_(tiles), invert=False)

    def inverse_diagonals(self) -> torch.Tensor:
        return self._run(empty(len(self._roots), self._size, WIDTH), invert=True)

    def _run(self, tiles: torch.Tensor, *, invert: bool) -> torch.Tensor:
        _substitute(self._roots, tiles, invert)
        return tiles.mT.flatten(0, 1)[: self._n_matrices]


def factors(packed: torch.Tensor, size: int) -> PlainFactors:
    """The same as `PlainFactors`, by the fastest means."""
    return (_TunedFactors if is_tuned_for(packed) else PlainFactors)(packed, size)


@inline
def _place(row: int, column: int) -> int:
    return (row * (row + 1) // 2 + column) * WIDTH


@inline
def _forward(root: Pointer, x: Pointer, first: int, stop: int, start: int) -> None:
    """Divide by the factor, in place, a vector that lies from `x[start]` on and is zero before `first`."""
    for i in range(first, stop):
        known = dot_by_lane(root, x, (i - first) * WIDTH, _place(i, first), start + first * WIDTH)
        store(x, start + i * WIDTH, (load(x, start + i * WIDTH) - known) * load(root, _place(i, i)))


@kernel
def _factorise(thread: int, n_threads: int, packed: Any, size: int, roots: Any) -> None:
    """The diagonals hold reciprocals."""
    first, last = share(len(roots), thread, n_threads)
    source, (n_entries, n_matrices) = address(packed), packed.shape
    for tile in range(first, last):
        root = address(roots[tile])
        for entry in range(n_entries):
            start = entry * n_matrices
            store(root, entry * WIDTH, load_before(source, start + tile * WIDTH, start + n_matrices))
        for i in range(size):
            row = _place(i, 0)
            _forward(root, root, 0, i, row)
            rest = load(root, _place(i, i)) - dot_by_lane(root, root, i * WIDTH, row, row)
            store(root, _place(i, i), 1 / sqrt(rest))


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
                _forward(root, unit, i, size, 0)
                store(x, i * WIDTH, dot_by_lane(unit, unit, (size - i) * WIDTH, i * WIDTH, i * WIDTH))
            continue
        _forward(root, x, 0, size, 0)
        for i in range(size - 1, -1, -1):
            solved = load(x, i * WIDTH) * load(root, _place(i, i))
            store(x, i * WIDTH, solved)
            for j in range(i):
                store(x, j * WIDTH, load(x, j * WIDTH) - solved * load(root, _place(i, j)))

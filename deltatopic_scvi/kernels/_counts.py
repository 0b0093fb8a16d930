"""A block of one layer's counts, kept sparse on any device."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse

from ._jit import inline, kernel, share, worker
from ._simd import address

_BYTES_A_TRANSFER = 2**25
_UNIT = 2.0**-30
_LOG_FACTORIALS = np.array([round(math.lgamma(n + 1) / _UNIT) for n in range(256)], np.int64)
"""In whole `_UNIT`s, since a sum of integers may be reordered and so vectorised."""


class RowSummary(NamedTuple):
    """What one pass over a CSR matrix tells about each row."""

    totals: NDArray[np.float64]
    log_coefficients: NDArray[np.float64]
    n_positive: NDArray[np.float64]
    n_fractional: NDArray[np.float64]
    n_invalid: NDArray[np.float64]
    """Negative, infinite and NaN values."""
    n_unordered: NDArray[np.float64]
    """Gene indices that repeat, go backwards or lie outside the matrix."""


def summarise_rows(offsets: NDArray, genes: NDArray, values: NDArray, n_genes: int) -> RowSummary:
    """Check every value of a CSR matrix, and sum what the likelihoods need of each row."""
    summary = np.empty((len(RowSummary._fields), len(offsets) - 1))
    _summarise(offsets, genes, values, n_genes, summary)
    return RowSummary(*summary)


@inline
def _small_count(value: Any) -> Any:
    """The value if it is a whole number within the table of factorials, and else 0."""
    bounded = value if (value >= 0) & (value < len(_LOG_FACTORIALS)) else np.float32(0)
    return np.int32(bounded if np.floor(bounded) == bounded else np.float32(0))


@worker
def _summarise_row(genes: Any, values: Any, start: int, stop: int, n_genes: int, out: Any, row: int) -> None:
    index, x = address(genes), address(values)
    unordered: Any = int(stop > start and (index[start] < 0 or index[stop - 1] >= n_genes))
    for i in range(start + 1, stop):
        unordered += index[i] <= index[i - 1]
    # Nearly all values are small whole numbers, which this loop takes without a branch.
    small: Any = 0
    units = positive = others = small
    for i in range(start, stop):
        whole = _small_count(x[i])
        small += whole
        units += _LOG_FACTORIALS[np.uint32(whole)]
        positive += whole > 0
        others += np.float32(whole) != x[i]
    count, log_factorials, fractional, invalid = float(small), units * _UNIT, 0, 0
    for i in range(start, stop if others else start):
        if np.float32(_small_count(x[i])) == x[i]:
            continue
        value = np.float64(x[i])
        if 0 <= value < np.inf:
            count += value
            positive += 1
            fractional += value != np.floor(value)
            log_factorials += math.lgamma(value + 1)
        else:
            invalid += 1
    out[0, row], out[1, row] = count, math.lgamma(count + 1) - log_factorials
    out[2, row], out[3, row], out[4, row], out[5, row] = positive, fractional, invalid, unordered


@kernel
def _summarise(
    thread: int, n_threads: int, offsets: Any, genes: Any, values: Any, n_genes: int, out: Any
) -> None:
    first, last = share(len(offsets) - 1, thread, n_threads)
    for row in range(first, last):
        _summarise_row(genes, values, offsets[row], offsets[row + 1], n_genes, out, row)


class SparseCounts:
    """Cells x genes counts in CSR form, with each row's genes ascending.

    `host_offsets` mirrors `offsets` on the CPU, so that sizes are known without waiting for a GPU.
    `log_coefficients` holds each cell's log multinomial coefficient.
    """

    def __init__(
        self,
        host_offsets: NDArray[np.int64],
        genes: torch.Tensor,
        values: torch.Tensor,
        totals: torch.Tensor,
        log_coefficients: torch.Tensor,
        n_genes: int,
    ) -> None:
        self.host_offsets = host_offsets
        self.offsets = to_device(torch.from_numpy(host_offsets), values.device)
        self.genes = genes
        self.values = values
        self.totals = totals
        self.log_coefficients = log_coefficients
        self.n_genes = n_genes

    def __len__(self) -> int:
        return len(self.host_offsets) - 1

    @property
    def device(self) -> torch.device:
        """Where the counts lie."""
        return self.values.device

    def to(self, device: torch.device | str, **_: Any) -> "SparseCounts":
        """The same counts on `device`."""
        if torch.device(device) == self.device:
            return self
        tensors = (self.genes, self.values, self.totals, self.log_coefficients)
        genes, values, totals, coefficients = (to_device(tensor, device) for tensor in tensors)
        return SparseCounts(self.host_offsets, genes, values, totals, coefficients, self.n_genes)

    def cells(self) -> torch.Tensor:
        """The row of each stored value."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.values))

    def sum_by_cell(self, terms: torch.Tensor) -> torch.Tensor:
        """Each cell's sum of a term per stored value. Unlike `index_add`, it adds in one order on CUDA."""
        if self.device.type == "mps":  # which has no `segment_reduce`
            return terms.new_zeros(len(self)).index_add(0, self.cells(), terms)
        return torch.segment_reduce(terms, "sum", offsets=self.offsets, unsafe=True, initial=0)

    def take(self, rows: NDArray[np.int64]) -> "SparseCounts":
        """A copy of some cells, in the order given."""
        starts = self.host_offsets[rows]
        offsets = np.concatenate([[0], np.cumsum(self.host_offsets[rows + 1] - starts)])
        n_values = int(offsets[-1])
        index = to_device(torch.from_numpy(rows), self.device)
        taken = SparseCounts(
            offsets,
            self.genes.new_empty(n_values),
            self.values.new_empty(n_values),
            self.totals[index],
            self.log_coefficients[index],
            self.n_genes,
        )
        if self.device.type == "cpu":
            copy_rows(starts, offsets, self.genes, self.values, taken.genes, taken.values)
        else:
            taken.genes, taken.values = plain_copy_rows(self, index, taken)
        return taken

    def to_dense(self) -> torch.Tensor:
        """A cells x genes tensor."""
        dense = self.values.new_zeros(len(self), self.n_genes)
        return dense.index_put_((self.cells(), self.genes.long()), self.values)

    def to_scipy(self) -> sparse.csr_matrix:
        """A CSR matrix, which shares memory with counts on the CPU."""
        arrays = (self.values.cpu().numpy(), self.genes.cpu().numpy(), self.host_offsets)
        return sparse.csr_matrix(arrays, shape=(len(self), self.n_genes))


def to_device(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """Move a tensor. To a CUDA card it goes through pinned memory, piece by piece, and the host doesn't wait."""
    if torch.device(device).type != "cuda" or tensor.device.type != "cpu":
        return tensor.to(device)
    if tensor.nbytes <= _BYTES_A_TRANSFER:
        return tensor.pin_memory().to(device, non_blocking=True)
    moved = torch.empty_like(tensor, device=device)
    n_pieces = -(-tensor.nbytes // _BYTES_A_TRANSFER)
    for target, source in zip(moved.chunk(n_pieces), tensor.chunk(n_pieces), strict=True):
        target.copy_(source.pin_memory(), non_blocking=True)
    return moved


def plain_copy_rows(
    source: SparseCounts, rows: torch.Tensor, target: SparseCounts
) -> tuple[torch.Tensor, torch.Tensor]:
    """The genes and values of `source`'s rows, laid out by `target`'s offsets."""
    shift = source.offsets[rows] - target.offsets[:-1]
    positions = torch.arange(len(target.values), device=source.device) + shift[target.cells()]
    return source.genes[positions], source.values[positions]


@kernel
def copy_rows(
    thread: int,
    n_threads: int,
    starts: Any,
    offsets: Any,
    genes: Any,
    values: Any,
    genes_out: Any,
    values_out: Any,
) -> None:
    """Copy the rows of a CSR matrix that begin at `starts`, and lay them out by `offsets`."""
    first, last = share(len(starts), thread, n_threads)
    for row in range(first, last):
        # Unsigned indices can't wrap around, which lets the loop vectorise.
        source, target = np.uint64(starts[row]), np.uint64(offsets[row])
        for i in range(np.uint64(offsets[row + 1] - offsets[row])):
            genes_out[target + i] = genes[source + i]
            values_out[target + i] = values[source + i]

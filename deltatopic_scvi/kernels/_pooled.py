"""Sums that keep the folds of the genes apart: each cell's projection, and counts over pools of cells."""

from typing import Any

import numpy as np
import torch

from ._counts import SparseCounts
from ._jit import is_tuned_for, kernel, share
from ._projection import project
from ._simd import WIDTH, accumulate, address, load


def plain_project_by_fold(
    counts: SparseCounts, features: torch.Tensor, table: torch.Tensor, folds: torch.Tensor, n_folds: int
) -> torch.Tensor:
    """Cells x folds x columns: each fold's part of `project`, with no centre."""
    fold_of, none = folds[counts.genes], torch.zeros_like(table[:, 0])
    return torch.stack([project(counts, features * (fold_of == k), none, table) for k in range(n_folds)], 1)


def project_by_fold(
    counts: SparseCounts, features: torch.Tensor, table: torch.Tensor, folds: torch.Tensor, n_folds: int
) -> torch.Tensor:
    """The same as `plain_project_by_fold`, by the fastest means."""
    if not is_tuned_for(table) or table.shape[1] % WIDTH:
        return plain_project_by_fold(counts, features, table, folds, n_folds)
    products = table.new_zeros(len(counts), n_folds, table.shape[1])
    _project(counts.offsets, counts.genes, features, table, folds.to(torch.uint8), products)
    return products


@kernel
def _project(
    thread: int, n_threads: int, offsets: Any, genes: Any, features: Any, table: Any, folds: Any, out: Any
) -> None:
    index, x, rows, fold_of, width = (
        address(genes),
        address(features),
        address(table),
        address(folds),
        table.shape[1],
    )
    first, last = share(len(out), thread, n_threads)
    for cell in range(first, last):
        sums = address(out[cell])
        for i in range(offsets[cell], offsets[cell + 1]):
            value, target, source = x[i], fold_of[index[i]] * width, index[i] * width
            for column in range(0, width, WIDTH):
                accumulate(sums, target + column, value * load(rows, source + column))


def plain_add_to_pools(
    counts: SparseCounts, folds: torch.Tensor, pools: torch.Tensor, sums: torch.Tensor
) -> None:
    """Add each count to pools x genes `sums`, given each gene's fold and the cells x folds pools."""
    genes = counts.genes.long()
    sums.index_put_((pools[counts.cells(), folds[genes]], genes), counts.values.to(sums), accumulate=True)


def add_to_pools(counts: SparseCounts, folds: torch.Tensor, pools: torch.Tensor, sums: torch.Tensor) -> None:
    """The same as `plain_add_to_pools`, by the fastest means."""
    if is_tuned_for(sums) and sums.is_contiguous():
        _add(counts.offsets, counts.genes, counts.values, folds, pools, sums)
    else:
        plain_add_to_pools(counts, folds, pools, sums)


@kernel
def _add(
    thread: int, n_threads: int, offsets: Any, genes: Any, values: Any, folds: Any, pools: Any, sums: Any
) -> None:
    first, last = share(len(folds), thread, n_threads)
    for cell in range(len(pools)):
        start = offsets[cell] + np.searchsorted(genes[offsets[cell] : offsets[cell + 1]], first)
        for i in range(start, offsets[cell + 1]):
            gene = genes[i]
            if gene >= last:
                break
            sums[pools[cell, folds[gene]], gene] += values[i]

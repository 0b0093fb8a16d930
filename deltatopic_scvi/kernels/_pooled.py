"""Sums of counts over pools of cells, where each fold of the genes has its own pools."""

from typing import Any

import numpy as np
import torch

from ._counts import SparseCounts
from ._jit import is_tuned_for, kernel, share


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

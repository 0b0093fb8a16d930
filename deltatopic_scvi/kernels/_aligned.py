"""One layer's values at the places where another layer has counts."""

from typing import Any

import numpy as np
import torch

from ._counts import SparseCounts
from ._jit import empty, is_tuned_for, kernel, share
from ._simd import address


def plain_values_at(counts: SparseCounts, features: torch.Tensor, other: SparseCounts) -> torch.Tensor:
    """For each stored value of `other`, the feature that `counts` has for that cell and gene, or else 0."""
    if not len(features):
        return torch.zeros_like(other.values)
    own, wanted = (part.cells() * part.n_genes + part.genes for part in (counts, other))
    places = torch.searchsorted(own, wanted).clamp_max(len(own) - 1)
    return features[places] * (own[places] == wanted)


def values_at(counts: SparseCounts, features: torch.Tensor, other: SparseCounts) -> torch.Tensor:
    """The same as `plain_values_at`, by the fastest means."""
    if not is_tuned_for(features):
        return plain_values_at(counts, features, other)
    out = empty(len(other.values))
    _look_up(counts.offsets, counts.genes, features, counts.n_genes, other.offsets, other.genes, out)
    return out


@kernel
def _look_up(
    thread: int, n_threads: int, offsets: Any, genes: Any, features: Any, n_genes: int, other_offsets: Any,
    other_genes: Any, out: Any,
) -> None:  # fmt: skip
    row, index, wanted = np.zeros(n_genes, np.float32), address(genes), address(other_genes)
    first, last = share(len(offsets) - 1, thread, n_threads)
    for cell in range(first, last):
        for i in range(offsets[cell], offsets[cell + 1]):
            row[index[i]] = features[i]
        for i in range(other_offsets[cell], other_offsets[cell + 1]):
            out[i] = row[wanted[i]]
        for i in range(offsets[cell], offsets[cell + 1]):
            row[index[i]] = 0

"""Which of the sampled cells the start learns from."""

import numpy as np
import torch

from ..data import Minibatch
from ..kernels import project

_TELLING_VALUES = 50
"""Cells with fewer non-zeros may be alike by chance."""


def with_counts(sample: Minibatch) -> Minibatch:
    """The cells that have any counts."""
    filled = sample.totals().cpu().numpy() > 0
    if not filled.any():
        raise ValueError(
            "The training cells have no counts. Filter out empty cells, with `sc.pp.filter_cells`."
        )
    return sample if filled.all() else sample.take(np.flatnonzero(filled))


def without_copies(sample: Minibatch) -> Minibatch:
    """Each cell once. Copies, as from a bootstrap, share their noise, which would pass for a topic."""
    generator, keys = torch.Generator().manual_seed(0), [sample.batch.cpu(), sample.labels.cpu()]
    for counts in sample.counts.values():
        table = torch.rand(counts.n_genes, 1, generator=generator).to(counts.values)
        digests = project(counts, counts.values, torch.zeros_like(table[:, 0]), table)[:, 0]
        keys += [digests.cpu(), counts.log_coefficients.cpu()]
    is_kept = np.diff([counts.host_offsets for counts in sample.counts.values()]).sum(0) < _TELLING_VALUES
    is_kept[np.unique(np.column_stack(keys), axis=0, return_index=True)[1]] = True
    return sample if is_kept.all() else sample.take(np.flatnonzero(is_kept))

"""From a topic's effect on a gene's log rate to the fold change that sets its cells apart."""

from collections.abc import Sequence

import torch

from ._results import TopicCounts
from ._topic_counts import Extent

_PSEUDOCOUNT = 5e-6
"""As a share of a cell's molecules. A rise from almost nothing to very little is a large fold that no cell shows, and
would put the rarest genes at the top of every list."""
_SIZES = (0.01, 20.0)


def shown_share(
    effect: torch.Tensor, layers: Sequence[TopicCounts], extent: Extent, *, marks_types: bool
) -> torch.Tensor:
    """Genes x topics: the share of each log fold change that is left once both its levels get a pseudocount.

    With `marks_types`, a raised gene's pseudocount includes what the other types add to it on average.
    Otherwise the genes of a whole lineage would head the list of each of its types.
    """
    level = torch.stack([layer.mean + 0.5 / layer.n_cells.clamp_min(1) for layer in layers]).sum(0)
    molecules = torch.stack([layer.mean.sum(0) for layer in layers]).sum(0)
    level = level / molecules.clamp_min(1e-6)
    size, is_type = effect.abs().clamp(*_SIZES), ~extent.is_program
    higher = level * (-effect).clamp(0, _SIZES[1]).exp()
    lower = higher * (-size).exp()
    rises = effect.clamp(0, _SIZES[1]).expm1() * is_type * marks_types
    of_others = (rises.sum(1, True) - rises) * (rises > 0) / (is_type.sum() - 1).clamp_min(1)
    shown = _log_ratio(higher, lower, _PSEUDOCOUNT + lower * of_others)
    # A program multiplies what a cell has, so it shows only in the types that have the gene at all.
    in_types = level[:, is_type]
    for program in extent.is_program.nonzero()[:, 0].tolist():
        shares = extent.together[program, is_type]
        relative = in_types / (in_types @ shares).clamp_min(1e-30)[:, None]
        on, off = higher[:, program, None] * relative, lower[:, program, None] * relative
        shown[:, program] = _log_ratio(on, off, _PSEUDOCOUNT) @ shares
    return shown / size


def _log_ratio(higher: torch.Tensor, lower: torch.Tensor, pseudocount: torch.Tensor | float) -> torch.Tensor:
    return ((higher + pseudocount) / (lower + pseudocount)).log()

"""Each protein's level in each topic, from the logarithms of a panel's counts.

What serves thousands of genes fails here. One protein can be most of a cell's total, so totals are no measure of depth.
And topics inferred without a protein that defines one are blurred, which inflates its effect.
"""

from typing import NamedTuple

import torch
from torch.nn.functional import one_hot

from ..data import Cells, Rows
from ..module import TopicModule
from ..nn import PanelDecoder, SparseDecoder

_HOLDS = 0.5
"""A topic's cells have at least this share of the weight that it reaches."""
_RIDGE = 0.01
"""In cells. It only keeps a topic without any from being undefined."""
_LARGEST_RESIDUAL = 0.7
"""In a cell's size, a protein that is further from its topics' level counts as only so far."""
_LARGEST_LEVERAGE = 0.9
_UNKNOWN = 100.0
_CELLS_TO_TELL_DEPTH = 256
_LEAST_REACH = 0.5
"""A sample with no cell that holds a topic of this reach says nothing of it."""
_MOST_COUNTS = 2**23
"""Cells x proteins, which bounds the memory."""


class PanelLevels(NamedTuple):
    """Proteins x topics. A type's level is a log count, and a program's is what it adds to one."""

    fitted: torch.Tensor
    """By regression on the mixtures, for a cell that has the topic alone."""
    shown: torch.Tensor
    """In the cells that have most of the topic, whatever else they have."""
    variance: torch.Tensor
    scatter: torch.Tensor
    """Proteins x 1: the variance of cells around their topics' level, beyond counting noise."""


class Panel:
    """The cells x proteins counts of cells that have the panel. `nuisance` is their batches and covariates."""

    def __init__(
        self,
        counts: torch.Tensor,
        batch: torch.Tensor,
        nuisance: torch.Tensor,
        mixtures: torch.Tensor,
        reach: torch.Tensor,
        is_program: torch.Tensor,
    ) -> None:
        self._counts, self._mixtures, self._reach, self._is_program = counts, mixtures, reach, is_program
        self._nuisance, measured = nuisance, PanelDecoder.measured(counts, batch)
        self._seen = measured[batch].to(counts)
        kinds, kind_of = measured.unique(dim=1, return_inverse=True)
        self._groups = [(kind[batch], kind_of == number) for number, kind in enumerate(kinds.T)]
        self._log_sizes = counts.new_zeros(len(counts), 1)

    def levels(self, shifts: torch.Tensor) -> PanelLevels:
        """With each topic's `shifts` taken off all proteins. Each call also improves the cells' own sizes."""
        logs = (self._counts / (self._log_sizes + self._mixtures @ shifts[:, None]).exp()).log1p()
        residuals, table = torch.zeros_like(logs), logs.new_zeros(3, logs.shape[1], len(shifts))
        for cells, proteins in self._groups:
            *levels, left = self._regress(cells, logs[cells][:, proteins])
            table[:, proteins], residuals[cells[:, None] & proteins] = torch.stack(levels), left.flatten()
        scatter = residuals.square().sum(0) / self._seen.sum(0).clamp_min(1)
        voices = self._seen / (scatter + scatter.median() + 1e-6)
        residuals = residuals.clamp(-_LARGEST_RESIDUAL, _LARGEST_RESIDUAL)
        self._log_sizes += (voices * residuals).sum(1, True) / (voices.sum(1, True) + voices.max())
        counting = (self._counts / (self._counts + 1).square()).sum(0) / self._seen.sum(0).clamp_min(1)
        fitted, shown, variance = table
        return PanelLevels(fitted, shown, variance, (scatter - counting).relu()[:, None])

    def _regress(self, cells: torch.Tensor, logs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The first three of `PanelLevels`, and the residuals, for proteins that the same cells measured."""
        mixtures, nuisance, n_topics = self._mixtures[cells], self._nuisance[cells], len(self._reach)
        design, centre = torch.cat([mixtures, nuisance - nuisance.mean(0)], 1), logs.mean(0).nan_to_num()
        gram = design.T @ design
        hat = torch.linalg.solve(gram + _RIDGE * torch.eye(len(gram)), design.T)
        slopes = hat @ (logs - centre)
        residuals = logs - centre - design @ slopes
        fitted = slopes[:n_topics] + centre * ~self._is_program[:, None]
        # A topic of a few cells fits them closely, which says nothing of their scatter.
        leverage = (design * hat.T).sum(1, True).clamp_max(_LARGEST_LEVERAGE)
        squares = (residuals / (1 - leverage)).square().maximum(residuals.square().mean(0))
        holds = (mixtures >= _HOLDS * self._reach) * mixtures.square()
        variance = hat[:n_topics].square() @ squares + _UNKNOWN * (holds.sum(0) == 0)[:, None]
        holds = holds / (holds.sum(0) + 1e-12)
        alike = self._is_program[:, None] == self._is_program
        shown = (holds.T @ mixtures * alike) @ fitted + holds.T @ residuals
        return fitted.T, shown.T, variance.T, residuals


def read_panel(
    module: TopicModule, decoder: SparseDecoder, cells: Cells, rows: Rows, reach: torch.Tensor
) -> Panel:
    """Those of some cells that have the panel, on the CPU."""
    (layer,), weights, parts = decoder.layers, module.weights()[0], []
    for chunk in cells.chunks(rows, module.device):
        counts, batches = chunk.counts[layer], one_hot(chunk.batch, module.n_batches).to(chunk.covariates)
        nuisance = torch.cat([decoder.without_conditions(batches.T).T, chunk.covariates], 1)
        per_cell = (counts.to_dense(), chunk.batch, nuisance, module.mixtures(chunk, weights, refine=False))
        parts.append([values[counts.totals > 0].cpu() for values in per_cell])
    step = sum(part[0].numel() for part in parts) // _MOST_COUNTS + 1
    dense, batch, nuisance, mixtures = (torch.cat(part)[::step] for part in zip(*parts, strict=True))
    reach, is_program = reach.cpu().double(), module.prior.is_program.cpu()
    return Panel(dense.double(), batch, nuisance.double(), mixtures.double(), reach, is_program)


def sample_levels(
    module: TopicModule, decoder: SparseDecoder, cells: Cells, rows: Rows
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """1 x proteins x topics: the levels in one sample's cells, and their variances; None unless it is a deep panel."""
    if not isinstance(decoder, PanelDecoder):
        return None
    if not decoder.is_deep(cells.read(rows[:_CELLS_TO_TELL_DEPTH]).counts[decoder.layers[0]]):
        return None
    zeros = torch.zeros(module.n_topics, dtype=torch.float64)
    panel = read_panel(module, decoder, cells, rows, zeros + _LEAST_REACH)
    panel.levels(zeros)  # for the cells' sizes
    levels = panel.levels(zeros)
    return levels.fitted.float()[None], levels.variance.float()[None]

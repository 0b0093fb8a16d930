"""Which proteins each topic has beyond their background.

A gene's baseline is its level in the typical type. An antibody's is what it shows where its protein is absent, and
that may be in few types, as for CD3 in blood. So the baseline is integrated over, under a prior that knows of such
markers and learns from the panel how often a protein is lowered instead.
"""

from collections.abc import Iterator

import torch
from torch.nn.functional import one_hot

from ..data import Cells, Rows
from ..module import TopicModule
from ..nn import SparseDecoder
from ._panel_levels import Panel, PanelLevels
from ._results import GeneCalls

_SPIKE_SD, _SPIKE_A_SCATTER, _LEAK = 0.08, 0.35, 0.05
"""An effect counts as zero within about this much, plus a share of the protein's scatter, by which it may have sorted
cells into topics itself, plus a share of its root mean square effect."""
_SLAB_SD, _ON_SD, _LEAST_MARKER = 2.5, 0.5, 1.0
"""A common marker's level differs by `_ON_SD` between the types that have it, and lies so far above its background."""
_KINDS = torch.tensor(
    [
        # Shares of the types: raised, lowered, and at a common marker's level. Then the kind's count before any data.
        (0.02, 0.001, 0.0, 0.5),
        (0.15, 0.001, 0.0, 1.0),
        (0.40, 0.001, 0.0, 0.5),
        (0.15, 0.001, 0.55, 0.5),
        (0.05, 0.05, 0.0, 0.2),
        (0.15, 0.15, 0.0, 0.1),
    ]
)
_PROGRAM_SHARES = (0.1, 0.05, 0.0)
_SHIFT_SD, _SHIFTS = 0.5, (-2.5, 2.5, 101)
"""Of a topic's background, which moves all proteins together: monocytes bind any antibody more than T cells do."""
_BASELINES, _ROUNDS, _EM_STEPS = 64, 4, 20
_FLOATS_A_CHUNK = 2**20


@torch.no_grad()
def call_proteins(
    module: TopicModule, decoder: SparseDecoder, cells: Cells, rows: Rows, reach: torch.Tensor
) -> dict[str, GeneCalls]:
    """The calls on a panel. Effects are those that cells show at the topics' `reach`."""
    (layer,), (component,), weights = decoder.layers, decoder.modality.components, module.weights()[0]
    parts = []
    for chunk in cells.chunks(rows, module.device):
        counts, batches = chunk.counts[layer], one_hot(chunk.batch, module.n_batches).to(reach)
        nuisance = torch.cat([decoder.without_conditions(batches.T).T, chunk.covariates], 1)
        per_cell = (counts.to_dense(), chunk.batch, nuisance, module.mixtures(chunk, weights, refine=False))
        parts.append([values[counts.totals > 0].cpu() for values in per_cell])
    dense, batch, nuisance, mixtures = map(torch.cat, zip(*parts, strict=True))
    reach, is_program = reach.cpu().double(), module.prior.is_program.cpu()
    panel = Panel(dense.double(), batch, nuisance.double(), mixtures.double(), reach, is_program)
    shifts, doubt = torch.zeros_like(reach), torch.full_like(reach, _SHIFT_SD**2)
    for _ in range(_ROUNDS):
        shifts, doubt = _Effects(panel.levels(shifts), doubt, reach, is_program).shifts(shifts)
    return {component: _Effects(panel.levels(shifts), doubt, reach, is_program).calls()}


def _normal(distance: torch.Tensor, variance: torch.Tensor) -> torch.Tensor:
    return (-0.5 * distance.square() / variance).exp() * variance.rsqrt()


class _Effects:
    """The posterior of each protein's baseline and kind. `doubt` is the variance of each topic's shift."""

    def __init__(
        self, levels: PanelLevels, doubt: torch.Tensor, reach: torch.Tensor, is_program: torch.Tensor
    ) -> None:
        self._is_type, self._reach, self._doubt = ~is_program, reach.float(), doubt.float()
        fitted, shown, variance, scatter = (part.float()[:, None] for part in levels)
        types = shown[:, :, self._is_type]
        types = types.where(variance[:, :, self._is_type] < 1, torch.nan)
        low, typical, high = types.nanquantile(torch.tensor([0, 0.5, 1]), 2, True).nan_to_num()
        spike = _SPIKE_SD**2 + _SPIKE_A_SCATTER**2 * scatter
        spike = spike + (_LEAK * (types - typical)).square().nanmean(2, True).nan_to_num()
        self._fitted, self._shown, self._typical, self._spike = fitted, shown, typical, spike
        self._variance = variance * self._reach.square()
        steps = torch.linspace(0, 1, _BASELINES)[:, None]
        # Proteins x baselines x topics. A program's is zero.
        self._baselines = torch.lerp(low - spike.sqrt(), high + spike.sqrt(), steps) * self._is_type
        # Kinds x topics x states, of which the first is off.
        shares = torch.where(is_program[:, None], torch.tensor(_PROGRAM_SHARES), _KINDS[:, None, :3])
        self._shares = torch.cat([1 - shares.sum(2, True), shares], 2)
        fits = torch.cat(
            [
                self._by_kind(self._states(some, self._baselines[some], self._doubt)[1]).log().sum(3)
                for some in self._chunks()
            ]
        )
        fits, counts = fits.flatten(1).softmax(1).view_as(fits), _KINDS[:, 3]
        for _ in range(_EM_STEPS):
            self._chances = fits * counts / (fits * counts).sum((1, 2), True)
            """Proteins x baselines x kinds."""
            counts = _KINDS[:, 3] + self._chances.sum((0, 1))

    def _chunks(self) -> Iterator[slice]:
        step = max(_FLOATS_A_CHUNK // (_BASELINES * len(_KINDS) * len(self._reach)), 1)
        return (slice(first, first + step) for first in range(0, len(self._fitted), step))

    def _states(
        self, some: slice, baselines: torch.Tensor, doubt: torch.Tensor | float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The effects over some baselines, and their likelihood in each state, which is the last axis.

        A regression overshoots where no cell has the topic alone, and the topic's cells show other topics too. So
        an effect is what both agree on.
        """
        fitted, shown = (self._fitted[some] - baselines) * self._reach, self._shown[some] - baselines
        effect = torch.zeros_like(shown).clamp(fitted.minimum(shown), fitted.maximum(shown))
        null = self._variance[some] + self._spike[some] + doubt
        slab = 2 * _normal(effect, null + _SLAB_SD**2)
        up, marker = torch.special.ndtr(effect / null.sqrt()), self._typical[some] - baselines
        on = _normal(effect - marker, null + _ON_SD**2) * (marker > _LEAST_MARKER) * (effect > 0)
        return effect, torch.stack([_normal(effect, null), slab * up, slab * (1 - up), on], 3) + 1e-20

    def _by_kind(self, states: torch.Tensor) -> torch.Tensor:
        return torch.einsum("pbks,rks->pbrk", states, self._shares)

    def shifts(self, earlier: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and variance of each topic's shift, of which the `earlier` is already off the levels."""
        steps, fits = torch.linspace(*_SHIFTS)[:, None], torch.zeros(())
        for some in self._chunks():
            chances = self._chances[some]
            best = self._baselines[some].take_along_dim(chances.sum(2).argmax(1)[:, None, None], 1)
            states = self._states(some, best + steps, 0.0)[1]
            fits = fits + torch.einsum("pr,pbrk->pbk", chances.sum(1), self._by_kind(states)).log().sum(0)
        shifts = earlier + steps
        chances = (fits - 0.5 * (shifts / _SHIFT_SD).square()).softmax(0)
        mean = (chances * shifts).sum(0)
        return mean, (chances * (shifts - mean).square()).sum(0)

    def calls(self) -> GeneCalls:
        """Of one sign: an effect that is up over one baseline and down over another is no call."""
        parts = []
        for some in self._chunks():
            effect, states = self._states(some, self._baselines[some], self._doubt)
            voices = self._chances[some, :, :, None] / self._by_kind(states)
            on = (states * torch.einsum("pbrk,rks->pbks", voices, self._shares))[..., 1:].sum(3)
            noise = self._variance[some] + self._doubt
            effect = effect * _SLAB_SD**2 / (_SLAB_SD**2 + noise)
            on = on * (effect * (on * effect.sign()).sum(1, True) > 0)
            square = effect.square() + 1 / (1 / noise + 1 / _SLAB_SD**2)
            parts.append([(on * values).sum(1) for values in (effect, square, 1)])
        mean, square, pip = map(torch.cat, zip(*parts, strict=True))
        return GeneCalls(effect=mean, sd=(square - mean.square()).relu().sqrt(), pip=pip.clamp(0, 1))

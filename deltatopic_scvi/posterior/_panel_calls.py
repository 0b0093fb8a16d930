"""Which proteins each topic has beyond their background.

A gene's baseline is its level in the typical type. An antibody's is what it shows where its protein is absent, and
that may be in few types, as for CD3 in blood. So the baseline is integrated over, under a prior that knows of such
markers and learns from the panel how often a protein is lowered instead.
"""

from collections.abc import Iterator

import torch
from torch.distributions import StudentT

from ..data import Cells, Rows
from ..module import TopicModule
from ..nn import SparseDecoder
from ._panel_levels import PanelLevels, read_panel
from ._results import GeneCalls

_SPIKE_SD, _SPIKE_A_SCATTER, _LEAK = 0.08, 0.35, 0.05
"""An effect counts as zero within about this much, plus a share of the protein's scatter, by which it may have sorted
cells into topics itself, plus a share of its root mean square effect."""
_SLAB_SD, _ON_SD, _LEAST_MARKER = 2.5, 0.5, 1.5
"""A common marker's level differs by `_ON_SD` between the types that have it, and lies so far above its background."""
_CLEAR_MARKER = 2.8
"""Beyond sixteenfold, the types that have it may also agree exactly. Allowing that for less would turn a protein that
one type lowers into a marker of all the others."""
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
_LEAST_BACKGROUND_SD, _BACKGROUND_FREEDOM = 0.5, 8.0
"""Antibodies' backgrounds are alike, within a Student's t."""
_PROGRAM_SHARES = (0.1, 0.05, 0.0)
_SHIFT, _SHIFTS = StudentT(4.0, 0.0, 0.5), (-2.5, 2.5, 101)
"""Of a topic's background, which moves all proteins together: monocytes bind any antibody more than T cells do."""
_BASELINES, _ROUNDS, _EM_STEPS = 64, 4, 20
_FLOATS_A_CHUNK = 2**20


@torch.no_grad()
def call_proteins(
    module: TopicModule, decoder: SparseDecoder, cells: Cells, rows: Rows, reach: torch.Tensor
) -> dict[str, GeneCalls]:
    """The calls on a panel. Effects are those that cells show at the topics' `reach`."""
    (component,), panel = decoder.modality.components, read_panel(module, decoder, cells, rows, reach)
    reach, is_program = reach.cpu().double(), module.prior.is_program.cpu()
    fitted = panel.levels(torch.zeros_like(reach)).fitted
    typical = fitted[:, ~is_program].quantile(0.5, 1, True) * ~is_program

    def fit(shifts: torch.Tensor) -> tuple[float, _Effects]:
        doubt = torch.full_like(reach, float(_SHIFT.scale) ** 2)
        for _ in range(_ROUNDS):
            shifts, doubt = _Effects(panel.levels(shifts), doubt, reach, is_program).shifts(shifts)
        effects = _Effects(panel.levels(shifts), doubt, reach, is_program)
        return float(effects.evidence + _SHIFT.log_prob(shifts).sum()), effects

    # A topic that is low in most proteins either lacks them or has a low background, and either start keeps its view.
    fits = map(fit, (torch.zeros_like(reach), (fitted - typical).quantile(0.5, 0)))
    return {component: max(fits, key=lambda found: found[0])[1].calls()}


def _normal(distance: torch.Tensor, variance: torch.Tensor) -> torch.Tensor:
    return (-0.5 * distance.square() / variance).exp() * variance.rsqrt()


def _like_other_backgrounds(baselines: torch.Tensor, lowest: torch.Tensor) -> torch.Tensor:
    """The baselines' log prior, from each protein's `lowest` level. It has heavy tails, as some are always on."""
    centre = lowest.median()
    scale = (1.5 * (lowest - centre).abs().median()).clamp_min(_LEAST_BACKGROUND_SD)
    return StudentT(_BACKGROUND_FREEDOM, centre, scale).log_prob(baselines)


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
        shares = _KINDS[:, None, :3].clone()
        shares[:, :, 1] *= self._is_type.sum() > 2  # of two types, the lower is the baseline
        shares = torch.where(is_program[:, None], torch.tensor(_PROGRAM_SHARES), shares)
        self._shares = torch.cat([1 - shares.sum(2, True), shares], 2)
        fits = torch.cat(
            [
                self._by_kind(self._states(some, self._baselines[some], self._doubt)[1]).log().sum(3)
                for some in self._chunks()
            ]
        )
        fits = fits + _like_other_backgrounds(self._baselines.sum(2, True) / self._is_type.sum(), low)
        fits = fits + (high - low + 2 * spike.sqrt()).log()
        totals, counts = fits.logsumexp((1, 2), True), _KINDS[:, 3]
        fits = (fits - totals).exp()
        for _ in range(_EM_STEPS):
            self._chances = fits * counts / (fits * counts).sum((1, 2), True)
            """Proteins x baselines x kinds."""
            counts = _KINDS[:, 3] + self._chances.sum((0, 1))
        self.evidence = totals.sum() + (fits.sum(1) @ counts / counts.sum()).log().sum()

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
        on = _normal(effect - marker, null + _ON_SD**2)
        on = torch.lerp(on, _normal(effect - marker, null), 0.5 * (marker > _CLEAR_MARKER))
        on = on * (marker > _LEAST_MARKER) * (effect > 0)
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
        chances = (fits + _SHIFT.log_prob(shifts)).softmax(0)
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

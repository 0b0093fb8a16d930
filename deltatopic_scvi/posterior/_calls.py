"""From the evidence on each gene to inclusion probabilities and effects, under a prior learnt from the genes."""

from collections.abc import Mapping

import torch
from torch.nn.functional import softplus

from ..data import Cells, Rows
from ..module import TopicModule
from ..nn import SparseDecoder
from ._evidence import Evidence, layer_evidence
from ._fold_changes import shown_share
from ._inclusion import Levels, Posterior, Prior, infer
from ._pools import CrossFit, cross_fit
from ._results import GeneCalls, TopicCounts
from ._topic_counts import Extent

_SPIKE_SD, _LEAK, _LEAK_A_NOISE = 0.04, 0.05**2, 0.25
"""A loading counts as zero within about this much, plus a share of the gene's mean squared loading: proportions are
estimates, so some of a gene's large effects leaks into the other topics, the more the noisier a topic is."""
_SLAB_OVER_SPIKE = 4
_DOUBT_A_NOISE, _DOUBT_CELLS = 0.5, 4.0
"""A level's variance is raised by this much of its topic's unreliability, and by so many cells over the topic's own,
since few cells don't show how heavy the tails are."""
_SLAB_REACH, _SURE_DEVIATIONS = 3.0, 2.0
"""The slab is widened until it reaches, within so many of its standard deviations, the part of an effect that is
sure. Real markers lie in its tail, and a normal slab would rather split such a ρ with δ than pay for it whole."""
_PILOT_GENES, _PILOT_ROUNDS = 600, 5
_ODDS_SHIFTS = (-8.0, 1.5, 39)
"""How far the data may move the prior's log odds. Upward it is little, as misfit would pass for dense effects."""
_MAX_PRIOR_LOGIT = 2.0
_SLAB_GUESS_GENES = 10
_TOPIC_SPREAD = 0.1
"""The variance of a gene's level between types, which caps one type's say in the first guess of the baseline."""
_FLOATS_A_CHUNK = 2**15


@torch.no_grad()
def call_genes(
    module: TopicModule,
    decoder: SparseDecoder,
    cells: Cells,
    rows: Rows,
    extent: Extent,
    counts: Mapping[str, TopicCounts],
) -> dict[str, GeneCalls]:
    """The calls on each component of one modality. Effects are those that cells show at the topics' reach."""
    is_program, pooled = module.prior.is_program, cross_fit(module, decoder, cells, rows)
    by_fold = [
        torch.stack([torch.stack(layer_evidence(pools, is_program)) for pools in fold.values()], 1)
        for fold in pooled.folds
    ]
    order = torch.cat([fold[decoder.layers[0]].genes for fold in pooled.folds]).argsort()
    evidence = Evidence(*torch.cat(by_fold, 2)[:, :, order])
    pip, mean, square = GeneModel(evidence, pooled, decoder, ~is_program).fit()
    sd = (square - mean.square()).relu().sqrt()
    calls, design = {}, decoder.modality.design
    for i, name in enumerate(decoder.modality.components):
        layers = [counts[layer] for layer, names in design.items() if name in names]
        effect, spread = mean[i].cpu() * extent.reach, sd[i].cpu() * extent.reach
        shown = shown_share(effect, layers, extent, marks_types=i == 0)
        calls[name] = GeneCalls(effect * shown, spread * shown, pip[i].cpu().clone(), on_rate=effect)
    return calls


class GeneModel:
    """The spike-and-slab model of every gene's loadings, given layers x genes x topics evidence."""

    def __init__(
        self, evidence: Evidence, pooled: CrossFit, decoder: SparseDecoder, is_type: torch.Tensor
    ) -> None:
        modality, level = decoder.modality, evidence.level
        sums = [[name in names for name in modality.components] for names in modality.design.values()]
        self._design, self._is_type = torch.tensor(sums).to(level), is_type
        self._basis = (
            level.new_ones(len(level), 1) if modality.shared_bias else torch.eye(len(level)).to(level)
        )
        self._pilot = evidence.curvature.amin(0).sum(1).argsort(descending=True, stable=True)[:_PILOT_GENES]
        # Frequencies don't change when all of a topic's loadings move together, so training leaves that loose.
        pilot = level[:, self._pilot]
        self._zero = (pilot - self._baseline(pilot, evidence.curvature[:, self._pilot])).quantile(
            0.5, 1, True
        )
        baseline = self._baseline(level - self._zero, evidence.curvature)
        effects = level - self._zero - baseline
        precision = evidence.curvature * _matching_the_null(-effects * evidence.skew, is_type)
        doubt = 1 + _DOUBT_A_NOISE * pooled.unreliability + _DOUBT_CELLS / pooled.n_cells.clamp_min(1)
        self._levels = Levels(level + evidence.slope / precision - baseline, precision / doubt)
        self._sure, typical_square = self._first_sizes(effects, precision)
        self._spike = _SPIKE_SD**2 + (_LEAK + _LEAK_A_NOISE * pooled.unreliability) * typical_square
        logits = torch.stack([loadings.prior_logit for loadings in decoder.loadings.values()])
        self._logit, self._odds_shift = (
            logits.clamp_max(_MAX_PRIOR_LOGIT),
            logits.new_zeros(len(logits), 1, 1),
        )
        self._slab_guess = modality.slab_variance
        self._slab = torch.full_like(logits[:, :1], modality.slab_variance)

    def _baseline(self, level: torch.Tensor, curvature: torch.Tensor) -> torch.Tensor:
        """The weighted median over the types, in their columns."""
        own = slice(self._basis.shape[1])
        values, order = level[own][:, :, self._is_type].sort(2)
        votes = (1 / (1 / curvature[own][:, :, self._is_type] + _TOPIC_SPREAD)).gather(2, order)
        votes = votes @ torch.ones(2 * votes.shape[2:]).to(votes).triu()
        return values.gather(2, (votes < votes[:, :, -1:] / 2).sum(2, True)) * self._is_type

    def _first_sizes(
        self, effects: torch.Tensor, precision: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """By component: the part of each loading's size that is sure, and each gene's mean squared loading."""
        unmix = torch.linalg.pinv(self._design.cpu()).to(effects)
        loadings, variances = (
            torch.einsum("cl,lgk->cgk", *pair) for pair in ((unmix, effects), (unmix**2, 1 / precision))
        )
        sure = loadings.abs() - _SURE_DEVIATIONS * variances.sqrt()
        # The first component must be free to carry any layer's whole effect.
        sure[0] = (effects.abs() - _SURE_DEVIATIONS * precision.rsqrt()).amax(0)
        return sure.relu(), (loadings / (1 + variances)).square().mean(2, True)

    def _infer(self, genes: torch.Tensor) -> tuple[Posterior, Prior]:
        slab = (self._sure[:, genes] / _SLAB_REACH).square().maximum(self._slab)
        prior = Prior(
            self._logit[:, genes] + self._odds_shift,
            slab,
            self._spike[:, genes].minimum(slab / _SLAB_OVER_SPIKE),
        )
        levels = Levels(self._levels.mean[:, genes] - self._zero, self._levels.precision[:, genes])
        return infer(levels, prior, self._design, self._basis, self._is_type), prior

    def fit(self) -> tuple[torch.Tensor, ...]:
        """Components x genes x topics: the inclusion probabilities, and the loadings' means and mean squares."""
        for _ in range(_PILOT_ROUNDS):
            self._improve_prior()
        genes = torch.arange(self._logit.shape[1], device=self._logit.device)
        size = max(_FLOATS_A_CHUNK // 2 ** len(self._logit) // len(self._is_type), 8)
        parts = [self._infer(part)[0][:3] for part in genes.split(size)]
        pip, mean, square = (torch.cat(part, 1) for part in zip(*parts, strict=True))
        return _with_few_types(pip, mean, square, self._is_type)

    def _improve_prior(self) -> None:
        """One step of empirical Bayes on the best-measured genes: how common effects are, how large, and their zero."""
        posterior, prior = self._infer(self._pilot)
        self._zero = self._zero + posterior.shift[:, None]
        shifts, given = torch.linspace(*_ODDS_SHIFTS).to(self._zero), self._logit[:, self._pilot]
        odds = posterior.pip.logit(1e-7) - self._odds_shift
        fits = torch.stack(
            [(softplus(odds + shift) - softplus(given + shift)).sum((1, 2)) for shift in shifts]
        )
        self._odds_shift = shifts[fits.argmax(0)][:, None, None]
        squares = (posterior.square * self._slab / prior.slab).sum(
            1, True
        ) + _SLAB_GUESS_GENES * self._slab_guess
        self._slab = squares / (posterior.pip.sum(1, True) + _SLAB_GUESS_GENES)


def _matching_the_null(distance: torch.Tensor, is_type: torch.Tensor) -> torch.Tensor:
    """The factor on the curvature that gives a normal the Poisson's likelihood ratio against no effect.

    Without it, a few molecules in one topic would look like strong evidence. For a program the skew is only an
    average over genes, so there it may only weaken the evidence.
    """
    distance = distance.clamp(-8, 4)
    factor = torch.where(
        distance.abs() < 0.05, 1 + distance / 3, 2 * (distance.expm1() - distance) / distance.square()
    )
    return torch.where(is_type, factor, factor.clamp_max(1))


def _with_few_types(
    pip: torch.Tensor, mean: torch.Tensor, square: torch.Tensor, is_type: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """One type is the baseline itself. Of two, the counts can't say which one is, so it is the lower."""
    types = is_type.nonzero()[:, 0]
    if len(types) > 2:
        return pip, mean, square
    difference = 2 * mean[:, :, types] - mean[:, :, types].sum(2, True)
    higher = (difference > 0) & (len(types) == 2)
    for values, joint in (
        (pip, pip[:, :, types].sum(2, True).clamp_max(1)),
        (square, square[:, :, types].sum(2, True)),
        (mean, difference),
    ):
        values[:, :, types] = joint * higher
    return pip, mean, square

"""What follows NoisyTopic's training: Newton steps on each gene, with the cells' topics held still."""

import torch

from ..data import Cells, Rows
from ..module import TopicModule
from ..nn import NoisyDecoder
from ._noise_evidence import Evidence, TopicPasses
from ._noise_prior import shrink
from ._results import NoiseEstimates

_MAX_SHRUNKEN_PASSES, _SHRUNKEN_TOLERANCE = 6, 0.2
_MAX_FREE_PASSES, _FREE_TOLERANCE = 40, 1e-4
_LOG_DISPERSIONS = (-14.0, 10.0)


@torch.no_grad()
def settle_noise(module: TopicModule, decoder: NoisyDecoder, cells: Cells, rows: Rows) -> NoiseEstimates:
    """Settle the decoder's dispersions, and its means too if cells have one topic each."""
    # Mixtures tie the genes together, and the encoder was trained on their means.
    passes, with_means = TopicPasses(module, decoder, cells, rows), not module.amortised
    shrunken = _fit_shrunken(decoder, passes, with_means) if decoder.dispersion else (None, None)
    for _ in range(0 if decoder.modality.shrinkage else _MAX_FREE_PASSES):
        if _free_step(decoder, passes.evidence(), with_means) < _FREE_TOLERANCE:
            break
    return NoiseEstimates(passes.variance_components(), *shrunken)


def _fit_shrunken(
    decoder: NoisyDecoder, passes: TopicPasses, with_means: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    for _ in range(_MAX_SHRUNKEN_PASSES):
        evidence, present = passes.evidence(), decoder.log_dispersions().cpu()
        information = _stiffened(evidence)
        posterior = shrink(present, evidence.slope, information)
        step = (posterior.mean - present).clamp(-1, 1)
        decoder.set_log_dispersions((present + step).clamp(*_LOG_DISPERSIONS))
        if with_means:
            _step_means(decoder, evidence, 1 / decoder.loading_variance)
        if step.square().mean().sqrt() < _SHRUNKEN_TOLERANCE:
            break
    if information.ndim == 3:
        information = information.diagonal(0, 1, 2)
    heavy_tails = ((evidence.scatter + 1) / (information + 1)).clamp_min(1)
    return decoder.log_dispersions().cpu().clone(), posterior.contrast_variance() * heavy_tails


def _stiffened(evidence: Evidence) -> torch.Tensor:
    """The information, raised where the counts show more curvature, or steps would overshoot."""
    if evidence.information.ndim == 2:
        return evidence.information.maximum(evidence.curvature)
    factors = (evidence.curvature / (evidence.information.sum(2) + 1e-6)).clamp_min(1).sqrt()
    return evidence.information * factors[:, :, None] * factors[:, None]


def _free_step(decoder: NoisyDecoder, evidence: Evidence, with_means: bool) -> float:
    """A step toward the maximum likelihood, and about twice the most that any one value gains by it."""
    gain = _step_means(decoder, evidence, 0) if with_means else 0.0
    if not decoder.dispersion:
        return gain
    present = decoder.log_dispersions().cpu()
    moved = (present + _newton(evidence.slope, evidence.curvature)).clamp(*_LOG_DISPERSIONS)
    decoder.set_log_dispersions(moved)
    return max(gain, float(((moved - present) * evidence.slope).max()))


def _step_means(decoder: NoisyDecoder, evidence: Evidence, prior_precision: float) -> float:
    folds = decoder.loadings.cpu()
    slope = evidence.mean_slope - prior_precision * (folds - folds.mean(1, keepdim=True))
    step = _newton(slope, evidence.mean_curvature + prior_precision).to(decoder.loadings)
    decoder.topic_scales.copy_((decoder.topic_means() * step.exp()).sum(0))
    decoder.loadings.add_(step)
    return float((step.cpu() * slope).max())


def _newton(slope: torch.Tensor, curvature: torch.Tensor) -> torch.Tensor:
    """Uphill by at most 1, also where the likelihood isn't concave."""
    return slope / curvature.maximum(slope.abs()).clamp_min(1e-12)

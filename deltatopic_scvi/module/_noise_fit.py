"""What follows NoisyTopic's training: Newton steps on each gene, with the cells' topics held still."""

import torch

from ..data import Cells, Rows
from ._noise_evidence import Evidence, TopicPasses
from ._noise_prior import shrink
from ._noisy_topic import LOADING_VARIANCE, NoisyTopicModule

_MAX_SHRUNKEN_PASSES, _SHRUNKEN_TOLERANCE = 6, 0.2
_MAX_FREE_PASSES, _FREE_TOLERANCE = 40, 1e-4
_LOG_DISPERSIONS = (-14.0, 10.0)


@torch.no_grad()
def finish_fit(module: NoisyTopicModule, cells: Cells, rows: Rows) -> dict[str, torch.Tensor]:
    """Settle the module's dispersions, and its means too if cells have one topic each.

    Returns
    -------
    The `variance_components`; and for tests of dispersions, with or without `shrinkage`, the shrunken
    `log_dispersions` and their `contrast_variance`.
    """
    passes, results = TopicPasses(module, cells, rows), {}
    if module.dispersion:
        results = _fit_shrunken(module, passes)
    for _ in range(0 if module.shrinkage else _MAX_FREE_PASSES):
        if _free_step(module, passes.evidence()) < _FREE_TOLERANCE:
            break
    return results | {"variance_components": passes.variance_components()}


def _fit_shrunken(module: NoisyTopicModule, passes: TopicPasses) -> dict[str, torch.Tensor]:
    for _ in range(_MAX_SHRUNKEN_PASSES):
        evidence, present = passes.evidence(), module.log_dispersions().cpu()
        information = _stiffened(evidence)
        posterior = shrink(present, evidence.slope, information)
        step = (posterior.mean - present).clamp(-1, 1)
        module.set_log_dispersions((present + step).clamp(*_LOG_DISPERSIONS))
        _step_means(module, evidence, 1 / LOADING_VARIANCE)
        if step.square().mean().sqrt() < _SHRUNKEN_TOLERANCE:
            break
    if information.ndim == 3:
        information = information.diagonal(0, 1, 2)
    heavy_tails = ((evidence.scatter + 1) / (information + 1)).clamp_min(1)
    return {
        "log_dispersions": module.log_dispersions().cpu().clone(),
        "contrast_variance": posterior.contrast_variance() * heavy_tails,
    }


def _stiffened(evidence: Evidence) -> torch.Tensor:
    """The information, raised where the counts show more curvature, or steps would overshoot."""
    if evidence.information.ndim == 2:
        return evidence.information.maximum(evidence.curvature)
    factors = (evidence.curvature / (evidence.information.sum(2) + 1e-6)).clamp_min(1).sqrt()
    return evidence.information * factors[:, :, None] * factors[:, None]


def _free_step(module: NoisyTopicModule, evidence: Evidence) -> float:
    """A step toward the maximum likelihood, and about twice the most that any one value gains by it."""
    gain = _step_means(module, evidence, 0)
    if not module.dispersion:
        return gain
    present = module.log_dispersions().cpu()
    moved = (present + _newton(evidence.slope, evidence.curvature)).clamp(*_LOG_DISPERSIONS)
    module.set_log_dispersions(moved)
    return max(gain, float(((moved - present) * evidence.slope).max()))


def _step_means(module: NoisyTopicModule, evidence: Evidence, prior_precision: float) -> float:
    if module.amortised:  # mixtures tie the genes together, and the encoder was trained on these means
        return 0.0
    folds = module.loadings.cpu()
    slope = evidence.mean_slope - prior_precision * (folds - folds.mean(1, keepdim=True))
    step = _newton(slope, evidence.mean_curvature + prior_precision).to(module.loadings)
    module.topic_scales.copy_((module.topic_means() * step.exp()).sum(0))
    module.loadings.add_(step)
    return float((step.cpu() * slope).max())


def _newton(slope: torch.Tensor, curvature: torch.Tensor) -> torch.Tensor:
    """Uphill by at most 1, also where the likelihood isn't concave."""
    return slope / curvature.maximum(slope.abs()).clamp_min(1e-12)

"""Which topic each set of known genes names, if the data supports it at all."""

import numpy as np
import torch
from scipy import stats
from scipy.optimize import linear_sum_assignment

from ._algebra import least_squares
from ._spectrum import Spectrum
from ._topics import Topics

_CHANCE = 0.01
"""That a random set of genes names a topic."""
_LEAST_MEAN_SCORE = 0.8
"""Of a seed's genes, on the scale of a standard normal. A long list can be significant with much less."""
_EXPRESSION_BINS, _LEAST_GENES_A_BIN = 10, 500


def match_seeds(spectrum: Spectrum, topics: Topics, seeds: torch.Tensor, n_layers: int) -> dict[int, int]:
    """For the seeds whose genes stand high in some topic, that topic, each once.

    `seeds` is genes x seeds, and true for members. They belong to the first `n_layers` layers.
    """
    matrix, mixtures, n_genes = spectrum.matrix, topics.mixtures(), len(seeds)
    design = matrix.residual(mixtures * matrix.weights)
    inverse = least_squares(design.T @ design, torch.eye(design.shape[1]).to(design))
    effects, variances = (
        values[: n_layers * n_genes].unflatten(0, (n_layers, n_genes)).sum(0)
        for values in (matrix.transposed_times(design) @ inverse, matrix.variances)
    )
    # A gene is ranked among those of like expression, or any list of abundant genes would name a topic.
    scores = torch.zeros_like(effects)
    for genes in variances.argsort().tensor_split(
        int(np.clip(n_genes // _LEAST_GENES_A_BIN, 1, _EXPRESSION_BINS))
    ):
        ranks = effects[genes].argsort(0).argsort(0).cpu()  # Apple's GPUs have no `ndtri`
        scores[genes] = torch.special.ndtri((ranks + 0.5) / len(genes)).to(scores)
    chosen = (seeds & (variances > 0)[:, None]).to(scores)
    sizes = chosen.sum(0).clamp_min(1)[:, None]
    mean_scores = chosen.T @ scores / sizes
    deviations = mean_scores * sizes.sqrt()
    supported = (deviations > stats.norm.isf(_CHANCE / design.shape[1])) & (mean_scores > _LEAST_MEAN_SCORE)
    strength = (deviations.square() * supported * (topics.mixtures().std(0) > 0)).cpu().numpy()
    pairs = zip(*linear_sum_assignment(strength, maximize=True), strict=True)
    return {int(seed): int(topic) for seed, topic in pairs if strength[seed, topic]}

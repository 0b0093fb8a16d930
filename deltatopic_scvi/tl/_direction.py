"""Whether unspliced RNA runs ahead of spliced RNA at all."""

import warnings
from typing import NamedTuple

import numpy as np
from anndata import AnnData

from .._checks import require_annotated
from .._inputs import as_proportions, pooled_counts
from .._keys import SPLICED, UNSPLICED

_MIN_COUNTS = 20
_MIN_GENES = 20
_MIN_TOPICS = 3
_LEVEL = 0.05


class DirectionResult(NamedTuple):
    """The result of :func:`direction_test`."""

    coherence: float
    """The statistic over its mean in the permutations, about 1 without a direction."""
    pvalue: float
    n_genes: int
    """The genes with enough counts in both layers to take part."""
    null: np.ndarray
    """The coherence of each permutation."""

    def __repr__(self) -> str:
        verdict = "a direction" if self.pvalue <= _LEVEL else "no direction"
        return f"Found {verdict}: coherence {self.coherence:.2f}, p = {self.pvalue:.3g}, {self.n_genes} genes"


def direction_test(
    adata: AnnData,
    *,
    spliced_layer: str | None = SPLICED,
    unspliced_layer: str = UNSPLICED,
    n_permutations: int = 999,
    seed: int = 0,
) -> DirectionResult:
    """Test whether the counts hold a direction in time, and warn if they don't.

    If cells move from one topic to another, the first's unspliced RNA resembles the second's spliced RNA
    more than the other way round. The statistic sums that asymmetry over genes, and its square over pairs of
    topics. Each permutation swaps the two layers in a random half of the genes. Differences in splicing on
    whose direction genes don't agree count for nothing, however large their δ.

    Parameters
    ----------
    adata
        Annotated by any topic model, with at least three topics in use.
    spliced_layer, unspliced_layer
        The layers with counts, not logarithms. `spliced_layer=None` takes `adata.X`.
    n_permutations
        The smallest p-value is one over one more than this.
    seed
        Seeds the permutations.

    Returns
    -------
    The `coherence`, its `pvalue`, and the permutations' coherences.
    """
    require_annotated(adata)
    if n_permutations < 1 / _LEVEL - 1:
        raise ValueError(f"`n_permutations` must be at least 19 to reach p = 0.05, not {n_permutations}.")
    theta = as_proportions(adata, keep_empty=True).to_numpy()
    pooled = [pooled_counts(adata, layer, theta) for layer in (spliced_layer, unspliced_layer)]
    spliced, unspliced = _profiles(pooled[0], pooled[1], theta.sum(0))

    def asymmetry(signs: np.ndarray | float) -> float:
        resemblance = (unspliced.T * signs) @ spliced
        return float(np.square(resemblance - resemblance.T).sum())

    rng, observed = np.random.default_rng(seed), asymmetry(1.0)
    null = np.array([asymmetry(rng.choice([-1.0, 1.0], len(spliced))) for _ in range(n_permutations)])
    # Layers that are copies of each other leave nothing but rounding errors.
    observed, null = observed + 1e-9, null + 1e-9
    pvalue = (1 + np.count_nonzero(null >= observed)) / (1 + n_permutations)
    if pvalue > _LEVEL:
        warnings.warn(
            f"These counts show no direction in time (p = {pvalue:.2g}). Don't read velocities or arrows as "
            "trajectories; δ may still show real differences in splicing.",
            stacklevel=2,
        )
    return DirectionResult(float(observed / null.mean()), float(pvalue), len(spliced), null / null.mean())


def _profiles(spliced: np.ndarray, unspliced: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """Each layer's genes x topics expression, centred and of unit length.

    It stays on the linear scale, where background reads and a shallower layer leave the shape as it is.
    """
    genes = np.minimum(spliced.sum(1), unspliced.sum(1)) >= _MIN_COUNTS
    topics = (sizes >= 1) & (spliced * unspliced)[genes].any(0)
    if genes.sum() < _MIN_GENES or topics.sum() < _MIN_TOPICS:
        raise ValueError(
            f"The test needs {_MIN_GENES} genes with {_MIN_COUNTS} counts in each layer, and {_MIN_TOPICS} "
            f"topics in use. There are {genes.sum()} and {topics.sum()}: use more cells, genes or topics."
        )
    shares = sizes[topics] / sizes[topics].sum()
    spliced, unspliced = (counts[genes][:, topics] for counts in (spliced, unspliced))
    # A few abundant genes sway a topic's totals, which would shift all others alike; the median gene doesn't.
    ratios = np.ma.masked_equal(unspliced, 0) / np.ma.masked_equal(spliced, 0)
    ratios /= (unspliced.sum(1) / spliced.sum(1))[:, None]
    depths = spliced.sum(0)
    profiles = []
    for levels in (spliced / depths, unspliced / depths / np.ma.median(ratios, axis=0).data):
        centred = (levels - (levels @ shares)[:, None]) * np.sqrt(shares)
        profiles.append(centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-300))
    return profiles

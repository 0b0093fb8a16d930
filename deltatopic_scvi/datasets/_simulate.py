"""Spliced and unspliced counts drawn from the DeltaTopic model."""

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from .._keys import SPLICED, UNSPLICED
from ._sampling import sparse_negative_binomial

_MAJOR_SHARE = 0.9
# Log-normal gene means that span the few orders of magnitude of droplet data.
_BIAS_MEAN, _BIAS_SD = -1.5, 1.8
_CHUNK_ENTRIES = 2**18  # cells x genes held dense at a time: it stays in cache


def simulate(
    n_cells: int = 2000,
    n_genes: int = 1000,
    n_topics: int = 8,
    *,
    seed: int = 0,
    depth: float | tuple[float, float] | None = None,
    depth_sd: float = 0.0,
    rho_density: float = 0.1,
    delta_density: float = 0.05,
    effect_sd: float = 1.2,
    layer_offset_sd: float = 0.0,
    n_batches: int = 1,
    batch_sd: float = 0.5,
    topic_sizes: ArrayLike | None = None,
    concentration: float = 10.0,
    dispersion: ArrayLike | None = None,
    first_cell: int = 0,
) -> AnnData:
    """Simulate spliced and unspliced counts with known topics, after Zhang et al. (2023).

    Each cell has a major topic, which holds 90% of its proportions θ on average. Its log gene weights are
    θρ + bias for unspliced RNA and θ(ρ + δ) + bias for spliced RNA, and its counts, given their total, are
    Dirichlet-multinomial. The paper takes ρ and δ from a fit to tumours; here they are random and sparse.

    Parameters
    ----------
    n_cells, n_genes, n_topics
        The size of the data. The paper has 32,000, 11,418 and 32.
    seed
        Fixes the result. The loadings and biases don't depend on `n_cells` or `first_cell`.
    depth
        Mean molecules per cell in each layer, or a (spliced, unspliced) pair. By default `n_genes`, as in
        the paper.
    depth_sd
        Standard deviation of the cells' log size factors, which both layers share.
    rho_density, delta_density
        The chance that a loading is not zero.
    effect_sd
        Standard deviation of the loadings that are not zero.
    layer_offset_sd
        Standard deviation of each gene's own log ratio of spliced to unspliced RNA, the same in every topic.
    n_batches, batch_sd
        With several batches, cells fall into them at random, and each batch shifts each gene in each layer
        by a normal offset with this standard deviation.
    topic_sizes
        Relative numbers of cells, one value per topic. Equal by default.
    concentration
        The sum of θ's Dirichlet parameters. At the default the major topic is nearly always the largest;
        at the paper's 1 it is not in about 7% of cells.
    dispersion
        Draw negative binomial counts instead, with variance μ + φμ². φ is one number, or a genes x topics
        array whose logarithms each cell mixes by θ.
    first_cell
        The number of the first cell. Calls that differ only here and in `n_cells` give different cells
        from one truth, so data larger than memory can be made piece by piece.

    Returns
    -------
    Sparse float32 layers `spliced` and `unspliced`, and a copy of the former in `X`. The truth is in
    `obs["label"]` (the major topic's number), `obs["batch"]`, `obsm["theta"]`, `varm["rho"]` and
    `varm["delta"]` (genes x topics), and `varm["spliced_bias"]` and `varm["unspliced_bias"]`
    (genes x batches).

    Examples
    --------
    >>> adata = simulate(500, 200, 4, seed=1)
    >>> pieces = (simulate(10_000, first_cell=start) for start in range(0, 1_000_000, 10_000))
    """
    depths = np.asarray(n_genes if depth is None else depth, dtype=float)
    sizes = np.ones(max(n_topics, 0)) if topic_sizes is None else np.asarray(topic_sizes, dtype=float)
    phi = None if dispersion is None else np.asarray(dispersion, dtype=float)
    rules = {
        "n_cells, n_genes, n_topics and n_batches must be at least 1": (
            min(n_cells, n_genes, n_topics, n_batches) >= 1
        ),
        "depth must be a positive number or a (spliced, unspliced) pair of them": _positive(depths, (), (2,)),
        "topic_sizes must hold one positive number per topic": _positive(sizes, (n_topics,)),
        "concentration must be positive": _positive(np.asarray(concentration), ()),
        "dispersion must be a positive number or a genes x topics array of them": (
            phi is None or _positive(phi, (), (n_genes, n_topics))
        ),
        "rho_density and delta_density must lie between 0 and 1": (
            0 <= rho_density <= 1 and 0 <= delta_density <= 1
        ),
        "depth_sd, effect_sd, layer_offset_sd, batch_sd and first_cell must not be negative": all(
            value >= 0 for value in (depth_sd, effect_sd, layer_offset_sd, batch_sd, first_cell)
        ),
    }
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(f"{rule}.")

    rng = np.random.default_rng([seed, 0])
    rho, delta = (
        np.where(rng.random((n_genes, n_topics)) < density, rng.normal(0, effect_sd, (n_genes, n_topics)), 0)
        for density in (rho_density, delta_density)
    )
    shared_bias = rng.normal(_BIAS_MEAN, _BIAS_SD, (n_genes, 1))
    layer_offset = rng.normal(0, layer_offset_sd, (n_genes, 1))
    batch_offsets = rng.normal(0, batch_sd if n_batches > 1 else 0, (2, n_genes, n_batches))
    biases = shared_bias + layer_offset + batch_offsets[0], shared_bias + batch_offsets[1]

    rng = np.random.default_rng([seed, 1, first_cell])
    label, theta = _draw_proportions(rng, n_cells, sizes, concentration)
    batch = rng.integers(n_batches, size=n_cells)
    size_factors = rng.lognormal(-(depth_sd**2) / 2, depth_sd, n_cells)
    spliced, unspliced = (
        _draw_counts(rng, theta, loadings, bias, batch, layer_depth * size_factors, phi)
        for loadings, bias, layer_depth in zip(
            (rho + delta, rho), biases, np.broadcast_to(depths, 2), strict=True
        )
    )
    obs = {
        "label": pd.Categorical.from_codes(label, list(range(n_topics))),
        "batch": pd.Categorical.from_codes(batch, [f"batch_{number}" for number in range(n_batches)]),
    }
    return AnnData(
        spliced.copy(),  # scanpy normalises X in place, which must not reach the layer
        obs=pd.DataFrame(obs, index=[f"cell_{first_cell + cell}" for cell in range(n_cells)]),
        var=pd.DataFrame(index=[f"gene_{gene}" for gene in range(n_genes)]),
        layers={SPLICED: spliced, UNSPLICED: unspliced},
        obsm={"theta": theta},
        varm={"rho": rho, "delta": delta, "spliced_bias": biases[0], "unspliced_bias": biases[1]},
    )


def _positive(values: NDArray[np.floating], *shapes: tuple[int, ...]) -> bool:
    return values.shape in shapes and bool(np.all(np.isfinite(values) & (values > 0)))


def _draw_proportions(
    rng: np.random.Generator, n_cells: int, sizes: NDArray[np.floating], concentration: float
) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Each cell's major topic, in the exact shares of `sizes` and in random order, and its θ."""
    n_topics = len(sizes)
    quantiles = (rng.permutation(n_cells) + 0.5) / n_cells
    label = np.searchsorted(np.cumsum(sizes) / sizes.sum(), quantiles)
    alpha = np.full(n_topics, (1 - _MAJOR_SHARE) / max(n_topics - 1, 1))
    alpha[0] = _MAJOR_SHARE
    major_first = rng.dirichlet(concentration * alpha, n_cells)
    return label, np.take_along_axis(major_first, (np.arange(n_topics) - label[:, None]) % n_topics, axis=1)


def _draw_counts(
    rng: np.random.Generator,
    theta: NDArray[np.floating],
    loadings: NDArray[np.floating],
    bias: NDArray[np.floating],
    batch: NDArray[np.integer],
    depths: NDArray[np.floating],
    phi: NDArray[np.floating] | None,
) -> sparse.csr_matrix:
    """One layer, a few cells at a time."""
    log_phi = None if phi is None else np.log(np.broadcast_to(phi, loadings.shape).T, dtype=np.float32)
    theta, loadings, bias, depths = (
        np.ascontiguousarray(array, dtype=np.float32) for array in (theta, loadings.T, bias.T, depths)
    )
    step = max(1, _CHUNK_ENTRIES // loadings.shape[1])
    chunks = []
    for start in range(0, len(theta), step):
        cells = slice(start, start + step)
        weights = np.exp(theta[cells] @ loadings + bias[batch[cells]])
        scale = depths[cells, None] / weights.sum(axis=1, keepdims=True)
        if log_phi is None:
            # Negative binomials that share a scale are Dirichlet-multinomial given their total.
            chunks.append(sparse_negative_binomial(rng, weights, scale))
        else:
            cell_phi = np.exp(theta[cells] @ log_phi)
            chunks.append(sparse_negative_binomial(rng, 1 / cell_phi, weights * scale * cell_phi))
    return sparse.vstack(chunks, format="csr")

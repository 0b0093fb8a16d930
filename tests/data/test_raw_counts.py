import anndata
import numpy as np
import pytest
from scipy import sparse

from tests.reference import shared_path
from tests.small import sparse_counts


def draw(depth, n_cells=300, n_genes=400, spread=0.3):
    rng = np.random.default_rng(depth)
    rates = rng.lognormal(0, 1.7, n_genes) * rng.gamma(5, size=(n_cells, n_genes))
    depths = np.maximum(depth * rng.lognormal(0, spread, n_cells), 1).astype(int)
    return rng.multinomial(depths, rates / rates.sum(1, keepdims=True)).astype(float)


def in_some_cells(counts):
    """Each gene is on in a fifth of the cells, as markers are."""
    return counts * (np.random.default_rng(0).random(counts.shape) < 0.2)


def per(counts, total):
    return counts * total / np.maximum(counts.sum(1, keepdims=True), 1)


@pytest.mark.parametrize("total", [1e4, 1e6, "median"])
@pytest.mark.parametrize(("depth", "spread"), [(5, 0.3), (30, 0.3), (100, 0.3), (3000, 0.3)])
def test_size_normalised_cells_are_refused_however_shallow(depth, spread, total):
    counts = draw(depth, spread=spread)
    values = per(counts, np.median(counts.sum(1)) if total == "median" else total)
    for matrix in (values, values[:, ::2], np.log1p(values), np.vstack([counts, values[:60]])):
        with pytest.raises(ValueError, match="normalised") as refusal:
            sparse_counts(matrix)
        assert "round" not in str(refusal.value)


@pytest.mark.parametrize(
    "values",
    [
        per(draw(40, spread=0), 1e6),
        per(draw(30), 1e4).round(),
        *(np.log1p(per(draw(depth), 1e4)).round() for depth in (30, 300, 3000)),
        np.log2(1 + per(draw(1000), 1e6)).round(),
        np.log1p(draw(1000)).round(),
        np.log1p(per(draw(4), 1e4)).round(),
        per(draw(500, spread=0.7), 500).round(),
        *(per(draw(3000, n_genes=12), total).round() for total in (3000, 1e4, 1e6)),
        np.floor(per(draw(3000, n_genes=12), 1e6)),
        np.log1p(draw(3000, n_genes=12)).round(),
        *(whole(per(draw(1500, n_genes=4000, spread=0.4), 1500))[:, ::2] for whole in (np.round, np.floor)),
        *(np.round(log(1 + in_some_cells(draw(1000)))) for log in (np.log, np.log2)),
    ],
)
def test_normalised_values_that_are_whole_numbers_are_refused(values):
    with pytest.raises(ValueError, match="normalised"):
        sparse_counts(values)


@pytest.mark.parametrize("depth", [2, 5, 30, 300, 3000])
def test_counts_of_every_kind_pass(depth):
    counts, rng = draw(depth), np.random.default_rng(0)
    reads = rng.negative_binomial(counts + 1e-9, 0.02)
    shared = rng.binomial(counts.astype(int), 0.2) / 2
    em = counts - shared + np.roll(shared, 1, axis=1)
    uneven = counts * np.where(rng.random(counts.shape) < 0.3, rng.random(counts.shape), 1)
    for matrix in (
        counts,
        reads,
        counts > 0,
        2 * counts,
        counts + rng.binomial(counts.astype(int), 0.9),
        in_some_cells(counts),
        *(counts * rng.choice(factors, counts.shape[1]) for factors in ([1, 2, 3], [1, 3], [1, 1, 5])),
        em,
        uneven,
        counts[[0] * 50],
        counts[:1],
        counts[:, :9],
        2 * counts[:, :3],
    ):
        np.testing.assert_allclose(sparse_counts(matrix).totals, matrix.sum(1), rtol=1e-5)


@pytest.mark.parametrize("depth", [100, 10_000])
@pytest.mark.parametrize("n_genes", [12, 400])
def test_counts_of_one_depth_pass(depth, n_genes):
    downsampled = draw(depth, n_genes=n_genes, spread=0)
    filtered = downsampled[:, downsampled.sum(0) > 30]
    for counts in (downsampled, filtered, np.random.default_rng(0).poisson(downsampled)):
        assert len(sparse_counts(counts)) == len(counts)


@pytest.mark.parametrize("n_genes", [20, 60, 150, 600])
def test_made_up_tables_of_small_numbers_pass(n_genes):
    rng, shape = np.random.default_rng(0), (1000, n_genes)
    for level in range(2, 14):
        for table in (
            rng.poisson(level, shape),
            rng.integers(level, size=shape),
            rng.binomial(level, 0.3, shape),
        ):
            assert len(sparse_counts(table)) == 1000


def test_rounding_is_advised_for_ambient_corrected_counts_and_works():
    counts = draw(1000)
    corrected = counts * np.random.default_rng(0).uniform(0.8, 1, counts.shape)
    with pytest.raises(ValueError, match="ambient-corrected counts, round them"):
        sparse_counts(corrected)
    assert len(sparse_counts(corrected.round())) == len(counts)


@pytest.mark.parametrize("name", ["pbmc_facs", "rna_mixtures", "cite_pbmc_protein", "snare_cortex_atac"])
def test_real_counts_pass_and_their_rounded_cpm_or_logs_do_not(name):
    counts = sparse.csr_matrix(anndata.read_h5ad(shared_path(f"data/{name}.h5ad")).X[:200]).toarray()
    assert len(sparse_counts(counts)) == 200
    for values in (per(counts, 1e6), np.log1p(per(counts, 1e4)), np.log2(1 + per(counts, 1e6))):
        with pytest.raises(ValueError, match="normalised"):
            sparse_counts(values.round())


def test_scanpys_default_normalisation_and_logs_of_introns_are_refused_when_rounded():
    blood = anndata.read_h5ad(shared_path("data/kang.h5ad")).X[:500].toarray()
    introns = anndata.read_h5ad(shared_path("data/pancreas.h5ad")).layers["unspliced"][:500].toarray()
    for values in (per(blood, np.median(blood.sum(1))), np.log1p(introns), np.log2(1.0 + introns)):
        with pytest.raises(ValueError, match="normalised"):
            sparse_counts(values.round())

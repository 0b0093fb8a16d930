import numpy as np
import pytest
import scanpy as sc
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.metrics import normalized_mutual_info_score

import deltatopic_scvi as dt
from tests import small
from tests.reference import shared_path


def scrambled(matrix):
    """The same matrix, with each count split over two entries, in random order within a row."""
    rng = np.random.default_rng(0)
    rows = np.tile(np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr)), 2)
    order = np.lexsort((rng.random(len(rows)), rows))
    values = np.concatenate([matrix.data - 1, np.ones_like(matrix.data)])
    return sparse.csr_matrix(
        (values[order], np.tile(matrix.indices, 2)[order], 2 * matrix.indptr), matrix.shape
    )


def wide_indices(matrix):
    matrix = sparse.csr_array(matrix, dtype=np.float64)
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


def read_only(matrix):
    matrix = matrix.copy()
    matrix.data.flags.writeable = matrix.indices.flags.writeable = False
    return matrix


FORMS = {
    "csr": sparse.csr_matrix,
    "dense": lambda matrix: matrix.toarray(),
    "dense by column": lambda matrix: np.asfortranarray(matrix.toarray().astype(np.uint16)),
    "csc": sparse.csc_matrix,
    "csr_array": sparse.csr_array,
    "csc_array": sparse.csc_array,
    "int16": lambda matrix: matrix.astype(np.int16),
    "scrambled": scrambled,
    "wide indices": wide_indices,
    "read-only": read_only,
}


def stored_arrays(matrix):
    return [
        array.copy() for array in ([matrix.data, matrix.indices] if sparse.issparse(matrix) else [matrix])
    ]


@pytest.fixture(scope="module")
def clean_result():
    return small.fit(small.simulate(), max_epochs=1).get_latent_representation()


@pytest.mark.parametrize("form", FORMS)
def test_storage_changes_no_fit_and_is_left_alone(counts, clean_result, form):
    counts.layers["spliced"] = stored = FORMS[form](counts.layers["spliced"])
    before = stored_arrays(stored)
    np.testing.assert_array_equal(small.fit(counts, max_epochs=1).get_latent_representation(), clean_result)
    assert counts.layers["spliced"] is stored
    np.testing.assert_equal(stored_arrays(stored), before)


@given(st.sampled_from(list(FORMS)), st.sampled_from(list(FORMS)), st.integers(0, 1000))
def test_storage_and_gene_order_change_no_answer(trained, spliced_form, unspliced_form, seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(trained.adata.n_obs, size=20)
    new = trained.adata[:, rng.permutation(trained.adata.n_vars)].copy()
    new.layers["spliced"] = FORMS[spliced_form](new.layers["spliced"])
    new.layers["unspliced"] = FORMS[unspliced_form](new.layers["unspliced"])
    np.testing.assert_array_equal(
        trained.get_latent_representation(new, rows), trained.get_latent_representation(indices=rows)
    )


@pytest.mark.parametrize("placeholder", [None, sparse.csr_matrix((300, 150), dtype=np.float32)])
def test_x_is_not_needed(counts, clean_result, placeholder, tmp_path):
    counts.X = placeholder
    small.fit(counts, max_epochs=1).save(tmp_path)
    np.testing.assert_array_equal(
        dt.DeltaTopic.load(tmp_path, counts, "cpu").get_latent_representation(), clean_result
    )
    with pytest.raises(ValueError, match=r"`adata.X`.*spliced"):
        dt.BALSAM.setup_anndata(counts)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_repeated_gene_symbols(counts, clean_result):
    counts.var_names = ["A", "A", *counts.var_names[2:]]
    model = small.fit(counts, max_epochs=1)
    np.testing.assert_array_equal(model.get_latent_representation(counts.copy()), clean_result)
    model.annotate()
    np.testing.assert_array_equal(counts.varm["loadings_rho"], model.get_loadings("rho"))
    with pytest.warns(UserWarning, match="2 of the model's 150 genes are missing from the data, repeated"):
        model.get_latent_representation(counts[:, ::-1].copy())


def empty_cells(layers):
    layers["spliced"][:20] = layers["unspliced"][:20] = 0


def no_unspliced(layers):
    layers["unspliced"][:20] = 0


def silent_genes(layers):
    layers["spliced"][:, :10] = layers["unspliced"][:, :10] = 0


def a_million(layers):
    layers["spliced"][0, 0] = 1e6


def fractional(layers):
    rng = np.random.default_rng(0)
    for matrix in layers.values():
        matrix *= np.where(rng.random(matrix.shape) < 0.65, rng.uniform(0.5, 1.5, matrix.shape), 1)


@pytest.mark.parametrize("damage", [empty_cells, no_unspliced, silent_genes, a_million, fractional])
def test_awkward_counts_disturb_no_other_cell(counts, trained, damage):
    layers = {layer: counts.layers[layer].toarray() for layer in small.LAYERS}
    damage(layers)
    counts.layers.update(layers)
    model = small.fit(counts, max_epochs=30)
    theta, clean = model.get_latent_representation(), trained.get_latent_representation()
    results = [theta, model.get_loadings("delta"), model.get_normalized_expression(), model.get_elbo()]
    assert all(np.isfinite(np.asarray(result)).all() for result in results)
    assert normalized_mutual_info_score(theta[20:].argmax(1), clean[20:].argmax(1)) > 0.95
    assert dt.tl.match_topics(theta[20:], clean[20:])["correlation"].min() > 0.98


def test_an_empty_cell_gets_the_priors_proportions(counts, trained):
    for layer in small.LAYERS:
        counts.layers[layer] = counts.layers[layer] * 0
    typical = trained.module.prior.centre.detach().softmax(0)
    np.testing.assert_allclose(trained.get_latent_representation(counts, [0])[0], typical, atol=0.01)


def test_real_em_counts_train():
    adata = dt.io.read_counts(shared_path("data/quantifiers/alevin_fry"))
    assert np.isfinite(small.fit(adata).get_elbo())


def size_normalised(adata):
    sc.pp.normalize_total(adata, layer="unspliced")


def log_normalised(adata):
    size_normalised(adata)
    sc.pp.log1p(adata, layer="unspliced")


def logged(adata):
    sc.pp.log1p(adata, layer="unspliced")


def logged_in_base_two(adata):
    sc.pp.log1p(adata, layer="unspliced", base=2)


def partly_normalised(adata):
    matrix = adata.layers["unspliced"]
    matrix.data[: matrix.indptr[60]] *= 1.2345678


@pytest.mark.parametrize(
    "step", [size_normalised, log_normalised, logged, logged_in_base_two, partly_normalised]
)
def test_normalised_layers_are_refused(counts, trained, step):
    step(counts)
    for call in (dt.DeltaTopic.setup_anndata, trained.get_latent_representation):
        with pytest.raises(ValueError, match=r"'unspliced' looks .*normalised.* raw counts"):
            call(counts)


def test_normalising_after_training_spoils_no_result(counts):
    model = small.fit(counts)
    log_normalised(counts)
    assert len(model.get_gene_table("rho"))
    with pytest.raises(ValueError, match="normalised"):
        model.get_latent_representation()


@given(
    st.sampled_from([(-1, "negative"), (np.nan, "NaN"), (np.inf, "infinite"), (1e12, "limit")]),
    st.integers(0, 10**6),
    st.sampled_from(["csr", "dense", "csc"]),
)
def test_one_bad_value_anywhere_is_refused(bad, place, form):
    adata = small.simulate()
    matrix = adata.layers["spliced"]
    matrix.data[place % matrix.nnz] = bad[0]
    adata.layers["spliced"] = FORMS[form](matrix)
    with pytest.raises(ValueError, match=f"'spliced'.*{bad[1]}"):
        dt.DeltaTopic.setup_anndata(adata)


def test_indices_outside_the_matrix_are_refused(counts):
    counts.layers["spliced"].indices[-1] = 10**6
    with pytest.raises(ValueError, match="damaged"):
        dt.DeltaTopic.setup_anndata(counts)


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ({"unspliced_layer": "nascent"}, r"'nascent' is missing.*'spliced'"),
        ({"unspliced_layer": "spliced"}, "two different layers"),
        ({"batch_key": "donor"}, r"no column 'donor'.*'label'"),
    ],
)
def test_impossible_setups(counts, setup, message):
    with pytest.raises(ValueError, match=message):
        dt.DeltaTopic.setup_anndata(counts, **setup)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("n_topics", value) for value in (0, 2.5, "3", 301, 10**6)),
        *(("inclusion_prior", value) for value in (0, 1.5, np.nan)),
        *(("slab_variance", value) for value in (0, np.inf)),
        ("gene_bias", "none"),
    ],
)
def test_impossible_model_settings(counts, name, value):
    with pytest.raises(ValueError, match=name):
        small.build(counts, **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_epochs", 0), ("batch_size", 0), ("train_size", 0), ("train_size", 2), ("seed", -1)],
)
def test_impossible_training_settings(counts, name, value):
    with pytest.raises(ValueError, match=name):
        small.fit(counts, **{name: value})

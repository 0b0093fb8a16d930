import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import deltatopic_scvi as dt
from tests import small


def test_a_saved_model_knows_its_genes_by_id_and_by_symbol(counts, tmp_path):
    counts.var["gene_ids"] = [f"ENSG{i:011}.3" for i in range(150)]
    model = small.fit(counts, dt.BALSAM)
    model.save(tmp_path)
    for names in ([f"ENSG{i:011}" for i in range(150)], counts.var_names.str.upper()):
        query = anndata.AnnData(counts.X, var=pd.DataFrame(index=names))[:, ::-1]
        np.testing.assert_array_equal(
            dt.BALSAM.load(tmp_path, accelerator="cpu").get_latent_representation(query),
            model.get_latent_representation(),
        )


def test_overlap_is_judged_by_information_and_not_by_number(trained, counts):
    spread = trained.get_normalized_expression().pow(0.5).var().sort_values().index
    with pytest.warns(UserWarning, match="110 of the model's 150 genes are missing"):
        theta = trained.get_latent_representation(counts[:, spread[110:]])
    assert (theta.argmax(1) == trained.get_latent_representation().argmax(1)).mean() > 0.97
    with pytest.raises(ValueError, match=r"Only 90 of .* of the information on 'topic_\d'"):
        trained.get_latent_representation(counts[:, spread[:90]])


def test_zero_padding_counts_as_missing(trained, counts):
    kept = np.arange(150) % 2 == 0
    fewer = counts[:, kept].copy()
    for layer in small.LAYERS:
        counts.layers[layer] = counts.layers[layer] @ sparse.diags(1.0 * kept)
    with pytest.warns(UserWarning, match="75 of the model's 150 genes"):
        np.testing.assert_allclose(
            *(trained.get_latent_representation(data) for data in (counts, fewer)), atol=1e-5
        )


@pytest.mark.parametrize("refine", [False, True])
def test_spliced_counts_alone_give_the_same_topics(trained, counts, refine):
    del counts.layers["unspliced"]
    alone, both = (trained.get_latent_representation(data, refine=refine) for data in (counts, None))
    assert np.abs(alone - both).mean() < 0.025
    in_x = anndata.AnnData(counts.layers["spliced"], var=counts.var)
    np.testing.assert_array_equal(trained.get_latent_representation(in_x, refine=refine), alone)


def test_a_query_without_the_references_batch_column_is_one_new_batch():
    adata = small.simulate(n_batches=2)
    model = small.train(small.build(adata, setup={"batch_key": "batch"}))
    query = anndata.AnnData(adata.layers["spliced"], var=adata.var)[
        (adata.obs["batch"] == "batch_0").to_numpy()
    ].copy()
    mapped = dt.DeltaTopic.load_query_data(query, model)
    assert mapped.get_state_registry("batch").categorical_mapping.tolist() == ["batch_0", "batch_1", "query"]
    expected = model.get_latent_representation(indices=adata.obs["batch"] == "batch_0").argmax(1)
    assert (mapped.get_latent_representation().argmax(1) == expected).mean() > 0.95


def with_hashtags(adata):
    tags = np.random.default_rng(0).poisson(3000 * np.eye(2)[np.arange(adata.n_obs) % 2])
    var = pd.DataFrame({"feature_types": ["Antibody Capture"] * 2 + ["Gene Expression"] * adata.n_vars})
    return anndata.AnnData(
        sparse.hstack([tags, adata.X], "csr"), var=var.set_axis(["a", "b", *adata.var_names])
    )


def with_counts_in_raw(adata):
    adata = with_hashtags(adata)
    adata.raw = adata.copy()
    adata.X = adata.X.log1p()
    return adata[:, 2:].copy()


@pytest.mark.parametrize("disguise", [with_hashtags, with_counts_in_raw])
def test_the_genes_counts_are_found(counts, disguise):
    model, clean = (
        small.fit(disguise(counts), dt.BALSAM, max_epochs=1),
        small.fit(counts, dt.BALSAM, max_epochs=1),
    )
    np.testing.assert_array_equal(model.get_latent_representation(), clean.get_latent_representation())
    model.annotate()
    np.testing.assert_array_equal(model.adata.varm["loadings_beta"].dropna(), clean.get_loadings())


@pytest.mark.parametrize("column", ["sample", "donor"])
@pytest.mark.parametrize(
    ("layers", "message"),
    [(small.LAYERS, "'blank' in .* is empty"), (["unspliced"], "'unspliced' has no counts in 'blank'")],
)
def test_a_sample_without_counts_is_refused_by_name(counts, column, layers, message):
    counts.obs[column] = np.where(np.arange(300) < 40, "blank", "good")
    for layer in layers:
        counts.layers[layer] = sparse.diags(1.0 * (np.arange(300) >= 40)) @ counts.layers[layer]
    with pytest.raises(ValueError, match=message):
        dt.DeltaTopic.setup_anndata(counts, batch_key="donor" if column == "donor" else None)


def test_a_boolean_series_goes_by_name(trained):
    mask = trained.adata.obs["label"] == 1
    assert trained.get_proportions(indices=mask[::-1]).index.equals(mask.index[mask])
    with pytest.raises(ValueError, match="mask over other cells"):
        trained.get_proportions(indices=mask.add_suffix("x"))

import anndata
import numpy as np
import pytest
import torch
from pyro.distributions import DirichletMultinomial

import deltatopic_scvi as dt
from tests import small


def test_extra_genes_are_ignored(trained, counts, tmp_path):
    extra = counts[:, :30].copy()
    extra.var_names = [f"extra_{i}" for i in range(30)]
    wider = anndata.concat([extra, counts[:, ::-1]], axis=1)
    trained.save(tmp_path)
    loaded = dt.DeltaTopic.load(tmp_path, wider, "cpu")
    np.testing.assert_array_equal(loaded.get_latent_representation(), trained.get_latent_representation())
    loaded.annotate()
    written = wider.varm["loadings_delta"]
    assert written.loc[extra.var_names].isna().all(axis=None)
    np.testing.assert_array_equal(written.loc[counts.var_names], trained.get_loadings("delta"))


def test_missing_genes_are_reported_and_left_out_of_the_likelihood(trained, counts):
    fewer, module = counts[:, 15:].copy(), trained.module
    with pytest.warns(UserWarning, match="15 of the model's 150 genes are missing"):
        theta, cells = trained.get_latent_representation(fewer), trained.read(fewer).read()
    assert np.abs(theta - trained.get_latent_representation()).mean() < 0.03
    with torch.no_grad():
        weights = module.weights()[0]
        ours = module.log_likelihood(cells, torch.tensor(theta), weights)[1]["spliced"]
        rates = (
            (torch.tensor(theta) @ weights["spliced"].T + module.decoders["rna"].layer_bias("spliced"))[
                :, 15:
            ]
            .exp()
            .double()
        )
    dense = torch.tensor(fewer.layers["spliced"].toarray()).double()
    expected = DirichletMultinomial(rates, dense.sum(1), validate_args=False).log_prob(dense)
    np.testing.assert_allclose(ours, expected, rtol=1e-4)


def test_other_gene_names_are_refused_with_examples(trained, counts, tmp_path):
    counts.var_names = [f"ENSG{i:011}" for i in range(counts.n_vars)]
    trained.save(tmp_path)
    for call in (trained.get_latent_representation, lambda adata: dt.DeltaTopic.load(tmp_path, adata)):
        with pytest.raises(ValueError, match=r"Only 0 of.*gene_0.*ENSG00000000000.*Ensembl"):
            call(counts)


def test_results_follow_indices(trained):
    theta, names = trained.get_latent_representation(), trained.adata.obs_names
    for indices, rows in [([5, 1, 3, 1], [5, 1, 3, 1]), (names[[7, 2]], [7, 2]), (np.arange(300) == 9, [9])]:
        np.testing.assert_allclose(trained.get_latent_representation(indices=indices), theta[rows], atol=1e-5)
        assert trained.get_normalized_expression(indices=indices).index.tolist() == names[rows].tolist()


@pytest.mark.parametrize("refine", [False, True])
def test_a_cell_alone_gets_the_topics_that_it_gets_among_others(trained, refine):
    together = trained.get_latent_representation(refine=refine)
    np.testing.assert_allclose(
        trained.get_latent_representation(batch_size=1, refine=refine), together, atol=2e-5
    )
    np.testing.assert_allclose(
        trained.get_latent_representation(trained.adata[4], refine=refine), together[4:5], atol=2e-5
    )


def test_new_data_is_not_modified(trained, counts):
    before = counts.copy()
    trained.get_latent_representation(counts)
    assert counts.obs.equals(before.obs)
    assert counts.uns.keys() == before.uns.keys()


def test_filtering_genes_in_place_after_training_is_noticed(counts):
    model = small.fit(counts)
    counts._inplace_subset_var(np.arange(6))
    with pytest.raises(ValueError, match="Only 6 of the model's 150 genes"):
        model.get_latent_representation()
    assert len(model.get_loadings("rho")) == 150

import json

import numpy as np
import pyro.distributions
import pytest
import torch
from scvi.criticism import PosteriorPredictiveCheck, create_criticism_report

import deltatopic_scvi as dt
from tests.ecosystem.models import N_CELLS, N_GENES, simulated, trained


def test_draws_have_the_moments_of_pyros_distribution(model_and_layer):
    model, layer = model_and_layer
    cells = [7, 3, 100]
    draws = model.posterior_predictive_sample(indices=cells * 100, n_samples=4, layer=layer).todense()
    assert draws.shape == (300, N_GENES, 4)
    draws = draws.reshape(100, 3, N_GENES, 4).transpose(1, 2, 0, 3).reshape(3, N_GENES, -1)
    distribution = model.get_count_distribution(indices=cells, layer=layer)
    mean, variance = distribution.mean.numpy(), distribution.variance.numpy()
    assert np.abs(draws.mean(2) - mean).sum() < 0.1 * mean.sum()
    assert 0.85 < np.median((draws.var(2) / variance)[mean > 1]) < 1.4  # the topics are drawn too


def test_pyros_distribution_scores_counts_as_the_module_does(model_and_layer):
    model, layer = model_and_layer
    distribution = model.get_count_distribution(layer=layer)
    assert isinstance(distribution, pyro.distributions.Distribution)
    theta, cells = torch.from_numpy(model.get_latent_representation()), model.read().read()
    expected = model.module.log_likelihood(cells, theta, model.module.weights()[0])[1][
        model.registration.layer(layer)
    ]
    counts = torch.from_numpy(model.adata.layers[layer].toarray()).double()
    np.testing.assert_allclose(distribution.log_prob(counts), expected.detach(), rtol=1e-3)


def test_draws_are_seeded_and_follow_the_datas_genes(model):
    draws = model.posterior_predictive_sample().todense()
    assert draws.shape == (N_CELLS, N_GENES)
    assert (model.posterior_predictive_sample(seed=1).todense() != draws).any()
    reversed_genes = model.adata[:, ::-1].copy()
    np.testing.assert_array_equal(model.posterior_predictive_sample(reversed_genes).todense(), draws[:, ::-1])
    chosen = model.posterior_predictive_sample(gene_list=["gene_9", "gene_2"]).todense()
    np.testing.assert_array_equal(chosen, draws[:, [9, 2]])


def test_draws_in_another_batch(model):
    drawn = model.posterior_predictive_sample(transform_batch="batch_1").todense().sum(0)
    own, other = (
        np.abs(drawn / drawn.sum() - model.get_normalized_expression(transform_batch=batch).mean()).sum()
        for batch in ("batch_1", "batch_0")
    )
    assert own < 0.3 * other


def test_check_compares_the_right_layer(model_and_layer):
    model, layer = model_and_layer
    view = model.for_criticism(layer, min_counts=0)
    check = PosteriorPredictiveCheck(view.adata, {"ours": view}, n_samples=2)
    check.zero_fraction()
    zeros = check.metrics["zero_fraction"]
    np.testing.assert_allclose(zeros["Raw"], (model.adata.layers[layer].toarray() > 0).mean(0))
    assert (zeros["ours"] - zeros["Raw"]).abs().mean() < 0.04


def test_check_takes_the_model_itself(model):
    counts = model.for_criticism(min_counts=0).adata
    check = PosteriorPredictiveCheck(counts, {"ours": model}, n_samples=2, indices=range(99))
    check.coefficient_of_variation("cells")
    assert check.metrics["cv_gene"].corr("spearman").loc["ours", "Raw"] > 0.8


@pytest.mark.filterwarnings("ignore:n_top_genes_fallback")
def test_criticism_report_reads_counts_and_not_the_normalised_x(model_and_layer, tmp_path):
    pytest.importorskip("leidenalg")
    model, layer = model_and_layer
    model.save(tmp_path)
    adata = simulated()[:, ::-1]
    # scvi's report fails on a gene so rare that a draw has none of it.
    model = type(model).load(tmp_path, adata[:, np.ravel(adata.layers["spliced"].sum(0)) >= 15].copy())
    subject = model if layer == "spliced" else model.for_criticism(layer)
    create_criticism_report(subject, n_samples=3, label_key="label", save_folder=tmp_path)
    assert "Pearson" in json.loads((tmp_path / "metrics.json").read_text())["gene_wise_cv"]
    # A half where the draws vary as much as the data.
    assert subject.adata.obs["cv_cell_ratio"].median() == pytest.approx(0.5, abs=0.02)
    assert (subject.adata.var["cv_gene_ratio"] - 0.5).abs().median() < 0.03


def test_check_of_fractional_counts_on_disk(tmp_path):
    adata = simulated()
    adata.layers["unspliced"].data[::10] += 0.5
    adata.write_h5ad(tmp_path / "data.h5ad")
    trained("DeltaTopic").save(tmp_path)
    model = dt.DeltaTopic.load(tmp_path, dt.io.read_counts(tmp_path / "data.h5ad", backed=True))
    view = model.for_criticism("unspliced", min_counts=0)
    check = PosteriorPredictiveCheck(view.adata, {"ours": view}, n_samples=2)
    np.testing.assert_array_equal(check.raw_counts.todense(), adata.layers["unspliced"].toarray())


def test_view_refuses_other_cells(tmp_path):
    with pytest.raises(ValueError, match="own cells"):
        create_criticism_report(trained("BALSAM").for_criticism(), simulated(), save_folder=tmp_path)

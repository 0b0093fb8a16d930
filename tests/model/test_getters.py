import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, stats
from sklearn.metrics import normalized_mutual_info_score

import deltatopic_scvi as dt
from tests import small


def test_proportions_recover_the_truth(trained):
    theta = trained.get_latent_representation()
    np.testing.assert_allclose(theta.sum(1), 1, rtol=1e-5)
    np.testing.assert_array_equal(theta, trained.get_latent_representation())
    assert dt.tl.match_topics(theta, trained.adata.obsm["theta"])["correlation"].min() > 0.97


def test_refinement_reaches_each_cells_posterior_mode(trained):
    cells, module, weights = trained.read().read(), trained.module, trained.module.weights()[0]

    prior = torch.distributions.Normal(module.prior.centre.detach(), module.prior.sd)

    def log_posterior(z):
        total, by_layer = module.log_likelihood(cells, z.softmax(1), weights)
        return total + prior.log_prob(z).sum(), sum(by_layer.values()) + prior.log_prob(z.detach()).sum(1)

    rough, refined = (module.best_logits(cells, weights, refine=refine)[0] for refine in (False, True))
    mode = refined.clone().requires_grad_()
    optimizer = torch.optim.Adam([mode], 0.05)
    for _ in range(200):
        (mode.grad,) = torch.autograd.grad(-log_posterior(mode)[0], mode)
        optimizer.step()
    before, after = (log_posterior(mode)[1] - log_posterior(z)[1] for z in (rough, refined))
    # In nats. Cells stop when a step promises little, so each ends a little short.
    assert after.mean() < min(0.25, before.mean() / 2), (after.mean(), before.mean())


@pytest.mark.parametrize("layer", small.LAYERS)
def test_expression_predicts_its_own_layer(trained, layer):
    expression = trained.get_normalized_expression(layer=layer)
    assert expression.index.equals(trained.adata.obs_names)
    assert expression.columns.equals(trained.adata.var_names)
    np.testing.assert_allclose(expression.sum(axis=1), 1, rtol=1e-5)
    fits = {
        name: trained.adata.layers[name].multiply(np.log(expression.to_numpy())).sum()
        for name in small.LAYERS
    }
    other = next(name for name in small.LAYERS if name != layer)
    assert (
        fits[layer]
        > trained.adata.layers[layer]
        .multiply(np.log(trained.get_normalized_expression(layer=other).to_numpy()))
        .sum()
    )
    some = trained.get_normalized_expression(layer=layer, gene_list=["gene_9", "gene_2"], library_size=1e4)
    pd.testing.assert_frame_equal(some, expression[["gene_9", "gene_2"]] * 1e4, rtol=1e-5)


def test_scores_agree_with_each_other_and_the_history(trained):
    elbo, errors = trained.get_elbo(), trained.get_reconstruction_error()
    assert elbo == trained.get_elbo() == pytest.approx(-trained.history["elbo_train"].iloc[-1, 0], rel=0.005)
    assert errors["reconstruction_loss"] == pytest.approx(
        errors["reconstruction_loss_spliced"] + errors["reconstruction_loss_unspliced"]
    )
    assert elbo < trained.get_marginal_ll(n_mc_samples=50) < 0
    molecules = sum(trained.adata.layers[layer].sum() for layer in small.LAYERS)
    assert trained.get_perplexity() == pytest.approx(np.exp(-elbo * 300 / molecules))


@pytest.mark.parametrize("prior", ["normal", "sparse"])
def test_marginal_likelihood_equals_a_numerical_integral(prior):
    model = small.train(
        small.build(small.simulate(n_topics=2, depth=60), dt.BALSAM, n_topics=2, proportion_prior=prior),
        max_epochs=60,
    )
    counts = model.adata.X[3].toarray()[0].astype(int)
    loadings, bias = (
        model.get_loadings(calibrated=False).to_numpy(float),
        model.module.decoders["rna"].bias.detach().numpy()[0],
    )
    # With two topics, only the difference of the logits matters.
    differences = np.linspace(-30, 30, 1200)
    centres, sd = (torch.zeros(2) + model.module.prior.centre).tolist(), model.module.prior.sd
    theta = 1 / (1 + np.exp(np.outer(differences, [-1, 1])))
    log_density = stats.dirichlet_multinomial.logpmf(counts, np.exp(theta @ loadings.T + bias), counts.sum())
    expected = np.log(
        integrate.trapezoid(
            np.exp(log_density) * stats.norm.pdf(differences, centres[0] - centres[1], sd * 2**0.5),
            differences,
        )
    )
    # Importance sampling errs low, and more so under the wide prior, whose posterior has a long tail.
    shortfall = expected - model.get_marginal_ll(indices=[3] * 20, n_mc_samples=500)
    assert -0.1 < shortfall < (0.1 if prior == "normal" else 0.25)


def test_extra_spliced_rna_gets_a_positive_delta_in_its_topic():
    adata = small.simulate(600, delta_density=0)
    spliced, in_topic = adata.layers["spliced"].toarray(), (adata.obs["label"] == 1).to_numpy()
    gene = np.argsort(spliced.sum(0) * (adata.varm["rho"] == 0).all(1))[-10]
    spliced[in_topic, gene] += np.random.default_rng(0).poisson(3 * spliced[:, gene].mean(), in_topic.sum())
    adata.layers["spliced"] = spliced
    model = small.fit(adata, max_epochs=40)
    topic = model.topics[model.get_latent_representation()[in_topic].mean(0).argmax()]
    name = adata.var_names[gene]
    assert model.get_loadings("delta").loc[name, topic] > 1
    assert model.get_loadings("delta", calibrated=False).loc[name, topic] > 0.5
    assert model.get_top_genes("delta", 1).loc[1, topic] == name
    assert model.get_gene_table("delta")[["topic", "gene"]].to_numpy().tolist() == [[topic, name]]


def test_a_shared_bias_leaves_each_genes_spliced_share_to_delta():
    adata = small.simulate(delta_density=0, layer_offset_sd=1)
    n_calls = {
        bias: len(small.train(small.build(adata, gene_bias=bias), max_epochs=40).get_gene_table("delta"))
        for bias in ("per-layer", "shared")
    }
    assert n_calls["per-layer"] <= 2
    assert n_calls["shared"] > 50


def test_top_genes_follow_the_loadings(trained):
    loadings = trained.get_loadings("rho")["topic_1"]
    for direction, expected in {"up": loadings, "down": -loadings, "both": loadings.abs()}.items():
        assert (
            trained.get_top_genes("rho", 5, direction=direction)["topic_1"].tolist()
            == expected.nlargest(5).index.tolist()
        )


def test_annotate_writes_for_scanpy_and_keeps_the_truth(trained, counts):
    truth = counts.varm["rho"].copy()
    trained.annotate(counts)
    np.testing.assert_array_equal(counts.obsm["X_topics"], trained.get_latent_representation())
    assert normalized_mutual_info_score(counts.obs["topic"], counts.obs["label"]) > 0.9
    pd.testing.assert_frame_equal(counts.varm["loadings_delta"], trained.get_loadings("delta"))
    np.testing.assert_array_equal(counts.varm["rho"], truth)


def test_mistakes_get_a_message(trained, counts):
    with pytest.raises(ValueError, match=r"\['rho', 'delta'\], not None"):
        trained.get_loadings()
    with pytest.raises(ValueError, match="`layer` must be one of"):
        trained.get_normalized_expression(layer="nascent")
    untrained = small.build(counts, dt.BALSAM)
    for getter in (untrained.get_latent_representation, untrained.get_loadings, untrained.get_elbo):
        with pytest.raises(RuntimeError, match="isn't trained"):
            getter()


def test_batch_size_changes_no_score(trained):
    for getter, options in [(trained.get_elbo, {}), (trained.get_marginal_ll, {"n_mc_samples": 3})]:
        whole, cut = (getter(batch_size=size, return_mean=False, **options) for size in (None, 37))
        np.testing.assert_allclose(cut, whole, rtol=1e-5)


def test_scvis_getter_arguments(trained):
    mean, draw = (trained.get_latent_representation(give_mean=flag, mc_samples=10) for flag in (True, False))
    assert 1e-3 < np.abs(draw - mean).mean() < 0.1
    expected = trained.get_normalized_expression(library_size="latent")
    np.testing.assert_allclose(
        expected.sum(axis=1), np.ravel(trained.adata.layers["spliced"].sum(1)), rtol=1e-4
    )
    draws = trained.get_normalized_expression(n_samples=3, return_mean=False)
    assert draws.shape == (3, 300, 150)
    np.testing.assert_allclose(trained.get_normalized_expression(n_samples=3), draws.mean(0), rtol=1e-5)


def test_the_module_runs_on_a_batch_of_scvis_own_loader():
    adata = small.simulate(n_batches=2)
    adata.obs["age"] = range(300)
    setup = {"batch_key": "batch", "continuous_covariate_keys": ["age"]}
    model, losses = small.train(small.build(adata, setup=setup), max_epochs=1, finish=False), []
    for batch in (
        next(iter(model._make_data_loader(adata, batch_size=50))),
        model.read().read(np.arange(50)),
    ):
        model.module.seed(0)
        losses.append(model.module(batch)[2].loss.item())
    assert losses[0] == losses[1]

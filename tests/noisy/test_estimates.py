import numpy as np
import pytest
import statsmodels.api as sm
import torch
from pyro.distributions import GammaPoisson
from scipy import sparse, stats
from sklearn.metrics import normalized_mutual_info_score

from deltatopic_scvi.posterior._noise_evidence import derivatives
from deltatopic_scvi.posterior._noise_prior import Posterior, Prior
from tests.noisy.simulation import fit, matched_topics, noise_correlation, simulate


@pytest.mark.parametrize("n_conditions", [1, 3])
def test_without_shrinkage_known_conditions_equal_statsmodels(n_conditions):
    adata = simulate(250 * n_conditions, 25, n_conditions)
    model = fit(adata, labels_key="label", shrinkage=False, max_epochs=2)
    means, dispersions, counts = (
        model.get_topic_means(),
        model.get_dispersions(),
        adata.X.toarray().astype(float),
    )
    for label in model.topics:
        cells = counts[adata.obs["label"] == label]
        for gene, values in zip(model.genes, cells.T, strict=True):
            reference = sm.NegativeBinomial(values, np.ones(len(cells)), exposure=cells.sum(1))
            with np.errstate(all="ignore"):
                log_mean, alpha = reference.fit(
                    disp=0, gtol=1e-7, maxiter=200, skip_hessian=True, warn_convergence=False
                ).params
            assert means.loc[gene, label] == pytest.approx(np.exp(log_mean), rel=1e-3)
            assert dispersions.loc[gene, label] == pytest.approx(alpha, rel=2e-3, abs=1e-4)


def test_without_noise_or_shrinkage_means_are_pooled_frequencies():
    adata = simulate(300, 30, 2)
    model = fit(adata, labels_key="label", dispersion=None, shrinkage=False, max_epochs=1)
    sums = adata.to_df().groupby(adata.obs["label"]).sum().T
    np.testing.assert_allclose(model.get_topic_means(), sums / sums.sum(), rtol=1e-3)
    assert (model.get_dispersions() == 0).all(axis=None)


def test_mixtures_recover_their_dispersions(mixtures):
    assert noise_correlation(mixtures, mixtures.adata) > 0.85
    fitted = np.log(mixtures.get_topic_means()[matched_topics(mixtures, mixtures.adata)].to_numpy())
    assert np.corrcoef(fitted.ravel(), mixtures.adata.varm["log_means"].ravel())[0, 1] > 0.98


def test_the_identity_link_mixes_the_topics_means():
    adata = simulate(900, 80, 3, concentration=0.3, noise_sd=0, link="identity", mean_sd=1.5)
    model = fit(adata, 3, link="identity", dispersion="gene", max_epochs=15)
    theta, dispersions = model.get_latent_representation(), model.get_dispersions()
    np.testing.assert_allclose(
        model.get_normalized_expression(), theta @ model.get_topic_means().T, rtol=1e-3
    )
    matched = theta[:, [model.topics.index(topic) for topic in matched_topics(model, adata)]]
    assert np.corrcoef(matched.ravel(), adata.obsm["theta"].ravel())[0, 1] > 0.95
    assert (dispersions.nunique(axis=1) == 1).all()
    assert np.corrcoef(np.log(dispersions["topic_0"]), adata.varm["log_noise"][:, 0])[0, 1] > 0.8


def test_single_membership_recovers_clusters():
    adata = simulate(1200, 200, 4, mean_sd=0.5)
    model = fit(adata, 4, membership="single", max_epochs=8)
    assert (
        normalized_mutual_info_score(adata.obs["label"], model.get_latent_representation().argmax(1)) > 0.98
    )


def test_single_membership_sums_the_assignment_out():
    adata = simulate(200, 20, 3)
    model = fit(adata, 3, membership="single", max_epochs=2)
    module, cells = model.module, model.read().read()
    decoder = module.decoders["rna"]
    assert module.n_topics > 1
    decoder.loadings.data *= 0.25  # so that many cells are in doubt
    counts = cells.counts["counts"].to_dense().double()[:, :, None]
    shape, means = (-decoder.log_dispersions().double()).exp(), decoder.topic_means() / decoder.topic_scales
    rate = shape / (means * decoder.topic_scales.detach() * counts.sum(1, keepdim=True))
    joint = GammaPoisson(shape, rate).log_prob(counts).sum(1) + module.prior.size_logits.log_softmax(0)
    marginal = joint.logsumexp(1)
    assert (joint.softmax(1).amax(1) < 0.9).sum() > 20
    np.testing.assert_allclose(
        model.get_latent_representation(), module.pad(joint.softmax(1).detach()), atol=1e-3
    )
    np.testing.assert_allclose(model.get_marginal_ll(return_mean=False), marginal.detach(), rtol=1e-4)
    parameters = [decoder.loadings, decoder.noise_deviations, module.prior.size_logits]
    ours = torch.autograd.grad(module(cells, loss_kwargs={"n_obs": 1e12})[2].loss, parameters)
    for actual, expected in zip(ours, torch.autograd.grad(-marginal.mean(), parameters), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_shrinkage_keeps_weak_genes_off_the_top_of_the_list():
    adata = simulate(600, 200, 2)
    counts = adata.X.toarray().astype(int)
    counts[:, :100] = np.random.default_rng(0).binomial(counts[:, :100], 0.02)
    adata.X = sparse.csr_matrix(counts)
    weak_on_top = {}
    for shrinkage in (True, False):
        dispersions = fit(adata, labels_key="label", shrinkage=shrinkage, max_epochs=10).get_dispersions()
        weak_on_top[shrinkage] = (np.argsort(-dispersions.max(axis=1).to_numpy())[:20] < 100).sum()
    assert weak_on_top[True] <= 4
    assert weak_on_top[False] >= 15


def test_batch_offsets_are_not_taken_for_noise():
    adata, rng = simulate(1500, 400, 2), np.random.default_rng(0)
    adata.obs["batch"] = second = rng.random(adata.n_obs) < 0.5
    counts = adata.X.toarray().astype(int)
    counts[second, :200] = rng.binomial(counts[second, :200], 0.25)
    adata.X = sparse.csr_matrix(counts)
    errors = {}
    for batch_key in ("batch", None):
        model = fit(adata, labels_key="label", batch_key=batch_key, max_epochs=10)
        errors[batch_key] = np.median(np.log(model.get_dispersions().to_numpy()) - adata.varm["log_noise"])
    assert abs(errors["batch"]) < 0.1
    assert errors[None] > 0.25


@pytest.mark.parametrize("name", ["conditions", "mixtures"])
def test_variance_components_equal_the_truth_and_sum_to_the_variance(name, request):
    model = request.getfixturevalue(name)
    adata, parts = model.adata, model.get_variance_components()
    counts, theta = adata.X.toarray(), adata.obsm["theta"]
    totals, means = counts.sum(1, keepdims=True), np.exp(theta @ adata.varm["log_means"].T)
    means /= means.sum(1, keepdims=True)
    truth = {
        "topics": means.var(0),
        "noise": (means**2 * np.exp(theta @ adata.varm["log_noise"].T)).mean(0),
        "sampling": (means / totals).mean(0),
    }
    for part, expected in truth.items():
        assert np.median(np.abs(np.log(parts[part] / expected))) < 0.15, part
    assert np.median(np.abs(np.log(parts.sum(axis=1) / (counts / totals).var(0)))) < 0.05
    np.testing.assert_allclose(model.get_variance_components(shares=True).sum(axis=1), 1)


@pytest.mark.parametrize("mean", [0.05, 1.0, 30.0])
@pytest.mark.parametrize("dispersion", [0.01, 0.5, 10.0])
def test_derivatives_equal_autograds_and_the_information_is_close(mean, dispersion):
    counts = torch.arange(6000, dtype=torch.float64)
    logs = [torch.full_like(counts, np.log(value), requires_grad=True) for value in (mean, dispersion)]
    shape = (-logs[1]).exp()
    scores = GammaPoisson(shape, shape / logs[0].exp()).log_prob(counts)
    slopes = torch.autograd.grad(scores.sum(), logs, create_graph=True)
    bends = [
        -torch.autograd.grad(s.sum(), x, retain_graph=True)[0] for s, x in zip(slopes, logs, strict=True)
    ]
    ours = derivatives(counts, *(x.detach().exp() for x in logs))
    for actual, expected in zip(ours, (slopes[0], bends[0], slopes[1], bends[1]), strict=False):
        np.testing.assert_allclose(actual, expected.detach(), rtol=1e-5, atol=1e-7)
    chances = stats.nbinom.pmf(counts, 1 / dispersion, 1 / (1 + mean * dispersion))
    assert float(ours.information[0]) == pytest.approx(chances @ ours.scatter.numpy(), rel=0.3)


def test_the_posterior_equals_the_closed_form_and_bounds_each_contrast():
    rng, prior = np.random.default_rng(0), Prior(-1.0, 0.8, 0.3)
    theta, pull = rng.dirichlet(np.ones(4), 50), rng.normal(0, 3, (20, 4))
    information = np.einsum("gn,nk,nl->gkl", rng.gamma(0.1, 10, (20, 50)), theta, theta)
    precision = np.linalg.inv(prior.deviation_variance * np.eye(4) + prior.level_variance)
    covariance = np.linalg.inv(information + precision)
    posterior = Posterior(torch.tensor(pull), torch.tensor(information), prior)
    expected = covariance @ (pull + prior.centre * precision.sum(1))[:, :, None]
    np.testing.assert_allclose(posterior.mean, expected[:, :, 0], rtol=1e-5)
    exact = covariance[:, 0, 0] + covariance[:, 1, 1] - 2 * covariance[:, 0, 1]
    ratios = posterior.contrast_variance()[:, :2].sum(1).numpy() / exact
    assert 1 - 1e-6 <= ratios.min() <= ratios.max() < 1.5

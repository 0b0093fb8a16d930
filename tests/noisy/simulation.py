"""Counts from the noisy topic model, with their truth."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.optimize import linear_sum_assignment

from deltatopic_scvi import NoisyTopic


def simulate(
    n_cells, n_genes, n_topics, *, concentration=None, noise_sd=0.7, noisy_share=1.0, mean_sd=0.7, trend=0.0,
    link="log", seed=0,
):  # fmt: skip
    """About two counts a gene. Cells are Dirichlet mixtures, or pure without a `concentration`.

    A `noisy_share` of the genes differ in log dispersion by `noise_sd`, beyond `trend` times the log mean.
    """
    rng = np.random.default_rng(seed)
    log_means = rng.normal(0, 1, (n_genes, 1)) + rng.normal(0, mean_sd, (n_genes, n_topics))
    log_means -= np.log(np.exp(log_means).sum(0))
    differs = rng.random(n_genes) < noisy_share
    log_noise = rng.normal(-1, 0.5, (n_genes, 1)) + trend * (log_means - log_means.mean())
    log_noise += differs[:, None] * rng.normal(0, noise_sd, log_means.shape)
    theta = np.eye(n_topics)[rng.integers(n_topics, size=n_cells)]
    if concentration:
        theta = rng.dirichlet(np.full(n_topics, concentration), n_cells)
    rates = np.exp(theta @ log_means.T) if link == "log" else theta @ np.exp(log_means.T)
    rates *= 2 * n_genes * rng.lognormal(-0.045, 0.3, (n_cells, 1)) / rates.sum(1, keepdims=True)
    shape = np.exp(-theta @ log_noise.T)
    return AnnData(
        sparse.csr_matrix(rng.poisson(rates * rng.gamma(shape) / shape), dtype=np.float32),
        obs=pd.DataFrame({"label": [f"c{k}" for k in theta.argmax(1)]}, [f"cell{n}" for n in range(n_cells)]),
        var=pd.DataFrame({"differs": differs}, [f"gene{g}" for g in range(n_genes)]),
        obsm={"theta": theta},
        varm={"log_means": log_means, "log_noise": log_noise},
    )


def matched_topics(model, adata):
    """The names of the fitted topics, in the order of the true ones."""
    overlap = adata.obsm["theta"].T @ model.get_latent_representation(refine=False)
    return [model.topics[topic] for topic in linear_sum_assignment(overlap, maximize=True)[1]]


def noise_correlation(model, adata):
    """Of fitted and true log dispersions, after removing each gene's average."""
    fitted = np.log(model.get_dispersions()[matched_topics(model, adata)].to_numpy())
    centred = [(logs - logs.mean(1, keepdims=True)).ravel() for logs in (fitted, adata.varm["log_noise"])]
    return np.corrcoef(*centred)[0, 1]


def fit(adata, n_topics=None, *, labels_key=None, batch_key=None, max_epochs=None, **options):
    NoisyTopic.setup_anndata(adata, labels_key=labels_key, batch_key=batch_key)
    model = NoisyTopic(adata, n_topics, **options)
    model.train(max_epochs, accelerator="cpu", enable_progress_bar=False)
    return model

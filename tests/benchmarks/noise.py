"""NoisyTopic's options, peers and error rates: `python -m tests.benchmarks.noise [SECTION ...]`."""

import argparse
import time
import warnings
from itertools import combinations, product

import anndata
import numpy as np
import pandas as pd
import scvi
from scipy import sparse, stats
from sklearn.decomposition import NMF
from sklearn.metrics import normalized_mutual_info_score

from deltatopic_scvi import NoisyTopic
from tests.noisy.simulation import noise_correlation, simulate
from tests.reference import load_shared, shared_path

N_TOPICS = 10
PEER_EPOCHS = 80
QUIET = {"enable_progress_bar": False, "accelerator": "cpu"}


def real_data():
    """Each data set's split, with the counts in the layer `spliced`."""
    pancreas, pbmc = (anndata.read_h5ad(shared_path(f"data/{n}.h5ad")) for n in ("pancreas", "pbmc_facs"))
    pbmc = pbmc[:, np.sort(np.argsort(-np.asarray(pbmc.X.sum(0)).ravel(), kind="stable")[:2000])].copy()
    pbmc.layers["spliced"] = sparse.csr_matrix(pbmc.X)
    split = load_shared("yardstick").split
    return {"pancreas": split(pancreas, ("spliced",)), "pbmc": split(pbmc, ("spliced",))}


def both_layers():
    """The split of pancreas on which DeltaTopic is scored too. Its test cells differ from `real_data`'s."""
    return load_shared("yardstick").split(anndata.read_h5ad(shared_path("data/pancreas.h5ad")))


def predictive_gain(part, frequencies, dispersions):
    """Nats a hidden molecule over a Poisson at the average frequencies, given the cell's seen counts.

    The seen and the hidden molecules share a gene's Gamma noise, so the first update it for the second.
    """
    seen, hidden = part.test.X.toarray().astype(float), part.hidden["spliced"].toarray()
    depth = seen.sum(1, keepdims=True)
    mean, shape = depth * np.maximum(frequencies, 1e-12), 1 / np.maximum(dispersions, 1e-7, dtype=float)
    own = stats.nbinom.logpmf(hidden, shape + seen, (shape + mean) / (shape + mean * 10 / 9))
    average = np.asarray(part.train.X.sum(0)) + 0.5
    return (own - stats.poisson.logpmf(hidden, depth / 9 * average / average.sum())).sum() / hidden.sum()


def timed_training(model, **kwargs):
    start = time.process_time()
    model.train(**QUIET, **kwargs)
    seconds, epochs = time.process_time() - start, len(model.history["elbo_train"])
    return {"epochs": epochs, "seconds": seconds, "cells/s": epochs * model.adata.n_obs / seconds}


def peers():
    """Held-out scores of scvi-tools' own models."""
    for data, part in real_data().items():
        for cls, likelihood in [("LinearSCVI", "nb"), ("SCVI", "nb"), ("SCVI", "poisson")]:
            scvi.settings.seed = 0
            getattr(scvi.model, cls).setup_anndata(part.train)
            model = getattr(scvi.model, cls)(
                part.train, n_latent=N_TOPICS, gene_likelihood=likelihood, use_observed_lib_size=True
            )
            plan = {"lr": 5e-3, "n_epochs_kl_warmup": PEER_EPOCHS // 4}
            cost = timed_training(model, max_epochs=PEER_EPOCHS, train_size=1.0, plan_kwargs=plan)
            frequencies = model.get_normalized_expression(part.test, n_samples=25).to_numpy()
            dispersions = (-model.module.px_r).exp().detach().numpy() * (likelihood == "nb")
            yield {
                "data": data,
                "model": f"{cls} {likelihood}",
                "gain": load_shared("yardstick").held_out_gain(part, "spliced", frequencies),
                "hidden molecules": predictive_gain(part, frequencies, dispersions),
                "new cells": float(model.get_marginal_ll(part.test, n_mc_samples=100)),
            } | cost


def fitted(adata, n_topics=None, labels_key=None, **options):
    NoisyTopic.setup_anndata(adata, labels_key=labels_key)
    model = NoisyTopic(adata, n_topics, **options)
    return model, timed_training(model)


def choices():
    """Held-out scores of each link and dispersion."""
    for (data, part), link, dispersion in product(
        real_data().items(), ("log", "identity"), (None, "gene", "gene-topic")
    ):
        model, cost = fitted(part.train, N_TOPICS, link=link, dispersion=dispersion)
        row = {"data": data, "model": f"{link} {dispersion}"}
        for refine, suffix in [(True, ""), (False, ", unrefined")]:
            frequencies = model.get_normalized_expression(part.test, refine=refine).to_numpy()
            theta = model.get_latent_representation(part.test, refine=refine)
            dispersions = np.exp(theta @ np.log(model.get_dispersions().to_numpy().T + 1e-30))
            row[f"gain{suffix}"] = load_shared("yardstick").held_out_gain(part, "spliced", frequencies)
            row[f"hidden molecules{suffix}"] = predictive_gain(part, frequencies, dispersions)
        yield row | {"new cells": model.get_marginal_ll(part.test, n_mc_samples=100)} | cost


def poisson():
    """The gain of 32 Poisson topics on pancreas, and the agreement of 6 with the sorted PBMC populations."""
    part, pbmc = both_layers(), anndata.read_h5ad(shared_path("data/pbmc_facs.h5ad"))
    for link in ("log", "identity"):
        model, cost = fitted(part.train, 32, link=link, dispersion=None)
        gain = load_shared("yardstick").held_out_gain(
            part, "spliced", model.get_normalized_expression(part.test)
        )
        yield {"data": "pancreas", "model": f"{link} None", "gain": gain} | cost
    for link, dispersion in product(("log", "identity"), (None, "gene-topic")):
        model, cost = fitted(pbmc, 6, link=link, dispersion=dispersion)
        nmi = normalized_mutual_info_score(pbmc.obs["label"], model.get_latent_representation().argmax(1))
        yield {"data": "pbmc", "model": f"{link} {dispersion}", "nmi": nmi} | cost


def speed():
    """Cells a second on pancreas, counting everything that `train` does."""
    adata = both_layers().train
    scvi.model.LinearSCVI.setup_anndata(adata)
    peer = scvi.model.LinearSCVI(adata, n_latent=N_TOPICS)
    yield {"model": "LinearSCVI"} | timed_training(peer, max_epochs=10, train_size=1.0)
    for link, max_epochs in product(("log", "identity"), (None, PEER_EPOCHS)):
        NoisyTopic.setup_anndata(adata)
        model = NoisyTopic(adata, N_TOPICS, link)
        yield {"model": f"NoisyTopic {link}"} | timed_training(model, max_epochs=max_epochs)


def nmf():
    """KL-NMF with 32 factors on pancreas."""
    part, start = both_layers(), time.process_time()
    model = NMF(32, beta_loss="kullback-leibler", solver="mu", init="random", max_iter=200, random_state=0)
    model.fit(part.train.X)
    seconds, rates = time.process_time() - start, model.transform(part.test.X) @ model.components_
    yield {"gain": load_shared("yardstick").held_out_gain(part, "spliced", rates), "seconds": seconds}


def recovery():
    """Simulated dispersions and clusters."""
    for link, concentration in product(("log", "identity"), (0.1, 0.3)):
        adata = simulate(8000, 500, 5, concentration=concentration, link=link)
        model, cost = fitted(adata, 5, link=link)
        yield {"cells": f"{link} {concentration}", "correlation": noise_correlation(model, adata)} | cost
    adata = simulate(8000, 500, 5, mean_sd=0.3)
    model, cost = fitted(adata, 5, membership="single")
    nmi = normalized_mutual_info_score(adata.obs["label"], model.get_latent_representation().argmax(1))
    yield {"cells": "single", "correlation": noise_correlation(model, adata), "nmi": nmi} | cost


def discoveries():
    """Calls at an FDR of 5%, over the ten pairs of five topics."""
    for labels_key, trend, noisy_share in product(("label", None), (0, -0.3), (0, 0.1)):
        concentration = None if labels_key else 0.1
        adata = simulate(8000, 500, 5, concentration=concentration, trend=trend, noisy_share=noisy_share)
        model = fitted(adata, 5, labels_key)[0]
        calls = pd.concat(model.get_differential_noise(*pair) for pair in combinations(model.topics, 2))
        false = (~adata.var["differs"][calls["gene"]]).sum()
        yield {
            "labels": bool(labels_key),
            "trend": trend,
            "share": noisy_share,
            "calls": len(calls),
            "false": false,
        }


if __name__ == "__main__":
    sections = {run.__name__: run for run in (recovery, discoveries, poisson, nmf, speed, choices, peers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; by default all")
    warnings.simplefilter("ignore")
    fitted(simulate(200, 50, 2), 2)  # compiles the kernels, outside any timing
    for name in parser.parse_args().sections or sections:
        print(
            f"\n{sections[name].__doc__}\n{pd.DataFrame(sections[name]()).round(4).to_string()}", flush=True
        )

"""The peers with their default settings: on the interferon data, and on pancreas with both layers side by side."""

import tempfile

import numpy as np
import scvi
from anndata import AnnData
from scipy import sparse
from sklearn.decomposition import NMF

from tests.benchmarks.data import gains, pancreas, simulated, yardstick
from tests.benchmarks.job import serve, timed
from tests.reference import load_shared

CNMF_REPLICATES, INTERFERON_TOPICS = 100, 20


def cnmf(cache, device, replicates, workers):
    """The time of the replicates that ran is scaled up to 100 and shared among the workers; other steps count once."""
    from cnmf import cNMF

    adata = load_shared("programs").interferon()
    with tempfile.TemporaryDirectory() as folder:
        AnnData(adata.X, obs=adata.obs[[]], var=adata.var[[]]).write_h5ad(f"{folder}/counts.h5ad")
        run = cNMF(folder, "interferon")
        fixed = timed(
            run.prepare,
            f"{folder}/counts.h5ad",
            [INTERFERON_TOPICS],
            replicates,
            seed=0,
            num_highvar_genes=2000,
        )[0]
        each = timed(run.factorize)[0] / replicates
        fixed += timed(run.combine)[0]
        fixed += timed(
            run.consensus, INTERFERON_TOPICS, density_threshold=0.5, show_clustering=False, build_ref=False
        )[0]
    return {
        "seconds": fixed + CNMF_REPLICATES * each / workers,
        "replicates run": replicates,
        "seconds each": each,
    }


def default_nmf(cache, device):
    programs = load_shared("programs")
    adata, model = programs.interferon(), NMF(INTERFERON_TOPICS, random_state=0)
    seconds, usage = timed(model.fit_transform, adata.X)
    usage = usage * model.components_.sum(1)
    usage /= usage.sum(1, keepdims=True)
    return {"seconds": seconds} | programs.score_interferon(adata, usage, model.components_.T)


def export(cache, device):
    """The data, in a form that the authors' older anndata reads."""
    for name, adata in {
        "simulated": simulated(cache),
        "pancreas": pancreas().train,
        "pancreas_test": pancreas().test,
    }.items():
        for layer in yardstick.LAYERS:
            sparse.save_npz(cache / f"{name}_{layer}.npz", adata.layers[layer], compressed=False)


def authors_gain(cache, device):
    return gains(pancreas(), np.load(cache / "authors_frequencies.npz").get)


def side_by_side():
    part = pancreas()
    return [
        AnnData(sparse.hstack([adata.layers[layer] for layer in yardstick.LAYERS], format="csr"))
        for adata in (part.train, part.test)
    ]


def scored(seconds, frequencies):
    by_layer = dict(zip(yardstick.LAYERS, np.hsplit(np.asarray(frequencies), 2), strict=True))
    return {"seconds": seconds} | gains(pancreas(), by_layer.get)


def nmf(cache, device):
    train, test = side_by_side()
    model = NMF(32, init="nndsvda", beta_loss="kullback-leibler", solver="mu", max_iter=200, random_state=0)
    return scored(timed(model.fit, train.X)[0], model.transform(test.X) @ model.components_)


def trained(model_class, device, **options):
    train, test = side_by_side()
    scvi.settings.seed = 0
    model_class.setup_anndata(train)
    model = model_class(train, **options)
    return timed(model.train, accelerator=device, train_size=1.0)[0], model, test


def linear_scvi(cache, device):
    seconds, model, test = trained(scvi.model.LinearSCVI, device, n_latent=32)
    return scored(seconds, model.get_normalized_expression(test, n_samples=25))


def amortized_lda(cache, device):
    seconds, model, test = trained(scvi.model.AmortizedLDA, device, n_topics=32)
    return scored(
        seconds, model.get_latent_representation(test).to_numpy() @ model.get_feature_by_topic().to_numpy().T
    )


if __name__ == "__main__":
    serve(globals())

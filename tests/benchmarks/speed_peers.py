"""The peers on pancreas, with both layers side by side, 32 factors and their default settings."""

import numpy as np
import scvi
from anndata import AnnData
from scipy import sparse
from sklearn.decomposition import NMF

from tests.benchmarks.data import gains, pancreas, simulated, yardstick
from tests.benchmarks.job import serve, timed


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

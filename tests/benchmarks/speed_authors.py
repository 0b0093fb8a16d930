"""The authors' package with its script's settings. This runs in that package's own environment."""

import numpy as np
import torch
from anndata import AnnData
from DeltaTopic.nn.modelhub import DeltaTopic
from DeltaTopic.nn.util import setup_anndata
from pytorch_lightning import Callback, seed_everything
from scipy import sparse

from tests.benchmarks.job import epoch_clock, serve


def train(cache, device, data, epochs, batch_size):
    def read(name):
        return [sparse.load_npz(cache / f"{name}_{layer}.npz") for layer in ("spliced", "unspliced")]

    spliced, unspliced = read(data)
    adata = AnnData(spliced, layers={"counts": spliced}, obsm={"unspliced": unspliced})
    setup_anndata(adata, layer="counts", unspliced_obsm_key="unspliced")
    seed_everything(0)
    model, clock = DeltaTopic(adata, n_latent=32), epoch_clock(Callback)
    model.train(
        epochs, lr=0.01, use_gpu=device == "cuda", train_size=1.0, batch_size=batch_size, callbacks=[clock]
    )
    if data == "pancreas":
        save_test_frequencies(
            model.module.cpu().eval(), read("pancreas_test"), cache / "authors_frequencies.npz"
        )
    return {"cells/s": adata.n_obs / clock.seconds(), "seconds an epoch": clock.seconds()}


@torch.no_grad()
def save_test_frequencies(module, layers, path, n_draws=50):
    theta = module.sample_from_posterior_z(*(torch.tensor(layer.toarray()) for layer in layers))["z"]
    # The package only gives draws of its loadings.
    rho, delta = torch.stack([torch.stack(module.decoder.get_rho_delta()) for _ in range(n_draws)]).mean(0)
    np.savez(
        path, spliced=(theta @ rho).softmax(1).numpy(), unspliced=(theta @ (rho + delta)).softmax(1).numpy()
    )


if __name__ == "__main__":
    serve(globals())

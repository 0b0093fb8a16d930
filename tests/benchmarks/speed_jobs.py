"""Our side of the speed benchmark."""

import subprocess
import sys
import tempfile

import anndata
import h5py
import numpy as np
import pandas as pd
import torch
from lightning import Callback
from sklearn.metrics import normalized_mutual_info_score

import deltatopic_scvi as dt
from tests.benchmarks.data import model_gains, pancreas, simulated, yardstick
from tests.benchmarks.job import epoch_clock, gigabytes, serve, timed

ATLAS_CELLS = 227_331
AUTHORS_GAIN = {"spliced": 0.315, "unspliced": 0.277}


def fit(adata, device, model="DeltaTopic", n_topics=32, **options):
    """The seconds from `setup_anndata` to a model with its gene calls, the model, and its clock."""
    model_class, clock = getattr(dt, model), epoch_clock(Callback)

    def steps():
        model_class.setup_anndata(adata)
        model = model_class(adata, n_topics=n_topics)
        model.train(accelerator=device, callbacks=[clock], **options)
        return model

    return *timed(steps), clock


def warm_up(device):
    fit(dt.datasets.simulate(200, 100, 2), device, n_topics=2, max_epochs=1)


def training_figures(adata, device, **options):
    seconds, model, clock = fit(adata, device, **options)
    return {"seconds": seconds, "epochs": len(clock.ends), "cells/s": adata.n_obs / clock.seconds()}, model


def calibration_seconds(model):
    return timed(model.finish)[0]


def fit_pancreas(cache, device, **options):
    if not options:
        warm_up(device)
    figures, model = training_figures(pancreas().train, device, **options)
    return figures | model_gains(pancreas(), model) | {"of which gene calls": calibration_seconds(model)}


def reach_authors_gain(cache, device):
    warm_up(device)
    for epochs in range(1, 30):
        seconds, model, _ = fit(pancreas().train, device, max_epochs=epochs)
        gains = model_gains(pancreas(), model)
        if all(gains[layer] >= target for layer, target in AUTHORS_GAIN.items()):
            return {"seconds": seconds, "epochs": epochs} | gains
    raise RuntimeError("The authors' gain was never reached.")


def fit_simulated(cache, device):
    warm_up(device)
    return training_figures(simulated(cache), device)[0]


def write_atlas(cache, device):
    """The atlas, and a million cells that repeat it, sorted by topic as real files often are."""
    if (cache / "million.h5ad").exists():
        return
    adata = yardstick.simulate(ATLAS_CELLS)
    adata.X = None
    adata.write_h5ad(cache / "atlas.h5ad")
    rows = np.arange(1_000_000) % ATLAS_CELLS
    rows = rows[np.argsort(adata.obs["label"].to_numpy()[rows], kind="stable")]
    obs = pd.DataFrame(
        {"label": adata.obs["label"].to_numpy()[rows]}, [f"cell_{i}" for i in range(len(rows))]
    )
    anndata.AnnData(obs=obs, var=adata.var).write_h5ad(cache / "partial.h5ad")
    with h5py.File(cache / "partial.h5ad", "a") as file:
        for layer in yardstick.LAYERS:
            first, *rest = np.array_split(rows, 50)
            anndata.io.write_elem(
                file["layers"], layer, adata.layers[layer][first], dataset_kwargs={"indptr_dtype": "int64"}
            )
            for part in rest:
                anndata.io.sparse_dataset(file["layers"][layer]).append(adata.layers[layer][part])
    (cache / "partial.h5ad").rename(cache / "million.h5ad")


def fit_atlas(cache, device, name, backed=False, n_cells=None):
    warm_up(device)
    path = cache / f"{name}.h5ad"
    adata = dt.io.read_counts(path, backed=True) if backed or n_cells else anndata.read_h5ad(path)
    if n_cells:
        layers = {layer: adata.layers[layer][:n_cells] for layer in yardstick.LAYERS}
        adata = anndata.AnnData(obs=adata.obs[:n_cells].copy(), var=adata.var, layers=layers)
    before = gigabytes("VmRSS")
    figures, model = training_figures(adata, device)
    seconds, theta = timed(model.get_latent_representation, refine=False)
    some = np.arange(min(adata.n_obs, 50_000))
    return figures | {
        "of which gene calls": calibration_seconds(model),
        "NMI": normalized_mutual_info_score(adata.obs["label"], theta.argmax(1)),
        "encoder cells/s": adata.n_obs / seconds,
        "refined cells/s": len(some) / timed(model.get_latent_representation, indices=some)[0],
        "GB beyond the data and imports": gigabytes() - before,
        "GB on the device": torch.cuda.max_memory_allocated() / 1e9 if device == "cuda" else 0,
    }


def every_call(cache, device, model="DeltaTopic", n_topics=32, dense=False, **size):
    warm_up(device)
    adata = simulated(cache, **size)
    if dense:
        adata.layers.update({layer: adata.layers[layer].toarray() for layer in yardstick.LAYERS})
    figures, fitted = training_figures(adata, device, model=model, n_topics=n_topics)
    component = fitted.components[-1]
    with tempfile.TemporaryDirectory() as folder:
        calls = {
            "setup": lambda: type(fitted).setup_anndata(adata),
            "latent": fitted.get_latent_representation,
            "expression": fitted.get_normalized_expression,
            "elbo": fitted.get_elbo,
            "marginal of 100 cells": lambda: fitted.get_marginal_ll(indices=range(100)),
            "gene table": lambda: fitted.get_gene_table(component),
            "top genes": lambda: fitted.get_top_genes(component),
            "annotate": fitted.annotate,
            "save": lambda: fitted.save(folder),
            "load": lambda: type(fitted).load(folder, adata),
        }
        return (
            figures
            | {"gene calls": calibration_seconds(fitted)}
            | {name: timed(call)[0] for name, call in calls.items()}
        )


def command_line(cache, device):
    pancreas().train.write_h5ad(cache / "pancreas.h5ad")
    command = [sys.executable, "-c", "from deltatopic_scvi.cli import main; main()"]
    with tempfile.TemporaryDirectory() as folder:
        runs = {
            "help": ["--help"],
            "demo": ["demo", "--out", f"{folder}/demo"],
            "fit pancreas": ["fit", cache / "pancreas.h5ad", "--out", f"{folder}/fit"],
        }
        return {name: timed(subprocess.run, command + words, check=True)[0] for name, words in runs.items()}


def first_fit(cache, device):
    return {"seconds": fit(pancreas().train, device, max_epochs=1)[0]}


if __name__ == "__main__":
    serve(globals())

"""Our side of the speed benchmark."""

import os
import subprocess
import sys
import tempfile

import anndata
import numpy as np
from lightning import Callback
from sklearn.metrics import normalized_mutual_info_score

import deltatopic_scvi as dt
from tests.benchmarks.data import model_gains, pancreas, simulated
from tests.benchmarks.job import epoch_clock, serve, timed
from tests.benchmarks.speed_data import million_file, simulated_file
from tests.reference import load_shared, shared_path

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
    fit(dt.datasets.simulate(200, 100, 2), device, n_topics=2, max_epochs=1)[1].annotate()


def training_figures(adata, device, **options):
    seconds, model, clock = fit(adata, device, **options)
    return {"seconds": seconds, "epochs": len(clock.ends), "cells/s": adata.n_obs / clock.seconds()}, model


def calibration_seconds(model):
    return timed(model.finish)[0]


def fit_pancreas(cache, device):
    warm_up(device)
    figures, model = training_figures(pancreas().train, device)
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


def whole_job(adata, device, model="DeltaTopic", **options):
    """From `setup_anndata` to annotated cells and gene calls, with default settings."""
    model_class = getattr(dt, model)
    seconds = {"setup": timed(model_class.setup_anndata, adata)[0]}
    building, fitted = timed(model_class, adata, **options)
    seconds["training"] = building + timed(fitted.train, accelerator=device, finish=False)[0]
    seconds |= {"gene calls": timed(fitted.finish)[0], "annotating": timed(fitted.annotate)[0]}
    size = {"topics": fitted.n_topics, "steps": fitted.trainer.global_step}
    return {"seconds": sum(seconds.values())} | seconds | size, fitted


def interferon(cache, device):
    warm_up(device)
    programs = load_shared("programs")
    adata = programs.interferon()
    runs = [whole_job(adata.copy(), device, "BALSAM") for _ in range(3)]
    figures, model = sorted(runs, key=lambda run: run[0]["seconds"])[1]
    usage = model.adata.obsm["X_topics"]
    return figures | programs.score_interferon(adata, usage, model.get_loadings().to_numpy())


def simulated_job(cache, device, **shape):
    adata = anndata.read_h5ad(simulated_file(cache, **shape))
    warm_up(device)
    return labelled_job(adata, device)


def million(cache, device):
    path = million_file(cache)
    warm_up(device)
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    seconds, adata = timed(dt.io.read_counts, path, backed=True)
    return labelled_job(adata, device) | {"opening the file": seconds}


def labelled_job(adata, device):
    figures, _ = whole_job(adata, device)
    return figures | {
        "annotated cells/s": adata.n_obs / figures["annotating"],
        "NMI": normalized_mutual_info_score(adata.obs["label"], adata.obsm["X_topics"].argmax(1)),
    }


def rates(cache, device):
    warm_up(device)
    figures, model = training_figures(
        anndata.read_h5ad(simulated_file(cache, 40_000)), device, max_epochs=3, finish=False
    )
    return {"training cells/s": figures["cells/s"]} | {
        name: model.adata.n_obs / timed(model.get_latent_representation, refine=refine)[0]
        for name, refine in {"refined cells/s": True, "unrefined cells/s": False}.items()
    }


def calls_on_512_topics(cache, device):
    """No start would find so many in small data, so a fit's topics are repeated."""
    warm_up(device)
    adata = anndata.read_h5ad(simulated_file(cache, 8000, 600))
    model = fit(adata, device, n_topics=512, max_epochs=1, finish=False)[1]
    model.module.select_topics(np.arange(512) % model.module.n_topics)
    return {"seconds": calibration_seconds(model)}


def refits(cache, device):
    warm_up(device)
    adata = anndata.read_h5ad(shared_path("data/pancreas.h5ad"))
    dt.DeltaTopic.setup_anndata(adata)
    return {
        tool.__name__: timed(tool, adata, dt.DeltaTopic)[0]
        for tool in (dt.tl.consensus, dt.tl.select_n_topics)
    }


def prepare(cache, device, shapes):
    for shape in shapes:
        simulated_file(cache, **shape)
    million_file(cache)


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
    return {"seconds": timed(warm_up, device)[0]}


if __name__ == "__main__":
    serve(globals())

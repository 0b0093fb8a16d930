"""The figures of docs/topics.md: `python -m tests.benchmarks.topics {consensus,select} [--cache FOLDER] [--fits N]`."""

import argparse
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import anndata
import numpy as np
import pandas as pd

import deltatopic_scvi as dt
from tests.reference import shared_path

N_FITS = 80
SEEDS = range(1000, 1000 + 3 * N_FITS)  # the defaults were chosen on others
N_REPEATS = 5


def cached_model(folder):
    class DeltaTopic(dt.DeltaTopic):
        """Makes each seed's fit once, however many consensus fits draw it."""

        def train(self, seed, **kwargs):
            path = Path(folder) / f"seed_{seed}"
            if self.is_trained_:
                super().train(seed=seed, **kwargs)
            elif path.exists():
                stored = dt.DeltaTopic.load(path)
                self.module.load_state_dict(stored.module.state_dict())
                self.is_trained_, self.history_ = True, stored.history_
                self.trainer = SimpleNamespace(interrupted=False)
            else:
                super().train(seed=seed, **kwargs)
                self.save(path)

    return DeltaTopic


def consensus(folder, n_fits):
    """Two disjoint sets of fits, dealt at random from three times as many seeds, five times."""
    adata, model_class = anndata.read_h5ad(shared_path("data/pancreas.h5ad")), cached_model(folder)
    model_class.setup_anndata(adata)
    for repeat in range(N_REPEATS):
        halves = np.random.default_rng(repeat).permutation(SEEDS).reshape(3, -1)[:2, :n_fits].tolist()
        models = [
            dt.tl.consensus(adata, model_class, seeds=seeds, n_topics=32, progress=False) for seeds in halves
        ]
        thetas = [model.get_latent_representation() for model in models]
        pairs = dt.tl.match_topics(*thetas)
        for side, model, theta in zip(("first", "second"), models, thetas, strict=True):
            table = model.get_topic_stability()
            table["match"] = pairs.set_index(side)["correlation"]
            table["share"] = np.bincount(theta.argmax(1), minlength=32) / len(theta)
            stable = table[table["stable"]]
            yield {
                "stable": len(stable),
                "their cells": stable["share"].sum(),
                "worst match": stable["match"].min(),
                "under 0.95": (stable["match"] < 0.95).sum(),
                "cells in all matches over 0.95": table.loc[table["match"] >= 0.95, "share"].sum(),
                "ELBO": model.get_elbo(),
            }


def select():
    """One fit a setting, on 2,000 cells and 1,000 genes."""
    warnings.filterwarnings("ignore", "The gain still rises")
    for truth in (8, 16, 32):
        for seed in range(N_REPEATS):
            adata = dt.datasets.simulate(2000, 1000, truth, seed=seed, depth_sd=0.3)
            dt.DeltaTopic.setup_anndata(adata)
            result = dt.tl.select_n_topics(adata, dt.DeltaTopic, seeds=[seed], progress=False)
            yield {"truth": truth, "picked": result.n_topics, **result.table.set_index("n_topics")["gain"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("section", choices=["consensus", "select"])
    parser.add_argument("--cache")
    parser.add_argument("--fits", type=int, choices=range(3, N_FITS + 1), default=N_FITS, metavar="N")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = select() if options.section == "select" else consensus(options.cache or scratch, options.fits)
        for index, row in enumerate(rows):
            print(
                pd.DataFrame([row]).round(4).to_string(header=not index, index=False, col_space=8), flush=True
            )

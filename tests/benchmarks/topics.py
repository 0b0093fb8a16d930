"""The figures of docs/topics.md: `python -m tests.benchmarks.topics {consensus,select}`."""

import argparse
import time
import warnings

import anndata
import numpy as np
import pandas as pd

import deltatopic_scvi as dt
from tests.reference import shared_path

N_FITS = 12
N_REPEATS = 3


def pancreas():
    adata = anndata.read_h5ad(shared_path("data/pancreas.h5ad"))
    dt.DeltaTopic.setup_anndata(adata)
    return adata


def consensus(n_repeats):
    """Pairs of consensus fits with no seed in common."""
    adata = pancreas()
    for halves in np.arange(2 * N_FITS * n_repeats).reshape(n_repeats, 2, N_FITS).tolist():
        start = time.process_time()
        models = [dt.tl.consensus(adata, dt.DeltaTopic, seeds=seeds, progress=False) for seeds in halves]
        seconds, thetas = (time.process_time() - start) / 2, [model.get_proportions() for model in models]
        pairs = dt.tl.match_topics(*thetas)
        for side, model, theta in zip(("first", "second"), models, thetas, strict=True):
            table = model.get_topic_stability()
            table["match"] = pairs.set_index(side)["correlation"].reindex(table.index, fill_value=0)
            table["share"] = theta.mean()
            stable = table[table["stable"]]
            yield {
                "topics": model.module.n_topics,
                "stable": len(stable),
                "their share": stable["share"].sum(),
                "worst match": stable["match"].min(),
                "under 0.95": (stable["match"] < 0.95).sum(),
                "share in all matches over 0.95": table.loc[table["match"] >= 0.95, "share"].sum(),
                "ELBO": model.get_elbo(),
                "CPU seconds": seconds,
            }


def select(n_repeats):
    """One fit a setting, on 2,000 cells and 1,000 genes."""
    warnings.filterwarnings("ignore", "The gain still rises")
    for truth in (8, 16, 32):
        for seed in range(n_repeats):
            adata = dt.datasets.simulate(2000, 1000, truth, seed=seed, depth_sd=0.3)
            dt.DeltaTopic.setup_anndata(adata)
            result = dt.tl.select_n_topics(adata, dt.DeltaTopic, seeds=[seed], progress=False)
            yield {"truth": truth, "picked": result.n_topics, **result.table.set_index("n_topics")["gain"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("section", choices=["consensus", "select"])
    parser.add_argument("--repeats", type=int, default=N_REPEATS)
    options = parser.parse_args()
    for index, row in enumerate({"consensus": consensus, "select": select}[options.section](options.repeats)):
        print(pd.DataFrame([row]).round(4).to_string(header=not index, index=False, col_space=8), flush=True)

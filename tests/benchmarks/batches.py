"""The figures of docs/benchmarks/batches.md: `python -m tests.benchmarks.batches [--seeds N] [DESIGN ...]`."""

import argparse

import anndata
import numpy as np
import pandas as pd
from sklearn.metrics import normalized_mutual_info_score as nmi

import deltatopic_scvi as dt
from tests.reference import shared_path

N_TOPICS = 8
QUIET = {"enable_progress_bar": False, "accelerator": "cpu"}

# Batches x topics: the share of the simulated cells that is kept. The last batch is the query.
DESIGNS = {
    "even": np.ones((4, 8)),
    "skewed": 0.2 ** ((np.arange(8) + np.arange(4)[:, None]) % 3),
    "partial": [[1, 1, 1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1, 1, 1], [1, 0, 0, 0, 0, 0, 0, 1]],
    "sorted": [[1] * 8, [1] * 8, [1, 0, 0, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 0, 0, 0]],
}  # fmt: skip


def simulate(design, seed, n_cells=4000, n_genes=2000):
    """The reference and the query, `n_cells` in all."""
    shares = np.asarray(DESIGNS[design], float)
    adata = dt.datasets.simulate(
        int(n_cells / shares.mean()), n_genes, N_TOPICS, seed=seed, n_batches=4, batch_sd=0.6, depth_sd=0.3
    )
    batch, label = (adata.obs[key].cat.codes.to_numpy() for key in ("batch", "label"))
    kept = np.random.default_rng(seed).random(adata.n_obs) < shares[batch, label]
    return adata[kept & (batch < 3)].copy(), adata[kept & (batch == 3)].copy()


def measure(design, seed):
    reference, query = simulate(design, seed)
    dt.DeltaTopic.setup_anndata(reference, batch_key="batch")
    model = dt.DeltaTopic(reference, N_TOPICS)
    model.train(seed=seed, **QUIET)
    theta, label = model.get_latent_representation(), reference.obs["label"].to_numpy(int)
    topic_of = pd.DataFrame(theta).groupby(label).mean().to_numpy().argmax(1)
    calls = model.get_gene_table("delta")
    truth = pd.DataFrame(reference.varm["delta"], reference.var_names, np.array(model.topics)[topic_of])
    real = set(truth.stack().loc[lambda effects: effects != 0].index)
    scores = {
        "NMI truth": nmi(label, theta.argmax(1)),
        "NMI batch": nmi(reference.obs["batch"], theta.argmax(1)),
        "truth's NMI batch": nmi(reference.obs["batch"], label),
        "false delta": np.mean(
            [pair not in real for pair in zip(calls["gene"], calls["topic"], strict=True)]
        ),
    }
    mapped = dt.DeltaTopic.load_query_data(query, model)
    for stage in ("start", "trained"):
        if stage == "trained":
            mapped.train(seed=seed, **QUIET)
        theta, label = mapped.get_latent_representation(), query.obs["label"].to_numpy(int)
        scores[f"{stage} NMI"] = nmi(label, theta.argmax(1))
        scores[f"{stage} right"] = np.mean(theta.argmax(1) == topic_of[label])
        scores[f"{stage} major"] = theta[np.arange(len(theta)), topic_of[label]].mean()
    return scores


def pancreas_in_batches(seed):
    """Real cells dealt into three batches, whose molecules are thinned to give offsets with SD 0.6."""
    adata, rng = anndata.read_h5ad(shared_path("data/pancreas.h5ad")), np.random.default_rng(seed)
    adata.obs["batch"] = batch = rng.integers(3, size=adata.n_obs)
    for layer in ("spliced", "unspliced"):
        counts, offsets = adata.layers[layer].tocoo(), rng.normal(0, 0.6, (3, adata.n_vars))
        kept = np.exp(offsets - offsets.max(0))[batch[counts.row], counts.col]
        counts.data = rng.binomial(counts.data.astype(int), kept).astype(np.float32)
        adata.layers[layer] = counts.tocsr()
    return adata


def pancreas(seed):
    adata, scores = pancreas_in_batches(seed), {}
    for key in (None, "batch"):
        dt.DeltaTopic.setup_anndata(adata, batch_key=key)
        model = dt.DeltaTopic(adata)
        model.train(seed=seed, **QUIET)
        topic = model.get_latent_representation().argmax(1)
        scores |= {
            f"{key}: NMI label": nmi(adata.obs["label"], topic),
            f"{key}: NMI batch": nmi(adata.obs["batch"], topic),
        }
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("designs", nargs="*", default=[*DESIGNS, "pancreas"])
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    for design in options.designs:
        seeds = range(options.seeds)
        table = pd.DataFrame(
            [measure(design, seed) if design in DESIGNS else pancreas(seed) for seed in seeds]
        )
        print(design, table.agg(["mean", "min", "max"]).round(3).to_string(), sep="\n", flush=True)

"""Default fits against the truth and held-out counts, over several seeds.

python -m tests.benchmarks.quality [--seeds 5] [--curve docs/benchmarks/calibration.png] [case ...]

The share of false calls is over all seeds' calls together.
"""

import argparse
import tempfile
from pathlib import Path

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.metrics import normalized_mutual_info_score

import deltatopic_scvi as dt
from tests.benchmarks.data import model_gains, pancreas, simulated, yardstick
from tests.reference import shared_path

CACHE = Path(tempfile.gettempdir()) / "deltatopic-benchmarks"
BINS = np.array([0, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 1.001])
curve = []


def fit(adata, seed, n_topics=None, model_class=None):
    model_class = model_class or dt.DeltaTopic
    model_class.setup_anndata(adata)
    model = model_class(adata, n_topics=n_topics)
    model.train(seed=seed, enable_progress_bar=False)
    return model


def against_truth(adata, seed, model_class=None, n_topics=None):
    """A call is true if the gene has that loading in the true topic that its own topic follows most closely."""
    model = fit(adata, seed, n_topics, model_class)
    theta, n_true = model.get_latent_representation(), adata.varm["rho"].shape[1]
    truth, used = np.eye(n_true)[np.asarray(adata.obs["label"])], theta.any(0)
    partners = (theta.T @ (truth - truth.mean(0))).argmax(1)
    figures = {"topics": used.sum(), "NMI": normalized_mutual_info_score(adata.obs["label"], theta.argmax(1))}
    for component in model.components:
        effects = adata.varm["rho"] + adata.varm["delta"] if component == "beta" else adata.varm[component]
        effects, table = effects[:, partners] * (n_true > 1), model.get_gene_table(component, fdr=0.05)
        found = effects[
            model.genes.get_indexer(table["gene"]), pd.Index(model.topics).get_indexer(table["topic"])
        ]
        loadings = model.get_loadings(component).to_numpy()
        figures |= {
            f"{component} precision at 100": yardstick.precision_at_100(effects[:, used], loadings[:, used]),
            f"{component} true calls": (found != 0).sum(),
            f"{component} false calls": (found == 0).sum(),
        }
        for calibrated in (True, False):
            pip = (
                model.get_inclusion_probabilities(component, calibrated=calibrated)
                .to_numpy()[:, used]
                .ravel()
            )
            bins = pd.DataFrame({"pip": pip, "real": effects[:, used].ravel() != 0, "n": 1})
            curve.append(
                bins.groupby(np.digitize(pip, BINS)).sum().assign(component=component, calibrated=calibrated)
            )
    return figures


def yardstick_case(model_class=None, **options):
    return lambda seed: against_truth(simulated(CACHE, seed=seed, **options), seed, model_class)


def own_case(n_cells, n_genes, n_true, n_topics=None, **options):
    def case(seed):
        adata = dt.datasets.simulate(n_cells, n_genes, n_true, seed=100 + seed, **options)
        return against_truth(adata, seed, n_topics=n_topics)

    return case


def held_out_pancreas(seed):
    return model_gains(pancreas(), fit(pancreas().train, seed, 32))


def dealt_pancreas(seed):
    adata = anndata.read_h5ad(shared_path("data/pancreas.h5ad"))
    whole = sparse.csr_matrix(adata.layers["spliced"], dtype=np.float32)
    half = whole.copy()
    half.data[:] = np.random.default_rng(seed).binomial(whole.data.astype(int), 0.5)
    adata.layers.update({"spliced": whole - half, "unspliced": half})
    return {"delta calls": len(fit(adata, seed).get_gene_table("delta"))}


CASES = {
    "pancreas": held_out_pancreas,
    "simulated": yardstick_case(),
    "layer-offsets": yardstick_case(layer_offset_sd=1),
    "small": yardstick_case(n_genes=2000, n_topics=8),
    "negative-binomial": own_case(
        8000, 3000, 12, depth=(2500, 700), depth_sd=0.4, dispersion=0.5, topic_sizes=np.geomspace(1, 10, 12)
    ),
    "balsam": yardstick_case(dt.BALSAM),
    "no-delta": yardstick_case(delta_density=0),
    "dealt-pancreas": dealt_pancreas,
    "surplus": own_case(4000, 2000, 8, 32),
    "surplus-negative-binomial": own_case(4000, 2000, 8, 32, dispersion=0.5),
    "surplus-three": own_case(4000, 2000, 3, 32),
    "no-structure": own_case(4000, 2000, 1, 32),
    "no-structure-negative-binomial": own_case(4000, 2000, 1, 32, dispersion=0.5),
    "200-cells": own_case(200, 2000, 8),
    "150-genes": own_case(4000, 150, 8),
    "panel": own_case(4000, 300, 8, depth=30),
    "shallow": own_case(4000, 2000, 8, depth=20),
    **{f"number-{n}": own_case(4000, 2000, n, dispersion=0.5, depth_sd=0.4) for n in (3, 8, 16, 32)},
}


def plot_curve(bins, path):
    _, ax = plt.subplots(figsize=(4.5, 4.2), layout="constrained")
    ax.plot([0, 1], [0, 1], color="0.7", linewidth=1)
    for (calibrated, component), part in bins.groupby(["calibrated", "component"]):
        sums = part[["pip", "real", "n"]].groupby(level=0).sum()
        symbol, color = {"rho": ("ρ", "C0"), "delta": ("δ", "C1")}[component]
        label = f"{symbol}, {'default' if calibrated else 'calibrated=False'}"
        ax.plot(
            sums["pip"] / sums["n"],
            sums["real"] / sums["n"],
            "o-" if calibrated else "x:",
            color=color,
            label=label,
        )
    ax.set(xlabel="inclusion probability", ylabel="share truly not zero")
    ax.legend(frameon=False)
    ax.figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument(
        "--curve", type=Path, help="where to draw the calibration curve of the case `simulated`"
    )
    options = parser.parse_args()
    CACHE.mkdir(exist_ok=True)
    for case in options.cases:
        curve.clear()
        figures = pd.DataFrame([CASES[case](seed) for seed in range(options.seeds)])
        summary = figures.agg(["mean", "min", "max"]).T
        for name in figures.filter(like="false calls"):
            calls = figures[name].sum() + figures[name.replace("false", "true")].sum()
            summary.loc[name.replace("calls", "share"), "mean"] = figures[name].sum() / max(calls, 1)
        print(f"\n{case}\n{summary.round(4).to_string(na_rep='')}", flush=True)
        if case == "simulated" and options.curve:
            plot_curve(pd.concat(curve), options.curve)

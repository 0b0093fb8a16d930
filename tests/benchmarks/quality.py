"""Default fits against the truth and held-out counts, over several seeds.

python -m tests.benchmarks.quality [--seeds 5] [--curve docs/calibration.png] [case ...]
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


def fit(adata, seed, n_topics=32, model_class=None):
    model_class = model_class or dt.DeltaTopic
    model_class.setup_anndata(adata)
    model = model_class(adata, n_topics=n_topics)
    model.train(seed=seed, enable_progress_bar=False)
    return model


def discoveries(model, component, real):
    table = model.get_gene_table(component, fdr=0.05)
    found = real[model.genes.get_indexer(table["gene"]), pd.Index(model.topics).get_indexer(table["topic"])]
    return {
        f"{component} true discoveries": found.sum(),
        f"{component} false discoveries": (~found).sum(),
        f"{component} FDP": (~found).sum() / max(len(found), 1),
    }


def against_truth(adata, seed, model_class=None):
    model = fit(adata, seed, adata.varm["rho"].shape[1], model_class)
    theta = model.get_latent_representation()
    order = yardstick.match_topics(adata.obs["label"], theta)
    figures = {"NMI": normalized_mutual_info_score(adata.obs["label"], theta.argmax(1))}
    for component in model.components:
        truth = adata.varm["rho"] + adata.varm["delta"] if component == "beta" else adata.varm[component]
        real, loadings = truth[:, np.argsort(order)] != 0, model.get_loadings(component).to_numpy()
        figures[f"{component} precision at 100"] = yardstick.precision_at_100(truth, loadings[:, order])
        figures |= discoveries(model, component, real)
        for calibrated in (True, False):
            pip = model.get_inclusion_probabilities(component, calibrated=calibrated).to_numpy().ravel()
            bins = pd.DataFrame({"pip": pip, "real": real.ravel(), "n": 1}).groupby(np.digitize(pip, BINS))
            curve.append(bins.sum().assign(component=component, calibrated=calibrated))
    return figures


def yardstick_case(model_class=None, **options):
    return lambda seed: against_truth(simulated(CACHE, seed=seed, **options), seed, model_class)


def negative_binomial(seed):
    sizes = np.geomspace(1, 10, 12)
    adata = dt.datasets.simulate(
        8000, 3000, 12, seed=seed, depth=(2500, 700), depth_sd=0.4, dispersion=0.5, topic_sizes=sizes
    )
    return against_truth(adata, seed)


def surplus_case(n_true, **options):
    """The default 32 topics, on data that needs fewer. Every call in an unused topic counts as false."""

    def case(seed):
        adata = dt.datasets.simulate(4000, 2000, n_true, seed=100 + seed, **options)
        model, figures = fit(adata, seed), {}
        theta, truth = model.get_latent_representation(), adata.obsm["theta"]
        partners = (theta.T @ (truth - truth.mean(0))).argmax(1)
        used = (np.bincount(theta.argmax(1), minlength=model.n_topics) >= 5) & (n_true > 1)
        for component in ("rho", "delta"):
            figures |= discoveries(model, component, (adata.varm[component][:, partners] != 0) & used)
        return figures

    return case


def held_out_pancreas(seed):
    return model_gains(pancreas(), fit(pancreas().train, seed))


def pbmc(seed):
    adata = anndata.read_h5ad(shared_path("data/pbmc_facs.h5ad"))
    theta = fit(adata, seed, 6, dt.BALSAM).get_latent_representation()
    return {"NMI": normalized_mutual_info_score(adata.obs["label"], theta.argmax(1))}


def dealt_pancreas(seed):
    adata = anndata.read_h5ad(shared_path("data/pancreas.h5ad"))
    whole = sparse.csr_matrix(adata.layers["spliced"], dtype=np.float32)
    half = whole.copy()
    half.data[:] = np.random.default_rng(seed).binomial(whole.data.astype(int), 0.5)
    adata.layers.update({"spliced": whole - half, "unspliced": half})
    return {"delta false discoveries": len(fit(adata, seed).get_gene_table("delta"))}


CASES = {
    "pancreas": held_out_pancreas,
    "pbmc": pbmc,
    "simulated": yardstick_case(),
    "layer-offsets": yardstick_case(layer_offset_sd=1),
    "small": yardstick_case(n_genes=2000, n_topics=8),
    "negative-binomial": negative_binomial,
    "balsam": yardstick_case(dt.BALSAM),
    "no-delta": yardstick_case(delta_density=0),
    "dealt-pancreas": dealt_pancreas,
    "surplus": surplus_case(8),
    "surplus-negative-binomial": surplus_case(8, dispersion=0.5),
    "surplus-three": surplus_case(3),
    "no-structure": surplus_case(1),
    "no-structure-negative-binomial": surplus_case(1, dispersion=0.5),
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
        print(f"\n{case}\n{figures.agg(['mean', 'min', 'max']).T.round(4).to_string()}", flush=True)
        if case == "simulated" and options.curve:
            plot_curve(pd.concat(curve), options.curve)

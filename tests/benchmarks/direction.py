"""The figures in docs/dynamics.md: `python -m tests.benchmarks.direction [pancreas] [kinetics] [control]`."""

import sys
import time
import warnings

import anndata
import pandas as pd
import scanpy as sc
import scvelo as scv
from sklearn.preprocessing import normalize

from deltatopic_scvi import DeltaTopic
from deltatopic_scvi.datasets import simulate, simulate_kinetics
from deltatopic_scvi.tl import direction_test
from tests.reference import SHARED

TRANSITIONS = [
    ("Ngn3 low EP", "Ngn3 high EP"),
    ("Ngn3 high EP", "Pre-endocrine"),
    *(("Pre-endocrine", fate) for fate in ("Alpha", "Beta", "Delta", "Epsilon")),
]


def cosines(first, second):
    return (normalize(first) * normalize(second)).sum(1)


def trained(adata, seed=0, n_topics=32):
    DeltaTopic.setup_anndata(adata)
    model = DeltaTopic(adata, n_topics=n_topics)
    model.train(seed=seed, enable_progress_bar=False)
    return model


def with_moments(adata):
    """A copy prepared as scVelo does: genes with 20 shared counts, 30 components, 30 neighbours."""
    adata = adata.copy()
    adata.X = adata.layers["spliced"].copy()
    scv.pp.filter_genes(adata, min_shared_counts=20)
    scv.pp.normalize_per_cell(adata)
    sc.pp.log1p(adata)
    sc.pp.pca(adata, 30)
    sc.pp.neighbors(adata, 30, n_pcs=30, transformer="sklearn")
    scv.pp.moments(adata, n_pcs=None, n_neighbors=None)
    return adata


def cross_boundary(adata, velocity=None):
    """For each transition, the mean cosine of a cell's arrow with the way to its neighbours one step on."""
    if velocity is not None:
        adata = adata.copy()
        adata.layers["velocity"] = velocity[adata.var_names].to_numpy()
    scv.tl.velocity_graph(adata, n_jobs=1, show_progress_bar=False)
    scv.tl.velocity_embedding(adata, basis="pca", autoscale=False)
    cells, neighbours = adata.obsp["distances"].nonzero()
    places, label = adata.obsm["X_pca"], adata.obs["label"].to_numpy()
    agreement = pd.Series(
        cosines(places[neighbours] - places[cells], adata.obsm["velocity_pca"][cells]), cells
    )
    return {
        target: agreement[(label[cells] == source) & (label[neighbours] == target)]
        .groupby(level=0)
        .mean()
        .mean()
        for source, target in TRANSITIONS
    }


def minus_theta_delta(model):
    return -(model.get_loadings("delta", calibrated=False) @ model.get_latent_representation().T).T


def pancreas():
    adata = anndata.read_h5ad(SHARED / "data/pancreas.h5ad")
    prepared, rows, seconds = with_moments(adata), {}, {}
    for seed in range(3):
        name, start = f"DeltaTopic, seed {seed}", time.process_time()
        model = trained(adata, seed)
        velocity = model.get_velocity()
        seconds[name] = time.process_time() - start
        rows[name] = cross_boundary(prepared, velocity)
    rows["linear scale"] = cross_boundary(prepared, model.get_velocity(scale="linear"))
    rows["-theta delta"] = cross_boundary(prepared, minus_theta_delta(model))
    model.annotate()
    print(direction_test(adata))
    for mode in ("deterministic", "dynamical"):
        theirs, start = prepared.copy(), time.process_time()
        if mode == "dynamical":
            scv.tl.recover_dynamics(theirs, n_jobs=1, show_progress_bar=False)
        scv.tl.velocity(theirs, mode=mode)
        seconds[f"scVelo, {mode}"] = time.process_time() - start
        rows[f"scVelo, {mode}"] = cross_boundary(theirs)
    table = pd.DataFrame(rows).T
    return table.assign(mean=table.mean(axis=1), cpu_seconds=pd.Series(seconds))


def kinetics():
    rows = {}
    for seed in range(10, 13):
        adata = simulate_kinetics(seed=seed)
        model, theirs = trained(adata), with_moments(adata)
        scv.tl.velocity(theirs, mode="deterministic")
        velocities = {scale: model.get_velocity(scale=scale) for scale in ("sqrt", "linear")}
        velocities |= {"-theta delta": minus_theta_delta(model), "scVelo": theirs.to_df("velocity")}
        truth, level = (adata.to_df(f"true_{name}")[theirs.var_names] for name in ("velocity", "spliced"))
        for scale, change in {"ds/dt": truth, "d sqrt(s)/dt": truth / level**0.5}.items():
            rows[scale, seed] = {
                name: cosines(velocity[truth.columns], change).mean() for name, velocity in velocities.items()
            }
    return pd.DataFrame(rows).sort_index(axis=1)


def control():
    kinds = {
        "kinetics": lambda seed: simulate_kinetics(1000, 300, seed=seed),
        "steady state": lambda seed: simulate_kinetics(1000, 300, seed=seed, half_life=1e-6),
        "random delta": lambda seed: simulate(1000, 300, seed=seed, layer_offset_sd=1, depth=(2000, 500)),
    }
    pvalues = {kind: [] for kind in kinds}
    for kind, make in kinds.items():
        for seed in range(10, 30):
            trained(adata := make(seed), n_topics=8).annotate()
            pvalues[kind].append(direction_test(adata, seed=seed).pvalue)
    return (pd.DataFrame(pvalues) <= 0.05).agg(["sum", "count"])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    scv.settings.verbosity = 0
    parts = {part.__name__: part for part in (pancreas, kinetics, control)}
    for name in sys.argv[1:] or parts:
        print(name, parts[name]().round(3).to_string(), sep="\n", flush=True)

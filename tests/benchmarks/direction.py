"""The figures in docs/benchmarks/dynamics.md. Name `pancreas`, `kinetics` or `control` to run only that."""

import sys
import time
import warnings

import anndata
import numpy as np
import pandas as pd
import scvelo as scv
from sklearn.preprocessing import normalize

import deltatopic_scvi as dt
from deltatopic_scvi.datasets import simulate_kinetics
from tests.benchmarks.direction_peers import cached, scvelo, velovi, with_moments
from tests.reference import SHARED
from tests.tl.dynamics import fates, with_intronic_shares

FATES = ["Alpha", "Beta", "Delta", "Epsilon"]
TRUNK = ["Ductal", "Ngn3 low EP", "Ngn3 high EP", "Pre-endocrine"]
STAGE = {name: stage for stage, name in enumerate(TRUNK)} | dict.fromkeys(FATES, len(TRUNK))
TRANSITIONS = [(TRUNK[1], TRUNK[2]), (TRUNK[2], TRUNK[3]), *((TRUNK[3], fate) for fate in FATES)]
OFF_IN = dict.fromkeys(["Ins1", "Gcg", "Sst", "Ghrl"], ("Ductal",)) | dict.fromkeys(["Spp1", "Sox9"], FATES)


def cosines(first, second):
    return (normalize(first) * normalize(second)).sum(1)


def trained(adata, seed=0, **options):
    dt.DeltaTopic.setup_anndata(adata)
    model = dt.DeltaTopic(adata, **options)
    model.train(seed=seed, enable_progress_bar=False)
    model.annotate()
    return model


def peers(name, prepared, seed):
    for mode in ("deterministic", "dynamical"):
        yield f"scVelo, {mode}", cached(f"{name} scVelo, {mode}", scvelo, prepared, mode)
    yield "VELOVI", cached(f"{name} VELOVI", velovi, prepared, seed)


def cross_boundary(prepared, velocity, trusted):
    """For each transition, the mean cosine of a cell's arrow with the way to its neighbours one step on."""
    adata = prepared.copy()
    adata.layers["velocity"] = velocity[adata.var_names].to_numpy()
    adata.var["velocity_genes"] = trusted[adata.var_names]
    scv.tl.velocity_graph(adata, n_jobs=1, show_progress_bar=False)
    scv.tl.velocity_embedding(adata, basis="pca", autoscale=False)
    cells, neighbours = adata.obsp["distances"].nonzero()
    places, label = adata.obsm["X_pca"], adata.obs["label"].to_numpy()
    agreement = pd.Series(
        cosines(places[neighbours] - places[cells], adata.obsm["velocity_pca"][cells]), cells
    )
    scores = {
        f"into {target}": agreement[(label[cells] == source) & (label[neighbours] == target)]
        .groupby(level=0)
        .mean()
        .mean()
        for source, target in TRANSITIONS
    }
    return scores | {"cross-boundary": np.mean(list(scores.values()))}


def clear_changes(adata):
    """The sign of the genes whose spliced level changes by half into the Ngn3-high cells, and again out of them."""
    counts = adata.to_df("spliced")
    sums = counts.groupby(adata.obs["label"], observed=True).sum().loc[TRUNK[1:]]
    steps = np.log((sums + 1).div(sums.sum(axis=1), axis=0)).diff().iloc[1:]
    signs = (steps > np.log(1.5)).all().astype(int) - (steps < -np.log(1.5)).all()
    return signs[(signs != 0) & (sums.loc[TRUNK[2]] >= 50)]


def gene_scores(adata, velocity, signs):
    """A peer is judged on the genes that it has a velocity for. A velocity of zero counts as a wrong sign."""
    velocity, label = velocity.dropna(axis=1), adata.obs["label"]
    squares, molecules = (velocity**2).sum(), adata.to_df("unspliced").sum()[velocity.columns]
    off = [
        velocity.loc[label.isin(types), gene].abs().median() / max(velocity[gene].abs().max(), 1e-30)
        for gene, types in OFF_IN.items()
        if gene in velocity
    ]
    signs = signs[signs.index.isin(velocity.columns)]
    wrong = np.sign(velocity.loc[label == TRUNK[2], signs.index].mean()) != signs
    return {
        "share under 50 molecules": squares[molecules < 50].sum() / squares.sum(),
        "where off, worst gene": max(off),
        "genes with a clear sign": len(signs),
        "wrong, rising": wrong[signs > 0].mean(),
        "wrong, falling": wrong[signs < 0].mean(),
    }


def edge_scores(adata):
    """An edge is reversed if its target's cells are of an earlier stage than its source's."""
    edges = dt.tl.topic_transitions(adata).query("qvalue <= 0.05")
    theta = adata.obs[list(adata.uns["topics"]["names"])]
    by_label = theta.groupby(adata.obs["label"], observed=True).sum()
    stages = by_label.T @ by_label.index.map(STAGE).to_numpy(float) / by_label.sum()
    source, target = (stages[edges[end]].to_numpy() for end in ("source", "target"))
    top = theta.groupby(adata.obs["label"], observed=True).mean().idxmax()
    print(edges.assign(start=top[edges["source"]].array, end=top[edges["target"]].array, step=target - source)
          .drop(columns=["rising", "falling"]).round(4).to_string())  # fmt: skip
    return {"edges": len(edges), "edges reversed": (target.round() < source.round()).sum()}


def query_difference(model, adata):
    query = adata[:300].copy()
    query.obs["lab"] = "other"
    query.layers["unspliced"] = query.layers["unspliced"].multiply(np.arange(adata.n_vars) % 3 + 1).tocsr()
    mapped, own = dt.DeltaTopic.load_query_data(query, model, batch_key="lab"), adata[300:800].copy()
    own.obs["lab"] = "reference"
    return {
        "query, largest difference": np.abs(mapped.get_velocity(own) - model.get_velocity(own)).max(axis=None)
    }


def pancreas():
    adata = anndata.read_h5ad(SHARED / "data/pancreas.h5ad")
    prepared, signs, rows = with_moments(adata), clear_changes(adata), {}

    def scores(velocity, trusted, seconds):
        basics = {"CPU seconds": seconds, "trusted genes": trusted.sum()}
        return basics | gene_scores(adata, velocity, signs) | cross_boundary(prepared, velocity, trusted)

    for seed in range(3):
        start = time.process_time()
        model = trained(adata.copy(), seed)
        row = scores(model.get_velocity(), model.get_velocity_genes()["trusted"], time.process_time() - start)
        rows[f"seed {seed}"] = row | edge_scores(model.adata) | query_difference(model, adata)
    rows |= {name: scores(*result) for name, result in peers("pancreas", prepared, 0)}
    return pd.DataFrame(rows)


def kinetics():
    rows = {}
    for seed in range(10, 13):
        adata = simulate_kinetics(seed=seed)
        prepared, model = with_moments(adata), trained(adata)
        velocities = {scale: model.get_velocity(scale=scale) for scale in ("sqrt", "linear")}
        velocities |= {name: result[0] for name, result in peers(f"kinetics {seed}", prepared, seed)}
        truth = adata.to_df("true_velocity")[prepared.var_names]
        rows[seed] = {
            name: cosines(velocity[truth.columns].fillna(0), truth).mean()
            for name, velocity in velocities.items()
        }
    return pd.DataFrame(rows)


def control():
    kinds = {
        "steady state": lambda seed: simulate_kinetics(1000, 300, seed=seed, half_life=1e-6),
        "steady, intronic shares by type": lambda seed: with_intronic_shares(
            simulate_kinetics(1000, 300, seed=seed, half_life=1e-6, depth=(2000, 900)), seed
        ),
        "four fates at rest, intronic shares by type": lambda seed: with_intronic_shares(
            fates(1000, 300, seed=seed, half_life=1e-6), seed
        ),
    }
    rows = {}
    for kind, make in kinds.items():
        for seed in range(10, 30):
            model = trained(adata := make(seed))
            rows[kind, seed] = {
                "runs": 1,
                "direction test": dt.tl.direction_test(adata, seed=seed).pvalue <= 0.05,
                "any edge": (dt.tl.topic_transitions(adata)["qvalue"] <= 0.05).any(),
                "any trusted gene": model.get_velocity_genes()["trusted"].any(),
            }
    return pd.DataFrame(rows).T.astype(int).groupby(level=0).sum()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    scv.settings.verbosity = 0
    parts = {part.__name__: part for part in (pancreas, kinetics, control)}
    for name in sys.argv[1:] or parts:
        print(name, parts[name]().round(3).to_string(), sep="\n", flush=True)

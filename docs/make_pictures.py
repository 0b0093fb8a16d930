"""Draws the manual's pictures from default fits: `python -m docs.make_pictures [NAME ...]`.

It needs the `shared` folder of reference data beside the checkout.
"""

import io
import sys
from functools import cache
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc
from PIL import Image

import deltatopic_scvi as dt
from tests.benchmarks.batches import pancreas_in_batches
from tests.reference import shared_path

IMAGES = Path(__file__).parent / "images"
DPI = 110
INTERFERON_RED = "#d7191c"
TYPE_COLORS = [
    "#4477aa",
    "#88ccee",
    "#44aa99",
    "#117733",
    "#999933",
    "#ddcc77",
    "#332288",
    "#aa88cc",
    "#665544",
]


@cache
def fit(name, model_class=dt.BALSAM, **setup):
    adata = sc.read_h5ad(shared_path(f"data/{name}.h5ad"))
    if "symbol" in adata.var:
        adata.var_names = adata.var["symbol"].astype(str).to_numpy()
        adata.var_names_make_unique()
    model_class.setup_anndata(adata, **setup)
    model = model_class(adata)
    model.train(enable_progress_bar=False)
    model.annotate()
    if "labels_key" not in setup:
        model.rename_topics(dt.tl.suggest_names(adata, n_genes=2))
    return model, adata


def interferon_topic(model):
    """Of the programs that raise ISG15, the most used."""
    loadings = model.get_loadings().loc["ISG15", model.programs]
    return loadings.index[loadings > loadings.max() / 2][0]


def interferon():
    model, adata = fit("kang")
    program, genes = interferon_topic(model), model.get_top_genes(3).agg(", ".join)
    # Like numbers of cells from each type that has enough, so that the two rows line up.
    obs = adata.obs[adata.obs["cell_type"].map(adata.obs["cell_type"].value_counts()).astype(int) >= 80]
    groups = obs.groupby(["cell_type", "condition"], observed=True)
    adata = adata[groups.sample(groups.size().min(), random_state=0).index]
    means = dt.tl.topics_by_group(adata, "cell_type").drop(columns=model.programs)
    types = means.idxmax(axis=1).unique()
    colors = {program: INTERFERON_RED} | dict(zip(types, TYPE_COLORS, strict=False))
    figure, axes = plt.subplots(2, figsize=(11, 4.6), layout="constrained")
    for ax, (condition, title) in zip(axes, {"ctrl": "Control", "stim": "Interferon β"}.items(), strict=True):
        cells = adata[adata.obs["condition"] == condition]
        dt.pl.structure(cells, groupby="cell_type", topics=list(colors), palette=colors, legend=False, ax=ax)
        ax.set_title(title, loc="left", fontweight="bold")
        names = [label.get_text().replace(" ", "\n", 1) for label in ax.get_xticklabels()]
        ax.set_xticks(ax.get_xticks(), names, rotation=0)
    labels = {genes[topic]: color for topic, color in colors.items()} | {"other topics": "#d0d0d0"}
    handles = [plt.Rectangle((0, 0), 1, 1, color=color) for color in labels.values()]
    figure.legend(
        handles, labels, loc="outside right center", title="Topics, by their top genes", frameon=False
    )
    return figure


def topics():
    model, adata = fit("kang")
    sc.pp.neighbors(adata, use_rep="X_topics")
    sc.tl.umap(adata)
    types = [topic for topic in model.topics if topic not in model.programs]
    return dt.pl.embedding(adata, topics=types[:4] + model.programs[:4]).flat[0].figure


def conditions():
    adata = fit("kang")[1]
    result = dt.tl.differential_usage(adata, "condition", sample_key="donor", groupby="cell_type")
    return dt.pl.differential_usage(result, palette=adata).figure


def enrichment():
    model = fit("kang")[0]
    result = dt.tl.gsea(model.get_loadings(), shared_path("data/gene_sets/h.all.v7.0.symbols.gmt"))
    return dt.pl.gsea(result, n_sets=1).figure


def gene_calls():
    model = fit("kang")[0]
    return dt.pl.gene_calls(model, interferon_topic(model)).figure


def structure():
    return dt.pl.structure(fit("pbmc_facs")[1], groupby="label").figure


def batches():
    adata = pancreas_in_batches(0)
    adata.obs["batch"] = pd.Categorical.from_codes(adata.obs["batch"], ["batch 1", "batch 2", "batch 3"])
    figure, axes = plt.subplots(2, figsize=(8, 4.4), layout="constrained")
    for ax, (title, key) in zip(
        axes, {"Without batch_key": None, "With batch_key": "batch"}.items(), strict=True
    ):
        dt.BALSAM.setup_anndata(adata, layer="spliced", batch_key=key)
        model = dt.BALSAM(adata)
        model.train(enable_progress_bar=False, finish=False)
        dt.pl.structure(model.get_proportions(), groupby=adata.obs["batch"], legend=False, ax=ax)
        ax.set_title(title, loc="left", fontweight="bold")
    return figure


def dynamics():
    adata = fit("pancreas", dt.DeltaTopic)[1]
    return dt.pl.topic_transitions(dt.tl.topic_transitions(adata), palette=adata).figure


def noise():
    model = fit("pancreas", dt.NoisyTopic, layer="spliced", labels_key="label")[0]
    genes = model.get_differential_noise("Beta", "Ductal")["gene"][:3]
    return dt.pl.mean_dispersion(model, topics=["Beta", "Ductal"], genes=genes).figure


def survival():
    rng = np.random.default_rng(0)
    loadings = pd.DataFrame({"topic_1": rng.normal(size=100)}, [f"gene_{gene}" for gene in range(100)])
    cohorts = {}
    for name, n_patients in {"small": 60, "medium": 150, "large": 300}.items():
        cohorts[name] = cohort = sc.AnnData(rng.normal(8, 1, (n_patients, 100)), var=loadings[[]])
        score = cohort.X @ loadings["topic_1"]
        death = rng.exponential(20 / 1.5 ** ((score - score.mean()) / score.std()))
        last_visit = rng.uniform(6, 60, n_patients)
        cohort.obs["time"], cohort.obs["event"] = np.minimum(death, last_visit), death <= last_visit
    result = dt.tl.survival(loadings, cohorts)
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
    dt.pl.forest(result, "topic_1", ax=left)
    dt.pl.kaplan_meier(result, "topic_1", ax=right)
    return figure


def save(figure, name):
    """With a palette of 256 colours, which takes a third of the bytes."""
    figure.savefig(full := io.BytesIO(), dpi=DPI)
    picture = (
        Image.open(full).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    )
    picture.save(IMAGES / f"{name}.png", optimize=True)
    plt.close(figure)


if __name__ == "__main__":
    of_kang = (interferon, topics, conditions, enrichment, gene_calls)
    for draw in (*of_kang, structure, batches, dynamics, noise, survival):
        if draw.__name__ in sys.argv[1:] or not sys.argv[1:]:
            save(draw(), draw.__name__)

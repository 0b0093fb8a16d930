"""Runs the code in the guide, page by page, on one small simulated study."""

import re
import shutil
from copy import deepcopy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata import AnnData
from mudata import MuData

import deltatopic_scvi as dt
from deltatopic_scvi.model import TopicModel
from tests import small
from tests.io import layouts

DOCS = small.ROOT / "docs"
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = {
    path.stem: blocks
    for path in sorted(DOCS.glob("*.md"))
    if path.stem not in ("architecture", "changelog", "speed")
    and (blocks := BLOCK.findall(path.read_text(encoding="utf-8")))
}
MARKERS = ["Ins1", "Ins2", "Gcg", "Arx", "Sox9", "ISG15", "IFIT1", "MX1"]
N_CELLS, N_GENES = 400, 200
MOST_EPOCHS = 3
MOST_PICTURE_BYTES = 150_000


def study(first_cell=0, donors="abcd"):
    adata, rng = small.simulate(N_CELLS, N_GENES, first_cell=first_cell), np.random.default_rng(first_cell)
    adata.var["symbol"] = adata.var_names = [*MARKERS, *adata.var_names[len(MARKERS) :]]
    adata.layers["counts"] = adata.X.copy()
    obs = adata.obs
    obs["cell_type"] = pd.Categorical.from_codes(obs["label"].cat.codes, ["Alpha", "Beta", "Ductal"])
    obs["donor"], obs["condition"] = rng.choice(list(donors), N_CELLS), rng.choice(["ctrl", "stim"], N_CELLS)
    obs["sample"] = obs["donor"] + "_" + obs["condition"]
    obs["day"] = pd.factorize(obs["sample"])[0] % 4
    obs["chemistry"], obs["cycle_score"] = rng.choice(["v2", "v3"], N_CELLS), rng.normal(size=N_CELLS)
    adata.obsm["X_umap"] = adata.obsm["theta"][:, :2].copy()
    adata.strings_to_categoricals()
    return adata


def cohort(genes, seed):
    rng = np.random.default_rng(seed)
    patients = AnnData(rng.normal(8, 1, (60, len(genes))), var=pd.DataFrame(index=genes))
    patients.obs["time"], patients.obs["event"] = rng.exponential(20, 60), rng.random(60) < 0.7
    return patients


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, adata, counts = tmp_path_factory.mktemp("guide"), study(), layouts.random_counts(60, 40)
    genes = list(adata.var_names)
    layouts.write_lines(
        root / "hallmark.gmt", ["\t".join([f"set_{n}", "na", *genes[n::8]]) for n in range(4)]
    )
    layouts.write_lines(root / "samples.csv", ["sample,donor", "tumour,a", "normal,b"])
    adata.write_h5ad(root / "atlas.h5ad")
    adata.write_zarr(root / "atlas.zarr")
    layouts.loom(root, counts).rename(root / "sample.loom")
    layouts.cellranger_mtx(root / "pbmc/outs/filtered_feature_bc_matrix", counts)
    layouts.cellranger_h5(root / "filtered_feature_bc_matrix.h5", counts, ["CD3", "CD4", "CD19"])
    for run in ("run1", "run2"):
        layouts.cellranger_mtx(root / run / "Solo.out/Gene/filtered", counts)
    return root


def what_pages_take_for_granted(page):
    adata = study()
    protein = AnnData(np.random.default_rng(0).poisson(5 + 40 * adata.obsm["theta"] @ np.eye(3, 6)))
    protein.obs_names, protein.var_names = adata.obs_names, ["CD3", "CD4", "CD8", "CD14", "CD19", "CD56"]
    mdata = MuData({"rna": deepcopy(adata), "protein": protein})
    model = small.fit(adata, dt.DeltaTopic if page == "dynamics" else dt.BALSAM)
    model.annotate(adata)
    return {
        **{"dt": dt, "sc": sc, "np": np, "pd": pd, "plt": plt, "Path": Path},
        **{"adata": adata, "mdata": mdata, "model": model},
        **{"query": study(N_CELLS, "ef"), "other": study(2 * N_CELLS, "gh")},
        **{"tcga": cohort(adata.var_names, 0), "icgc": cohort(adata.var_names, 1)},
        "usage": pd.DataFrame(adata.obsm["theta"], adata.obs_names).add_prefix("program_"),
    }


@pytest.mark.parametrize("page", PAGES)
def test_the_code_runs(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    train = TopicModel.train

    def train_briefly(self, max_epochs=None, **options):
        train(self, min(max_epochs or MOST_EPOCHS, MOST_EPOCHS), **{"enable_progress_bar": False} | options)

    monkeypatch.setattr(TopicModel, "train", train_briefly)
    variables = what_pages_take_for_granted(page)
    for number, (not_run, source) in enumerate(PAGES[page], 1):
        code = compile(source, f"{page}.md, block {number}", "exec")
        if not not_run:
            exec(code, variables)
        plt.close("all")


def test_pictures_are_small_and_shown():
    text = "".join(path.read_text(encoding="utf-8") for path in DOCS.glob("**/*.md"))
    sizes = {path.name: path.stat().st_size for path in DOCS.glob("images/*")}
    assert set(sizes) == set(re.findall(r"\]\((?:\.\./)?images/(.+?)\)", text))
    assert max(sizes.values()) < MOST_PICTURE_BYTES

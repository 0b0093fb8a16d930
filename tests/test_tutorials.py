"""Runs each tutorial's code offline, with small simulations in place of the public data."""

import json
import os
import re
from pathlib import Path

import h5py
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scvi
from scipy import sparse

import deltatopic_scvi as dt
from tests.modalities.simulation import simulate as simulate_modalities

TUTORIALS = Path(__file__).parents[1] / "tutorials"


def code_cells(name):
    notebook = json.loads((TUTORIALS / f"{name}.ipynb").read_text(encoding="utf-8"))
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def run(name):
    """The variables that a notebook leaves."""
    variables = {}
    for number, cell in enumerate(code_cells(name), 1):
        exec(compile("".join(cell["source"]), f"{name}.ipynb, cell {number}", "exec"), variables)
        for figure in plt.get_fignums():
            plt.figure(figure).draw_without_rendering()
        plt.close("all")
    return variables


@pytest.fixture(autouse=True)
def _in_a_clean_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("TUTORIAL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def serve_pancreas(monkeypatch):
    """Makes scVelo's loader return a simulation."""
    scvelo = pytest.importorskip("scvelo")

    def serve(adata, groups):
        adata.obs["clusters"] = pd.Categorical.from_codes(groups, ["Ductal", "Ngn3 high EP", "Beta"])
        monkeypatch.setattr(scvelo.datasets, "pancreas", adata.copy)

    return serve


def test_pancreas(serve_pancreas):
    adata = dt.datasets.simulate_kinetics(300, 2100)
    adata.obsm["X_umap"] = sc.pp.pca(np.log1p(adata.X.toarray()), n_comps=2)
    serve_pancreas(adata, pd.qcut(adata.obs["time"], 3, labels=False))

    result = run("pancreas")

    assert result["adata"].n_vars == 2000
    assert dt.tl.direction_test(result["adata"]).pvalue < 0.05
    assert "Ngn3 high EP" in Path("pancreas.html").read_text(encoding="utf-8")


def test_pbmc(monkeypatch):
    adata = dt.datasets.simulate(300, 150, 3, depth=1500, rho_density=0.3)
    adata.var_names = ["CD79A", *adata.var_names[1:]]
    adata.X = sparse.hstack([adata.X.sum(axis=1) // 50, adata.X[:, 1:]], format="csr", dtype=np.float32)
    adata.obs["louvain"] = adata.obs.pop("label")
    monkeypatch.setattr(sc.datasets, "pbmc3k", adata.copy)
    monkeypatch.setattr(sc.datasets, "pbmc3k_processed", adata[10:].copy)
    markers = adata.var_names[np.argsort(-(adata.varm["rho"] + adata.varm["delta"])[:, 0])[:25]]
    Path("sets.gmt").write_text("\t".join(["planted", "na", *markers]))
    monkeypatch.setenv("TUTORIAL_GENE_SETS", "sets.gmt")

    result = run("pbmc")

    assert result["model"].n_topics == 3
    assert result["enrichment"]["qvalue"].min() < 0.05
    assert result["consensus"].get_topic_stability()["stable"].all()
    assert result["query"].obs.groupby("label", observed=True)["topic"].nunique().max() == 1


def test_interferon(monkeypatch):
    adata, rng = dt.datasets.simulate(800, 200, 4, depth=1500, rho_density=0.3), np.random.default_rng(0)
    adata.obs["cell_type"] = adata.obs["label"]
    adata.obs["label"] = pd.Categorical(rng.choice(["ctrl", "stim"], adata.n_obs))
    adata.obs["replicate"] = pd.Categorical(rng.choice(list("abcdef"), adata.n_obs))
    counts = adata.X.toarray()
    counts[:, :15] += rng.poisson(8 * (adata.obs[["label"]] == "stim").to_numpy(), (adata.n_obs, 15))
    adata.X = sparse.csr_matrix(counts)
    adata.write_h5ad("kang_2018.h5ad")  # as if it had been downloaded

    result = run("interferon")

    assert result["rises"].iloc[0] == 4
    assert set(result["genes"]["gene"][:10]) <= set(adata.var_names[:15])
    assert Path("interferon.html").exists()


def test_cite(monkeypatch):
    mdata = simulate_modalities(300, 150, 10, 50)
    adata = mdata["rna"].copy()
    adata.obs["batch"], adata.obsm["protein_expression"] = "PBMC10k", mdata["protein"].to_df()
    monkeypatch.setattr(scvi.data, "pbmcs_10x_cite_seq", adata.copy)

    assert run("cite")["correlations"].median() > 0.8
    assert "protein0" in Path("cite.html").read_text(encoding="utf-8")


def test_survival(serve_pancreas):
    adata = dt.datasets.simulate(500, 200, 5)
    serve_pancreas(adata, adata.obs["label"].cat.codes % 3)

    meta = run("survival")["simulated"].meta.set_index("topic")

    assert meta["pvalue"].idxmin() == "topic_2"
    assert meta.loc["topic_2", "hazard_ratio"] == pytest.approx(1.5, abs=0.25)


def test_noise(serve_pancreas):
    dispersion = np.full((100, 3), 0.1)
    dispersion[:20, 2] = 2
    adata = dt.datasets.simulate(400, 100, 3, depth=1000, dispersion=dispersion)
    serve_pancreas(adata, adata.obs["label"].cat.codes)

    assert run("noise")["gene"] in adata.var_names[:20]


def test_atlas(monkeypatch):
    monkeypatch.setenv("TUTORIAL_CELLS", "1000")

    result = run("atlas")

    assert dt.tl.match_topics(result["model"].get_loadings("rho"), result["truth"])["correlation"].min() > 0.5
    assert dt.DeltaTopic.load("atlas_model").n_topics == 8
    folder = bytes(result["folder"])  # deleted by now, which Windows allows only once its files are closed
    assert not [file for file in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE) if folder in file.name]


@pytest.mark.parametrize("name", sorted(path.stem for path in TUTORIALS.glob("*.ipynb")))
def test_stored_outputs_are_from_one_clean_run(name):
    cells = code_cells(name)
    outputs = [output for cell in cells for output in cell["outputs"]]
    text = json.dumps([output.get("text") or output.get("data", {}).get("text/plain") for output in outputs])

    assert f"test_{name}" in globals()
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if "traceback" in output or output.get("name") == "stderr"]
    assert not re.search(r"""[\s'"]/\w+/""", text), "an absolute path"

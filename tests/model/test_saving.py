import pickle
import signal
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import torch

import deltatopic_scvi as dt
from deltatopic_scvi.model._storage import pick_device
from tests import small
from tests.model import make_fixtures

FIXTURES = Path(__file__).parent / "saved"


def test_a_new_process_gets_the_saved_models_results(trained, tmp_path):
    trained.save(tmp_path, save_anndata=True)
    code = """
import sys, numpy, deltatopic_scvi as dt
model = dt.DeltaTopic.load(sys.argv[1], accelerator="cpu")
numpy.savez(sys.argv[1] + "/results", model.get_latent_representation(), model.get_loadings("delta"), model.get_elbo())
"""
    result = small.run_python(code, tmp_path)
    assert result.returncode == 0, result.stderr
    expected = [trained.get_latent_representation(), trained.get_loadings("delta"), trained.get_elbo()]
    for loaded, own in zip(np.load(tmp_path / "results.npz").values(), expected, strict=True):
        np.testing.assert_allclose(loaded, own, rtol=1e-6)


def test_a_model_loads_whole_without_its_data(trained, counts, tmp_path):
    trained.save(tmp_path, prefix="a_")
    model = dt.DeltaTopic.load(tmp_path, prefix="a_", accelerator="cpu")
    pd.testing.assert_frame_equal(model.get_gene_table("rho"), trained.get_gene_table("rho"))
    np.testing.assert_array_equal(
        model.get_latent_representation(counts), trained.get_latent_representation()
    )
    np.testing.assert_array_equal(model.train_indices, trained.train_indices)
    for name, frame in trained.history.items():
        pd.testing.assert_frame_equal(model.history[name], frame)
    for call in (model.get_latent_representation, model.train):
        with pytest.raises(ValueError, match="loaded without its data"):
            call()
    model.save(tmp_path / "again")
    assert repr(dt.DeltaTopic.load(tmp_path / "again")) == repr(trained)


@pytest.mark.parametrize(
    "folder", sorted(FIXTURES.glob("format_*/*")), ids=lambda folder: f"{folder.parent.name}/{folder.name}"
)
def test_models_saved_by_released_versions_give_their_results(folder):
    model = getattr(dt, folder.name).load(folder, accelerator="cpu")
    # Under the wide prior, another CPU's rounding can give a cell one more step of refinement.
    atol = 1e-3 if model.module.spec.proportion_prior == "normal" else 0.02
    np.testing.assert_allclose(model.get_latent_representation(), model.adata.obsm["X_topics"], atol=atol)
    stored = model.adata.copy()
    model.annotate()
    for component in stored.uns["topics"]["components"]:
        key = f"loadings_{component}"
        np.testing.assert_allclose(model.adata.varm[key], stored.varm[key], atol=1e-5)
    assert len(model.history["elbo_train"]) == 20


def test_saving_backed_data_leaves_it_on_its_own_file(counts, tmp_path):
    counts.write_h5ad(tmp_path / "counts.h5ad")
    model = small.fit(anndata.read_h5ad(tmp_path / "counts.h5ad", backed="r"), dt.BALSAM)
    model.save(tmp_path / "model", save_anndata=True)
    assert model.adata.filename == tmp_path / "counts.h5ad"
    loaded = dt.BALSAM.load(tmp_path / "model", accelerator="cpu")
    np.testing.assert_array_equal(loaded.get_latent_representation(), model.get_latent_representation())


def test_an_earlier_save_is_replaced_only_when_asked(trained, tmp_path):
    trained.save(tmp_path)
    with pytest.raises(ValueError, match="overwrite=True"):
        trained.save(tmp_path)


@pytest.mark.parametrize("failing", ["torch.save", "anndata.io.write_h5ad"])
def test_a_failed_save_leaves_the_earlier_model(trained, counts, tmp_path, monkeypatch, failing):
    trained.save(tmp_path, save_anndata=True)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    other = small.fit(counts, max_epochs=1)

    def fail(*_args, **_kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr(failing, fail)
    with pytest.raises(OSError, match="No space"):
        other.save(tmp_path, overwrite=True, save_anndata=True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_killed_save_leaves_the_earlier_model(trained, tmp_path):
    trained.save(tmp_path)
    code = """
import os, sys, torch, deltatopic_scvi as dt
def die_midway(contents, file):
    file.write(b"PK half a model")
    file.flush()
    os.kill(os.getpid(), 9)
torch.save = die_midway
dt.DeltaTopic.load(sys.argv[1]).save(sys.argv[1], overwrite=True)
"""
    assert small.run_python(code, tmp_path).returncode == -signal.SIGKILL
    pd.testing.assert_frame_equal(
        dt.DeltaTopic.load(tmp_path).get_loadings("rho"), trained.get_loadings("rho")
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:9000] + bytes(500) + data[9500:],
    ],
)
def test_a_damaged_file_is_refused(trained, tmp_path, damage):
    trained.save(tmp_path)
    path = tmp_path / "model.pt"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match="truncated or damaged"):
        dt.DeltaTopic.load(tmp_path)


def test_a_newer_format_or_another_class_is_refused(trained, tmp_path):
    trained.save(tmp_path)
    with pytest.raises(ValueError, match="a DeltaTopic model, not BALSAM"):
        dt.BALSAM.load(tmp_path)
    contents = torch.load(tmp_path / "model.pt", weights_only=True)
    assert {"model_state_dict", "var_names", "attr_dict"} <= contents.keys()
    torch.save(contents | {"format_version": 99}, tmp_path / "model.pt")
    with pytest.raises(ValueError, match=r"format version 99.*upgrade"):
        dt.DeltaTopic.load(tmp_path)


class TouchesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    "write", [torch.save, lambda contents, path: path.write_bytes(pickle.dumps(contents))]
)
def test_loading_runs_no_code_from_the_file(tmp_path, write):
    write({"format_version": 1, "attr_dict": TouchesAFile(tmp_path / "ran")}, tmp_path / "model.pt")
    for read in (dt.BALSAM.load, dt.BALSAM.load_registry, dt.BALSAM.view_setup_args):
        with pytest.raises(ValueError, match=r"could run code|not a model file"):
            read(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_new_fixtures_pass_the_test_of_released_ones(tmp_path):
    make_fixtures.make(tmp_path)
    for folder in tmp_path.iterdir():
        test_models_saved_by_released_versions_give_their_results(folder)


def test_a_migrated_model_keeps_the_papers_prior_and_saves_again(tmp_path):
    model = dt.DeltaTopic.load(FIXTURES / "format_1/DeltaTopic", accelerator="cpu")
    model.save(tmp_path)
    again = dt.DeltaTopic.load(tmp_path, model.adata.copy(), "cpu")
    assert again.module.spec.proportion_prior == "normal"
    pd.testing.assert_frame_equal(again.get_velocity(), model.get_velocity())


def test_an_earlier_models_data_is_neither_attached_nor_lost(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    trained.save("~/model", save_anndata=True)
    assert dt.DeltaTopic.load("~/model").adata is not None
    trained.save("~/model", overwrite=True)
    assert dt.DeltaTopic.load("~/model").adata is None
    assert (tmp_path / "model/adata.h5ad").exists()


def test_gpu_means_a_macs_where_there_is_no_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert pick_device("gpu", "auto").type == "mps"

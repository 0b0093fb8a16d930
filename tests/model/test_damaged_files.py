import zipfile

import h5py
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import deltatopic_scvi as dt
from deltatopic_scvi.model import _storage


@pytest.fixture(scope="module")
def saved(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    trained.save(folder)
    with zipfile.ZipFile(folder / "model.pt") as archive:
        directory_start = archive.start_dir
    return folder, (folder / "model.pt").read_bytes(), directory_start, _storage.read(folder)


@settings(max_examples=150)
@given(st.booleans(), st.integers(0, 10**7), st.sampled_from([*range(8), "zeros", "cut"]))
def test_a_damaged_model_is_called_damaged_or_reads_as_it_was(saved, in_directory, place, fault):
    folder, original, directory_start, expected = saved
    # The archive's directory is small, and no checksum covers it.
    start = directory_start * in_directory
    data, place = bytearray(original), start + place % (len(original) - start)
    if fault == "cut":
        del data[place:]
    elif fault == "zeros":
        data[place : place + 512] = bytes(len(data[place : place + 512]))
    else:
        data[place] ^= 1 << fault
    (folder / "model.pt").write_bytes(data)
    try:
        found = _storage.read(folder)
    except ValueError as error:
        assert f"{folder / 'model.pt'} is truncated or damaged" in str(error)
    else:
        torch.testing.assert_close(found.state, expected.state, rtol=0, atol=0)
        assert found.genes == expected.genes


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("options", [{"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
def test_options_that_load_cannot_read_leave_the_earlier_model(trained, tmp_path, options):
    trained.save(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=r"Nothing was saved.*Leave out `save_kwargs"):
        trained.save(tmp_path, overwrite=True, save_kwargs=options)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_load_finds_the_home_folder(trained, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    trained.save(tmp_path / "model")
    assert dt.DeltaTopic.load("~/model").is_trained


def test_a_wrong_index_in_the_saved_data_names_its_file(trained, tmp_path):
    trained.save(tmp_path, save_anndata=True)
    with h5py.File(tmp_path / "adata.h5ad", "r+") as file:
        file["layers/spliced/indices"][50] = 10**6
    with pytest.raises(ValueError, match=r"adata\.h5ad is damaged"):
        type(trained).load(tmp_path)

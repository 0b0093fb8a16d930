from types import SimpleNamespace

import anndata
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.metrics import normalized_mutual_info_score

import deltatopic_scvi as dt
from deltatopic_scvi.data import _cells
from deltatopic_scvi.data._matrix import CountMatrix
from deltatopic_scvi.train import _minibatches
from tests import small


def write(adata, path):
    (adata.write_zarr if path.suffix == ".zarr" else adata.write_h5ad)(path)
    return dt.io.read_counts(path, backed=True)


@pytest.mark.parametrize("name", ["counts.h5ad", "counts.zarr"])
@pytest.mark.parametrize("dense", [False, True])
def test_getters_from_disk_equal_those_from_memory(trained, counts, tmp_path, name, dense):
    if dense:
        counts.layers["spliced"] = counts.layers["spliced"].toarray()
    backed, indices = write(counts, tmp_path / name), [250, 5, 1, 3, 5]
    for getter in (trained.get_latent_representation, trained.get_normalized_expression):
        np.testing.assert_array_equal(getter(backed, indices), getter(None, indices))


def test_a_very_large_file_is_checked_in_a_sample_and_then_as_it_is_read(
    trained, counts, tmp_path, monkeypatch
):
    monkeypatch.setattr(_cells, "_MOST_VALUES_TO_CHECK", 0)
    monkeypatch.setattr(_cells, "_CHECKED_RUN", 10)
    spliced = counts.layers["spliced"] = counts.layers["spliced"].astype(np.float32)
    spliced.data[spliced.indptr[50]] = np.nan
    dt.DeltaTopic.setup_anndata(backed := write(counts, tmp_path / "late.h5ad"))
    with pytest.raises(ValueError, match=r"late\.h5ad"):
        trained.get_proportions(backed)
    spliced.data[spliced.indptr[165]] = np.nan
    with pytest.raises(ValueError, match=r"early\.h5ad"):
        dt.DeltaTopic.setup_anndata(write(counts, tmp_path / "early.h5ad"))

    counts.obs["sample"] = np.where(np.arange(counts.n_obs) // 100 == 2, "lacking", "whole")
    counts.layers["spliced"] = sparse.csr_matrix(
        counts.to_df("unspliced").mul(counts.obs["sample"] == "whole", axis=0)
    )
    with pytest.raises(ValueError, match="lacking"):
        dt.DeltaTopic.setup_anndata(write(counts, tmp_path / "samples.h5ad"))


def test_a_very_large_files_sample_of_stored_zeros_is_refused(counts, tmp_path, monkeypatch):
    monkeypatch.setattr(_cells, "_MOST_VALUES_TO_CHECK", 0)
    monkeypatch.setattr(_cells, "_CHECKED_RUN", 10)
    counts.obs["sample"] = [f"s{number}" for number in np.arange(counts.n_obs) // 100]
    counts.obs["batch"] = [f"b{number}" for number in np.arange(counts.n_obs) // 20]
    dt.DeltaTopic.setup_anndata(write(counts, tmp_path / "whole.h5ad"), batch_key="batch")
    for layer in counts.layers.values():
        layer.data[layer.indptr[100] : layer.indptr[200]] = 0
    with pytest.raises(ValueError, match=r"'s1'.*is empty"):
        dt.DeltaTopic.setup_anndata(write(counts, tmp_path / "zeros.h5ad"))


def test_anndatas_own_backed_mode_trains_and_keeps_the_order(counts, tmp_path):
    counts.write_h5ad(tmp_path / "counts.h5ad")
    model = small.fit(anndata.read_h5ad(tmp_path / "counts.h5ad", backed="r"), dt.BALSAM)
    np.testing.assert_array_equal(
        model.get_latent_representation(indices=[5, 1, 3]), model.get_latent_representation(counts, [5, 1, 3])
    )


def test_a_sorted_file_fits_as_well_in_bounded_reads(tmp_path, monkeypatch):
    adata = small.simulate(4000, n_topics=5)
    in_memory = small.train(small.build(adata, n_topics=5), max_epochs=8, batch_size=128)
    backed = write(adata[np.argsort(adata.obs["label"], kind="stable")].copy(), tmp_path / "sorted.h5ad")
    model = small.build(backed, n_topics=5)
    monkeypatch.setattr(_minibatches, "_BUFFER_CELLS", 600)
    monkeypatch.setattr(_minibatches, "_RUN_CELLS", 16)
    read, sizes = CountMatrix.read, []
    monkeypatch.setattr(CountMatrix, "read", lambda self, rows=None: sizes.append(rows) or read(self, rows))
    small.train(model, max_epochs=8, batch_size=128)
    assert all(rows is not None for rows in sizes)
    assert np.median([len(rows) for rows in sizes]) <= 600
    assert model.get_elbo(adata) == pytest.approx(in_memory.get_elbo(), rel=2e-3)
    assert (
        normalized_mutual_info_score(backed.obs["label"], model.get_latent_representation().argmax(1)) > 0.95
    )


@given(st.integers(3, 300), st.integers(1, 40), st.integers(1, 3), st.booleans())
def test_processes_share_each_cell_once_in_equally_many_steps(
    trained, n_rows, batch_size, n_processes, resident
):
    cells, seen = trained.read(), []
    cells.labels = np.arange(len(cells))
    rows = np.random.default_rng(0).permutation(len(cells))[:n_rows]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_minibatches, "_BUFFER_CELLS", 50)
        for rank in range(n_processes):
            trainer = SimpleNamespace(world_size=n_processes, global_rank=rank, current_epoch=2)
            loader = _minibatches.Minibatches(
                cells, cells.read() if resident else None, rows, batch_size, 0, trainer
            )
            minibatches = [tensors.labels.tolist() for tensors in loader]
            assert len(minibatches) == len(loader)
            assert all(1 <= len(minibatch) <= batch_size + 1 for minibatch in minibatches)
            seen += [cell for minibatch in minibatches for cell in minibatch]
    assert sorted(seen) == sorted(rows)


@pytest.mark.parametrize("resident", [False, True])
def test_short_epochs_together_hold_each_cell_once(trained, monkeypatch, resident):
    cells, seen = trained.read(), []
    cells.labels = rows = np.arange(len(cells))
    monkeypatch.setattr(_minibatches, "_BUFFER_CELLS", len(cells) // 6)
    for epoch, rank in np.ndindex(3, 2):
        trainer = SimpleNamespace(world_size=2, global_rank=rank, current_epoch=3 + epoch)
        loader = _minibatches.Minibatches(
            cells, cells.read() if resident else None, rows, 10, 0, trainer, short_epochs=True
        )
        minibatches = [minibatch.labels for minibatch in loader]
        assert len(minibatches) == len(loader)
        seen += minibatches
    np.testing.assert_array_equal(np.sort(np.concatenate(seen)), rows)


def test_only_a_run_to_convergence_has_short_epochs(counts, monkeypatch):
    monkeypatch.setattr(_minibatches, "_BUFFER_CELLS", counts.n_obs // 2)
    monkeypatch.setattr(_minibatches, "_MOST_CELLS_AN_EPOCH", counts.n_obs // 2)
    for max_epochs, n_steps in {None: 3, 2: 6}.items():
        model = small.build(counts.copy())
        small.train(model, max_epochs=max_epochs, batch_size=counts.n_obs // 6, tolerance=1, finish=False)
        assert model.trainer.global_step == n_steps * model.n_epochs


@pytest.mark.parametrize(("kind", "whole_reads"), [(np.float32, 1), (np.int32, 0)])
def test_large_integer_counts_are_never_converted_whole(counts, monkeypatch, kind, whole_reads):
    adata, asked, read = counts.copy(), [], CountMatrix.read
    adata.X = adata.layers["spliced"].astype(kind)
    expected = small.fit(adata, dt.BALSAM, finish=False).get_latent_representation()
    monkeypatch.setattr(_minibatches, "_MOST_COPIED_VALUES", 1000)
    model = small.build(adata, dt.BALSAM)
    monkeypatch.setattr(CountMatrix, "read", lambda self, rows=None: asked.append(rows) or read(self, rows))
    small.train(model, finish=False)
    assert sum(rows is None for rows in asked) == whole_reads
    np.testing.assert_allclose(model.get_latent_representation(), expected, atol=1e-3)

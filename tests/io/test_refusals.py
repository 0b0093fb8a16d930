import tracemalloc

import h5py
import pytest
import zarr

from deltatopic_scvi.io import read_counts
from tests.io import layouts

COUNTS = layouts.random_counts()
RAW = "Solo.out/Velocyto/raw"


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("spliced.mtx", lambda lines: lines[:-2], "cut short"),
        ("spliced.mtx", lambda lines: [*lines, "1 1 1"], "more than the .* entries"),
        ("spliced.mtx", lambda lines: [*lines[:-1], "6 1 1"], "outside its 5 rows"),
        ("spliced.mtx", lambda lines: [*lines[:-1], "0 1 1"], "outside its 5 rows"),
        ("spliced.mtx", lambda lines: [*lines[:-1], "1 1"], "Cannot read"),
        ("spliced.mtx", lambda lines: [*lines[:-1], "1 1 1,5"], "Cannot read"),
        ("spliced.mtx", lambda lines: [*lines[:-1], "1 1 1 1"], "Cannot read"),
        ("spliced.mtx", lambda lines: [], "rows, columns and entries"),
        ("spliced.mtx", lambda lines: [lines[0].replace("general", "symmetric"), *lines[1:]], "'general'"),
        ("barcodes.tsv", lambda lines: ["barcode", *lines], "10 barcodes .*no header line"),
        ("features.tsv", lambda lines: [line.replace("\t", " ") for line in lines], "tabs"),
        ("features.tsv", lambda lines: [f"Gene Expression\t{line}" for line in lines], "unique gene ids"),
        ("features.tsv", lambda lines: [], "features.tsv"),
    ],
)
def test_damaged_text_is_named(tmp_path, name, edit, message):
    path = layouts.starsolo(tmp_path, COUNTS) / RAW / name
    layouts.write_lines(path, edit(path.read_text().splitlines()))
    with pytest.raises(ValueError, match=message):
        read_counts(tmp_path)


@pytest.mark.parametrize("write", [layouts.loom, layouts.h5ad, layouts.kb_nac])
@pytest.mark.parametrize("gzipped", [False, True])
def test_half_a_download(tmp_path, write, gzipped):
    write(tmp_path, COUNTS)
    if gzipped:
        layouts.gzip_files(tmp_path)
    path = max((path for path in tmp_path.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match=path.name):
        read_counts(tmp_path)


def claim_in_mtx(sizes):
    def write(root):
        layouts.write_lines(layouts.starsolo(root, COUNTS) / RAW / "unspliced.mtx", ["%", sizes, "1 1 1"])
        return root

    return write


def claim_in_hdf5(write_file, name, shape):
    def write(root):
        path = write_file(root, COUNTS)
        with h5py.File(path, "a") as file:
            del file[name]
            file.create_dataset(name, shape, "f4", chunks=True)
        return path

    return write


def claim_in_zarr(root):
    layouts.as_anndata(COUNTS).write_zarr(root / "a.zarr")
    group = zarr.open_group(root / "a.zarr", use_consolidated=False)
    group["layers/spliced/data"].resize(2**31)
    zarr.consolidate_metadata(root / "a.zarr")
    return root / "a.zarr"


@pytest.mark.parametrize(
    ("write", "unit"),
    [
        (claim_in_mtx("5 9 3000000000"), "entries"),
        (claim_in_mtx("5 100000001 1"), "cells"),
        (claim_in_mtx("5000001 9 1"), "genes"),
        (claim_in_hdf5(layouts.loom, "matrix", (5, 10**9)), "cells"),
        (claim_in_hdf5(layouts.loom, "matrix", (10**6, 10**6)), "matrix entries"),
        (claim_in_hdf5(layouts.h5ad, "layers/spliced/data", (10**10,)), "values"),
        (claim_in_hdf5(layouts.h5ad, "obs/_index", (10**9,)), "cells"),
        (claim_in_zarr, "values"),
    ],
)
def test_oversized_headers_are_refused_before_allocating(tmp_path, write, unit):
    path = write(tmp_path)
    tracemalloc.start()
    with pytest.raises(ValueError, match=f"{unit}, over the limit"):
        read_counts(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


def test_missing_things_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        read_counts(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="Found no counts"):
        read_counts(tmp_path)
    (layouts.kb_nac(tmp_path, COUNTS) / "counts_unfiltered/cells_x_genes.ambiguous.mtx").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks cells_x_genes\.ambiguous\.mtx"):
        read_counts(tmp_path)


def test_other_formats_get_their_cure(tmp_path):
    with h5py.File(tmp_path / "molecule_info.h5", "w") as file:
        file["barcodes"] = [1]
    with pytest.raises(ValueError, match=r"holds \['barcodes'\]"):
        read_counts(tmp_path / "molecule_info.h5")
    with pytest.raises(ValueError, match="USA mode"):
        read_counts(layouts.alevin_fry(tmp_path / "fry", COUNTS, suffixes=("-U", "", "-A")))


def test_repeated_barcodes_cannot_be_joined(tmp_path):
    with pytest.raises(ValueError, match=f"repeat '{COUNTS.barcodes[0]}'"):
        read_counts(layouts.kb_lamanno(tmp_path, COUNTS, [0, 0, 1], [1, 2]))


def test_impossible_options(tmp_path):
    path = layouts.kb_lamanno(tmp_path, COUNTS)
    with pytest.raises(ValueError, match="`ambiguous` must be one of"):
        read_counts(path, ambiguous="drop")
    with pytest.raises(ValueError, match="no ambiguous counts"):
        read_counts(path, ambiguous="spliced")

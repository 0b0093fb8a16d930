"""From the path that a user gives to the files that hold the counts."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ._files import extension
from ._quantifiers import Output, outputs_in
from ._stores import is_zarr

TABLE_EXTENSIONS = (".csv", ".tsv", ".txt", ".tab", ".dge", ".counts", ".count")

# Folders with spliced and unspliced counts come first, since they serve every model.
_FILTERED = ("counts_filtered", "filtered", "Velocyto/filtered", "*Solo.out/Velocyto/filtered")
_UNFILTERED = ("counts_unfiltered", "raw", "Velocyto/raw", "*Solo.out/Velocyto/raw")
_OTHER = ("alevin", "af_quant/alevin", "velocyto")

_CELL_RANGER = [
    outs + below
    for below in ("", "count/", "per_sample_outs/*/count/", "per_sample_outs/*/", "multi/count/")
    for outs in ("", "outs/")
]
_STARSOLO = ("", "*Solo.out/")


def locate(path: Path, *, filtered: bool) -> Output | list[Path]:
    """A quantifier's files; or one file or zarr store; or the mtx files of several genomes."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if is_zarr(path) or (path.is_file() and extension(path) != ".mtx"):
        return [path]
    if path.is_file():
        runs = [run for run in outputs_in(path.parent) if path.name.startswith(run.prefix)]
        return max(runs, key=lambda run: len(run.prefix)) if runs else [path]

    patterns = ("", *(_FILTERED if filtered else ()), *_UNFILTERED, *_OTHER)
    for pattern in patterns:
        if runs := [run for folder in _glob(path, pattern) for run in outputs_in(folder)]:
            _require_one(path, [run.require(run.marker) for run in runs])
            return _with_called_cells(runs[0]) if filtered and pattern.endswith("raw") else runs[0]
    for pattern in patterns:
        if files := _files(_glob(path, pattern), ".h5ad", ".h5mu", ".loom"):
            return _require_one(path, files)
    for pattern in _plain_patterns(filtered=filtered):
        if files := _plain_counts(_glob(path, pattern)):
            is_old_cell_ranger = len({file.parent.parent for file in files}) == 1 and all(
                "gene_bc_matrices" in file.absolute().parent.parent.name for file in files
            )
            return files if is_old_cell_ranger else _require_one(path, files)
    if files := _files([path], ".h5") or _files([path], *TABLE_EXTENSIONS):
        return _require_one(path, files)
    raise ValueError(
        f"Found no counts at {path}. Give an h5ad, h5mu, zarr, loom, h5 or mtx file, a table of counts, or the "
        "output folder of Cell Ranger, STARsolo, kb count or alevin-fry. For several samples, give a list of paths."
    )


def _plain_patterns(*, filtered: bool) -> Iterator[str]:
    """Where Cell Ranger and STARsolo put one matrix of counts, best first."""
    yield ""
    for kind in ("filtered", "raw") if filtered else ("raw", "filtered"):
        yield kind
        for parent in _CELL_RANGER:
            yield from (f"{parent}*{kind}_*_bc_matri*{end}" for end in (".h5", "x", "ces*/*"))
        for parent in _STARSOLO:
            yield from (f"{parent}{feature}/{kind}" for feature in ("Gene", "GeneFull", "GeneFull_*"))
    yield "*"  # the genomes of an old Cell Ranger, or an unpacked archive


def _glob(folder: Path, pattern: str) -> list[Path]:
    found = sorted(folder.glob(pattern)) if pattern else [folder]
    return [path for path in found if pattern != "*" or path.is_dir()]


def _files(folders: list[Path], *extensions: str) -> list[Path]:
    """Files of these kinds. Where one is there both plain and gzipped, it counts once."""
    files = {file for folder in folders for file in folder.glob("[!.]*") if extension(file) in extensions}
    return sorted(file for file in files if file.suffix != ".gz" or file.with_suffix("") not in files)


def _plain_counts(places: list[Path]) -> list[Path]:
    # STARsolo writes its counts with multi-mapped reads beside the usual ones.
    matrices = [
        file for file in _files(places, ".mtx") if not file.name.startswith(("UniqueAndMult", "umiDedup"))
    ]
    return matrices + [place for place in places if place.is_file() and place.suffix == ".h5"]


def _require_one(folder: Path, files: list[Path]) -> list[Path]:
    if len(files) > 1:
        names = ", ".join(str(file.relative_to(folder)) for file in files[:20])
        raise ValueError(f"{folder} holds several sets of counts: {names}. Give one of them, or a list.")
    return files


def _with_called_cells(run: Output) -> Output:
    """Old versions of STARsolo call cells only for the Gene counts."""
    lists = run.folder.absolute().parent.parent.glob("Gene/filtered/barcodes.tsv*")
    return replace(run, called_cells=next(lists, None))

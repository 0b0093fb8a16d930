"""From the path that a user gives to the files that hold the counts."""

from dataclasses import replace
from pathlib import Path

from ._quantifiers import Output, outputs_in

_FILTERED = ("counts_filtered", "filtered", "Velocyto/filtered", "*Solo.out/Velocyto/filtered")
_UNFILTERED = ("counts_unfiltered", "raw", "Velocyto/raw", "*Solo.out/Velocyto/raw")
_OTHER = ("alevin", "af_quant/alevin", "velocyto")
_SINGLE_FILES = ("*.h5ad", "*.h5ad.gz", "*.loom", "*.loom.gz")


def locate(path: Path, *, filtered: bool) -> Output | Path:
    """A quantifier's matrix files, or else one loom, h5ad or zarr store."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.is_file():
        if not path.name.endswith((".mtx", ".mtx.gz")):
            return path
        runs = [run for run in outputs_in(path.parent) if path.name.startswith(run.prefix)]
        if runs:
            return max(runs, key=lambda run: len(run.prefix))
    elif (path / "zarr.json").exists() or (path / ".zgroup").exists():
        return path
    else:
        patterns = ("", *(_FILTERED if filtered else ()), *_UNFILTERED, *_OTHER)
        for pattern in patterns:
            folders = sorted(path.glob(pattern)) if pattern else [path]
            if runs := [run for folder in folders for run in outputs_in(folder)]:
                _require_one(path, [run.require(run.marker) for run in runs])
                return _with_called_cells(runs[0]) if filtered and pattern.endswith("raw") else runs[0]
        for pattern in patterns:
            if files := sorted(
                file for name in _SINGLE_FILES for file in path.glob(str(Path(pattern, name)))
            ):
                _require_one(path, files)
                return files[0]
    raise ValueError(
        f"Found no counts at {path}. Give a loom, h5ad or zarr file, or the output folder of kb count "
        "(--workflow nac or lamanno), STARsolo (--soloFeatures Gene Velocyto) or alevin-fry (USA mode, "
        "as mtx). For several samples, give a list of their paths."
    )


def _require_one(folder: Path, files: list[Path]) -> None:
    if len(files) > 1:
        names = ", ".join(str(file.relative_to(folder)) for file in files)
        raise ValueError(f"{folder} holds several sets of counts: {names}. Give one of them, or a list.")


def _with_called_cells(run: Output) -> Output:
    """Old versions of STARsolo call cells only for the Gene counts."""
    lists = run.folder.absolute().parent.parent.glob("Gene/filtered/barcodes.tsv*")
    return replace(run, called_cells=next(lists, None))

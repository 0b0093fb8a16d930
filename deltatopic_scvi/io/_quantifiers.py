"""The output folders of kb-python, STARsolo and alevin-fry."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
from anndata import AnnData

from .._checks import some
from .._keys import AMBIGUOUS, MATURE, NASCENT, SAMPLE, SPLICED, UNSPLICED
from ._lists import read_names, read_table, require_split
from ._mtx import MatrixFile, join_files, n_value_columns, read_shape
from ._naming import gene_table

_THREE_LAYERS = (SPLICED, UNSPLICED, AMBIGUOUS)


@dataclass(frozen=True)
class Output:
    """One run's files: those in `folder` whose names start with `prefix`, as GEO's do."""

    folder: Path
    prefix: str
    marker: str
    """The end of the file name that gave the layout away."""
    called_cells: Path | None = None
    """A list of the only barcodes to keep."""

    def find(self, *names: str) -> Path | None:
        """The first of these files that exists, plain or gzipped."""
        paths = (self.folder / f"{self.prefix}{name}{ending}" for name in names for ending in ("", ".gz"))
        return next((path for path in paths if path.is_file()), None)

    def require(self, *names: str) -> Path:
        """As `find`, where the layout cannot do without the file."""
        path = self.find(*names)
        if path is None:
            wanted = " or ".join(self.prefix + name for name in names)
            raise FileNotFoundError(f"{self.folder} lacks {wanted}. Copy the quantifier's whole folder.")
        return path

    def read(self, *, by_symbol: bool) -> tuple[AnnData, bool]:
        """The counts, and whether this tool's ambiguous counts belong to spliced RNA."""
        files, symbols = _LAYOUTS[self.marker](self)
        adata = join_files(files, read_names(self.called_cells) if self.called_cells else None)
        if symbols is not None and not symbols.index.equals(adata.var_names):
            symbols = symbols[~symbols.index.duplicated()].reindex(adata.var_names, fill_value="")
        adata.var = gene_table(adata.var_names, symbols, by_symbol=by_symbol)
        if self.find(*(f"{stem}barcodes.prefix.txt" for stem in ("", "spliced.", "cells_x_genes."))):
            adata.obs[SAMPLE] = pd.Categorical(adata.obs_names.str.split("-", n=1).str[1])
        return adata, AMBIGUOUS in adata.layers and _LAYOUTS[self.marker] in (_kb_nac, _alevin_fry)


_Layout = tuple[list[MatrixFile], pd.Series | None]


def _kb_symbols(output: Output, stem: str = "") -> pd.Series | None:
    """The symbols, which kb writes only beside the unfiltered counts."""
    unfiltered = replace(output, folder=output.folder.absolute().parent / "counts_unfiltered")
    for place in (output, unfiltered):
        if path := place.find(f"{stem}genes.names.txt"):
            symbols, ids = read_names(path), read_names(place.require(f"{stem}genes.txt"))
            if len(symbols) != len(ids):
                raise ValueError(
                    f"{path} has {len(symbols):,} names for {len(ids):,} genes. Restore or remove it."
                )
            return pd.Series(symbols, index=ids)
    return None


def _kb_cells(output: Output, stem: str = "") -> pd.Index:
    """With `--batch-barcodes`, a second list has each cell's sample, as a made-up barcode."""
    barcodes = read_names(output.require(f"{stem}barcodes.txt"))
    path = output.find(f"{stem}barcodes.prefix.txt")
    if path is None:
        return barcodes
    samples = read_names(path)
    if len(samples) != len(barcodes):
        raise ValueError(f"{path} has {len(samples):,} lines for {len(barcodes):,} barcodes. Restore it.")
    run = Output(output.folder.absolute().parent, "matrix.", "")
    codes, names = run.find("sample.barcodes"), run.find("cells")
    if codes and names:
        name_of = dict(zip(read_names(codes), read_names(names), strict=False))
        named = samples.map(lambda code: name_of.get(code, code))
        samples = named if named.nunique() == samples.nunique() else samples
    return barcodes + "-" + samples


def _kb_standard(output: Output) -> _Layout:
    output = replace(output, prefix=f"{output.prefix}cells_x_genes.")
    genes = read_names(output.require("genes.txt"))
    return [MatrixFile(output.require("mtx"), _kb_cells(output), genes, (None,))], _kb_symbols(output)


def _kb_nac(output: Output) -> _Layout:
    barcodes, genes = _kb_cells(output), read_names(output.require("genes.txt"))
    parts = zip((MATURE, NASCENT, AMBIGUOUS), _THREE_LAYERS, strict=True)
    files = [MatrixFile(output.require(f"{part}.mtx"), barcodes, genes, (layer,)) for part, layer in parts]
    return files, _kb_symbols(output)


def _kb_lamanno(output: Output) -> _Layout:
    files = [
        MatrixFile(
            output.require(f"{layer}.mtx"),
            _kb_cells(output, f"{layer}."),
            read_names(output.require(f"{layer}.genes.txt")),
            (layer,),
        )
        for layer in (SPLICED, UNSPLICED)
    ]
    return files, _kb_symbols(output, f"{SPLICED}.")


def _starsolo(output: Output) -> _Layout:
    barcodes = read_names(output.require("barcodes.tsv"))
    path = output.require("features.tsv", "genes.tsv")
    features = require_split(read_table(path), path).set_index(0).rename_axis(None)
    if not features.index.is_unique:
        repeated = some(features.index[features.index.duplicated()].unique())
        raise ValueError(f"{path} must have unique gene ids in its first column, but repeats {repeated}.")
    contents: dict[str, tuple[str, ...]] = {"matrix.mtx": _THREE_LAYERS}
    if output.marker != "matrix.mtx":
        layers = _THREE_LAYERS if output.find("ambiguous.mtx") else (SPLICED, UNSPLICED)
        contents = {f"{layer}.mtx": (layer,) for layer in layers}
    files = [
        MatrixFile(output.require(name), barcodes, features.index, layers, genes_first=True)
        for name, layers in contents.items()
    ]
    return files, features.get(1)


def _alevin_fry(output: Output) -> _Layout:
    path = output.require("quants_mat.mtx")
    n_columns, names = read_shape(path)[1], read_names(output.require("quants_mat_cols.txt"))
    genes = names[: n_columns // 3]
    is_usa = n_columns == 3 * len(names) or names[len(genes) :].equals((genes + "-U").append(genes + "-A"))
    genes, layers = (genes, _THREE_LAYERS) if is_usa else (names, (None,))
    if not is_usa and names.str.endswith("-U").mean() > 0.1:
        raise ValueError(
            f"The columns of {path} ({some(names)}) are not every gene's spliced, then -U, then -A counts, as in "
            "alevin-fry's USA mode. Use the list of columns that it wrote."
        )
    barcodes = read_names(output.require("quants_mat_rows.txt"))
    table = output.find("gene_id_to_name.tsv", "../gene_id_to_name.tsv")  # simpleaf writes it
    symbols = read_table(table).set_index(0).get(1) if table else None
    if symbols is not None and not symbols.index.isin(genes).any():
        warnings.warn(
            f"{table} starts with {some(symbols.index)}, not with gene ids like {some(genes)}, so genes are "
            "named by id. Put the ids in its first column and the symbols in its second.",
            stacklevel=6,
        )
    return [MatrixFile(path, barcodes, genes, layers, side_by_side=True)], symbols


# In order of precedence: kb's lamanno and STARsolo both write unspliced.mtx.
_LAYOUTS: dict[str, Callable[[Output], _Layout]] = {
    "nascent.mtx": _kb_nac,
    "unspliced.barcodes.txt": _kb_lamanno,
    "unspliced.mtx": _starsolo,
    "quants_mat.mtx": _alevin_fry,
    "cells_x_genes.mtx": _kb_standard,
    "matrix.mtx": _starsolo,
}


def outputs_in(folder: Path) -> list[Output]:
    """The runs whose matrices lie directly in `folder`, apart from those laid out as Cell Ranger's."""
    names = sorted(path.name.removesuffix(".gz") for path in folder.glob("[!.]*"))
    runs: dict[str, Output] = {}
    for marker in _LAYOUTS:
        for prefix in (name.removesuffix(marker) for name in names if name.endswith(marker)):
            if f"{prefix}cells_x_genes." not in runs:  # one of a nac run's files
                runs.setdefault(prefix, Output(folder, prefix, marker))
    return [run for run in runs.values() if run.marker != "matrix.mtx" or _has_three_values(run)]


def _has_three_values(run: Output) -> bool:
    """Whether `matrix.mtx` is an old STARsolo's Velocyto output, and not one matrix of counts."""
    n_values = n_value_columns(run.require(run.marker))
    return run.folder.absolute().parent.name == "Velocyto" if n_values is None else n_values > 1

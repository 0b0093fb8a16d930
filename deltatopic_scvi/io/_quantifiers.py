"""The output folders of kb-python, STARsolo and alevin-fry."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from anndata import AnnData

from .._checks import some
from .._keys import AMBIGUOUS, MATURE, NASCENT, SPLICED, UNSPLICED
from ._genes import gene_table
from ._mtx import MatrixFile, join_files, read_names, read_shape, read_table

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
        return adata, _LAYOUTS[self.marker] in (_kb_nac, _alevin_fry)


_Layout = tuple[list[MatrixFile], pd.Series | None]


def _kb_symbols(path: Path | None, ids: pd.Index) -> pd.Series | None:
    if path is None:
        return None
    symbols = read_names(path)
    if len(symbols) != len(ids):
        raise ValueError(f"{path} has {len(symbols):,} names for {len(ids):,} genes. Restore or remove it.")
    return pd.Series(symbols, index=ids)


def _kb_nac(output: Output) -> _Layout:
    barcodes, genes = read_names(output.require("barcodes.txt")), read_names(output.require("genes.txt"))
    parts = zip((MATURE, NASCENT, AMBIGUOUS), _THREE_LAYERS, strict=True)
    files = [MatrixFile(output.require(f"{part}.mtx"), barcodes, genes, (layer,)) for part, layer in parts]
    return files, _kb_symbols(output.find("genes.names.txt"), genes)


def _kb_lamanno(output: Output) -> _Layout:
    files = [
        MatrixFile(
            output.require(f"{layer}.mtx"),
            read_names(output.require(f"{layer}.barcodes.txt")),
            read_names(output.require(f"{layer}.genes.txt")),
            (layer,),
        )
        for layer in (SPLICED, UNSPLICED)
    ]
    return files, _kb_symbols(output.find("spliced.genes.names.txt"), files[0].genes)


def _starsolo(output: Output) -> _Layout:
    barcodes = read_names(output.require("barcodes.tsv"))
    path = output.require("features.tsv", "genes.tsv")
    features = read_table(path).set_index(0).rename_axis(None)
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
    n_genes, remainder = divmod(read_shape(path)[1], 3)
    names = read_names(output.require("quants_mat_cols.txt"))
    genes = names[:n_genes]
    if remainder or not (
        len(names) == n_genes or names[n_genes:].equals((genes + "-U").append(genes + "-A"))
    ):
        raise ValueError(
            f"{path} is not in alevin-fry's USA mode: its columns ({some(names)}) are not every gene's "
            "spliced, then -U, then -A counts. Quantify against a splici or spliceu index with a "
            "three-column transcript-to-gene map."
        )
    barcodes = read_names(output.require("quants_mat_rows.txt"))
    table = output.find("gene_id_to_name.tsv", "../gene_id_to_name.tsv")  # simpleaf writes it
    symbols = read_table(table).set_index(0).get(1) if table else None
    if symbols is not None and not symbols.index.isin(genes).any():
        warnings.warn(
            f"{table} starts with {some(symbols.index)}, not with gene ids like {some(genes)}, so genes are "
            "named by id. Put the ids in its first column and the symbols in its second.",
            stacklevel=5,
        )
    return [MatrixFile(path, barcodes, genes, _THREE_LAYERS, side_by_side=True)], symbols


# In order of precedence: kb's lamanno and STARsolo both write unspliced.mtx.
_LAYOUTS: dict[str, Callable[[Output], _Layout]] = {
    "nascent.mtx": _kb_nac,
    "unspliced.barcodes.txt": _kb_lamanno,
    "unspliced.mtx": _starsolo,
    "quants_mat.mtx": _alevin_fry,
    "matrix.mtx": _starsolo,
}


def outputs_in(folder: Path) -> list[Output]:
    """The runs whose matrices lie directly in `folder`."""
    names = sorted(path.name.removesuffix(".gz") for path in folder.glob("[!.]*"))
    runs: dict[str, Output] = {}
    for marker in _LAYOUTS:
        for prefix in (name.removesuffix(marker) for name in names if name.endswith(marker)):
            runs.setdefault(prefix, Output(folder, prefix, marker))
    return list(runs.values())

"""One matrix file with its lists of cells and genes, as from Cell Ranger, STARsolo's Gene and GEO."""

import re
from pathlib import Path

import pandas as pd
from anndata.utils import make_index_unique

from .._keys import GENE_ID, GENE_SYMBOL
from ._features import FEATURE_TYPES, Modalities, from_features
from ._files import extension
from ._lists import read_table, require_split
from ._mtx import MatrixFile, read_shape
from ._naming import CELL_LABELS, ID_LABELS, SYMBOL_LABELS, are_row_numbers, find_column, plain

# What a list's file name calls it, best first.
_CELL_WORDS = ("barcodes", "barcode", "cells", "cellnames", "colnames", "cols", "cell")
_GENE_WORDS = ("features", "genes", "feature", "genenames", "rownames", "rows", "gene", "peaks")
_OTHER_WORDS = (
    "matrix",
    "mtx",
    "count",
    "counts",
    "all",
    "metadata",
    "names",
    "tsv",
    "csv",
    "txt",
    "bed",
    "gz",
)
_LIST_EXTENSIONS = (".tsv", ".csv", ".txt", ".bed", ".mtx_rows", ".mtx_cols")
_HEADER_LABELS = {*CELL_LABELS, *ID_LABELS, *SYMBOL_LABELS, "", "x", "v1", "0", "id", "name", "index"}


def _words(path: Path) -> list[str]:
    name = re.sub(r"(barcodes|features|genes|matrix)\.", r" \1.", path.name.lower())  # as in `day1genes.tsv`
    return re.findall(r"[^\W_]+", name)


def sample_words(path: Path) -> set[str]:
    """The words of a file's name that say which sample it belongs to."""
    return set(_words(path)).difference(_CELL_WORDS, _GENE_WORDS, _OTHER_WORDS)


def _find_list(matrix: Path, words: tuple[str, ...]) -> Path:
    """The list with the matrix's sample in its name, or else one that all samples share."""
    files = sorted(path for path in matrix.parent.glob("[!.]*") if extension(path) in _LIST_EXTENSIONS)
    own = sample_words(matrix)
    for word in words:
        lists = [path for path in files if word in _words(path)]
        if same := [path for path in lists if sample_words(path) == own]:
            # `1_2` and `2_1` have the same words, and `genes.names.txt` those of `genes.txt`.
            return max(same, key=lambda path: (_shared_start(path, matrix), -len(path.name)))
    others = [sample_words(path) for path in matrix.parent.glob("[!.]*.mtx*") if sample_words(path) != own]
    for word in words:
        shared = [path for path in files if word in _words(path) and sample_words(path) not in others]
        if len(shared) == 1 and (words is _GENE_WORDS or not others):
            return shared[0]
    raise FileNotFoundError(
        f"{matrix} lacks its list of {words[0]}. Put it in the same folder, named like the matrix, such as "
        f"{matrix.name.partition('matrix')[0].partition('.mtx')[0]}{words[0]}.tsv."
    )


def _shared_start(first: Path, second: Path) -> int:
    return next((i for i, (a, b) in enumerate(zip(first.name, second.name, strict=False)) if a != b), 0)


def _tidy(table: pd.DataFrame, length: int) -> pd.DataFrame:
    """The list without the header and row numbers that R and pandas add. Other labels are kept."""
    if len(table) == length + 1 and _HEADER_LABELS.intersection(map(plain, table.iloc[0])):
        labels, table = list(table.iloc[0]), table.iloc[1:]
        labels = ["", *labels[:-1]] if labels[-1] == "" else labels
        if {*CELL_LABELS, *ID_LABELS, *SYMBOL_LABELS}.intersection(map(plain, labels)):
            table = table.set_axis(make_index_unique(pd.Index([label or "name" for label in labels])), axis=1)
    return table.iloc[:, 1:] if table.shape[1] > 1 and are_row_numbers(table.iloc[:, 0]) else table


def _label_features(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    if isinstance(table.columns[0], str):
        return table
    if extension(path) == ".bed":
        peaks = table[0] + ":" + table[1] + "-" + table[2]
        return pd.DataFrame({GENE_ID: peaks, FEATURE_TYPES: "Peaks"})
    if table.shape[1] == 1:
        return table.set_axis(["name"], axis=1)
    if table.iloc[:, 0].duplicated().mean() > 0.5:
        raise ValueError(f"{path} must have gene ids in its first column, but repeats {table.iloc[0, 0]!r}.")
    labels = [GENE_ID, GENE_SYMBOL, FEATURE_TYPES, "chromosome", "start", "end"][: table.shape[1]]
    return table.iloc[:, : len(labels)].set_axis(labels, axis=1)


def read_triplet(matrix: Path, *, by_symbol: bool) -> Modalities:
    """The lists' lengths say which way the matrix lies; a square one is genes x cells, as Cell Ranger's."""
    gene_list = _find_list(matrix, _GENE_WORDS)
    cells, features = (
        read_table(_find_list(matrix, _CELL_WORDS)),
        require_split(read_table(gene_list), gene_list),
    )
    n_rows, n_columns = read_shape(matrix)
    misfit = abs(len(features) - n_rows) + abs(len(cells) - n_columns)
    genes_first = misfit <= abs(len(cells) - n_rows) + abs(len(features) - n_columns)
    n_genes, n_cells = (n_rows, n_columns) if genes_first else (n_columns, n_rows)
    cells, features = _tidy(cells, n_cells), _label_features(_tidy(features, n_genes), gene_list)

    barcodes = find_column(cells, CELL_LABELS)
    barcodes = pd.Index(cells.iloc[:, 0]).rename(None) if barcodes is None else barcodes
    labelled = [name for name in cells if isinstance(name, str) and list(cells[name]) != list(barcodes)]
    file = MatrixFile(matrix, barcodes, pd.Index(features.iloc[:, 0]), (None,), genes_first=genes_first)
    (counts,) = file.read(file.barcodes, file.genes)
    return from_features(counts, cells[labelled].set_axis(barcodes), features, by_symbol=by_symbol)

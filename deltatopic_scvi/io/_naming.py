"""What names say: which are genes' and which cells', and what the readers call each gene."""

import re
from collections.abc import Iterable

import pandas as pd
from anndata.utils import make_index_unique

from .._genes import ID_COLUMNS, SYMBOL_COLUMNS
from .._keys import GENE_ID, GENE_SYMBOL


def plain(label: object) -> str:
    """A column's label without case or punctuation, so that `Gene.ID` and `gene_id` agree."""
    return re.sub(r"[\W_]", "", str(label).lower())


ID_LABELS = (*map(plain, ID_COLUMNS), "ensemblgeneid", "ensembl", "ensemblids", "featureids")
SYMBOL_LABELS = (
    *map(plain, SYMBOL_COLUMNS),
    *("genenames", "genes", "geneshortname", "hgncsymbol", "mgisymbol", "externalgenename"),
    *("varnames", "features", "feature"),
)
CELL_LABELS = (
    *("cellid", "obsnames", "barcode", "barcodes", "cellnames", "cellname", "cellids", "cellbarcode"),
    *("cell", "cells", "cellindex", "bcwells"),
)

_GENE_ID = re.compile(r"ENS[A-Z]*G\d+|FBgn\d+|WBGene\d+|AT[1-5CM]G\d+")
# Families and genes that nearly every list has some of, in human, mouse and zebrafish.
_SYMBOL = re.compile(
    r"(M?RP[LS]|SLC|ZNF|ZFP|TMEM|COL|KRT|CD|IL|CXCL|CCL|S100A|NDUF[A-Z]+|EIF|FAM|OLFR|ABC[A-G]|LINC|LOC|GM)"
    r"\d+[A-Z]?\d*|MT-[A-Z]+\d?|HLA-\w+|C\d+ORF\d+|\w+RIK|ACTB|GAPDH|MALAT1|B2M|LYZ|NKG7|GNLY|MS4A1|A1BG|XKR4",
    re.IGNORECASE,
)
_NUMBERED_GENE = re.compile(r"gene[-_. ]?\d+", re.IGNORECASE)
_CELL = re.compile(r"[ACGT]{8,}|(?i:cell|well|plate)[-_. ]?\d|^(?:GSM|[SED]RR)\d{4,}|\.bam$")
_FAMILIES_OF_A_GENE_LIST = 3  # cells may be named after one or two markers, such as CD4 and CD8
_NAMES_LOOKED_AT = 5000


def _mostly(pattern: re.Pattern[str], names: pd.Index) -> bool:
    sample = names[:: max(1, len(names) // _NAMES_LOOKED_AT)]
    return sum(bool(pattern.search(name)) for name in sample) > len(sample) / 2


def are_gene_ids(names: pd.Index) -> bool:
    """Whether these are a database's gene ids."""
    return _mostly(_GENE_ID, names)


def gene_likeness(names: pd.Index) -> int:
    """1 for names that are plainly genes', -1 for cells', and 0 if they could be either."""
    if are_gene_ids(names) or _mostly(_NUMBERED_GENE, names):
        return 1
    if _mostly(_CELL, names):
        return -1
    families = {re.sub(r"\d", "", name.upper()) for name in names if _SYMBOL.fullmatch(name)}
    return int(len(families) >= _FAMILIES_OF_A_GENE_LIST)


def are_row_numbers(names: Iterable[object]) -> bool:
    """Whether these count up from 0 or 1, as pandas and R number rows that have no names."""
    names = iter(names)
    first = str(next(names, ""))
    return first in ("0", "1") and all(str(name) == str(n) for n, name in enumerate(names, int(first) + 1))


def find_column(table: pd.DataFrame, labels: Iterable[str]) -> pd.Index | None:
    """The column with the first of these labels that the table has, as text."""
    columns = {plain(name): name for name in reversed(table.columns)}
    found = next((columns[label] for label in labels if label in columns), None)
    return None if found is None else pd.Index(table[found].astype(str)).rename(None)


def gene_table(ids: Iterable[str] | None, symbols: Iterable[str] | None, *, by_symbol: bool) -> pd.DataFrame:
    """`var`, with the columns that are known and indexed by symbol or by id.

    A repeated symbol becomes `symbol_id`, which unlike a running number doesn't depend on gene order.
    """
    columns = {GENE_ID: ids, GENE_SYMBOL: symbols}
    var = pd.DataFrame({key: list(names) for key, names in columns.items() if names is not None}, dtype=str)
    names = var.iloc[:, 0]
    if by_symbol and var.shape[1] == 2:
        named = var[GENE_SYMBOL].mask(var[GENE_SYMBOL].fillna("") == "", names)
        names = named.mask(named.duplicated(keep=False), named + "_" + names)
    return var.set_axis(make_index_unique(pd.Index(names).rename(None)))


def with_gene_names(columns: pd.DataFrame, *, by_symbol: bool) -> pd.DataFrame:
    """`var` from a file's columns on the genes, which are named by their labels or else by the first."""
    ids, symbols = find_column(columns, ID_LABELS), find_column(columns, SYMBOL_LABELS)
    first = pd.Index(columns.iloc[:, 0].astype(str))
    if ids is None and are_gene_ids(first):
        ids = first
    elif ids is None and symbols is None:
        symbols = first
    if ids is not None and symbols is not None and symbols.equals(ids):
        symbols = None
    genes = gene_table(ids, symbols, by_symbol=by_symbol)
    return genes.assign(**{name: columns[name].to_numpy() for name in columns if name not in genes})

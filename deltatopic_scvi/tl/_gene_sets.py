"""Gene sets from a GMT file, a dict or a decoupler-style table."""

import csv
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from .._checks import some
from .._inputs import match_genes

GeneSets: TypeAlias = str | os.PathLike[str] | Mapping[str, Iterable[str]] | pd.DataFrame

_TABLE_COLUMNS = [("source", "target"), ("geneset", "genesymbol")]


def _read_gmt(path: Path) -> dict[str, list[str]]:
    if not path.is_file():
        raise FileNotFoundError(f"No GMT file at {str(path)!r}. Gene sets are never downloaded by name.")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path.name} is not UTF-8 text. Unpack it, or save it again as UTF-8.") from None
    sets: dict[str, list[str]] = {}
    for line in lines:
        fields = [field.strip() for field in next(csv.reader([line], delimiter="\t"))]
        genes = [gene for gene in fields[2:] if gene]
        if genes and sets.setdefault(fields[0], genes) != genes:
            raise ValueError(f"{path.name} has two different sets named {fields[0]!r}. Rename one.")
    if not sets:
        raise ValueError(
            f"{path.name} holds no gene set. Each line of a GMT file is a name, a description and the genes, "
            "separated by tabs. Read any other table with pandas, and pass the DataFrame."
        )
    return sets


def _from_table(table: pd.DataFrame) -> dict[str, list[str]]:
    table = table.rename(columns=lambda name: str(name).strip().lower())
    columns = next((list(pair) for pair in _TABLE_COLUMNS if set(pair) <= set(table.columns)), None)
    if columns is None:
        raise ValueError(
            "A table of gene sets needs the columns 'source' (the set) and 'target' (the gene), "
            f"but has {some(table.columns)}."
        )
    table = table.dropna(subset=columns)
    names, genes = table[columns[0]].astype(str), table[columns[1]]
    if "weight" in table:
        # Repressed targets move against the activated ones, and would cancel them in one set.
        names = names.mask(table["weight"] < 0, names + " (negative)")
        names, genes = names[table["weight"] != 0], genes[table["weight"] != 0]
    return {name: list(members) for name, members in genes.groupby(names.to_numpy(), sort=False)}


def membership(gene_sets: GeneSets, genes: pd.Index) -> tuple[pd.Index, sparse.csr_array]:
    """The sets' names, and a sets x `genes` matrix of ones for their members."""
    if isinstance(gene_sets, str | os.PathLike):
        gene_sets = _read_gmt(Path(gene_sets).expanduser())
    elif isinstance(gene_sets, pd.DataFrame):
        gene_sets = _from_table(gene_sets)
    elif not isinstance(gene_sets, Mapping):
        raise TypeError("Gene sets must be the path of a GMT file, a dict of gene lists, or a DataFrame.")
    lists = [[members] if isinstance(members, str) else list(members) for members in gene_sets.values()]
    codes, names = pd.Index([str(gene) for members in lists for gene in members], dtype=object).factorize()
    columns = match_genes(genes, names, "the gene sets")[codes]
    rows = np.repeat(np.arange(len(lists)), [len(members) for members in lists])
    if not (found := columns >= 0).any():
        raise ValueError(
            f"No gene of the sets ({some(names, 3)}) is in the loadings' index ({some(genes, 3)}). "
            "Both must use the same kind of name."
        )
    matrix = sparse.csr_array((np.ones(found.sum()), (rows[found], columns[found])), (len(lists), len(genes)))
    matrix.data[:] = 1  # a gene listed twice counts once
    return pd.Index(list(gene_sets)), matrix

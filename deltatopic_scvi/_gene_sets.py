"""Gene sets from a GMT or JSON file, a dict or a decoupler-style table."""

import gzip
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from ._checks import some
from ._genes import match_genes

GeneSets: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | pd.DataFrame

_TABLE_COLUMNS = [("source", "target"), ("geneset", "genesymbol")]
_ENRICHR_WEIGHT = re.compile(r",-?\d+\.\d+(?:[eE][-+]?\d+)?$|,1$")
_MSIGDB_GENES = "geneSymbols"


def read_gene_sets(gene_sets: GeneSets) -> dict[str, list[str]]:
    """Each set's genes, whichever form the sets are in."""
    if isinstance(gene_sets, str | os.PathLike):
        return _from_file(Path(gene_sets).expanduser())
    if isinstance(gene_sets, pd.DataFrame):
        gene_sets = _from_table(gene_sets)
    if not isinstance(gene_sets, Mapping):
        raise TypeError(
            "Gene sets must be the path of a GMT or JSON file, a dict of gene lists, or a DataFrame."
        )
    return _from_mapping(gene_sets)


def _from_file(path: Path) -> dict[str, list[str]]:
    if not path.is_file():
        raise FileNotFoundError(f"No GMT file at {str(path)!r}. Gene sets are never downloaded by name.")
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read()
    except UnicodeDecodeError:
        raise ValueError(f"{path.name} is not UTF-8 text. Unpack it, or save it again as UTF-8.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path.name} is not a complete gzip file ({error}). Copy it again.") from error
    if not text.lstrip().startswith("{") and ".json" not in path.name.lower():
        return _from_gmt(text, path)
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} must hold a JSON object, from each set's name to its genes.")
    return _from_mapping(content)


def _from_gmt(text: str, path: Path) -> dict[str, list[str]]:
    sets: dict[str, list[str]] = {}
    for line in text.split("\n"):
        # GMT has no quoting, so a stray quote must not swallow the tabs after it.
        fields = [_unquoted(field.strip()) for field in line.split("\t")]
        genes = [_ENRICHR_WEIGHT.sub("", gene) for gene in fields[2:] if gene]
        if genes and sets.setdefault(fields[0], genes) != genes:
            raise ValueError(f"{path.name} has two different sets named {fields[0]!r}. Rename one.")
    if not sets:
        raise ValueError(
            f"{path.name} holds no gene set. Each line of a GMT file is a name, a description and the genes, "
            "separated by tabs. Read any other table with pandas, and pass the DataFrame."
        )
    return sets


def _unquoted(field: str) -> str:
    """A field without the quotes that R or a spreadsheet puts around it."""
    return field[1:-1].replace('""', '"') if len(field) > 1 and field[0] == field[-1] == '"' else field


def _from_mapping(sets: Mapping[str, Any]) -> dict[str, list[str]]:
    """Nested sets keep their own names, with their groups' in front only where a name recurs."""
    found = list(_walk(sets, ()))
    uses = Counter(names[-1] for names, _ in found)
    return {
        names[-1] if uses[names[-1]] == 1 or len(names) == 1 else ": ".join(map(str, names)): genes
        for names, genes in found
    }


def _walk(sets: Mapping[str, Any], above: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    for name, members in sets.items():
        if isinstance(members, Mapping):
            if _MSIGDB_GENES in members:
                members = members[_MSIGDB_GENES]
            elif not members or not all(isinstance(weight, Real) for weight in members.values()):
                yield from _walk(members, (*above, name))
                continue
        if not isinstance(members, Iterable):
            raise ValueError(f"The gene set {name!r} must be a list of genes, not {members!r}.")
        yield (*above, name), [members] if isinstance(members, str) else [str(gene) for gene in members]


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


def membership(gene_sets: GeneSets, genes: pd.Index | pd.DataFrame) -> tuple[pd.Index, sparse.csr_array]:
    """The sets' names, and a sets x `genes` matrix of ones for their members."""
    gene_sets = read_gene_sets(gene_sets)
    lists = list(gene_sets.values())
    codes, names = pd.Index([gene for members in lists for gene in members], dtype=object).factorize()
    columns = match_genes(genes, names, "the gene sets")[codes]
    rows = np.repeat(np.arange(len(lists)), [len(members) for members in lists])
    if not (found := columns >= 0).any():
        raise ValueError(
            f"No gene of the sets ({some(names, 3)}) is among the genes ({some(getattr(genes, 'index', genes), 3)}). "
            "Both must use the same kind of name."
        )
    matrix = sparse.csr_array((np.ones(found.sum()), (rows[found], columns[found])), (len(lists), len(genes)))
    matrix.data[:] = 1  # a gene listed twice counts once
    return pd.Index(list(gene_sets)), matrix

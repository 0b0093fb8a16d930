"""Telling genes from other features, and matching two lists of them."""

import warnings
from itertools import product

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ._keys import GENE_ID, GENE_SYMBOL

ID_COLUMNS = (GENE_ID, "gene_ids", "Accession", "ensembl_id", "target_name", "feature_id")
SYMBOL_COLUMNS = (GENE_SYMBOL, "gene_symbols", "Gene", "gene_name", "symbol", "feature_name")
TYPE_COLUMNS = ("feature_types", "feature_type")

_GENE_TYPES = ("gene expression", "gex")
_OTHER_TYPES = r".* capture|adt|hto|protein|peaks?|atac"
_PLAINLY_MORE = 0.1
"""Case and version are ignored if that adds this share of matches: in flies, case alone tells genes apart."""

Places = NDArray[np.intp]


def is_gene(var: pd.DataFrame) -> NDArray[np.bool_]:
    """False for antibodies, hashtags, guides and peaks that lie among genes; all True if there are no genes."""
    column = next((name for name in TYPE_COLUMNS if name in var), None)
    if column is None:
        return np.ones(len(var), bool)
    kinds = _text(var[column]).str.lower().str.replace("_", " ")
    # CELLxGENE keeps biotypes, such as lncRNA, in a column of the same name.
    genes = (
        kinds.isin([*_GENE_TYPES, ""])
        if kinds.isin(_GENE_TYPES).any()
        else ~kinds.str.fullmatch(_OTHER_TYPES)
    )
    return np.asarray(genes, bool) | (not genes.any())


def gene_names(var: pd.DataFrame) -> pd.DataFrame:
    """`var` with only the ids and symbols that it has, as text and under our names for them."""
    found = {
        key: next((_text(var[name]).to_numpy() for name in columns if name in var), None)
        for key, columns in ((GENE_ID, ID_COLUMNS), (GENE_SYMBOL, SYMBOL_COLUMNS))
    }
    return pd.DataFrame({key: names for key, names in found.items() if names is not None}, var.index)


def without_ensembl_version(names: pd.Index) -> pd.Index:
    """`ENSG00000254647.7` as `ENSG00000254647`, and other names as they are."""
    return names.str.replace(r"^(ENS[A-Z]*\d+)\.\d+$", r"\1", regex=True)


def match_genes(
    genes: pd.Index | pd.DataFrame, wanted: pd.Index | pd.DataFrame, source: str | None = None
) -> Places:
    """The position of each wanted gene among `genes`, or -1. No position occurs twice.

    Either side is a list of names, or a `var` whose ids and symbols count too. The kinds of name that match
    most go first, and the others fill the gaps. A repeated name matches only if the shared genes are in the same
    order. With a `source` to name, matches that ignore case or Ensembl version are announced.
    """
    ours, theirs = _spellings(genes), _spellings(wanted)
    # Row numbers, which AnnData makes up for unnamed genes, would match any other data's.
    if min(len(ours), len(theirs)) > 1 and all(names[0].str.isdigit().all() for names in (ours, theirs)):
        ours, theirs = ours[1:], theirs[1:]
    if ours[0].equals(theirs[0]):
        return np.arange(len(wanted))
    found = np.full(len(wanted), -1)
    candidates = [_match(first, second, source) for first, second in product(ours, theirs)]
    for places in sorted(candidates, key=lambda places: -(places >= 0).sum()):
        found = np.where((found < 0) & ~np.isin(places, found), places, found)
    return found


def _text(names: pd.Index | pd.Series) -> pd.Index:
    text = pd.Series(np.asarray(names, object), dtype=object)
    return pd.Index(text.where(text.notna(), "").map(str), dtype=object)


def _spellings(genes: pd.Index | pd.DataFrame) -> list[pd.Index]:
    if isinstance(genes, pd.Index):
        return [_text(genes)]
    return [_text(genes.index), *(_text(column) for _, column in gene_names(genes).items())]


def _match(ours: pd.Index, theirs: pd.Index, source: str | None) -> Places:
    exact = _exact(ours, theirs)
    if (exact >= 0).sum() == min(len(ours), len(theirs)):
        return exact
    loose = _exact(*(without_ensembl_version(names.str.strip().str.upper()) for names in (ours, theirs)))
    gained = (exact < 0) & ~np.isin(loose, np.append(exact, -1))
    if gained.sum() <= _PLAINLY_MORE * (exact >= 0).sum():
        return exact
    if source is not None:
        example = gained.argmax()
        warnings.warn(
            f"Matched {gained.sum()} genes of {source} by ignoring case or Ensembl version, such as "
            f"{theirs[example]!r} to {ours[loose[example]]!r}. Between species, orthologues are more exact.",
            stacklevel=5,
        )
    return np.where(gained, loose, exact)


def _exact(ours: pd.Index, theirs: pd.Index) -> Places:
    ours_shared, theirs_shared = ours.isin(theirs) & (ours != ""), theirs.isin(ours) & (theirs != "")
    places = np.full(len(theirs), -1)
    if ours[ours_shared].equals(theirs[theirs_shared]):
        places[theirs_shared] = np.flatnonzero(ours_shared)
        return places
    single = np.flatnonzero(ours_shared & ~ours.duplicated(keep=False))
    places = np.append(single, -1)[ours[single].get_indexer(theirs)]
    return np.where(theirs.duplicated(keep=False), -1, places)

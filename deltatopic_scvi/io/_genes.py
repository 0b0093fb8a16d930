"""The names that the readers give to genes."""

from collections.abc import Iterable

import pandas as pd

from .._keys import GENE_ID, GENE_SYMBOL

ID_COLUMNS = (GENE_ID, "gene_ids", "Accession", "ensembl_id", "target_name")
SYMBOL_COLUMNS = (GENE_SYMBOL, "gene_symbols", "Gene", "gene_name", "symbol", "feature_name")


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
    return var.set_axis(pd.Index(names).rename(None))

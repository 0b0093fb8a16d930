"""Small tables of text, such as the lists of barcodes and genes beside a matrix."""

from itertools import islice
from pathlib import Path

import pandas as pd

from .._checks import some
from ._files import open_text

_HEAD_LINES = 100


def read_table(path: Path) -> pd.DataFrame:
    """A list of names, as text in numbered columns."""
    with open_text(path) as text:
        head = [line for line in islice(text, _HEAD_LINES) if line.strip()]
        if not head:
            raise ValueError(f"{path} is empty.")
        # Titles and R's header may lack the separator. A symbol may hold a comma, but not every line does.
        rows = head[len(head) // 2 :]
        signs = {"\t": "\t", ",": ",", ";": ";", '" "': " "}
        separator = next((signs[sign] for sign in signs if all(sign in row for row in rows)), "\t")
        text.seek(0)
        table = pd.read_csv(
            text,
            sep=separator,
            names=range(max(line.count(separator) for line in head) + 1),
            index_col=False,
            dtype=str,
            na_filter=False,
        )
    table = table.apply(lambda column: column.str.strip())
    filled = table != ""
    table = table.loc[filled.any(axis=1), filled.any()]
    return table.set_axis(range(table.shape[1]), axis=1)


def read_names(path: Path) -> pd.Index:
    """The first column of a list of names."""
    return pd.Index(read_table(path)[0]).rename(None)


def require_split(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Refuse a list of genes whose ids and symbols have run together."""
    if table.shape[1] == 1 and table[0].head(_HEAD_LINES).str.contains(r"\s|\|.*\|").all():
        raise ValueError(f"The columns of {path} must be separated by tabs, unlike {some(table[0].head(1))}.")
    return table

"""Tables with one column per topic."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from .. import _keys
from .._checks import some


def numeric_table(table: pd.DataFrame | np.ndarray, what: str) -> pd.DataFrame:
    """Finite floats, with one named column per topic."""
    if not isinstance(table, pd.DataFrame):
        if np.ndim(table) != 2:
            raise ValueError(
                f"The {what} must be an annotated AnnData, or a matrix with one column per topic."
            )
        table = pd.DataFrame(table, columns=_keys.topic_names(np.shape(table)[1]))
    if table.empty:
        raise ValueError(f"The {what} are empty: their shape is {table.shape}.")
    if text := [name for name, dtype in table.dtypes.items() if not pd.api.types.is_numeric_dtype(dtype)]:
        raise ValueError(
            f"The {what} must hold one numeric column per topic, but {some(text)} is not numeric. "
            "If it holds the row names, read the file with `index_col=0`."
        )
    if table.columns.has_duplicates:
        raise ValueError(f"Topic names repeat: {some(table.columns[table.columns.duplicated()])}.")
    values = table.to_numpy(dtype=float, na_value=np.nan)
    if not (finite := np.isfinite(values).all(axis=0)).all():
        raise ValueError(f"The {what} of {some(table.columns[~finite])} hold NaN or infinite values.")
    return pd.DataFrame(values, index=table.index, columns=table.columns, copy=False)


def pick_topics(
    available: pd.Index, topics: str | Sequence[str] | None, default: pd.Index | None = None
) -> list[str]:
    """The topics asked for, or else those of `default` if it has any, or else all."""
    if topics is None:
        return list(available if default is None or default.empty else default)
    picked: list[Any] = list(dict.fromkeys([topics] if np.ndim(topics) == 0 else topics))
    if (unknown := [topic for topic in picked if topic not in available]) or not picked:
        raise KeyError(f"No topic named {some(unknown) or 'at all'}. The topics are {some(available)}.")
    return picked

"""Checks of the numbers, choices, columns and paths that users pass."""

import math
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import pandas as pd
from anndata import AnnData


def some(values: Iterable[Any], limit: int = 5) -> str:
    """The first few values, for a message."""
    first = [repr(str(value)) for value in islice(values, limit + 1)]
    return ", ".join(first[:limit]) + (", ..." if len(first) > limit else "")


def require_count(name: str, value: Any, *, at_least: int = 1, at_most: float = math.inf) -> None:
    """Raise unless `value` is a whole number in range."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not at_least <= int(value) <= at_most:
        bounds = f"of at least {at_least}" if at_most == math.inf else f"from {at_least} to {at_most}"
        raise ValueError(f"`{name}` must be a whole number {bounds}, not {value!r}.")


def require_positive(name: str, value: Any, *, at_most: float = math.inf) -> None:
    """Raise unless `value` is a finite number above zero and in range."""
    if not isinstance(value, Real) or not (0 < float(value) <= at_most and math.isfinite(value)):
        bound = "" if at_most == math.inf else f" and at most {at_most:g}"
        raise ValueError(f"`{name}` must be a number above 0{bound}, not {value!r}.")


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Raise unless `value` is one of the choices."""
    if value not in list(choices):
        raise ValueError(f"`{name}` must be one of {list(choices)}, not {value!r}.")


def require_annotated(adata: Any) -> None:
    """Raise if a model or a table stands where the AnnData that it annotated should."""
    if not isinstance(adata, AnnData):
        cure = " Pass one modality, such as `mdata['rna']`." * hasattr(adata, "mod")
        raise TypeError(f"`adata` must be an annotated AnnData, not a {type(adata).__name__}.{cure}")


def require_column(table: pd.DataFrame, key: str, where: str, error: type[Exception] = KeyError) -> pd.Series:
    """A column of `obs` or `var`, whichever `where` names."""
    if key not in table:
        raise error(f"`{where}` has no column {key!r}. Add it, or name one of {some(table.columns, 20)}.")
    return table[key]


def require_new(path: Path, overwrite: bool) -> None:
    """Raise if writing to `path` would replace something unasked."""
    if path.exists() and not overwrite:
        raise ValueError(f"{path} already exists. Pass `overwrite=True`, or choose another place.")


@contextmanager
def stopped_by_ctrl_c(model: Any) -> Iterator[None]:
    """`train` answers Ctrl-C with a half-trained model, which must not pass for a finished one."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Training was interrupted")
        yield
    if model.trainer.interrupted:
        raise KeyboardInterrupt

"""Checks of the numbers and choices that users pass."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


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

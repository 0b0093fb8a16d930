"""Refusals of matrices that don't hold raw counts."""

import numpy as np
from numpy.typing import NDArray

from ..kernels import RowSummary

MAX_CELL_TOTAL = 1e9
"""Beyond this many molecules in one cell, float32 likelihoods lose their digits."""

_CURE = (
    "The models need raw counts. scVelo's `filter_and_normalize` and `moments`, and scanpy's `normalize_total` "
    "and `log1p`, overwrite them: read the counts again, or register a copy made before that step. If these are "
    "ambient-corrected counts, round them."
)
# EM quantifiers leave at least a third of the values whole, so these can't happen by chance.
_MOSTLY = 0.9
_ENOUGH_VALUES = 30
_ENOUGH_VALUES_IN_A_CELL = 50
_ENOUGH_CELLS = 0.01


def check_counts(name: str, values: NDArray[np.float32], summary: RowSummary) -> None:
    """Raise unless `values`, the stored values of some cells, can be raw counts."""
    if summary.n_invalid.any():
        if not np.isfinite(values).all():
            raise ValueError(
                f"{name} holds NaN or infinite values. The models need raw counts: set missing values to 0 if "
                "they mean that nothing was counted, or drop those cells or genes."
            )
        raise ValueError(
            f"{name} holds negative values, such as {values.min():g}, so it may be scaled. {_CURE}"
        )
    if summary.totals.max(initial=0) > MAX_CELL_TOTAL:
        raise ValueError(
            f"{name} has a cell with {summary.totals.max():.3g} counts, and the limit is {MAX_CELL_TOTAL:.0e}. "
            "Drop that cell, or check that the matrix holds molecule counts."
        )
    n_fractional = summary.n_fractional.sum()
    if n_fractional < _ENOUGH_VALUES:
        return
    no_whole_value = (summary.n_fractional == summary.n_positive) & (
        summary.n_positive >= _ENOUGH_VALUES_IN_A_CELL
    )
    if n_fractional > _MOSTLY * summary.n_positive.sum() or no_whole_value.mean() > _ENOUGH_CELLS:
        raise ValueError(
            f"{name} looks normalised by cell size or log-transformed: it has cells in which almost no value is "
            f"a whole number. {_CURE}"
        )
    if _is_log2(values):
        raise ValueError(f"{name} looks log-normalised: its values are log2(1 + count). {_CURE}")


def _is_log2(values: NDArray[np.float32]) -> bool:
    """Whether these are log2(1 + count), which leaves the common counts 1 and 3 whole."""
    head = values[:100_000].astype(float)
    powers = np.exp2(head[(np.abs(head - head.round()) > 0.05) & (head < 10)])
    return len(powers) >= _ENOUGH_VALUES and (np.abs(powers - powers.round()) < 1e-3).mean() > _MOSTLY

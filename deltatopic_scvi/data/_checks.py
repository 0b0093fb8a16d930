"""Refusals of matrices that don't hold raw counts."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ..kernels import RowSummary

MAX_CELL_TOTAL = 1e9
"""Beyond this many molecules in one cell, float32 likelihoods lose their digits."""

_CURE = (
    "The models need raw counts. scVelo's `filter_and_normalize` and `moments`, and scanpy's `normalize_total` "
    "and `log1p`, overwrite them: read the counts again, or register a copy made before that step."
)
# EM quantifiers leave at least a third of the values whole, so these can't happen by chance.
_MOSTLY = 0.9
_ENOUGH_VALUES = 30
_ENOUGH_VALUES_IN_A_CELL = 50
_ENOUGH_CELLS = 0.01

# The tests of the values' pattern look at a sample, so that they cost little beside reading the cells.
_SAMPLED_VALUES = 100_000
_SAMPLED_CELLS_AT_LEAST = 64
# One sample in ten may be the normalised one; in real counts, almost no cell looks scaled.
_SCALED_CELLS = 0.1
# Chromatin reads come in pairs, so a cell of raw counts can start at 2.
_SMALLEST_WHOLE_SCALE = 3
# Small whole numbers tie by chance, so a cell needs many at its lowest. Large ones hardly ever do.
_LARGE_WHOLE_SCALE = 100
_TIES_OF_A_WHOLE_SCALE, _TIED_SHARE_OF_A_WHOLE_SCALE = 8, 0.3
_LARGEST_SKIPPED_VALUE = 8
# Counting leaves a total a standard deviation of its root, or more. Rounding leaves far less.
_SPREAD_OF_ROUNDED_TOTALS, _CELLS_FOR_A_COMMON_TOTAL = 0.25, 16
_LARGEST_LOGARITHM = 20  # log2 of a million
# Counting gives a gene a variance of at least its mean. Logarithms have far less, once the mean is above
# anything that a binary matrix reaches.
_TELLING_MEAN, _VARIANCE_OF_LOGARITHMS, _TELLING_GENES = 1.5, 0.6, 3
_CELLS_FOR_A_VARIANCE = 60  # a Poisson gene then looks that steady under once in a hundred times
_DISTINCT_CELLS = 16  # copies of a few cells don't vary either
_UNLIKE_GENES = 4  # the variance of the genes' means, over that of chance; made-up tables have like genes
_LARGEST_CHROMATIN_COUNT = 4  # two copies of a site with two cuts each, so such counts are steady too
_CELLS_WITH_A_GENE, _TELLING_DEVIATIONS, _JOINT_DEVIATIONS = 30, 2.0, 4.0


def check_values(name: str, values: NDArray[np.float32], summary: RowSummary) -> None:
    """Raise if a stored value is negative or not finite, or a cell's total is past the limit."""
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


def check_counts(name: str, matrix: sparse.csr_matrix, summary: RowSummary) -> None:
    """Raise unless some cells' values can be raw counts."""
    check_values(name, matrix.data, summary)
    sample = _sample(matrix, summary)
    if not sample.nnz:
        return
    if _is_scaled(sample):
        raise ValueError(
            f"{name} looks normalised by cell size or log-transformed: where a cell's counts would start at 1, "
            f"its values start at some other number. {_CURE}"
        )
    if _is_fractional(summary):
        may_be_logs = matrix.data.max() <= _LARGEST_LOGARITHM
        raise ValueError(
            f"{name} looks normalised by cell size or log-transformed: it has cells in which almost no value is "
            f"a whole number. {_CURE}"
            + ("" if may_be_logs else " If these are ambient-corrected counts, round them.")
        )
    is_whole = not summary.n_fractional.any()
    if is_whole and _skips_values(sample):
        raise ValueError(
            f"{name} looks normalised by cell size and rounded: its cells skip small numbers, such as 1, 3, 4 with "
            f"no 2. {_CURE}"
        )
    if _has_one_total(sample):
        raise ValueError(
            f"{name} looks normalised by cell size and rounded: all cells add up to nearly the same total. {_CURE}"
        )
    if _is_log2(sample.data):
        raise ValueError(f"{name} looks log-normalised: its values are log2(1 + count). {_CURE}")
    if _is_rounded_log(sample) or (is_whole and _lacks_high_values(sample)):
        raise ValueError(
            f"{name} looks log-normalised and rounded: its higher values vary far less than counts do. {_CURE}"
        )


def _sample(matrix: sparse.csr_matrix, summary: RowSummary) -> sparse.csr_matrix:
    """A copy of evenly spread cells that have counts, without stored zeros."""
    rows = np.flatnonzero(summary.n_positive)
    step = min(matrix.nnz // _SAMPLED_VALUES, len(rows) // _SAMPLED_CELLS_AT_LEAST)
    sample = matrix[rows[:: max(step, 1)]]
    sample.eliminate_zeros()
    return sample


def _is_fractional(summary: RowSummary) -> bool:
    """Whether nearly all values, or all those of some cells, are fractions."""
    n_fractional = summary.n_fractional.sum()
    no_whole_value = (summary.n_fractional == summary.n_positive) & (
        summary.n_positive >= _ENOUGH_VALUES_IN_A_CELL
    )
    return n_fractional >= _ENOUGH_VALUES and (
        n_fractional > _MOSTLY * summary.n_positive.sum() or no_whole_value.mean() > _ENOUGH_CELLS
    )


def _is_scaled(cells: sparse.csr_matrix) -> bool:
    """Whether the genes counted once, which tie for a cell's lowest value, hold something other than 1."""
    starts, sizes = cells.indptr[:-1], np.diff(cells.indptr)
    lowest = np.minimum.reduceat(cells.data, starts)
    if (lowest == 1).all():
        return False
    n_ties = np.add.reduceat(cells.data == np.repeat(lowest, sizes), starts, dtype=np.int64)
    totals = np.add.reduceat(cells.data, starts, dtype=float)
    # EM leaves most counts of 1 alone, and splits the rest evenly, into halves or thirds.
    has_one = np.logical_or.reduceat(cells.data == 1, starts)
    even_split = (lowest < 1) & _is_whole(1 / lowest.astype(float))
    fractional = (lowest != lowest.round()) & (n_ties > 1) & ~has_one & ~even_split
    many_ties = n_ties >= np.where(lowest < _LARGE_WHOLE_SCALE, _TIES_OF_A_WHOLE_SCALE, 2)
    mostly_tied = many_ties & (n_ties >= _TIED_SHARE_OF_A_WHOLE_SCALE * sizes)
    # Nothing lies between once and twice the factor.
    n_below_double = np.add.reduceat(cells.data < np.repeat(2 * lowest - 1, sizes), starts, dtype=np.int64)
    whole = (lowest >= _SMALLEST_WHOLE_SCALE) & (mostly_tied | (many_ties & (n_below_double == n_ties)))
    # One factor for all cells normalises nothing, unless it brings them all to a total such as a million.
    if len(np.unique(lowest[whole])) == 1:
        whole &= _is_usual_target(totals)
    return (fractional | whole).sum() > max(_SCALED_CELLS * (sizes > 1).sum(), 1)


def _skips_values(cells: sparse.csr_matrix) -> bool:
    """Whether cells lack a small number just below a common one, as when 1, 2, 3 became 1, 3, 4.

    Paired reads skip odd numbers, so the common one must be odd.
    """
    # Scaling takes the ones from the smallest cells. A factor on some genes leaves every cell its ones.
    lacks_ones = np.minimum.reduceat(cells.data, cells.indptr[:-1]) > 1
    if not lacks_ones.any():
        return False
    n_cells, sizes, width = cells.shape[0], np.diff(cells.indptr), _LARGEST_SKIPPED_VALUE + 3
    places = np.repeat(np.arange(n_cells) * width, sizes) + np.minimum(cells.data, width - 1).astype(np.int64)
    times = np.bincount(places, minlength=n_cells * width).reshape(n_cells, width)
    odd = np.arange(3, width - 1, 2)
    at_the_start = times[:, :_SMALLEST_WHOLE_SCALE].sum(1, keepdims=True)
    # Where numbers get commoner as they rise, the lowest are missing by chance.
    is_common = (times[:, odd] >= _TIES_OF_A_WHOLE_SCALE) & (times[:, odd] <= at_the_start)
    skips = is_common & (np.minimum(times[:, odd - 1], times[:, odd - 2]) == 0)
    return skips.any(1).sum() > max(_SCALED_CELLS * n_cells, 1) and skips[lacks_ones].any()


def _has_one_total(cells: sparse.csr_matrix) -> bool:
    """Whether the cells' totals differ, but by no more than rounding explains.

    Downsampled counts have one total as well. They keep their ones, and dropping genes only lowers their totals.
    """
    starts, sizes = cells.indptr[:-1], np.diff(cells.indptr)
    totals = np.add.reduceat(cells.data, starts, dtype=float)
    usual = np.median(totals)
    near = np.abs(totals - usual) <= np.minimum(sizes, np.floor(_SPREAD_OF_ROUNDED_TOTALS * np.sqrt(usual)))
    if near.sum() < max(2 / 3 * len(totals), _CELLS_FOR_A_COMMON_TOTAL):
        return False
    target = 10 ** np.log10(usual).round()
    if _is_usual_target(usual) and (totals > target).any() and (totals < target).any():
        return True
    lacks_ones = np.minimum.reduceat(cells.data, starts) > 1
    return min(lacks_ones.mean(), (totals[near] != usual).mean()) > _SCALED_CELLS


def _is_usual_target(totals: NDArray) -> NDArray[np.bool_]:
    """Whether each total is about 10,000, a million or the like."""
    powers = np.log10(totals)
    return _is_whole(powers) & (powers.round() >= 4)


def _is_log2(values: NDArray[np.float32]) -> bool:
    """Whether these are log2(1 + count), which leaves the common counts 1 and 3 whole."""
    powers = np.exp2(values[(np.abs(values - values.round()) > 0.05) & (values < 10)].astype(float))
    return len(powers) >= _ENOUGH_VALUES and _is_whole(powers).mean() > _MOSTLY


def _is_rounded_log(cells: sparse.csr_matrix) -> bool:
    """Whether all values are small, and the highest genes or each cell's values are steadier than counts."""
    (n_cells, n_genes), starts = cells.shape, cells.indptr[:-1]
    if n_cells < _CELLS_FOR_A_VARIANCE or cells.data.max() > _LARGEST_LOGARITHM:
        return False
    mean, square = (np.bincount(cells.indices, cells.data**power, n_genes) / n_cells for power in (1, 2))
    variance = square - mean**2
    totals, squares = (np.add.reduceat(cells.data**power, starts, dtype=float) for power in (1, 2))
    if _are_copies(cells) or mean.var() < _UNLIKE_GENES * variance.mean() / n_cells:
        return False
    high = mean >= max(_TELLING_MEAN, mean.max() / 2)
    if (high & (variance < _VARIANCE_OF_LOGARITHMS * mean)).sum() >= max(_TELLING_GENES, high.sum() / 3):
        return True
    # In shallow data no gene is high, but the values that aren't zero are.
    sizes = np.diff(cells.indptr)
    level, spread = totals.sum() / sizes.sum(), (squares - totals**2 / sizes).sum()
    return (
        level > _LARGEST_CHROMATIN_COUNT
        and 0 < spread < _VARIANCE_OF_LOGARITHMS * level * (sizes - 1).sum()
        and np.gcd.reduce(cells.data.astype(int)) == 1
    )


def _lacks_high_values(cells: sparse.csr_matrix) -> bool:
    """Whether genes' small values stop sooner than counting allows, in whichever cells have the gene.

    For any mixture of Poissons, the first and third factorial moments multiply to at least the second's square.
    """
    if not _LARGEST_CHROMATIN_COUNT < cells.data.max() <= _LARGEST_LOGARITHM:
        return False
    values = cells.data.astype(float)
    if (values[values >= _SMALLEST_WHOLE_SCALE] % 2 == 0).mean() > 2 / 3:  # paired reads are no such mixture
        return False
    first, second, third = (np.bincount(cells.indices, part) for part in _falling_powers(values))
    telling = (second >= _TELLING_MEAN * first) & (np.bincount(cells.indices) >= _CELLS_WITH_A_GENE)
    if telling.sum() > np.count_nonzero(first) / 2:  # most real genes are rare, unlike a made-up table's
        return False
    first, second, third = first[telling], second[telling], third[telling]
    # Cells of one depth are steadier than Poissons.
    of_totals = [part.sum() for part in _falling_powers(np.add.reduceat(values, cells.indptr[:-1]))]
    least, rate = min(of_totals[0] * of_totals[2] / of_totals[1] ** 2, 1), second / first
    deviations = (least - first * third / second**2) / np.sqrt((2 + 6 / rate) / (rate * first))
    return bool(
        (deviations > _TELLING_DEVIATIONS).sum() >= max(len(deviations) / 3, 1)
        and deviations.sum() > _JOINT_DEVIATIONS * len(deviations) ** 0.5
        and not _are_copies(cells)
    )


def _are_copies(cells: sparse.csr_matrix) -> bool:
    digests = np.add.reduceat(cells.data * (cells.indices + 1.0), cells.indptr[:-1])
    return len(np.unique(digests)) < _DISTINCT_CELLS


def _falling_powers(values: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    return values, values * (values - 1), values * (values - 1) * (values - 2)


def _is_whole(values: NDArray) -> NDArray[np.bool_]:
    return np.abs(values - values.round()) < 1e-3

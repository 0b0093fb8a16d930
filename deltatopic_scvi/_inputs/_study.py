"""A study's samples, conditions and covariates, and whether they can answer its question."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from .._checks import require_column, some
from .._pooling import members

_ROUNDING = 1e-8  # of columns that are scaled to about 1
_MAX_LEVELS = 100
_MAX_VALUES = 30  # of a number within one sample; more are no doses or time points


class DesignError(ValueError):
    """The samples can't tell the conditions' effect from chance, or from something else."""


class Design(NamedTuple):
    """A linear model of some replicates, with one intercept for each block."""

    rows: np.ndarray
    """Which replicates take part."""
    contrasts: list[str]
    matrix: np.ndarray
    """Rows x terms, of full rank: the contrasts, then the covariates."""
    blocks: sparse.csr_matrix
    """Rows x blocks. A block is a donor in a paired study, and otherwise there is one."""

    @property
    def df(self) -> int:
        """The residual degrees of freedom."""
        return len(self.rows) - self.blocks.shape[1] - self.matrix.shape[1]


def within_blocks(values: np.ndarray, blocks: sparse.csr_matrix, weights: np.ndarray) -> np.ndarray:
    """Rows x columns, less each block's weighted mean. Regressing these equals fitting an intercept per block."""
    return values - blocks @ (blocks.T @ (values * weights[:, None]) / (blocks.T @ weights)[:, None])


def _is_number(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf"


def _column(obs: pd.DataFrame, key: str, *, as_labels: bool = False) -> pd.Series:
    """Floats or a categorical, indexed by position."""
    column = require_column(obs, key, "obs").reset_index(drop=True)
    if not as_labels and column.dtype.kind == "m":
        column = column / pd.Timedelta(days=1)
    if as_labels or not _is_number(column):
        return column.astype("category")
    return column.astype(float).replace([np.inf, -np.inf], np.nan)


class Study:
    """The replicates of a study: each is the cells of one sample in one condition."""

    def __init__(
        self,
        obs: pd.DataFrame,
        condition_key: str,
        sample_key: str,
        covariates: str | Sequence[str] | None = (),
        reference: Any = None,
    ) -> None:
        self.condition_key, self.sample_key = condition_key, sample_key
        condition = _column(obs, condition_key, as_labels=reference is not None)
        sample = _column(obs, sample_key, as_labels=True)
        others = {
            key: _column(obs, key)
            for key in (
                [covariates] if isinstance(covariates, str) else () if covariates is None else covariates
            )
        }
        complete = np.all([column.notna() for column in (condition, sample, *others.values())], axis=0)
        if not complete.any():
            raise ValueError(f"No cell has a value in all of {some([condition_key, sample_key, *others])}.")
        pairs = sample.cat.codes.to_numpy(np.int64) * len(obs) + pd.factorize(condition, sort=True)[0]
        _, first, codes = np.unique(pairs[complete], return_index=True, return_inverse=True)
        first = np.flatnonzero(complete)[first]
        self.replicate = np.full(len(obs), -1)
        """Each cell's replicate, or -1 if it lacks a value."""
        self.replicate[complete] = codes
        self.sample, self.condition = (column[first].reset_index(drop=True) for column in (sample, condition))
        self.covariates = {
            key: self._per_replicate(key, column[complete], codes) for key, column in others.items()
        }
        self.is_numeric = _is_number(condition)
        per_sample = len(first) / self.sample.nunique()
        if (
            self.is_numeric
            and per_sample > 1
            and (per_sample > _MAX_VALUES or np.median(np.bincount(codes)) == 1 < len(codes) / len(first))
        ):
            raise DesignError(
                f"{condition_key!r} differs from cell to cell, so cells would be the replicates. Use a value that "
                "whole samples have, or cut this one into a few levels with `pandas.cut`."
            )
        if not self.is_numeric:
            self.condition = self._reference_first(self.condition.cat.remove_unused_categories(), reference)

    def _per_replicate(self, key: str, column: pd.Series, codes: np.ndarray) -> pd.Series:
        by_replicate = column.groupby(codes)
        if _is_number(column):
            return by_replicate.mean()
        if (mixed := by_replicate.nunique() > 1).any():
            raise DesignError(
                f"The covariate {key!r} varies within sample {some(self.sample[mixed], 1)}, but a covariate must "
                "describe whole samples. For cell types use `groupby`; for pooled donors, make them the `sample_key`."
            )
        return by_replicate.first()

    def _reference_first(self, condition: pd.Series, reference: Any) -> pd.Series:
        levels = list(condition.cat.categories)
        if len(levels) > _MAX_LEVELS:
            raise DesignError(
                f"{self.condition_key!r} has {len(levels)} levels. If it is a number, store it as one."
            )
        if reference is None:
            return condition
        found = [level for level in levels if level == reference or str(level) == str(reference)]
        if not found:
            raise ValueError(
                f"`reference` must be a level of {self.condition_key!r} ({some(levels, 20)}), not {reference!r}."
            )
        return condition.cat.reorder_categories([found[0], *(level for level in levels if level != found[0])])

    @property
    def contrasts(self) -> list[str]:
        """Each level against the reference, or the name of a number."""
        if self.is_numeric:
            return [self.condition_key]
        reference, *levels = self.condition.cat.categories
        return [f"{level} vs {reference}" for level in levels]

    def pair_key(self) -> str | None:
        """The labels with the most levels, which pair the samples if any do."""
        factors = self._factors()
        return max(factors, key=lambda key: factors[key].nunique(), default=None)

    def _factors(self) -> dict[str, pd.Series]:
        factors = {key: column for key, column in self.covariates.items() if not _is_number(column)}
        return factors | ({self.sample_key: self.sample} if self.sample.duplicated().any() else {})

    def require_answerable(self) -> None:
        """Raise unless every contrast has replicates and can be told from the covariates."""
        if self.condition.nunique() < 2:
            raise DesignError(
                f"{self.condition_key!r} is {some(self.condition, 1)} throughout: there is nothing to compare."
            )
        if not self.is_numeric and len(lone := self.condition[~self.condition.duplicated(keep=False)]):
            raise DesignError(
                f"There are no replicates: {some(lone)} of {self.condition_key!r} has one sample in "
                f"{self.sample_key!r}. Cells of one sample can't show how samples vary. Name the column with the "
                "donors as `sample_key`, or leave that level out."
            )
        self.design(np.arange(len(self.sample)))

    def design(self, rows: np.ndarray) -> Design:
        """The model of these replicates, without those that can say nothing. It raises if none is left."""
        # The factor with most levels is absorbed, so that a hundred donors cost no hundred columns.
        factors, largest = self._factors(), self.pair_key()
        block = np.zeros(len(self.sample), int) if largest is None else pd.factorize(factors[largest])[0]
        rows = self._replicated(rows, block, largest)
        names, codes = np.unique(block[rows], return_inverse=True)
        blocks = members(codes, len(names))

        if self.is_numeric:
            contrasts, terms = self.contrasts, self.condition.to_numpy()[rows, None]
        else:
            levels = self.condition.cat.codes.to_numpy()[rows]
            present = np.unique(levels)[1:]
            contrasts, terms = (
                [self.contrasts[level - 1] for level in present],
                1.0 * (levels[:, None] == present),
            )
        nuisance = {
            key: pd.get_dummies(column[rows].to_frame()).to_numpy(float)
            for key, column in (self.covariates | factors).items()
            if key != largest
        }
        basis = _basis([np.zeros((len(rows), 0)), *nuisance.values()], blocks)
        if _basis([basis, terms], blocks).shape[1] < basis.shape[1] + terms.shape[1]:
            raise self._confounded(
                [largest]
                if _basis([terms], blocks).shape[1] < terms.shape[1]
                else self._culprits(nuisance, terms, blocks)
            )
        design = Design(rows, contrasts, np.hstack([terms, basis]), blocks)
        if design.df < 1:
            raise DesignError(
                f"There are no replicates: {len(rows)} samples are used up by {len(rows) - design.df} terms for the "
                "condition and the covariates, and none is left to show how samples vary."
            )
        return design

    def _replicated(self, rows: np.ndarray, block: np.ndarray, block_key: str | None) -> np.ndarray:
        """Without the replicates that are alone in their block, or in their level."""
        level = np.zeros(len(block), int) if self.is_numeric else self.condition.cat.codes.to_numpy()
        while len(rows):
            kept = (np.bincount(block[rows])[block[rows]] > 1) & (np.bincount(level[rows])[level[rows]] > 1)
            if kept.all():
                break
            rows = rows[kept]
        if block_key is not None and len(np.unique(block)) == len(block):
            raise self._confounded([block_key])
        if self.sample[rows].nunique() < 2 or level[rows].min() > 0 or self.condition[rows].nunique() < 2:
            paired = "" if block_key is None else f", within the levels of {block_key!r}"
            raise DesignError(
                f"There are no replicates: fewer than two samples of {self.sample_key!r} compare the values of "
                f"{self.condition_key!r}{paired}."
            )
        return rows

    def _culprits(
        self, nuisance: dict[str, np.ndarray], terms: np.ndarray, blocks: sparse.csr_matrix
    ) -> list[str]:
        def hides(columns: np.ndarray) -> bool:
            return (
                _basis([columns, terms], blocks).shape[1]
                < _basis([columns], blocks).shape[1] + terms.shape[1]
            )

        return [key for key, columns in nuisance.items() if hides(columns)] or list(self.covariates)

    def _confounded(self, keys: Sequence[str | None]) -> DesignError:
        return DesignError(
            f"{self.condition_key!r} is confounded with {some(keys)}: knowing that tells a sample's condition, so "
            "their effects can't be told apart. Without that covariate, the test is of both together."
        )


def _basis(parts: Sequence[np.ndarray], blocks: sparse.csr_matrix) -> np.ndarray:
    """Orthonormal columns for what the parts span beyond the blocks."""
    columns = np.hstack(parts)
    if not columns.shape[1]:
        return columns
    scaled = columns / np.maximum(np.abs(columns).max(axis=0), np.finfo(float).tiny)
    left, sizes, _ = np.linalg.svd(within_blocks(scaled, blocks, np.ones(len(scaled))), full_matrices=False)
    return left[:, sizes > _ROUNDING]

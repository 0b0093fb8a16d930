"""Read one bulk cohort: its outcomes, its covariates and each sample's topic scores."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, stats

from .._checks import require_column, some
from .._genes import match_genes

_EVENT_WORDS = ["1", "true", "yes", "event", "dead", "death", "died", "deceased", "1:deceased"]
_CENSORED_WORDS = ["0", "false", "no", "censored", "alive", "living", "0:living"]
_MISSING_WORDS = ["", "na", "n/a", "nan", "--", "'--", "unknown", "not reported", "not available"]
_MISSING_WORDS += ["none", "null", "-", ".", "?", "missing", "not applicable", "not evaluated", "discrepancy"]
_FEWEST_LOST = 3  # fewer missing times can't show a pattern
_PATTERN_PVALUE = 0.01
_MAX_GAP = 0.2  # between the shares of events and of censored samples that lack a time
_MAX_LOG_EXPRESSION = 40  # 2^40 is beyond any count or intensity


def _words(values: pd.Series) -> pd.Series:
    """Values as lower-case text, with 1.0 as "1" and the usual marks of a gap as missing."""
    words = values.astype("string").str.strip().str.lower().str.replace(r"^(\d+)\.0$", r"\1", regex=True)
    # TCGA puts every kind of gap in square brackets, as in [Not Available] and [Discrepancy].
    return words.mask(words.isin(_MISSING_WORDS) | words.str.fullmatch(r"\[.*\]").fillna(False))


def _column(obs: pd.DataFrame, key: str) -> pd.Series:
    return require_column(obs, key, "obs", ValueError).reset_index(drop=True)


def _numbers(words: pd.Series) -> np.ndarray:
    return pd.to_numeric(words.astype(object), errors="coerce").to_numpy(dtype=float, na_value=np.nan)


def read_times(obs: pd.DataFrame, key: str) -> np.ndarray:
    """Follow-up times, NaN where missing."""
    column = _column(obs, key)
    if pd.api.types.is_timedelta64_dtype(column):
        column = column / pd.Timedelta(days=1)
    words = _words(column)
    time = _numbers(words)
    if (bad := words.notna().to_numpy() & ~(np.isfinite(time) & (time >= 0))).any():
        raise ValueError(f"{key!r} must hold follow-up times of zero or more, but has {some(column[bad])}.")
    return time


def read_events(obs: pd.DataFrame, key: str, event_value: Any, censored_value: Any) -> np.ndarray:
    """1 for an event, 0 for a censored sample, NaN where missing."""
    column = _column(obs, key)
    words = _words(column)
    if event_value is not None:
        happened = words.isin(_words(pd.Series(np.atleast_1d(event_value))).dropna())
        others = set(words[~happened].dropna())
        if censored_value is not None:
            others = set(_words(pd.Series(np.atleast_1d(censored_value))).dropna())
            if both := others & set(words[happened]):
                raise ValueError(f"{some(both)} is in both `event_value` and `censored_value`.")
        elif len(others) > 1 and others - {*_EVENT_WORDS, *_CENSORED_WORDS}:
            raise ValueError(
                f"Besides the event, {key!r} has the codes {some(sorted(others), 10)}. Say which of them mean "
                "that it had not happened with `censored_value=`; the rest then count as missing."
            )
        words = words.where(happened | words.isin(others))
    elif censored_value is not None:
        raise ValueError("`censored_value` needs `event_value` too.")
    else:
        codes = set(words.dropna())
        # Under a name like "censored" or "alive", 1 and "yes" may well mean that nothing happened.
        inverted = any(part in key.lower() for part in ("cens", "alive", "living"))
        if codes - {*_EVENT_WORDS, *_CENSORED_WORDS} or (
            inverted and codes & {*_EVENT_WORDS[:3], *_CENSORED_WORDS[:3]}
        ):
            raise ValueError(
                f"The codes in {key!r} ({some(column.dropna().unique())}) could be read two ways. "
                "Say which means that the event happened with `event_value=`."
            )
        happened = words.isin(_EVENT_WORDS)
    return np.where(words.isna(), np.nan, happened.to_numpy(dtype=float))


def require_times_for_both_outcomes(time: np.ndarray, event: np.ndarray, key: str) -> None:
    """Dropping the samples without a time is sound only if that has nothing to do with their outcome."""
    lacks = [np.isnan(time[event == outcome]) for outcome in (1, 0)]
    if not all(map(len, lacks)):
        return
    lost, sizes = np.array([part.sum() for part in lacks]), np.array([len(part) for part in lacks])
    shares = lost / sizes
    wiped_out = shares.max() == 1 and shares.min() < 0.5 and lost.max() >= _FEWEST_LOST
    if wiped_out or (
        np.ptp(shares) > _MAX_GAP and stats.fisher_exact([lost, sizes - lost])[1] < _PATTERN_PVALUE
    ):
        raise ValueError(
            f"{key!r} is missing for {lost[1]} of {sizes[1]} censored samples and {lost[0]} of {sizes[0]} with "
            "the event, and dropping them would bias the hazard ratio. Give every sample its time to the event "
            "or to the last follow-up, as in `obs['days_to_death'].fillna(obs['days_to_last_follow_up'])`."
        )


def read_covariates(obs: pd.DataFrame, keys: Sequence[str]) -> pd.DataFrame:
    """Numbers stay numbers, unless the column is a categorical; anything else is a label."""
    table = pd.DataFrame(index=pd.RangeIndex(len(obs)))
    for key in keys:
        column = _column(obs, key)
        words = _words(column)
        numbers = _numbers(words)
        coded = isinstance(column.dtype, pd.CategoricalDtype) and column.cat.categories.dtype.kind in "iuf"
        text = words.notna().to_numpy() & ~np.isfinite(numbers)
        if text.any() and len(np.unique(numbers[np.isfinite(numbers)])) > 10:
            raise ValueError(f"{key!r} mixes numbers with {some(column[text].unique())}. Replace those.")
        table[key] = words if coded or text.any() else numbers
    return table


def covariate_design(covariates: pd.DataFrame) -> np.ndarray:
    """Standardised columns, with one for each label but the first."""
    if covariates.columns.empty:
        return np.empty((len(covariates), 0))
    design = pd.get_dummies(covariates, drop_first=True).to_numpy(dtype=float)
    design = design[:, np.ptp(design, axis=0) > 0]
    return (design - design.mean(axis=0)) / design.std(axis=0, ddof=1)


def read_expression(
    cohort: AnnData, genes: pd.Index, *, layer: str | None, assume_log: bool, name: str
) -> pd.DataFrame:
    """Samples x those of `genes` that the cohort measured, with repeated probes averaged."""
    matrix = cohort.X if layer is None else cohort.layers.get(layer)
    if matrix is None:
        raise ValueError(f"It has no {'`X`' if layer is None else f'layer {layer!r}'}.")
    matrix = matrix[:] if cohort.isbacked else matrix
    matrix = np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix)
    if np.isinf(matrix).any():
        raise ValueError("Its expression has infinite values. Take log(x + 1) rather than log(x).")
    positive = matrix[matrix > 0]
    if not assume_log and positive.size:
        # Rescaled linear data gives itself away by a few values far above the rest.
        long_tail = not (matrix < 0).any() and positive.max() > 10 * np.quantile(positive, 0.9)
        if positive.max() > _MAX_LOG_EXPRESSION or long_tail:
            raise ValueError(
                f"Its expression looks linear, not log (median {np.median(positive):.3g}, maximum "
                f"{positive.max():.3g}). Apply `scanpy.pp.log1p`, after normalising if these are raw counts. "
                "If it is on a log scale already, pass `assume_log=True`."
            )
    probe_gene, names = cohort.var_names.factorize()
    positions = match_genes(genes, names, f"cohort {name!r}")[probe_gene]
    found = positions >= 0
    probes = pd.DataFrame(matrix[:, found].T.astype(float), index=genes[positions[found]])
    return probes.groupby(level=0).mean().dropna(how="all").T


def topic_scores(expression: pd.DataFrame, loadings: pd.DataFrame, name: str) -> np.ndarray:
    """Samples x topics, standardised; NaN for a topic whose score doesn't vary."""
    if n_missing := int(expression.isna().to_numpy().sum()):
        warnings.warn(
            f"Cohort {name!r}: {n_missing} missing expression values count as their gene's mean.",
            stacklevel=4,
        )
    weights = loadings.loc[expression.columns].to_numpy()
    scores = (expression - expression.mean()).fillna(0).to_numpy() @ weights
    spread = scores.std(axis=0, ddof=1)
    rounding = 1e-10 * expression.abs().mean().fillna(0).to_numpy() @ np.abs(weights)
    return scores / np.where(spread > rounding, spread, np.nan)

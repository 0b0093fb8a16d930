"""Test topics against survival in bulk cohorts, and pool the cohorts."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats
from statsmodels.duration.survfunc import survdiff

from .._checks import some
from .._inputs import Loadings, as_loadings, topics_with_genes
from . import _cohort
from ._cox import CoxModel

_MIN_TOPIC_OVERLAP = 0.05  # below this, standardising would blow a topic's leftovers up into a score
_NAMES_AGREE = 0.1  # names of different kinds never share this much of the shorter list


@dataclass(frozen=True, repr=False)
class SurvivalResult:
    """What :func:`survival` found. Hazard ratios are per standard deviation of a topic's score.

    Attributes
    ----------
    cohorts
        One row per cohort and topic. The samples: `n`, `events`, `n_dropped`. The Cox model: `log_hr`, `se`, `z`,
        `pvalue`, `hazard_ratio`. The log-rank test: `logrank_chisq`, `logrank_pvalue`. The shared genes: `n_genes`,
        and `overlap`, their share of the topic's absolute weight.
    meta
        One row per topic: `n_cohorts`; the fixed effect's `log_hr`, `se`, `z`, `pvalue`, `hazard_ratio` and `qvalue`
        (FDR over topics); the same with `dl_` for DerSimonian-Laird random effects; and `q_statistic`,
        `heterogeneity_pvalue`, `i2` and `dl_tau2`.
    outcomes
        `time` and `event` of the samples used, indexed by cohort and sample.
    scores
        The same samples x topics, standardised within each cohort.
    """

    cohorts: pd.DataFrame
    meta: pd.DataFrame
    outcomes: pd.DataFrame
    scores: pd.DataFrame

    def log_rank(self, topic: str, cohort: str | None = None) -> float:
        """Test the samples with a positive score against the rest.

        Parameters
        ----------
        topic
            The topic whose score splits the samples.
        cohort
            One cohort. By default the test is over all, stratified by cohort.

        Returns
        -------
        The log-rank p-value, or NaN where the two groups can't be compared.
        """
        score, cohorts = self.scores[topic].to_numpy(), self.scores.index.get_level_values("cohort")
        rows = ~np.isnan(score) & (cohort is None or cohorts == cohort)
        return stats.chi2.sf(
            _log_rank(self.outcomes[rows], score[rows] > 0, pd.factorize(cohorts[rows])[0]), 1
        )

    def __repr__(self) -> str:
        best = self.meta.sort_values("pvalue")[["topic", "hazard_ratio", "pvalue", "qvalue", "dl_qvalue"]]
        dropped = self.cohorts.groupby("cohort")["n_dropped"].first()
        return (
            f"SurvivalResult of {len(self.meta)} topics, {len(dropped)} cohorts and {len(self.outcomes)} "
            f"samples ({dropped.sum()} dropped). The top of `.meta`:\n{best.head().to_string(index=False)}"
        )


def survival(
    loadings: Loadings,
    cohorts: Mapping[str, AnnData] | AnnData,
    *,
    time_key: str = "time",
    event_key: str = "event",
    event_value: Any = None,
    censored_value: Any = None,
    covariates: str | Sequence[str] = (),
    ridge: float = 0.0,
    component: str | None = None,
    layer: str | None = None,
    assume_log: bool = False,
    min_overlap: float = 0.1,
) -> SurvivalResult:
    """Test whether each topic's genes predict survival in bulk cohorts.

    A sample's score is its log expression weighted by the topic's loadings, standardised within the
    cohort. Each cohort gets a Cox model (Efron's ties) and a log-rank test of positive against negative
    scores, and the Cox estimates are pooled by inverse variance.

    Parameters
    ----------
    loadings
        Genes x topics, or an annotated AnnData.
    cohorts
        Samples x genes AnnData of log expression, by name, or a single one.
    time_key, event_key
        The columns of `obs` with the follow-up time and whether it ended in the event. Samples that lack
        either are dropped and counted, but times that are missing for one outcome mostly are refused.
    event_value
        The code, or a list of codes, that marks an event. Not needed for 0/1, booleans or dead/alive.
    censored_value
        The code or codes of a censored sample, needed only if there are several besides the event's. Any other
        code then counts as missing.
    covariates
        Columns of `obs` that the Cox model adjusts for. Samples that lack one are dropped and counted.
    ridge
        Subtracts `ridge / 2` times the sum of squared standardised coefficients from the log-likelihood.
    component
        Which loadings of an AnnData to use, such as `"delta"`.
    layer
        The cohorts' layer of log expression, if not `X`.
    assume_log
        Skip the check that refuses expression on a linear scale.
    min_overlap
        The least share of the loadings' absolute weight that each cohort's genes must cover.

    Returns
    -------
    The tables by cohort and pooled. An empty topic isn't tested, and has NaN in them. So has a topic in a cohort where
    it is constant, has under 5% of its weight, or separates the outcomes completely.

    Notes
    -----
    - Genes are matched as in :func:`gsea`. Repeated probes are averaged, and a missing value is the gene's mean.
    - Expression counts as linear if a value passes 40 or, in non-negative data, ten times the 90th percentile of
      the positive values.
    - A status such as `[Discrepancy]` or `unknown` is missing. A column named like `censored` needs `event_value`.
    - Numeric covariates are linear terms, and others get one term per level. The log-rank test ignores them.
    - A Kaplan-Meier plot of all cohorts together needs one unit of time, and is refused where mean follow-up differs
      over sixfold.

    Examples
    --------
    >>> result = dt.tl.survival(model.get_loadings(), {"TCGA": tcga, "ICGC": icgc}, covariates=["age"])
    >>> result.meta.sort_values("pvalue")
    """
    weights = as_loadings(loadings, component)
    if isinstance(cohorts, AnnData):
        cohorts = {"cohort": cohorts}
    if not (
        isinstance(cohorts, Mapping) and cohorts and all(isinstance(c, AnnData) for c in cohorts.values())
    ):
        raise TypeError("`cohorts` must map names to samples x genes AnnData, with the outcomes in `obs`.")
    if not 0 <= ridge < np.inf:
        raise ValueError(f"`ridge` must be zero or more, not {ridge}.")
    live = topics_with_genes(weights)
    if live.empty:
        raise ValueError("Every loading is zero, so there is nothing to score.")
    weights = weights * weights.columns.isin(live)
    covariates = [covariates] if isinstance(covariates, str) else covariates

    tests, outcomes, scores = [], {}, {}
    for name, cohort in cohorts.items():
        try:
            time = _cohort.read_times(cohort.obs, time_key)
            event = _cohort.read_events(cohort.obs, event_key, event_value, censored_value)
            _cohort.require_times_for_both_outcomes(time, event, time_key)
            adjust = _cohort.read_covariates(cohort.obs, covariates)
            expression = _cohort.read_expression(
                cohort, weights.index, layer=layer, assume_log=assume_log, name=name
            )
            overlap = _overlap(weights, expression.columns, cohort.var_names, min_overlap)
            used = ~np.isnan(time + event) & adjust.notna().to_numpy().all(axis=1)
            used &= expression.notna().to_numpy().any(axis=1)
            design = _checked_design(adjust[used], event[used])
        except ValueError as error:
            raise ValueError(f"Cohort {name!r}: {error}") from None
        samples = cohort.obs_names[used]
        outcomes[name] = pd.DataFrame({"time": time[used], "event": event[used] == 1}, index=samples)
        scores[name] = pd.DataFrame(
            _cohort.topic_scores(expression[used], weights, name), index=samples, columns=weights.columns
        )
        scores[name].loc[:, ~(overlap >= min(min_overlap, _MIN_TOPIC_OVERLAP))] = np.nan
        test = _test_topics(outcomes[name], scores[name], design, ridge)
        test.insert(0, "cohort", name)
        tests.append(test.assign(n_dropped=(~used).sum(), n_genes=expression.shape[1], overlap=overlap))

    table = pd.concat(tests, ignore_index=True)
    if len(failed := table[table["log_hr"].isna() & table["topic"].isin(live)]):
        warnings.warn(
            f"No estimate for {some(f'{row.topic} in {row.cohort}' for row in failed.itertuples())}: the "
            "topic's genes are absent or constant there, or its score separates the outcomes completely.",
            stacklevel=2,
        )
    if len(thin := table.loc[table["overlap"] < 0.5, "cohort"].unique()):
        warnings.warn(
            f"The genes of {some(thin)} cover under half of some topics' weight: see `.cohorts['overlap']`.",
            stacklevel=2,
        )
    levels = ["cohort", "sample"]
    return SurvivalResult(
        table,
        _pool(table, weights.columns),
        pd.concat(outcomes, names=levels),
        pd.concat(scores, names=levels),
    )


def _overlap(weights: pd.DataFrame, shared: pd.Index, theirs: pd.Index, least: float) -> np.ndarray:
    """The share of each topic's absolute weight that lies on the shared genes."""
    covered, total = weights.loc[shared].abs().sum(), weights.abs().sum()
    if (share := covered.sum() / total.sum()) < least or shared.empty:
        if len(shared) >= _NAMES_AGREE * min(len(weights), len(theirs)) and len(shared):
            cause = (
                f"The names match, but it measured only {len(theirs)} genes. Use a cohort with more, or lower "
                "`min_overlap` to score the topics by these few."
            )
        else:
            cause = (
                f"Few of its {len(theirs)} `var_names` ({some(theirs, 3)}) are in the loadings' index "
                f"({some(weights.index, 3)}). Both must use the same kind of name."
            )
        raise ValueError(
            f"It shares {len(shared)} of {len(weights)} genes with the loadings, an overlap of {share:.0%} "
            f"by weight where `min_overlap` is {least:.0%}. {cause}"
        )
    return (covered / total).to_numpy()


def _checked_design(covariates: pd.DataFrame, event: np.ndarray) -> np.ndarray:
    if not event.any() or len(event) < 2:
        raise ValueError(
            f"It has {'too few samples' if event.any() else 'no events'}: {len(event)} samples have complete "
            "data. Check `event_key`, `event_value` and `covariates`, or leave the cohort out."
        )
    design = _cohort.covariate_design(covariates)
    if design.shape[1] >= event.sum():
        raise ValueError(
            f"Its covariates make {design.shape[1]} terms for {event.sum():.0f} events. Use fewer."
        )
    return design


def _log_rank(outcomes: pd.DataFrame, positive: np.ndarray, strata: np.ndarray | None = None) -> float:
    """The log-rank chi-squared between two groups, or NaN where they can't be compared."""
    if positive.all() or not positive.any():
        return np.nan
    try:
        return survdiff(
            outcomes["time"].to_numpy(), outcomes["event"].to_numpy(int), positive, strata=strata
        )[0]
    except np.linalg.LinAlgError:  # no event while both groups were at risk
        return np.nan


def _test_topics(
    outcomes: pd.DataFrame, scores: pd.DataFrame, design: np.ndarray, ridge: float
) -> pd.DataFrame:
    cox = CoxModel(outcomes["time"].to_numpy(), outcomes["event"].to_numpy())
    results = np.full((scores.shape[1], 3), np.nan)
    for topic, score in enumerate(scores.to_numpy().T):
        if not np.isnan(score).any():
            results[topic] = *cox.fit(np.column_stack([score, design]), ridge), _log_rank(outcomes, score > 0)
    log_hr, se, chisq = results.T
    counts = {"topic": scores.columns, "n": len(outcomes), "events": outcomes["event"].sum()}
    return pd.DataFrame(counts | _wald(log_hr, se)).assign(
        logrank_chisq=chisq, logrank_pvalue=stats.chi2.sf(chisq, 1)
    )


def _wald(log_hr: np.ndarray, se: np.ndarray) -> dict[str, np.ndarray]:
    return {
        "log_hr": log_hr,
        "se": se,
        "z": log_hr / se,
        "pvalue": 2 * stats.norm.sf(np.abs(log_hr / se)),
        "hazard_ratio": np.exp(log_hr),
    }


def _fdr(pvalues: np.ndarray) -> np.ndarray:
    qvalues, tested = np.full(len(pvalues), np.nan), ~np.isnan(pvalues)
    qvalues[tested] = stats.false_discovery_control(pvalues[tested])
    return qvalues


def _pool(tests: pd.DataFrame, topics: pd.Index) -> pd.DataFrame:
    """Fixed and DerSimonian-Laird effects. statsmodels' `combine_effects` lets tau² go negative."""
    effect = np.nan_to_num(tests["log_hr"].to_numpy().reshape(-1, len(topics)))
    variance = np.nan_to_num(tests["se"].to_numpy().reshape(-1, len(topics)) ** 2, nan=np.inf)
    n_cohorts = np.isfinite(variance).sum(axis=0)

    def pooled(weight: np.ndarray) -> dict[str, np.ndarray]:
        total = np.where(n_cohorts > 0, weight.sum(axis=0), np.nan)
        wald = _wald((weight * effect).sum(axis=0) / total, total**-0.5)
        return wald | {"qvalue": _fdr(wald["pvalue"])}

    weight = 1 / variance
    fixed = pooled(weight)
    q_statistic = (weight * (effect - fixed["log_hr"]) ** 2).sum(axis=0)
    freedom = np.where(n_cohorts > 1, n_cohorts - 1, np.nan)
    excess = np.maximum(q_statistic - freedom, 0)
    total = fixed["se"] ** -2
    tau2 = np.where(n_cohorts == 1, 0, excess / (total - (weight**2).sum(axis=0) / total))
    return pd.DataFrame(
        {"topic": topics, "n_cohorts": n_cohorts}
        | fixed
        | {"q_statistic": q_statistic, "heterogeneity_pvalue": stats.chi2.sf(q_statistic, freedom)}
        | {"i2": excess / (excess + freedom), "dl_tau2": tau2}
        | {f"dl_{key}": value for key, value in pooled(1 / (variance + tau2)).items()}
    )

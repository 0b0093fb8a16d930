"""Which topics differ between conditions, with samples as the replicates."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import stats

from .._checks import require_annotated
from .._inputs import DesignError, Labels, Study, as_proportions, counted_groups, has_counts
from .._pooling import members
from ._usage_model import fit_usage

_ALL_CELLS = "all"
_LEAST_SHARE, _MIN_CELLS = 0.02, 5  # a topic that never reaches this in a group is only leakage there


def differential_usage(
    adata: AnnData,
    condition_key: str,
    *,
    sample_key: str,
    covariates: str | Sequence[str] = (),
    groupby: Labels | None = None,
    reference: Any = None,
) -> pd.DataFrame:
    """Test which topics differ between conditions, with samples as the replicates.

    Each sample's mean proportions are compared on a log scale, by weighted least squares. Samples with few cells
    weigh less, and topics share their variance when samples are few. Since proportions sum to 1, each topic is
    measured against the topics that didn't change.

    Parameters
    ----------
    adata
        An AnnData with any topic model's proportions in `obsm["X_topics"]`. It isn't changed.
    condition_key
        The column of `obs` to test: labels, or a number such as time, dose or age.
    sample_key
        The column with the samples or donors. A sample with cells in several conditions is compared with itself.
    covariates
        Columns to adjust for: labels or numbers. The donors' labels here make the test paired.
    groupby
        Test within each of these groups, such as cell types: a column of `obs`, or one label per cell.
    reference
        The level that the others are compared with; by default the first. With it, a number's values are levels.

    Returns
    -------
    One row per topic, group and contrast.

    - `topic`, `group` (`"all"` without `groupby`) and `contrast` (`"stim vs ctrl"`, or a number's name).
    - `effect`, `se`: about the natural-log fold change, per unit of a number. Large changes are understated.
    - `pvalue`, and `qvalue`, the false discovery rate over the whole table. They and the effect are NaN where the
      group doesn't use the topic, or has too few samples.
    - `n_samples`: the replicates in the group's test, where a sample counts once for each of its conditions.
    - `mean_proportion`: the topic's mean in the group's cells.

    Examples
    --------
    >>> result = dt.tl.differential_usage(
    ...     adata, "condition", sample_key="sample", covariates=["donor"], groupby="cell_type"
    ... )
    >>> result.query("qvalue < 0.05")
    """
    require_annotated(adata)
    table, counted = as_proportions(adata), has_counts(adata)
    study = Study(
        adata.obs if counted.all() else adata.obs[counted], condition_key, sample_key, covariates, reference
    )
    study.require_answerable()
    groups = (
        pd.Categorical.from_codes(np.zeros(len(table), int), [_ALL_CELLS])
        if groupby is None
        else counted_groups(groupby, adata)
    )
    theta, parts = table.to_numpy(), []
    complete = np.flatnonzero(study.replicate >= 0)
    for code, cells in pd.Series(complete).groupby(groups.codes[complete]):
        part = _test_group(theta[cells], study.replicate[cells], study, table.columns)
        parts.append(part.assign(group=groups.categories[code]))
    result = pd.concat(parts, ignore_index=True)
    if not result["n_samples"].any():
        raise DesignError(
            f"No group of `groupby` has replicates of two values of {condition_key!r}. Use groups that the "
            "conditions have in common, such as cell types."
        )
    tested = result["pvalue"].notna()
    result["qvalue"] = np.nan
    result.loc[tested, "qvalue"] = stats.false_discovery_control(result.loc[tested, "pvalue"])
    return result[
        ["topic", "group", "contrast", "effect", "se", "pvalue", "qvalue", "n_samples", "mean_proportion"]
    ]


def _test_group(theta: np.ndarray, replicate: np.ndarray, study: Study, topics: pd.Index) -> pd.DataFrame:
    n_replicates, contrasts = len(study.sample), pd.Index(study.contrasts)
    sizes, sums = np.bincount(replicate, minlength=n_replicates), members(replicate, n_replicates).T @ theta
    means = sums / np.maximum(sizes, 1)[:, None]
    covariance = (theta.T @ theta - sums.T @ means) / max(len(theta) - np.count_nonzero(sizes), 1)
    effect, se, pvalue = np.full((3, len(contrasts), len(topics)), np.nan)
    n_samples = np.zeros(len(contrasts), int)
    with suppress(DesignError):
        design = study.design(np.flatnonzero(sizes))
        rows, answered = design.rows, contrasts.get_indexer(design.contrasts)
        n_samples[answered] = len(rows)
        enough = min(_MIN_CELLS, len(theta) / 2)
        used = np.flatnonzero(
            ((theta >= min(_LEAST_SHARE, 1 / len(topics))).sum(axis=0) >= enough) & means[rows].any(axis=0)
        )
        if len(used) > 1:
            fit = fit_usage(means[np.ix_(rows, used)], sizes[rows], covariance[np.ix_(used, used)], design)
            places = np.ix_(answered, used)
            effect[places], se[places] = fit.effect, fit.se
            pvalue[places] = 2 * stats.t.sf(np.abs(fit.effect / fit.se), fit.df)
    return pd.DataFrame(
        {
            "topic": np.tile(topics, len(contrasts)),
            "contrast": contrasts.repeat(len(topics)),
            "effect": effect.ravel(),
            "se": se.ravel(),
            "pvalue": pvalue.ravel(),
            "n_samples": n_samples.repeat(len(topics)),
            "mean_proportion": np.tile(sums.sum(axis=0) / len(theta), len(contrasts)),
        }
    )

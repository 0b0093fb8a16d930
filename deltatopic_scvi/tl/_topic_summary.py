"""One row per topic: how much it is used, what it resembles, and what it follows."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import _keys
from .._checks import require_annotated, require_column
from .._inputs import (
    Labels,
    as_groups,
    as_proportions,
    counted_groups,
    has_counts,
    stored_table,
    used_topics,
)
from ..stats import DUPLICATE_CORRELATION
from ._kinds import kinds_by_label, kinds_without_labels, without_traces
from ._match import topic_correlations

_ONE_SAMPLE_SHARE = 0.8  # of a topic; with two like samples, a fourfold difference


def topic_summary(
    adata: AnnData,
    obs_keys: str | Sequence[str] = (),
    *,
    groupby: Labels | None = None,
    sample_key: str | None = None,
    layers: str | Sequence[str | None] | None = None,
) -> pd.DataFrame:
    """Say what kind each topic is, and whether it is unused, repeated, technical or one donor's.

    Parameters
    ----------
    adata
        An AnnData that `model.annotate` has written to. It isn't changed.
    obs_keys
        Columns of `obs` to compare the topics with, such as the donor or the mitochondrial share.
    groupby
        The cell types, as a column of `obs` or one label per cell. They sharpen `kind`, and add `top_group`.
    sample_key
        The column of `obs` with the donors or samples. By default `"sample"`, if there is one.
    layers
        The layer with raw counts, or a (spliced, unspliced) pair. By default `spliced` and `unspliced`, or
        else `counts`, or else `X`.

    Returns
    -------
    One row per topic. Cells without counts count nowhere.

    - `share`, `n_cells`: the cells whose largest topic it is. `mean_proportion`: its mean over all cells.
    - `status`: `"unused"` if it has practically no share of any cell (fewer than five have 2% of it),
      `"duplicate"` if its `similarity` to a larger topic is at least 0.9, and otherwise `"used"`.
    - `program`: whether the model has it come on top of a cell's type, as `uns["topics"]["programs"]` says.
    - `kind`: `"own"` if it belongs to one cell type or to a family of like types, `"shared"` if cells of
      different types use it beside their own, and missing if it is unused. If the model has programs, only they
      can be shared.
    - `top_group`: the group in which its mean proportion is highest.
    - `top_sample`, `top_sample_share`, `one_sample`: the sample that holds most of it, how much, and whether that
      is at least 80%. A sample's share is the smaller of what it holds and what it would hold if all were of one size.
    - `nearest`, `similarity`: the topic in use whose loadings correlate most with its own, and how much.
      Without loadings, proportions are compared.
    - `depth`, `unspliced_fraction` (given two layers) and a column for each of `obs_keys`: the correlation of
      its proportion with log total counts, and so on. For categories it is the correlation ratio, less what
      chance gives. Either way, the square is the share of the topic's variance that is explained.

    Examples
    --------
    >>> dt.tl.topic_summary(adata, "pct_counts_mt", groupby="cell_type", sample_key="donor")
    """
    require_annotated(adata)
    table = as_proportions(adata)
    summary = _usage(table)
    used = table.loc[:, summary["status"] == "used"]
    summary["program"] = table.columns.isin(list(adata.uns.get(_keys.TOPICS, {}).get("programs", ())))
    is_program = summary.loc[used.columns, "program"].to_numpy()
    if groupby is None:
        summary["kind"] = kinds_without_labels(used, is_program)
    else:
        summary = summary.join(kinds_by_label(used, counted_groups(groupby, adata), is_program))
    if sample_key is not None or _keys.SAMPLE in adata.obs:
        samples = require_column(adata.obs, sample_key or _keys.SAMPLE, "obs")[has_counts(adata)]
        summary = summary.join(_top_samples(used, pd.Categorical(samples)))
        summary["one_sample"] = (summary["top_sample_share"] >= _ONE_SAMPLE_SHARE) & (samples.nunique() > 1)
    summary = summary.join(_neighbours(_profiles(adata, table), summary))
    summary.loc[summary.pop("repeats") & (summary["status"] == "used"), "status"] = "duplicate"
    covariates = _technical_covariates(adata, layers)
    for key in [obs_keys] if isinstance(obs_keys, str) else obs_keys:
        name = f"obs_{key}" if key in summary or key in covariates else key
        covariates[name] = require_column(adata.obs, key, "obs")
    for name, values in covariates.items():
        summary[name] = _association(table, values[has_counts(adata)].set_axis(table.index))
    return summary.rename_axis("topic")


def _usage(table: pd.DataFrame) -> pd.DataFrame:
    theta = table.to_numpy()
    largest = theta.argmax(1)[:, None] == np.arange(theta.shape[1])
    in_use = table.columns.isin(used_topics(table))
    columns = {
        "share": largest.mean(0),
        "n_cells": largest.sum(0),
        "mean_proportion": theta.mean(0),
        "status": np.where(in_use, "used", "unused").astype(object),
    }
    return pd.DataFrame(columns, table.columns)


def _top_samples(used: pd.DataFrame, samples: pd.Categorical) -> pd.DataFrame:
    by_sample = without_traces(used).groupby(samples, observed=True)
    sums, means = by_sample.sum(), by_sample.mean()
    shares = np.minimum(sums / sums.sum(), means / means.sum()).dropna(axis=1)
    if shares.empty:
        return pd.DataFrame({"top_sample": None, "top_sample_share": np.nan}, used.columns)
    return pd.DataFrame({"top_sample": shares.idxmax().astype(object), "top_sample_share": shares.max()})


def _profiles(adata: AnnData, table: pd.DataFrame) -> pd.DataFrame:
    """All components' loadings end to end, since topics that differ in δ alone are not duplicates."""
    components = adata.uns.get(_keys.TOPICS, {}).get("components", [])
    if not len(components):
        return table
    loadings = [stored_table(adata, _keys.loadings_key(component)) for component in components]
    return pd.concat([part - part.mean() for part in loadings], ignore_index=True)


def _neighbours(profiles: pd.DataFrame, usage: pd.DataFrame) -> pd.DataFrame:
    candidates = (usage["status"] == "used").to_numpy() & ~np.eye(len(usage), dtype=bool)
    correlations = topic_correlations(profiles, profiles).where(candidates)
    size = usage["mean_proportion"].rank(method="first").to_numpy()
    columns = {
        "nearest": correlations.dropna(how="all").T.idxmax() if candidates.any() else None,
        "similarity": correlations.max(axis=1),
        "repeats": ((correlations >= DUPLICATE_CORRELATION) & (size > size[:, None])).any(axis=1),
    }
    return pd.DataFrame(columns, usage.index)


def _technical_covariates(adata: AnnData, layers: str | Sequence[str | None] | None) -> dict[str, pd.Series]:
    present = _keys.layer_names(adata)
    if layers is not None:
        totals = _molecules(adata, [layers] if isinstance(layers, str) else layers)
    else:
        pair = [_keys.SPLICED, _keys.UNSPLICED]
        usual = pair if set(pair) <= set(present) else ["counts" if "counts" in present else None]
        try:
            totals = _molecules(adata, usual)
        except ValueError as error:
            warnings.warn(f"`depth` is left out; name raw counts with `layers=`. {error}", stacklevel=3)
            return {}
    depth = totals.sum(axis=1).where(lambda molecules: molecules > 0)
    fraction = {"unspliced_fraction": totals[1] / depth} if totals.shape[1] == 2 else {}
    return {"depth": np.log(depth)} | fraction


def _molecules(adata: AnnData, layers: Sequence[str | None]) -> pd.DataFrame:
    """Cells x layers: total counts, after a check that they are raw."""
    from ..data import Cells  # torch and scvi take seconds to import, which the other tools need not pay

    return Cells.of_layers(adata, layers).totals().set_axis(range(len(layers)), axis=1)


def _association(table: pd.DataFrame, values: pd.Series) -> pd.Series | float:
    """Each topic's correlation with a number or a category, over the cells that have one."""
    numeric = pd.api.types.is_numeric_dtype(values)
    known = np.isfinite(values.to_numpy(float, na_value=np.nan)) if numeric else values.notna().to_numpy()
    table, values = table[known].reset_index(drop=True), values[known].reset_index(drop=True)
    if values.nunique() < 2:
        return np.nan
    if numeric:
        return topic_correlations(table, values.astype(float).to_frame()).iloc[:, 0]
    groups = as_groups(values, table, table.index)
    residuals = table - table.groupby(groups, observed=True).transform("mean")
    within = residuals.pow(2).sum() / ((len(table) - len(groups.categories)) or np.nan)
    return (1 - within / table.var()).clip(lower=0) ** 0.5

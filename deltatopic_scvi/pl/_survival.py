"""Kaplan-Meier, forest and volcano plots of a survival result."""

from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator
from scipy import stats
from statsmodels.duration.survfunc import SurvfuncRight

from .._checks import require_choice, some
from .._inputs import pick_topics
from ..tl import SurvivalResult
from ._axes import longest_inches, name_points, new_axes, plain, plain_all
from ._palette import Palette, colors_for

_Z_95 = stats.norm.ppf(0.975)
_GREY = "#666666"
_LARGEST_LOG = 100  # so that a wild interval can't overflow
_HAZARD_RATIO = "Hazard ratio per SD of the score"


def _color(result: SurvivalResult, topic: str, palette: Palette) -> str:
    return colors_for(pick_topics(result.scores.columns, topic), result.scores.columns, palette)[0]


def kaplan_meier(
    result: SurvivalResult,
    topic: str,
    *,
    cohort: str | None = None,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the survival of samples with positive and negative scores, with the numbers at risk.

    Parameters
    ----------
    result
        From :func:`deltatopic_scvi.tl.survival`.
    topic
        The topic whose score splits the samples.
    cohort
        One cohort. By default all are drawn together, and the log-rank test is stratified by cohort.
    palette
        Colours by topic; see :func:`topic_colors`.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    color = _color(result, topic, palette)
    samples = result.outcomes.assign(score=result.scores[topic].to_numpy()).reset_index()
    if cohort is not None:
        if cohort not in (names := list(samples["cohort"].unique())):
            raise KeyError(f"No cohort named {cohort!r}. The cohorts are {some(names, 20)}.")
        samples = samples[samples["cohort"] == cohort]
    samples = samples.dropna(subset="score")
    if samples.empty:
        raise ValueError(f"{topic!r} has no score there: its genes are absent or constant.")
    typical = samples.groupby("cohort")["time"].mean()
    if typical.max() > 6 * typical.min():
        raise ValueError(
            f"Mean follow-up is {typical.max():.3g} in {typical.idxmax()!r} and {typical.min():.3g} in "
            f"{typical.idxmin()!r}, so their units may differ. Convert them, or draw one with `cohort=`."
        )

    ax = new_axes(ax, 5.2, 4.4)
    end = samples["time"].max() or 1
    ticks = np.array([tick for tick in MaxNLocator(6).tick_values(0, end) if 0 <= tick <= end])
    ax.set(xticks=ticks, xlim=(-0.05 * end, 1.03 * end), ylim=(0, 1.03), xlabel="Time", ylabel="Survival")
    positive = samples["score"].to_numpy() > 0
    groups = [("Positive", samples[positive], color, "-"), ("Negative", samples[~positive], _GREY, "--")]
    below: dict[str, Any] = {
        "textcoords": "offset points",
        "va": "top",
        "fontsize": 8,
        "annotation_clip": False,
    }
    ax.annotate("At risk", (0, 0), (-6, -32), "axes fraction", ha="right", **below)
    for row, (name, group, shade, style) in enumerate(groups):
        _draw_curve(ax, group, shade, style, f"{name} score")
        drop = -44 - 12 * row
        ax.annotate(name, (0, 0), (-6, drop), "axes fraction", ha="right", **below)
        for tick in ticks:
            at_risk = str((group["time"] >= tick).sum())
            ax.annotate(at_risk, (tick, 0), (0, drop), ("data", "axes fraction"), ha="center", **below)
    ax.legend(title=f"Log-rank p = {result.log_rank(topic, cohort):.2g}", frameon=False)
    ax.set_title(
        f"{plain(topic)} in {plain(typical.index[0]) if len(typical) == 1 else f'{len(typical)} cohorts'}"
    )
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _draw_curve(ax: Axes, group: pd.DataFrame, color: str, style: str, label: str) -> None:
    time, event = group["time"].to_numpy(), group["event"].to_numpy()
    with np.errstate(all="ignore"):  # its standard errors divide by zero when the last sample dies
        fit = SurvfuncRight(time, event)
    x, y = np.r_[0, fit.surv_times], np.r_[1, fit.surv_prob]
    ax.step(np.r_[x, time.max()], np.r_[y, y[-1]], where="post", color=color, ls=style, label=label)
    censored = np.unique(time[~event])
    ax.plot(censored, y[np.searchsorted(x, censored, side="right") - 1], "|", color=color, ms=4, mew=0.6)


def _ratio_axis(ax: Axes) -> None:
    """Label an axis of log hazard ratios with round ratios."""
    ax.axvline(0, color=_GREY, lw=0.8, zorder=0)
    low, high = ax.get_xlim()
    # Round ratios: evenly spaced ones near 1, and 1, 2, 5 or powers of ten further out.
    locator = (
        MaxNLocator(5, steps=[1, 2, 5, 10])
        if high - low < 1.5
        else LogLocator(subs=(1, 2, 5) if high - low < 5 else (1,), numticks=9)
    )
    ratios = np.asarray(locator.tick_values(*np.exp(np.clip([low, high], -_LARGEST_LOG, _LARGEST_LOG))))
    ticks = np.log(ratios[ratios > 0])
    ticks = ticks[(ticks >= low) & (ticks <= high)]
    ax.set(xticks=ticks, xlim=(low, high), xlabel=_HAZARD_RATIO)
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{np.exp(value):.3g}"))
    ax.spines[["top", "right"]].set_visible(False)


def forest(
    result: SurvivalResult, topic: str | None = None, *, palette: Palette = None, ax: Axes | None = None
) -> Axes:
    """Draw hazard ratios with 95% intervals: one topic in each cohort and pooled, or all topics pooled.

    Parameters
    ----------
    result
        From :func:`deltatopic_scvi.tl.survival`.
    topic
        The topic to show by cohort. By default each topic's fixed effect is shown.
    palette
        Colours by topic; see :func:`topic_colors`.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    if topic is None:
        tested = result.cohorts.dropna(subset="overlap")["topic"]  # an empty topic has no weight to overlap
        meta = result.meta[result.meta["topic"].isin(tested)].sort_values("log_hr", ascending=False)
        colors = colors_for(meta["topic"], result.scores.columns, palette)
        rows = list(zip(meta["topic"], meta["log_hr"], meta["se"], colors, "D" * len(meta), strict=True))
        title = "Pooled over cohorts (fixed effect)"
    else:
        color = _color(result, topic, palette)
        cohorts = result.cohorts[result.cohorts["topic"] == topic]
        pooled = result.meta.set_index("topic").loc[topic]
        rows = [
            (f"{row.cohort} (n = {row.n})", row.log_hr, row.se, color, "s") for row in cohorts.itertuples()
        ]
        rows.append(("Fixed effect", pooled["log_hr"], pooled["se"], "black", "D"))
        rows.append(("Random effects", pooled["dl_log_hr"], pooled["dl_se"], "black", "D"))
        title = plain(topic) + (f" (I² = {pooled['i2']:.0%})" if pooled["n_cohorts"] > 1 else "")

    labels = [row[0] for row in rows]
    ax = new_axes(ax, 5 + longest_inches(labels), 1.1 + 0.22 * len(rows))
    for y, (_, log_hr, se, shade, marker) in enumerate(rows):
        ax.errorbar(log_hr, y, xerr=_Z_95 * se, fmt=marker, color=shade, ms=5)
        interval = np.exp(log_hr + _Z_95 * se * np.array([0, -1, 1]))
        text = "no estimate" if np.isnan(log_hr) else "{:.2f} ({:.2f} to {:.2f})".format(*interval)
        ax.text(1.02, y, text, transform=ax.get_yaxis_transform(), va="center", fontsize=8)
    ax.set_yticks(range(len(rows)), plain_all(labels), fontsize=9)
    ax.set(ylim=(len(rows) - 0.4, -0.6), title=title)
    _ratio_axis(ax)
    return ax


def volcano(
    result: SurvivalResult,
    *,
    fdr: float = 0.05,
    effects: Literal["fixed", "random"] = "fixed",
    n_labels: int = 10,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each topic's pooled hazard ratio against its p-value, with the discoveries filled and named.

    Parameters
    ----------
    result
        From :func:`deltatopic_scvi.tl.survival`.
    fdr
        The largest q-value of a discovery.
    effects
        Which pooled estimate to draw.
    n_labels
        How many of the strongest discoveries to name.
    palette
        Colours by topic; see :func:`topic_colors`.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    require_choice("effects", effects, ("fixed", "random"))
    prefix = "dl_" if effects == "random" else ""
    meta = result.meta.dropna(subset="log_hr").sort_values(f"{prefix}z", key=abs, ascending=False)
    x = meta[f"{prefix}log_hr"].to_numpy()
    y = -(stats.norm.logsf(meta[f"{prefix}z"].abs()) + np.log(2)) / np.log(10)  # finite where p underflows
    found = meta[f"{prefix}qvalue"].to_numpy() <= fdr
    colors = colors_for(meta["topic"], result.scores.columns, palette)

    ax = new_axes(ax, 5.2, 4.2)
    ax.scatter(x, y, s=36, facecolors=np.where(found, colors, "none"), edgecolors=colors)
    reach, top = 1.15 * np.abs(x).max(initial=0.01), 1.15 * y.max(initial=2)
    ax.set(xlim=(-reach, reach), ylim=(-0.03 * top, top), ylabel="−log₁₀ p")
    ax.set_title(f"{found.sum()} of {len(meta)} topics at FDR {fdr:g} ({effects} effects)")
    named = np.flatnonzero(found)[:n_labels]
    name_points(ax, zip(plain_all(meta["topic"].iloc[named]), x[named], y[named], strict=True))
    _ratio_axis(ax)
    return ax

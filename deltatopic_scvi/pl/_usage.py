"""Topics across conditions: sample by sample, over time, and as a map of effects."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from .._checks import require_annotated, require_choice, require_column, some
from .._inputs import MAX_GROUPS, as_proportions, has_counts, pick_topics, used_topics
from ._axes import Panels, longest_inches, panels, plain, plain_all, side_legend
from ._grid import grid_axes, heatmap, signed_scale
from ._palette import Palette, colors_for, topic_colors

_LINE_COLOR = "#9a9a9a"
_MAX_SERIES = 20
_MAX_TIME_POINTS = 12  # more are no schedule but a number such as age, which gets a straight line


def _sample_means(adata: AnnData, keys: Sequence[str]) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
    """For each combination of the columns' values: those values, the mean proportions, and a point's area."""
    table, counted = as_proportions(adata), has_counts(adata)
    labels = [pd.Index(require_column(adata.obs, key, "obs")[counted]).rename(None) for key in keys]
    by_sample = table.groupby(labels, observed=True)
    means, sizes = by_sample.mean(), by_sample.size().to_numpy()
    if means.empty:
        raise ValueError(f"No cell has a value in all of {some(keys)}.")
    return means.index.to_frame(index=False, name=range(len(keys))), means, 8 + 36 * sizes / sizes.max()


def _topic_panels(
    adata: AnnData,
    topics: str | Sequence[str] | None,
    palette: Palette,
    ax: Panels,
    n_columns: int,
    size: tuple[float, float],
) -> Iterator[tuple[Axes, str, str]]:
    table = as_proportions(adata)
    shown = pick_topics(table.columns, topics, used_topics(table))
    axes = panels(ax, len(shown), n_columns, *size)
    for number, (panel, topic, color) in enumerate(
        zip(axes, shown, colors_for(shown, table.columns, palette, adata), strict=True)
    ):
        panel.set_title(plain(topic, 30), fontsize=10)
        panel.set_ylabel("" if number % n_columns else "Mean proportion")
        panel.spines[["top", "right"]].set_visible(False)
        yield panel, topic, color
        panel.set_ylim(0, 1.05 * panel.get_ylim()[1])


def usage_by_sample(
    adata: AnnData,
    condition_key: str,
    *,
    sample_key: str,
    pair_key: str | None = None,
    topics: str | Sequence[str] | None = None,
    n_columns: int = 5,
    palette: Palette = None,
    ax: Panels = None,
) -> np.ndarray:
    """Draw each sample's mean proportion by condition, with paired samples joined, one panel per topic.

    A larger point has more cells, and a bar marks each condition's mean over samples.

    Parameters
    ----------
    adata
        An annotated AnnData. Subset it to see one cell type.
    condition_key, sample_key
        The columns of `obs` with the conditions and the samples.
    pair_key
        The column, such as the donor, whose samples are joined by a line. By default `sample_key`.
    topics
        The topics to show, in order. By default those in use.
    n_columns
        Panels per row.
    palette
        Colours by topic; see :func:`topic_colors`.
    ax
        The axes to draw on, one per topic.

    Returns
    -------
    The axes, one per topic.

    Examples
    --------
    >>> dt.pl.usage_by_sample(adata, "condition", sample_key="sample", pair_key="donor")
    """
    require_annotated(adata)
    labels, means, areas = _sample_means(adata, [condition_key, sample_key, pair_key or sample_key])
    condition = pd.Categorical(labels[0]).remove_unused_categories()
    levels, pair = condition.categories, pd.factorize(labels[2])[0]
    if len(levels) > MAX_GROUPS:
        raise ValueError(f"{condition_key!r} has {len(levels)} values. Draw a number with `usage_over_time`.")
    x = condition.codes + 0.3 * ((pair + 0.5) / (pair.max() + 1) - 0.5)
    slanted = longest_inches(levels) > 0.55
    size = (max(2.2, 0.9 + 0.55 * len(levels)), 2.2 + 0.7 * slanted * longest_inches(levels))
    axes = []
    for panel, topic, color in _topic_panels(adata, topics, palette, ax, n_columns, size):
        y = means[topic].to_numpy()
        for _, line in pd.DataFrame({"x": x, "y": y}).groupby(pair):
            if len(line) > 1 and line["x"].is_unique:  # several samples in one condition are no pair
                panel.plot(line["x"], line["y"], color=_LINE_COLOR, lw=0.7, zorder=1)
        panel.scatter(x, y, areas, color, edgecolors="#333333", lw=0.4, clip_on=False, zorder=3)
        centres = np.arange(len(levels))
        panel.hlines(
            pd.Series(y).groupby(condition.codes).mean(), centres - 0.27, centres + 0.27, "black", lw=1.4
        )
        panel.set_xticks(
            centres, plain_all(levels), rotation=45 * slanted, ha="right" if slanted else "center"
        )
        panel.set_xlim(-0.5, len(levels) - 0.5)
        axes.append(panel)
    return np.array(axes)


def usage_over_time(
    adata: AnnData,
    time_key: str,
    *,
    sample_key: str,
    groupby: str | None = None,
    topics: str | Sequence[str] | None = None,
    n_columns: int = 4,
    palette: Palette = None,
    ax: Panels = None,
) -> np.ndarray:
    """Draw each sample's mean proportion against time, dose or age, one panel per topic.

    A line joins the means at each time. With over 12 distinct times it is a straight line through the samples.

    Parameters
    ----------
    adata
        An annotated AnnData.
    time_key
        The column of `obs` with a number, or with labels in the order of their categories.
    sample_key
        The column with the samples. A larger point has more cells.
    groupby
        A column, such as the treatment or the cell type, whose groups get a colour and a line each.
    topics
        The topics to show, in order. By default those in use.
    n_columns
        Panels per row.
    palette
        Colours by topic; see :func:`topic_colors`.
    ax
        The axes to draw on, one per topic.

    Returns
    -------
    The axes, one per topic.

    Examples
    --------
    >>> dt.pl.usage_over_time(adata, "day", sample_key="sample", groupby="treatment")
    """
    require_annotated(adata)
    labels, means, areas = _sample_means(
        adata, [time_key, sample_key, *([] if groupby is None else [groupby])]
    )
    times = pd.Categorical(labels[0]).remove_unused_categories()
    is_number = times.categories.dtype.kind in "iuf"
    x = np.asarray(times, float) if is_number else times.codes.astype(float)
    series = pd.Categorical(labels.get(2, np.zeros(len(x)))).remove_unused_categories()
    if len(series.categories) > _MAX_SERIES:
        raise ValueError(
            f"{groupby!r} has {len(series.categories)} groups, and {_MAX_SERIES} lines can be told apart."
        )
    colors, axes = topic_colors(series.categories), []
    for panel, topic, own_color in _topic_panels(adata, topics, palette, ax, n_columns, (2.9, 2.4)):
        for group in series.categories:
            rows, color = series == group, own_color if groupby is None else colors[group]
            y = means[topic].to_numpy()[rows]
            panel.scatter(x[rows], y, areas[rows], color, alpha=0.6, lw=0, clip_on=False)
            line = pd.Series(y).groupby(x[rows]).mean()
            if is_number and len(line) > _MAX_TIME_POINTS:
                line[:] = np.polynomial.Polynomial.fit(x[rows], y, 1)(line.index.to_numpy())
            panel.plot(line.index, line, color=color)
        if not is_number:
            panel.set_xticks(
                range(len(times.categories)), plain_all(times.categories), rotation=45, ha="right"
            )
        panel.set_xlabel(plain(time_key))
        axes.append(panel)
    if groupby is not None:
        side_legend(axes[min(n_columns, len(axes)) - 1], colors, rows=10)
    return np.array(axes)


def differential_usage(
    result: pd.DataFrame,
    *,
    contrast: str | None = None,
    fdr: float = 0.05,
    topics: Sequence[str] | None = None,
    vmax: float | None = None,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each topic's effect in each group: red up, blue down, a dot if significant, grey if not tested.

    Parameters
    ----------
    result
        The table from :func:`deltatopic_scvi.tl.differential_usage`.
    contrast
        One contrast to show. By default all, one below the other.
    fdr
        The largest q-value that gets a dot.
    topics
        The topics to show, in order. By default those tested in some group.
    vmax
        Where the colours end. By default at the largest significant effect.
    palette
        Colours by topic; see :func:`topic_colors`.
    ax
        The axes to draw on.

    Returns
    -------
    The axes.
    """
    if not {"topic", "group", "contrast", "effect", "qvalue"} <= set(getattr(result, "columns", ())):
        raise TypeError("`result` must be the table that `tl.differential_usage` returns.")
    contrasts, all_topics = list(result["contrast"].unique()), pd.Index(list(result["topic"].unique()))
    if contrast is not None:
        require_choice("contrast", contrast, contrasts)
        contrasts = [contrast]
    groups = list(result["group"].unique())
    rows = pd.MultiIndex.from_product([contrasts, groups])
    effects, qvalues = (
        result.pivot(index=["contrast", "group"], columns="topic", values=name).reindex(
            index=rows, columns=all_topics
        )
        for name in ("effect", "qvalue")
    )
    shown = pick_topics(all_topics, topics, all_topics[effects.notna().any()])
    effects, found = effects[shown], (qvalues[shown] <= fdr).to_numpy()
    names = (
        groups
        if len(contrasts) == 1
        else [name if len(groups) == 1 else f"{group}: {name}" for name, group in rows]
    )
    ax = grid_axes(ax, names, shown, colors_for(shown, all_topics, palette), min_inches=1.9)
    scale = signed_scale(effects.where(found | ~found.any()), vmax)
    y, x = np.nonzero(found)
    ax.scatter(x, y, 14, "black", edgecolors="white", lw=0.6, zorder=3)
    for end in range(len(groups), len(rows), len(groups)):
        ax.axhline(end - 0.5, color="black", lw=0.8)
    key = f"● FDR {fdr:g}" + ("; grey: not tested" if effects.isna().to_numpy().any() else "")
    ax.set_title(f"{plain(contrasts[0])}\n{key}" if len(contrasts) == 1 else key, fontsize=9)
    return heatmap(ax, effects, scale, "Log fold change")

"""The frame of every plot with one column per topic."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.transforms import ScaledTranslation, Transform, blended_transform_factory

from ._axes import OTHER_COLOR, longest_inches, new_axes, plain_all

MAX_LABELS = 400


def inches_from(ax: Axes, x: float, y: float) -> Transform:
    """Coordinates in inches from a corner of the axes."""
    return ax.figure.dpi_scale_trans + ScaledTranslation(x, y, ax.transAxes)  # type: ignore[arg-type]


def grid_axes(
    ax: Axes | None,
    rows: Sequence[Any],
    topics: Sequence[Any],
    colors: Sequence[str],
    *,
    min_inches: float = 1.6,
) -> Axes:
    """Axes with row labels down the side, and the topics and their colours along the bottom."""
    if max(len(rows), len(topics)) > MAX_LABELS:
        raise ValueError(
            f"{len(rows)} rows and {len(topics)} columns are too many to label: {MAX_LABELS} fit."
        )
    cell = 0.2 if len(topics) < 40 else 0.14
    width = max(cell * len(topics), 2) + longest_inches(rows) + 1.5
    ax = new_axes(ax, width, max(cell * len(rows), min_inches) + longest_inches(topics) + 0.7)
    ax.set_xticks(range(len(topics)), plain_all(topics), rotation=90, fontsize=8)
    ax.set_yticks(range(len(rows)), plain_all(rows), fontsize=8)
    ax.tick_params(axis="x", length=0, pad=12)
    ax.set(xlim=(-0.5, len(topics) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    below = blended_transform_factory(ax.transData, inches_from(ax, 0, 0))
    columns = np.arange(len(topics))
    ax.scatter(columns, 0 * columns - 0.085, s=45, c=colors, marker="s", lw=0, transform=below, clip_on=False)
    return ax


def signed_scale(values: Any, limit: float | None = None) -> ScalarMappable:
    """Blue to red, white at zero."""
    limit = limit or np.abs(np.nan_to_num(values)).max() or 1
    return ScalarMappable(Normalize(-limit, limit), colormaps["RdBu_r"].with_extremes(bad=OTHER_COLOR))


def add_colorbar(ax: Axes, scale: ScalarMappable, label: str, extend: str = "neither") -> None:
    """A bar of one size at the top right, however large the plot."""
    corner = inches_from(ax, 1, 1)
    bar = ax.figure.colorbar(
        scale, cax=ax.inset_axes((0.12, -1.4, 0.13, 1.4), transform=corner), extend=extend
    )
    bar.set_label(label, fontsize=8)
    bar.ax.tick_params(labelsize=8)


def heatmap(ax: Axes, values: pd.DataFrame, scale: ScalarMappable, label: str) -> Axes:
    high = scale.get_clim()[1]
    ax.imshow(values, norm=scale.norm, cmap=scale.cmap, aspect="auto", interpolation="nearest")  # type: ignore[arg-type]
    clipped = (values.abs() > high).to_numpy().any()
    add_colorbar(ax, scale, label, "both" if clipped else "neither")
    return ax


def along_diagonal(values: pd.DataFrame) -> pd.DataFrame:
    """Columns in the order of the row where each peaks, the strongest first."""
    filled = values.fillna(-np.inf).to_numpy()
    return values.iloc[:, np.lexsort((-filled.max(axis=0), filled.argmax(axis=0)))]

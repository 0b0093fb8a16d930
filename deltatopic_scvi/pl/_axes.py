"""What the plots share: axes, plain text and legends."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.transforms import Bbox
from scipy.optimize import isotonic_regression, linear_sum_assignment

from .._checks import require_count

Panels: TypeAlias = Axes | Sequence[Axes] | np.ndarray | None

OTHER_COLOR = "#d0d0d0"
_LINE_POINTS = 10
_LEADER = {"arrowstyle": "-", "color": "#666666", "lw": 0.5}
MAX_PANELS = 64


def new_axes(ax: Axes | None, width: float, height: float) -> Axes:
    """The user's axes, or a new figure of this size in inches."""
    if ax is None:
        ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.grid(visible=False)
    return ax


def panels(ax: Panels, n_panels: int, n_columns: int, width: float, height: float) -> np.ndarray:
    """The user's axes, or a new figure of panels of this size in inches."""
    require_count("n_columns", n_columns)
    if ax is not None:
        axes = np.array(ax, dtype=object).ravel()
        if len(axes) != n_panels:
            raise ValueError(f"`ax` must hold one axes per panel, which is {n_panels}, not {len(axes)}.")
    elif n_panels > MAX_PANELS:
        raise ValueError(
            f"{n_panels} panels can't be read in one figure. Pick at most {MAX_PANELS} with `topics`."
        )
    else:
        columns = min(n_panels, n_columns)
        rows = -(-n_panels // columns)
        figure = plt.figure(figsize=(width * columns, height * rows), layout="constrained")
        axes = np.array([figure.add_subplot(rows, columns, panel + 1) for panel in range(n_panels)])
    for panel in axes:
        panel.grid(visible=False)
    return axes


def plain(text: Any, limit: int = 50) -> str:
    """A user's text as a label: never mathtext, and cut in the middle where it would crowd out the plot."""
    text = str(text)
    if len(text) > limit:
        text = f"{text[: limit - 16]}…{text[-15:]}"
    return text.replace("$", r"\$")


def plain_all(texts: Iterable[Any]) -> list[str]:
    return [plain(text) for text in texts]


def longest_inches(texts: Iterable[Any]) -> float:
    """About how much room the longest of these tick labels takes."""
    return 0.075 * max(len(line) for text in plain_all(texts) for line in text.split("\n"))


def side_legend(ax: Axes, colors: Mapping[str, str], rows: int = 16) -> None:
    ax.legend(
        [Patch(color=color) for color in colors.values()],
        plain_all(colors),
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        ncols=-(-len(colors) // rows),
        borderaxespad=0,
        columnspacing=1,
        fontsize=8,
        frameon=False,
        handlelength=1,
        labelspacing=0.3,
    )


def inches_of(ax: Axes) -> np.ndarray:
    """The width and height that the axes will have, once the figure is laid out."""
    if (engine := ax.figure.get_layout_engine()) is not None:  # type: ignore[union-attr]
        engine.execute(ax.figure)  # type: ignore[arg-type]
    return np.array(ax.bbox.size) / ax.figure.dpi


def name_in_column(ax: Axes, names: Sequence[str], x: np.ndarray, y: np.ndarray, edge: float) -> None:
    """Write the names in one column outside x = `edge`, each as near its point's height as the others allow."""
    bottom, top = ax.get_ylim()
    line, side = (top - bottom) * 1.15 * _LINE_POINTS / 72 / inches_of(ax)[1], np.sign(edge)
    order, steps = np.argsort(y), line * np.arange(len(y))
    rows = (
        np.minimum(isotonic_regression(y[order] - steps).x.clip(bottom + line), top - line * len(y)) + steps
    )
    # Lines that cross are longer than lines that don't.
    gaps = (edge - x) * (top - bottom) / np.ptp(ax.get_xlim())
    for point, row in zip(*linear_sum_assignment(np.hypot(gaps[:, None], y[:, None] - rows)), strict=True):
        ax.annotate(
            names[point], (x[point], y[point]), (edge, rows[row]), size=8, va="center",
            ha="left" if side > 0 else "right", arrowprops=_LEADER | {"relpos": (int(side < 0), 0.5)},
        )  # fmt: skip


def name_points(ax: Axes, points: Iterable[tuple[str, float, float]], **style: Any) -> None:
    """Write each name beside its point, or lower down with a line to it where another is in the way."""
    ax.autoscale_view()
    inches_of(ax)
    taken: list[Bbox] = []
    for name, *point in sorted(points, key=lambda named: -named[2]):
        x, y = ax.transData.transform(point) * 72 / ax.figure.dpi
        width = 72 * longest_inches([name])
        # Names near the right edge would run into the legend.
        right = (x + width) * ax.figure.dpi / 72 < ax.bbox.x1
        box = Bbox.from_bounds(x + 8 if right else x - 8 - width, y, width, _LINE_POINTS)
        while box.count_overlaps(taken):
            box = box.translated(0, -2)
        taken.append(box)
        line = _LEADER | {"relpos": (0 if right else 1, 0.5)}
        ax.annotate(
            name, (point[0], point[1]), (8 if right else -8, box.y0 - y), textcoords="offset points", size=8,
            ha="left" if right else "right", va="center", arrowprops=line,
            # The lines to lower names pass behind this one.
            **style | {"zorder": style.get("zorder", 3) + 1 / len(taken)},
        )  # fmt: skip

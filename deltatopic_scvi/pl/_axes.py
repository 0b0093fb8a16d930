"""What the plots share: axes, plain text and legends."""

from collections.abc import Iterable, Mapping
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.transforms import Bbox

OTHER_COLOR = "#d0d0d0"
_LINE_POINTS = 10


def new_axes(ax: Axes | None, width: float, height: float) -> Axes:
    """The user's axes, or a new figure of this size in inches."""
    if ax is None:
        ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.grid(visible=False)
    return ax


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
    return 0.075 * max(map(len, plain_all(texts)))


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


def name_points(ax: Axes, points: Iterable[tuple[str, float, float]], **style: Any) -> None:
    """Write each name beside its point, or lower down with a line to it where another is in the way."""
    ax.autoscale_view()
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
        line = {"arrowstyle": "-", "color": "#666666", "lw": 0.5, "relpos": (0 if right else 1, 0.5)}
        ax.annotate(
            name, (point[0], point[1]), (8 if right else -8, box.y0 - y), textcoords="offset points", size=8,
            ha="left" if right else "right", va="center", arrowprops=line, **style,
        )  # fmt: skip

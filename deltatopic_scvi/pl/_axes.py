"""What the plots share: axes, plain text and legends."""

from collections.abc import Iterable, Mapping
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.patches import Patch

OTHER_COLOR = "#d0d0d0"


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

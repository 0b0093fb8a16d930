"""The report's pictures, as PNG."""

from collections.abc import Mapping
from io import BytesIO
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

DPI = 160
_STILL_FALLING = (
    0.005  # of the loss, over the last tenth of training; a falling rate alone gives up to half of it
)


def png(axes: Any) -> bytes:
    """The figure that these axes are in, which is then closed."""
    figure, buffer = np.ravel(axes)[0].figure, BytesIO()
    figure.savefig(buffer, format="png", dpi=DPI, facecolor="white")
    plt.close(figure)  # or a notebook would show it
    return buffer.getvalue()


def convergence(history: Mapping[str, pd.DataFrame]) -> dict[str, Any] | None:
    """The loss in each epoch as a picture, and how much it still fell at the end."""
    if "elbo_train" not in history:
        return None
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    right.set_yscale("symlog", linthresh=0.1)
    for key, label in (("elbo_train", "training cells"), ("elbo_validation", "held-out cells")):
        if key in history:
            loss = history[key][key].astype(float)
            style = {"label": label, "marker": "." if len(loss) < 30 else None}
            left.plot(loss.index + 1, loss, **style)
            right.plot(loss.index + 1, -100 * loss.diff() / loss.abs(), **style)
    right.axhline(0, color="#666666", lw=0.8)
    right.yaxis.set_major_formatter("{x:g}%")
    left.ticklabel_format(axis="y", useOffset=False)
    for ax, label in ((left, "Loss (negative ELBO per cell)"), (right, "Fall of the loss per epoch")):
        ax.set(xlabel="Epoch", ylabel=label)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.spines[["top", "right"]].set_visible(False)
    left.legend(frameon=False)
    losses = history["elbo_train"].to_numpy(float).ravel()
    n_last = min(-(-len(losses) // 10), len(losses) - 1)
    fall = (losses[-1 - n_last] - losses[-1]) / (abs(losses[-1]) or 1)
    unfinished = fall > _STILL_FALLING or not n_last
    return {
        "picture": png(left),
        "n_epochs": len(losses),
        "n_last": n_last,
        "fall": fall,
        "unfinished": unfinished,
    }

"""The report's pictures, as PNG."""

from collections.abc import Mapping
from io import BytesIO
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from anndata import AnnData
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..pl import structure


def structure_png(adata: AnnData, groupby: str | None) -> bytes:
    return _png(structure(adata, groupby=groupby).figure)


def convergence_png(history: Mapping[str, pd.DataFrame]) -> bytes:
    """The loss over all epochs and over the later half, where the first drop doesn't hide a drift."""
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    half = len(history["elbo_train"]) // 2
    for ax, first, title in zip(figure.subplots(1, 2), (0, half), ("All epochs", "Later half"), strict=True):
        for key, label in (("elbo_train", "training cells"), ("elbo_validation", "held-out cells")):
            if key in history:
                loss = history[key][key].loc[first:]
                ax.plot(loss.index + 1, loss, label=label, marker="." if len(loss) < 30 else None)
        ax.set_title(title, fontsize=10)
        ax.set_xlabel("Epoch")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.ticklabel_format(axis="y", useOffset=False)
        ax.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Negative ELBO a cell")
    figure.axes[0].legend(frameon=False)
    return _png(figure)


def _png(figure: Any) -> bytes:
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=160, facecolor="white")
    plt.close(figure)  # or a notebook would show it
    return buffer.getvalue()

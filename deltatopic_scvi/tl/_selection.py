"""The result of choosing the number of topics."""

from dataclasses import dataclass

import pandas as pd
from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False)
class TopicSelection:
    """What :func:`select_n_topics` found."""

    n_topics: int
    """The recommended number of topics."""
    inclusion_prior: float | None
    """The best π at that number, if any were tried."""
    table: pd.DataFrame
    """One row per setting, with the mean `gain` over seeds, its standard error `se`, and `recommended`."""
    fits: pd.DataFrame
    """One row per fit, with its `seed`, its `gain`, and `n_used`, the number of topics that aren't empty."""

    def __repr__(self) -> str:
        prior = "" if self.inclusion_prior is None else f", inclusion_prior={self.inclusion_prior:g}"
        return f"Recommended: n_topics={self.n_topics}{prior}\n{self.table.round(4).to_string(index=False)}"

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Draw each fit's held-out gain, a line through the means for each π, and a ring on the recommendation.

        Parameters
        ----------
        ax
            The axes to draw on.

        Returns
        -------
        The axes.
        """
        if ax is None:
            import matplotlib.pyplot as plt  # which picks a backend, and analyses need none

            ax = plt.subplots(figsize=(4.8, 3.4), layout="constrained")[1]
        for prior, fits in self.fits.groupby(self.fits.get("inclusion_prior", lambda _: 0)):
            means = fits.groupby("n_topics")["gain"].mean()
            (line,) = ax.plot(means.index, means, label=f"π = {prior:g}" if prior else "mean over seeds")
            ax.scatter(fits["n_topics"], fits["gain"], s=14, color=line.get_color(), alpha=0.6, lw=0)
        chosen = self.table[self.table["recommended"]]
        label = f"recommended: {self.n_topics}"
        ax.scatter(
            chosen["n_topics"], chosen["gain"], s=130, facecolor="none", edgecolor="black", label=label
        )
        tried = self.table["n_topics"].unique()
        ax.set_xscale("log")
        ax.set_xticks(tried, map(str, tried))
        ax.minorticks_off()
        ax.margins(y=0.08)
        ax.set(xlabel="topics", ylabel="held-out gain (nats per molecule)")
        ax.legend(frameon=False, fontsize=8)
        return ax

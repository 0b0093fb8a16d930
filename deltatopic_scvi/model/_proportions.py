"""Each cell's topics: as an array, as a table, and compared with other fits'."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray

from .._inputs import Proportions
from ..data import Data, Minibatch
from ..stats import STABLE, Fits


@torch.no_grad()
def get_latent_representation(
    self: Any,
    adata: Data | None = None,
    indices: ArrayLike | None = None,
    batch_size: int | None = None,
    *,
    refine: bool = True,
    give_mean: bool = True,
    mc_samples: int | None = None,
) -> NDArray[np.float32]:
    """Each cell's topic proportions, as an array. `get_proportions` gives them with names.

    Parameters
    ----------
    adata
        By default the model's own. Genes are matched by name, and layers or modalities may be missing.
    indices
        Positions, a mask or cell names. Results come in that order.
    batch_size
        Cells at a time, which changes no result.
    refine
        Whether to optimise each cell from the encoder's answer, which fits its counts better and takes several
        times as long.
    give_mean
        With False, a seeded draw from each cell's posterior.
    mc_samples
        Accepted as in scvi-tools; nothing here is a Monte Carlo mean.

    Returns
    -------
    Cells x topics. Rows sum to 1, and the columns are `model.topics`.
    """
    module, weights, rng = self.module, self.module.weights()[0], np.random.default_rng(0)

    def proportions(cells: Minibatch) -> torch.Tensor:
        mean, sd = module.best_logits(cells, weights, refine=refine)
        return module.proportions(
            module.prior.mix(mean) if give_mean else module.draw_mixtures(mean, sd, rng)
        )

    return self.map_cells(proportions, adata, indices, batch_size, dense=False)[0]


@torch.no_grad()
def get_proportions(
    self: Any,
    adata: Data | None = None,
    indices: ArrayLike | None = None,
    batch_size: int | None = None,
    *,
    refine: bool = True,
) -> pd.DataFrame:
    """Each cell's topic proportions, with the names of cells and topics.

    Parameters
    ----------
    adata, indices, batch_size, refine
        As in `get_latent_representation`.

    Returns
    -------
    Cells x topics. Rows sum to 1, but that of a cell without counts is NaN.
    """
    module, weights = self.module, self.module.weights()[0]

    def proportions(cells: Minibatch) -> torch.Tensor:
        theta = module.proportions(module.mixtures(cells, weights, refine=refine))
        return theta.masked_fill(cells.totals()[:, None] == 0, torch.nan)

    return pd.DataFrame(*self.map_cells(proportions, adata, indices, batch_size, dense=False), self.topics)


def measure_stability(self: Any, fits: Sequence[Proportions], indices: ArrayLike | None = None) -> None:
    """Compare the topics with those of other fits, for `get_topic_stability`. `dt.tl.consensus` ends with this.

    Parameters
    ----------
    fits
        The cells x topics proportions of at least three fits.
    indices
        The model's cells that their rows belong to; by default all.
    """
    single, stability = Fits(np.stack(fits)).agreement(self.get_latent_representation(indices=indices))
    self.stability_ = pd.DataFrame({"stability": stability, "seed_correlation": single}, dtype=float)


def get_topic_stability(self: Any) -> pd.DataFrame:
    """Which topics of a model from `dt.tl.consensus` other cells would give again.

    Returns
    -------
    One row per topic: `stability`, the correlation of its proportions with the average of a quarter of the fits
    to parts of the cells; `seed_correlation`, the mean correlation with its partner in single fits; and
    `stable`, whether `stability` is at least 0.95.
    """
    if self.stability_ is None:
        raise ValueError("Stability is measured over several seeds. Fit the model with `dt.tl.consensus`.")
    table = self.stability_.set_axis(pd.Index(self.topics, name="topic"))
    return table.assign(stable=table["stability"] >= STABLE)

"""scvi's scores of a fit. Their draws are seeded, so neither a second call nor `batch_size` changes them."""

import math

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from .._checks import require_count
from ..data import Data, Minibatch
from ._model import Model


@torch.no_grad()
def _loss_terms(
    model: Model, adata: Data | None, indices: ArrayLike | None, batch_size: int | None
) -> pd.DataFrame:
    """Each cell's reconstruction loss in each layer, its KL terms, and its molecules."""
    module, rng = model.module, np.random.default_rng(0)
    weights, kl_global = module.weights(torch.Generator().manual_seed(0))
    kl_share = kl_global / (1 if model.train_indices is None else len(model.train_indices))

    def terms(cells: Minibatch) -> torch.Tensor:
        mean, sd = module.logits(cells, weights)
        by_layer = module.log_likelihood(cells, module.draw_mixtures(mean, sd, rng), weights)[1]
        losses = [-by_layer[layer] for layer in module.layers]
        return torch.stack([*losses, module.prior.kl(mean, sd) + kl_share, cells.totals()], 1)

    return pd.DataFrame(
        *model.map_cells(terms, adata, indices, batch_size), [*module.layers, "kl", "molecules"], dtype=float
    )


def _mean(scores: pd.Series, terms: pd.DataFrame) -> float:
    return float(scores[terms["molecules"].to_numpy() > 0].mean())


def get_elbo(
    self: Model,
    adata: Data | None = None,
    indices: ArrayLike | None = None,
    batch_size: int | None = None,
    *,
    return_mean: bool = True,
) -> float | pd.Series:
    """The evidence lower bound per cell; higher is better.

    Each cell bears one training cell's share of the loadings' KL, so this is minus `elbo_train`.

    Parameters
    ----------
    adata, indices, batch_size
        As in `get_latent_representation`.
    return_mean
        Whether to average over the cells.

    Returns
    -------
    The mean over the cells that have counts, or each cell's own.
    """
    terms = _loss_terms(self, adata, indices, batch_size)
    elbo = -terms.drop(columns="molecules").sum(axis=1)
    return _mean(elbo, terms) if return_mean else elbo


def get_reconstruction_error(
    self: Model,
    adata: Data | None = None,
    indices: ArrayLike | None = None,
    batch_size: int | None = None,
    *,
    return_mean: bool = True,
) -> dict[str, float | pd.Series]:
    """The expected negative log-likelihood per cell; lower is better.

    Parameters
    ----------
    adata, indices, batch_size
        As in `get_latent_representation`.
    return_mean
        Whether to average over the cells.

    Returns
    -------
    The key is `reconstruction_loss`, and a model with several layers adds `reconstruction_loss_<layer>`.
    """
    terms, layers = _loss_terms(self, adata, indices, batch_size), list(self.module.layers)
    errors = {"reconstruction_loss": terms[layers].sum(axis=1)}
    if len(layers) > 1:
        errors |= {f"reconstruction_loss_{layer}": terms[layer] for layer in layers}
    return {name: _mean(error, terms) if return_mean else error for name, error in errors.items()}


def get_perplexity(
    self: Model, adata: Data | None = None, indices: ArrayLike | None = None, batch_size: int | None = None
) -> float:
    """How many equally likely features a molecule's could as well be drawn from; lower is better.

    Parameters
    ----------
    adata, indices, batch_size
        As in `get_latent_representation`.

    Returns
    -------
    `exp(-ELBO / molecules)`, over all layers.
    """
    sums = _loss_terms(self, adata, indices, batch_size).query("molecules > 0").sum()
    molecules = sums.pop("molecules")
    return math.exp(sums.sum() / molecules) if molecules else math.nan


def get_marginal_ll(
    self: Model,
    adata: Data | None = None,
    indices: ArrayLike | None = None,
    n_mc_samples: int = 1000,
    batch_size: int | None = None,
    *,
    return_mean: bool = True,
) -> float | pd.Series:
    """The log-likelihood per cell, with its topics integrated out; higher is better.

    Parameters
    ----------
    adata, indices, batch_size
        As in `get_latent_representation`.
    n_mc_samples
        The number of importance samples per cell.
    return_mean
        Whether to average over the cells.

    Returns
    -------
    The mean over the cells that have counts, or each cell's own.
    """
    require_count("n_mc_samples", n_mc_samples)
    streams = np.random.default_rng(0).spawn(n_mc_samples)

    def score(cells: Minibatch) -> torch.Tensor:
        return torch.stack([self.module.marginal_ll(cells, streams), cells.totals()], 1)

    terms = pd.DataFrame(
        *self.map_cells(score, adata, indices, batch_size), ["score", "molecules"], dtype=float
    )
    return _mean(terms["score"], terms) if return_mean else terms["score"].rename(None)

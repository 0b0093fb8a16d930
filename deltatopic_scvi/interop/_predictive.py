"""What a model predicts of counts: frequencies, draws, Pyro's distributions, and the way in to `scvi.criticism`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyro.distributions
import sparse
import torch
from anndata import AnnData
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_matrix, vstack

from .._checks import require_count, require_positive
from ..data import Data, Minibatch
from ._model import Model


def in_batch(cells: Minibatch, code: int | None) -> Minibatch:
    """The cells as that batch would have measured them, or as they are."""
    return cells if code is None else replace(cells, batch=torch.full_like(cells.batch, code))


@torch.no_grad()
def get_normalized_expression(
    self: Model,
    adata: Data | None = None,
    indices: ArrayLike | None = None,
    batch_size: int | None = None,
    *,
    layer: str | None = None,
    modality: str | None = None,
    gene_list: Sequence[str] | None = None,
    library_size: float | Literal["latent"] = 1.0,
    transform_batch: Any = None,
    refine: bool = True,
    n_samples: int = 1,
    return_mean: bool = True,
    return_numpy: bool | None = False,
) -> pd.DataFrame | NDArray[np.float32]:
    """The expected frequency of each gene, given each cell's topics. It predicts a layer that a cell lacks, too.

    Parameters
    ----------
    adata, indices, batch_size, refine
        As in `get_latent_representation`.
    layer, modality
        Which counts: DeltaTopic's `"spliced"`, the default, or `"unspliced"`; and a modality of the MuData.
    gene_list
        Return only these genes, which saves memory.
    library_size
        What a cell's frequencies sum to, over all genes; with `"latent"`, its own number of molecules.
    transform_batch
        Show every cell as this batch would have measured it, not as its own did.
    n_samples, return_mean
        Above 1, the number of posterior draws of each cell's topics, and whether to average over them.
    return_numpy
        Whether to return an array without labels.

    Returns
    -------
    Cells x genes; or, for draws that aren't averaged, an array of draws x cells x genes.
    """
    known, module, weights = self.registration, self.module, self.module.weights()[0]
    name, places = known.layer(layer, modality), known.places_of(gene_list, modality)
    require_positive("library_size", 1 if library_size == "latent" else library_size)
    require_count("n_samples", n_samples)
    code = None if transform_batch is None else known.batch_code(transform_batch)
    streams, stacked = np.random.default_rng(0).spawn(n_samples), n_samples > 1 and not return_mean

    def expression(cells: Minibatch) -> torch.Tensor:
        size = cells.counts[name].totals[:, None] if library_size == "latent" else library_size

        def given(theta: torch.Tensor) -> torch.Tensor:
            frequencies = module.frequencies(name, in_batch(cells, code), theta, weights)
            return (frequencies if gene_list is None else frequencies[:, places]).mul_(size)

        if n_samples == 1:
            return given(module.mixtures(cells, weights, refine=refine))
        posterior = module.best_logits(cells, weights, refine=refine)
        draws = (given(module.draw_mixtures(*posterior, rng)) for rng in streams)
        return torch.stack(list(draws), 1) if stacked else sum(draws, next(draws)) / n_samples

    values, names = self.map_cells(expression, adata, indices, batch_size)
    if stacked or return_numpy:
        return values.swapaxes(0, 1) if stacked else values
    return pd.DataFrame(values, names, known.features(modality).index[places], copy=False)


@torch.no_grad()
def posterior_predictive_sample(
    self: Model,
    adata: Data | None = None,
    indices: ArrayLike | None = None,
    transform_batch: Any = None,
    n_samples: int = 1,
    gene_list: Sequence[str] | None = None,
    batch_size: int | None = None,
    *,
    layer: str | None = None,
    modality: str | None = None,
    seed: int = 0,
) -> sparse.GCXS:
    """Draw new counts for cells, given their topics and their depths.

    Parameters
    ----------
    adata, indices, batch_size
        As in `get_latent_representation`.
    transform_batch
        Draw every cell as this batch would have measured it.
    n_samples
        Draws for each cell.
    gene_list
        The genes to return, in this order. By default the model's genes in the order of `adata.var_names`.
    layer, modality
        Which counts: DeltaTopic's `"spliced"`, the default, or `"unspliced"`; and a modality of the MuData.
    seed
        With `batch_size`, it decides the draws.

    Returns
    -------
    Sparse cells x genes, or cells x genes x samples if there are several.
    """
    require_count("n_samples", n_samples)
    known, module, weights = self.registration, self.module, self.module.weights()[0]
    name, rng = known.layer(layer, modality), np.random.default_rng(seed)
    places = (
        _shared_genes(self, adata, name)[1] if gene_list is None else known.places_of(gene_list, modality)
    )
    code = None if transform_batch is None else known.batch_code(transform_batch)
    parts: list[list[csr_matrix]] = [[] for _ in range(n_samples)]

    def draw(cells: Minibatch) -> torch.Tensor:
        posterior = module.best_logits(cells, weights)
        for part in parts:
            theta = module.draw_mixtures(*posterior, rng)
            counts = module.decoder_of(name).sample(name, in_batch(cells, code), theta, weights, rng)
            part.append(csr_matrix(counts.astype(np.float32))[:, places].sorted_indices())
        return cells.batch

    self.map_cells(draw, adata, indices, batch_size)
    samples = [sparse.COO.from_scipy_sparse(vstack(part)) for part in parts]
    return sparse.GCXS.from_coo(
        samples[0] if n_samples == 1 else sparse.stack(samples, 2), compressed_axes=(0,)
    )


@torch.no_grad()
def get_count_distribution(
    self: Model,
    adata: Data | None = None,
    indices: ArrayLike | None = None,
    *,
    layer: str | None = None,
    modality: str | None = None,
) -> pyro.distributions.Distribution:
    """Pyro's distribution of the cells' counts, given their topics, over `model.genes`.

    Its parameters are dense, so ask for as many cells as fit in memory.

    Parameters
    ----------
    adata, indices
        As in `get_latent_representation`.
    layer, modality
        Which counts: DeltaTopic's `"spliced"`, the default, or `"unspliced"`; and a modality of the MuData.

    Returns
    -------
    A `DirichletMultinomial`, or for NoisyTopic a `GammaPoisson` or `Poisson`.
    """
    name, module, weights = self.registration.layer(layer, modality), self.module, self.module.weights()[0]
    decoder = module.decoder_of(name)

    def parameters(cells: Minibatch) -> torch.Tensor:
        pair = decoder.count_parameters(name, cells, module.mixtures(cells, weights, refine=True), weights)
        return torch.stack(torch.broadcast_tensors(*pair), 1)

    rates, spread = torch.from_numpy(self.map_cells(parameters, adata, indices, None)[0]).double().unbind(1)
    # Empty cells and missing genes give 0, and Pyro needs more.
    return decoder.count_distribution(rates.clamp_min(torch.finfo(torch.float32).tiny), spread)


def for_criticism(
    self: Model, layer: str | None = None, *, modality: str | None = None, min_counts: int = 10
) -> "LayerView":
    """One layer of the model, to hand to `scvi.criticism`, which has no way to ask for a layer.

    Parameters
    ----------
    layer, modality
        Which counts: DeltaTopic's `"spliced"`, the default, or `"unspliced"`; and a modality of the MuData.
    min_counts
        Genes with fewer counts are left out, since scvi's report fails on a gene that is zero in every draw.

    Returns
    -------
    What scvi takes for a model, with the layer's counts in its `adata`.

    Examples
    --------
    >>> unspliced = model.for_criticism("unspliced")
    >>> check = scvi.criticism.PosteriorPredictiveCheck(unspliced.adata, {"DeltaTopic": unspliced})
    """
    return LayerView(self, self.registration.layer(layer, modality), min_counts)


class LayerView:
    """A model as `scvi.criticism` reads one. `adata` has the layer's counts in `X`, and takes its notes."""

    def __init__(self, model: Model, layer: str, min_counts: int) -> None:
        counts = with_counts_in_x(model, None, layer)
        self._model, self.adata = model, counts[:, np.ravel(counts.X.sum(0)) >= min_counts].copy()
        self.registry_: dict[str, Any] = {}  # names no layer, so that X is read
        self.adata_manager = model.adata_manager
        self.train_indices, self.validation_indices = model.train_indices, model.validation_indices
        self._sample = partial(
            model.posterior_predictive_sample,
            layer=layer,
            modality=model.registration.counts[layer].modality,
            gene_list=list(self.adata.var_names),
        )

    def _validate_anndata(self, adata: AnnData | None = None) -> AnnData:
        if adata is not None and adata is not self.adata and adata is not self._model.adata:
            raise ValueError(
                "scvi.criticism draws for the model's own cells. Load the model with this `adata`."
            )
        return self.adata

    def posterior_predictive_sample(self, _adata: AnnData, **kwargs: Any) -> sparse.GCXS:
        """Draws of the layer, for the model's own cells."""
        return self._sample(None, **kwargs)


def with_counts_in_x(model: Model, adata: Data | None, layer: str) -> AnnData:
    """The cells with one layer of counts in memory as `X`, over the genes that draws have."""
    var, places = _shared_genes(model, adata, layer)
    counts = model.read(adata).read().counts[layer].to_scipy()[:, places].sorted_indices()
    # scvi-tools 1.4 fails on sparse floats, and every release makes fractional counts dense anyway.
    counts = counts.toarray() if (counts.data % 1).any() else counts.astype(np.int64)
    key = model.registration.counts[layer].attr_key
    return AnnData(
        counts, obs=model.data(adata).obs.copy(), var=var.copy(), layers={} if key is None else {key: counts}
    )


def _shared_genes(model: Model, adata: Data | None, layer: str) -> tuple[pd.DataFrame, NDArray[np.intp]]:
    """The features that both have, in the data's order: their rows of `var`, and their places in the model."""
    known = model.registration
    modality = known.counts[layer].modality
    if (part := known.part(model.data(adata), modality)) is None:
        return known.features(modality), known.places_of(None, modality)
    places = known.places_in(part, modality)
    return part.var[places >= 0], places[places >= 0]

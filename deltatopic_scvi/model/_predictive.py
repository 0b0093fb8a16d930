"""What a model predicts of counts: draws, Pyro's distributions, and the way in to `scvi.criticism`."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyro.distributions
import sparse
import torch
from anndata import AnnData
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_matrix, vstack

from .._checks import require_count
from ..data import Tensors, align_genes
from ..module import TopicModule

if TYPE_CHECKING:
    from ._topic_model import TopicModel


def spreads(module: TopicModule, cells: Tensors) -> torch.Tensor:
    """Cells x topics: the posterior standard deviation of the logits; zero where a cell has one topic."""
    posterior = module.inference(cells)
    return posterior["qz"].scale if "qz" in posterior else torch.zeros_like(posterior["z"])


def perturb(
    theta: torch.Tensor, spread: torch.Tensor, generator: torch.Generator | None = None
) -> torch.Tensor:
    """A posterior draw of the proportions, around the refined ones."""
    return (theta.log() + spread * torch.randn(theta.shape, generator=generator).to(theta)).softmax(1)


def posterior_predictive_sample(
    self: "TopicModel",
    adata: AnnData | None = None,
    indices: ArrayLike | None = None,
    transform_batch: Any = None,
    n_samples: int = 1,
    gene_list: Sequence[str] | None = None,
    batch_size: int | None = None,
    *,
    layer: str | None = None,
    seed: int = 0,
) -> sparse.GCXS:
    """Draw new counts for cells, given their topics and their depths.

    Parameters
    ----------
    transform_batch
        Draw every cell as this batch would have measured it.
    n_samples
        Draws for each cell.
    gene_list
        The genes to return, in this order. By default the model's genes in the order of `adata.var_names`.
    layer
        DeltaTopic's `"spliced"`, the default, or `"unspliced"`.
    seed
        With `batch_size`, it decides the draws.

    Returns
    -------
    Sparse cells x genes, or cells x genes x samples if there are several.
    """
    require_count("n_samples", n_samples)
    adata, name, weights = self._data(adata), self._layer(layer), self._weights()
    places = _shared_genes(self, adata)[1] if gene_list is None else self._gene_places(gene_list)
    code = self._batch_code(transform_batch)
    parts: list[list[csr_matrix]] = [[] for _ in range(n_samples)]

    def draw(cells: Tensors) -> torch.Tensor:
        theta, spread = self.module.proportions(cells, weights, refine=True), spreads(self.module, cells)
        if code is not None:
            cells = cells.copy()
            cells["batch"] = torch.full_like(cells["batch"], code)
        for part in parts:
            counts = self.module.sample(name, cells, perturb(theta, spread), weights)
            part.append(csr_matrix(counts.cpu().numpy())[:, places].sorted_indices())
        return cells["batch"]

    self._per_cell(draw, adata, indices, batch_size, seed=seed)
    samples = [sparse.COO.from_scipy_sparse(vstack(part)) for part in parts]
    return sparse.GCXS.from_coo(
        samples[0] if n_samples == 1 else sparse.stack(samples, 2), compressed_axes=(0,)
    )


def get_count_distribution(
    self: "TopicModel",
    adata: AnnData | None = None,
    indices: ArrayLike | None = None,
    *,
    layer: str | None = None,
) -> pyro.distributions.Distribution:
    """Pyro's distribution of the cells' counts, given their topics, over `model.genes`.

    It is a `DirichletMultinomial`, or for NoisyTopic a `GammaPoisson` or `Poisson`. Its parameters are dense,
    so ask for as many cells as fit in memory.
    """
    name, weights, module = self._layer(layer), self._weights(), self.module

    def parameters(cells: Tensors) -> torch.Tensor:
        pair = module.count_parameters(name, cells, module.proportions(cells, weights, refine=True), weights)
        return torch.stack(torch.broadcast_tensors(*pair), 1)

    first, second = torch.from_numpy(self._per_cell(parameters, adata, indices, None)[0]).double().unbind(1)
    # Empty cells and missing genes give 0, and Pyro needs more.
    return module.count_distribution(first.clamp_min(torch.finfo(torch.float32).tiny), second)


def for_criticism(self: "TopicModel", layer: str | None = None, *, min_counts: int = 10) -> "LayerView":
    """One layer of the model, to hand to `scvi.criticism`, which has no way to ask for a layer.

    Genes with fewer than `min_counts` counts in it are left out, since scvi's report fails on a gene
    that is zero in every draw.

    Examples
    --------
    >>> unspliced = model.for_criticism("unspliced")
    >>> check = scvi.criticism.PosteriorPredictiveCheck(unspliced.adata, {"DeltaTopic": unspliced})
    """
    return LayerView(self, self._layer(layer), min_counts)


class LayerView:
    """A model as `scvi.criticism` reads one. `adata` has the layer's counts in `X`, and takes its notes."""

    def __init__(self, model: "TopicModel", layer: str, min_counts: int) -> None:
        counts = with_counts_in_x(model, model._data(None), layer)
        self._model, self.adata = model, counts[:, np.ravel(counts.X.sum(0)) >= min_counts].copy()
        self.registry_: dict[str, Any] = {}  # names no layer, so that X is read
        self.adata_manager = model.adata_manager
        self.train_indices, self.validation_indices = model.train_indices, model.validation_indices
        self._sample = partial(
            model.posterior_predictive_sample, layer=layer, gene_list=list(self.adata.var_names)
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


def with_counts_in_x(model: "TopicModel", adata: AnnData, layer: str) -> AnnData:
    """The cells with one layer of counts in memory as `X`, over the genes that draws have."""
    columns, places = _shared_genes(model, adata)
    counts = model._cells(adata).read()["counts"][layer].to_scipy()[:, places].sorted_indices()
    # scvi-tools 1.4 fails on sparse floats, and every release makes fractional counts dense anyway.
    counts = counts.toarray() if (counts.data % 1).any() else counts.astype(np.int64)
    key = model._layer_keys()[layer]
    layers = {} if key is None else {key: counts}
    return AnnData(counts, obs=adata.obs.copy(), var=adata.var.iloc[columns].copy(), layers=layers)


def _shared_genes(model: "TopicModel", adata: AnnData) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The genes that both have, in the data's order: their columns there, and their places in the model."""
    places = align_genes(model.genes, adata.var_names, warn=False)
    places = np.arange(adata.n_vars) if places is None else places
    return np.flatnonzero(places >= 0), places[places >= 0]

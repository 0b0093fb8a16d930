"""The cell-wise getters, which every model shares."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from numpy.typing import ArrayLike, NDArray
from scvi import REGISTRY_KEYS

from .. import _keys
from .._checks import require_choice, require_count, require_positive
from ..data import Tensors, align_genes
from ..pl import topic_colors
from ..tl._alignment import STABLE
from . import _differential, _predictive, _query, _sharing
from ._inherited import MendedModel

MAX_TOPICS = 512


class TopicModel(MendedModel):
    """The part of BALSAM, DeltaTopic and NoisyTopic that doesn't depend on the likelihood.

    Getters take `adata` (by default the model's own; genes are matched by name), `indices` (positions, a mask
    or names, and results come in that order) and `batch_size` (cells at a time, which changes no result).
    """

    topics: list[str]
    """The topics' names, in the order of every result's columns."""

    differential_expression = _differential.differential_expression
    posterior_predictive_sample = _predictive.posterior_predictive_sample
    get_count_distribution = _predictive.get_count_distribution
    for_criticism = _predictive.for_criticism
    load_query_data: Any = classmethod(_query.load_query_data)
    prepare_query_anndata = staticmethod(_query.prepare_query_anndata)
    save_for_hub = _sharing.save_for_hub
    write_report = _sharing.write_report

    def __init__(self, adata: AnnData | None, registry: dict[str, Any] | None, n_topics: int) -> None:
        super().__init__(adata, registry)
        require_count("n_topics", n_topics, at_most=MAX_TOPICS)
        if registry is None and adata is not None and n_topics > adata.n_obs:
            raise ValueError(
                f"`n_topics` is {n_topics}, but there are only {adata.n_obs} cells. Ask for fewer topics."
            )
        self.topics = _keys.topic_names(n_topics)

    @property
    def n_topics(self) -> int:
        """The number of topics."""
        return len(self.topics)

    @property
    def summary_string(self) -> str:
        """The model in one line."""
        batches = f", {self.module.n_batches} batches" if self.module.n_batches > 1 else ""
        state = f"trained for {self._n_epochs()} epochs" if self.is_trained_ else "not trained"
        return f"{type(self).__name__}: {self.n_topics} topics, {self.module.n_genes} genes{batches}; {state}"

    def __repr__(self) -> str:
        return self.summary_string

    def _validate_anndata(self, adata: AnnData | None = None, copy_if_view: bool = True) -> AnnData:
        """`scvi.criticism` compares our draws with the `X` of what this returns, so it must be counts."""
        adata = super()._validate_anndata(self._data(adata), copy_if_view)
        if self._cells(adata).on_disk:
            return adata
        return _predictive.with_counts_in_x(self, adata, self._layer(None))

    def _per_cell(
        self,
        compute: Callable[[Tensors], torch.Tensor],
        adata: AnnData | None,
        indices: ArrayLike | None,
        batch_size: int | None,
        *,
        seed: int = 0,
    ) -> tuple[NDArray[np.float32], pd.Index]:
        """The one loop behind every getter: `compute` chunk by chunk, with the cells' names."""
        self._require_trained()
        require_count("batch_size", 1 if batch_size is None else batch_size)
        cells = self._cells(adata)
        rows, done, out = cells.rows(indices), 0, np.empty(0, np.float32)
        # Draws are seeded, so that a score is the same on every call.
        with torch.no_grad(), torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(seed)
            for tensors in cells.chunks(rows, self.device, batch_size):
                part = compute(tensors).cpu().numpy()
                if not done:
                    out = np.empty((len(rows), *part.shape[1:]), part.dtype)
                out[done : done + len(part)] = part
                done += len(part)
        return out, cells.names[rows]

    @torch.no_grad()
    def _weights(self) -> dict[str, torch.Tensor]:
        return self.module.weights()[0]

    def _table(self, values: torch.Tensor) -> pd.DataFrame:
        return pd.DataFrame(values.detach().cpu().numpy(), self.genes, self.topics, copy=True)

    def get_latent_representation(
        self,
        adata: AnnData | None = None,
        indices: ArrayLike | None = None,
        batch_size: int | None = None,
        *,
        refine: bool = True,
    ) -> NDArray[np.float32]:
        """Topic proportions, cells x topics. Rows sum to 1, and the columns are `model.topics`.

        With `refine`, each cell is optimised from the encoder's answer, which fits its counts better and
        takes about ten times as long.
        """
        weights = self._weights()
        return self._per_cell(
            lambda cells: self.module.proportions(cells, weights, refine=refine), adata, indices, batch_size
        )[0]

    def _batch_code(self, batch: Any) -> int | None:
        if batch is None:
            return None
        batches = self._categories(REGISTRY_KEYS.BATCH_KEY)
        require_choice("transform_batch", str(batch), batches)
        return batches.index(str(batch))

    def _layer(self, layer: str | None) -> str:
        """The module's name for the layer that a user means; by default the first."""
        names = {key: name for name, key in self._layer_keys().items()}
        names |= {None: next(iter(self._layer_arguments))} | {name: name for name in self._layer_arguments}
        require_choice("layer", layer, names)
        return names[layer]

    def _gene_places(self, gene_list: Sequence[str] | None) -> NDArray[np.intp]:
        if gene_list is None:
            return np.arange(self.module.n_genes)
        wanted = pd.Index([gene_list] if isinstance(gene_list, str) else gene_list)
        places, unknown = self.genes.get_indexer_non_unique(wanted)
        if len(unknown):
            raise ValueError(
                f"The model has no genes {wanted[unknown][:5].tolist()}. See `model.genes` for its names."
            )
        return places

    def get_normalized_expression(
        self,
        adata: AnnData | None = None,
        indices: ArrayLike | None = None,
        batch_size: int | None = None,
        *,
        layer: str | None = None,
        gene_list: Sequence[str] | None = None,
        library_size: float = 1.0,
        transform_batch: Any = None,
        refine: bool = True,
        return_numpy: bool = False,
    ) -> pd.DataFrame | NDArray[np.float32]:
        """Cells x genes: the expected gene frequencies, given each cell's topics.

        Parameters
        ----------
        layer
            DeltaTopic's `"spliced"`, the default, or `"unspliced"`.
        gene_list
            Return only these genes, which saves memory.
        library_size
            What a cell's frequencies sum to, over all genes.
        transform_batch
            Show every cell as this batch would have measured it, not as its own did.
        refine
            As in `get_latent_representation`.
        return_numpy
            Whether to return an array without labels.
        """
        name, places, weights = self._layer(layer), self._gene_places(gene_list), self._weights()
        require_positive("library_size", library_size)
        code = self._batch_code(transform_batch)

        def expression(cells: Tensors) -> torch.Tensor:
            batch = cells["batch"] if code is None else torch.full_like(cells["batch"], code)
            frequencies = self.module.frequencies(
                name, self.module.proportions(cells, weights, refine=refine), batch, weights
            )
            return (frequencies if gene_list is None else frequencies[:, places]).mul_(library_size)

        values, names = self._per_cell(expression, adata, indices, batch_size)
        return values if return_numpy else pd.DataFrame(values, names, self.genes[places], copy=False)

    def _loss_terms(
        self, adata: AnnData | None, indices: ArrayLike | None, batch_size: int | None
    ) -> pd.DataFrame:
        """Each cell's reconstruction loss in each layer, its KL terms, and its molecules."""
        n_train = 1 if self.train_indices is None else len(self.train_indices)

        def terms(cells: Tensors) -> torch.Tensor:
            loss = self.module(cells)[2]
            kl = loss.kl_local["kl_local"] + loss.kl_global_sum / n_train
            molecules = torch.stack([counts.totals for counts in cells["counts"].values()]).sum(0)
            return torch.stack(
                [*(loss.reconstruction_loss[layer] for layer in self.module.layers), kl, molecules], 1
            )

        values, names = self._per_cell(terms, adata, indices, batch_size)
        return pd.DataFrame(values, names, [*self.module.layers, "kl", "molecules"], dtype=float)

    def get_elbo(
        self,
        adata: AnnData | None = None,
        indices: ArrayLike | None = None,
        batch_size: int | None = None,
        *,
        return_mean: bool = True,
    ) -> float | pd.Series:
        """The evidence lower bound a cell, or each cell's; higher is better.

        Each cell bears one training cell's share of the loadings' KL, so this is minus `elbo_train`.
        """
        elbo = -self._loss_terms(adata, indices, batch_size).drop(columns="molecules").sum(axis=1)
        return float(elbo.mean()) if return_mean else elbo

    def get_reconstruction_error(
        self,
        adata: AnnData | None = None,
        indices: ArrayLike | None = None,
        batch_size: int | None = None,
        *,
        return_mean: bool = True,
    ) -> dict[str, float | pd.Series]:
        """The expected negative log-likelihood a cell, or each cell's; lower is better.

        The key is `reconstruction_loss`, and a model with two layers adds `reconstruction_loss_<layer>`.
        """
        layers = self._loss_terms(adata, indices, batch_size)[list(self.module.layers)]
        errors = {"reconstruction_loss": layers.sum(axis=1)}
        if layers.shape[1] > 1:
            errors |= {f"reconstruction_loss_{layer}": layers[layer] for layer in layers}
        return {name: float(error.mean()) if return_mean else error for name, error in errors.items()}

    def get_perplexity(
        self, adata: AnnData | None = None, indices: ArrayLike | None = None, batch_size: int | None = None
    ) -> float:
        """`exp(-ELBO / molecules)`, over all layers; lower is better."""
        sums = self._loss_terms(adata, indices, batch_size).sum()
        molecules = sums.pop("molecules")
        return math.exp(sums.sum() / molecules) if molecules else math.nan

    def get_marginal_ll(
        self,
        adata: AnnData | None = None,
        indices: ArrayLike | None = None,
        n_mc_samples: int = 1000,
        batch_size: int | None = None,
        *,
        return_mean: bool = True,
    ) -> float | pd.Series:
        """The log-likelihood a cell, or each cell's, with its topics integrated out; higher is better."""
        require_count("n_mc_samples", n_mc_samples)
        scores = pd.Series(
            *self._per_cell(
                lambda cells: self.module.marginal_ll(cells, n_mc_samples), adata, indices, batch_size
            )
        )
        return float(scores.astype(float).mean()) if return_mean else scores

    def get_topic_stability(self) -> pd.DataFrame:
        """One row a topic of a model from `dt.tl.consensus`.

        Returns
        -------
        `stability`, a cautious estimate of the correlation between the topic's proportions and its partner's
        in a consensus of as many other seeds; `seed_correlation`, the mean correlation with its partner in single
        fits; and `stable`, whether `stability` is at least 0.95.
        """
        if self.stability_ is None:
            raise ValueError(
                "Stability is measured over several seeds. Fit the model with `dt.tl.consensus`."
            )
        return self.stability_.assign(stable=self.stability_["stability"] >= STABLE).rename_axis("topic")

    @abstractmethod
    def _gene_tables(self) -> dict[str, pd.DataFrame]:
        """The genes x topics tables that `annotate` writes, the one that defines the topics first."""

    def annotate(self, adata: AnnData | None = None, *, refine: bool = True) -> None:
        """Write the results into `adata`, by default the model's own, for scanpy and `dt.pl`.

        It gets the proportions in `obsm["X_topics"]`, each cell's largest topic in `obs["topic"]`, the
        loadings in `varm["loadings_<component>"]`, and the topics' names and colours in `uns`.
        """
        adata = self._data(adata)
        tables, theta = self._gene_tables(), self.get_latent_representation(adata, refine=refine)
        adata.obsm[_keys.PROPORTIONS] = theta
        adata.obs[_keys.DOMINANT_TOPIC] = pd.Categorical.from_codes(theta.argmax(1), self.topics)
        self._write_tables(adata, {_keys.loadings_key(name): table for name, table in tables.items()})
        adata.uns[_keys.TOPICS] = {"names": list(self.topics), "components": list(tables)}
        adata.uns[_keys.TOPIC_COLORS] = list(topic_colors(self.topics).values())

    def _write_tables(self, adata: AnnData, tables: dict[str, pd.DataFrame]) -> None:
        """Put genes x topics tables in `varm`. Genes that the model doesn't know get NaN."""
        places = align_genes(self.genes, adata.var_names, warn=False)
        for key, table in tables.items():
            in_data_order = table if places is None else table.reset_index(drop=True).reindex(places)
            adata.varm[key] = in_data_order.set_axis(adata.var_names)

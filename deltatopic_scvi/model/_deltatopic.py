"""DeltaTopic: topics and their direction of change, from spliced and unspliced counts."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from numpy.typing import ArrayLike, NDArray

from .._checks import require_choice
from .._keys import PROPORTIONS, SMOOTH_LAYERS, SPLICED, UNSPLICED, VELOCITY
from ..data import Cells, Tensors, align_genes
from ..module import DeltaTopicModule
from ._prior import DEFAULT_INCLUSION_PRIOR
from ._scvelo import write_velocity
from ._sparse_model import SparseTopicModel
from ._velocity import SCALES, batch_free_frequencies, fit_steady_state, velocity


class DeltaTopic(SparseTopicModel):
    """Topics from spliced and unspliced counts (Zhang, Khalilitousi and Park, 2023).

    The static loadings ρ act on both layers. The dynamic loadings δ act on spliced RNA alone, so a positive δ
    means more spliced RNA than the gene's unspliced level predicts.

    Parameters
    ----------
    adata
        Raw counts, registered with `setup_anndata`.
    n_topics
        The number of topics. Those that the data doesn't need fall out of use.
    inclusion_prior
        The prior probability π that a loading is not zero. A genes x topics table seeds the first topics' ρ with
        known genes and names them after its columns; δ, and the genes and topics that it leaves out, get 0.1.
    slab_variance
        The prior variance τ of a loading that is not zero.
    gene_bias
        `"per-layer"` gives each gene its own spliced share. With `"shared"`, the paper's choice, δ absorbs it.
    n_hidden
        The width of the encoder's hidden layer.
    registry
        Stands in for `adata` when a model is loaded without its data.

    Examples
    --------
    >>> DeltaTopic.setup_anndata(adata)
    >>> model = DeltaTopic(adata, n_topics=32)
    >>> model.train()
    >>> model.get_gene_table("delta", fdr=0.05)
    """

    _module_cls = DeltaTopicModule
    _layer_arguments: ClassVar = {SPLICED: "spliced_layer", UNSPLICED: "unspliced_layer"}

    def __init__(
        self,
        adata: AnnData | None = None,
        n_topics: int = 32,
        inclusion_prior: float | pd.DataFrame = DEFAULT_INCLUSION_PRIOR,
        slab_variance: float = 1.0,
        gene_bias: Literal["per-layer", "shared"] = "per-layer",
        *,
        n_hidden: int = 128,
        registry: dict[str, Any] | None = None,
    ) -> None:
        require_choice("gene_bias", gene_bias, ("per-layer", "shared"))
        super().__init__(
            adata,
            registry,
            n_topics,
            inclusion_prior,
            slab_variance,
            n_hidden,
            shared_bias=gene_bias == "shared",
        )
        self.init_params_ = self._get_init_params(locals())

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        spliced_layer: str | None = SPLICED,
        unspliced_layer: str = UNSPLICED,
        batch_key: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Check the counts and register them.

        Parameters
        ----------
        spliced_layer, unspliced_layer
            The layers with raw counts. `spliced_layer=None` takes `adata.X`.
        batch_key
            A column of `obs`. Each batch gets its own offset for every gene in each layer.
        """
        cls._register(
            adata,
            {"spliced_layer": spliced_layer, "unspliced_layer": unspliced_layer, "batch_key": batch_key},
            **kwargs,
        )

    def _summarise_genes(self, cells: Cells) -> dict[str, torch.Tensor]:
        return super()._summarise_genes(cells) | {"steady_state": fit_steady_state(self.module, cells)}

    def _steady_state(self) -> torch.Tensor:
        return self._gene_results()["steady_state"]

    def get_velocity(
        self,
        adata: AnnData | None = None,
        indices: ArrayLike | None = None,
        batch_size: int | None = None,
        *,
        scale: Literal["sqrt", "linear", "log"] = "sqrt",
        gene_list: Sequence[str] | None = None,
        refine: bool = True,
        return_numpy: bool = False,
    ) -> pd.DataFrame | NDArray[np.float32]:
        """Cells x genes: each cell's short-term change, positive where spliced RNA is about to rise.

        It is the step from a gene's expected spliced frequency to the one that its unspliced frequency would
        sustain. Batch effects are left out. `dt.tl.direction_test` tells whether the data holds a direction.

        Parameters
        ----------
        scale
            The scale of the step, which never changes its sign. On `"linear"` it is ds/dt, with each gene's
            mRNA lifetime as the unit of time, and a few abundant genes rule it. `"sqrt"` evens out the
            counting noise of all genes, and `"log"` gives the fold change to come.
        gene_list, refine, return_numpy
            As in `get_normalized_expression`.
        """
        require_choice("scale", scale, SCALES)
        places, steady_state, weights = self._gene_places(gene_list), self._steady_state(), self._weights()

        def step(cells: Tensors) -> torch.Tensor:
            theta = self.module.proportions(cells, weights, refine=refine)
            steps = velocity(*batch_free_frequencies(self.module, theta, weights), steady_state, scale)
            return steps if gene_list is None else steps[:, places]

        values, names = self._per_cell(step, adata, indices, batch_size)
        return values if return_numpy else pd.DataFrame(values, names, self.genes[places], copy=False)

    def annotate_velocity(
        self, adata: AnnData | None = None, *, key: str = VELOCITY, refine: bool = True
    ) -> None:
        """Do `annotate`, and write all that scVelo's stream plot and CellRank's `VelocityKernel` need.

        `layers[key]` gets `get_velocity()`, and `uns` scVelo's velocity graph; what scVelo derived from an
        earlier velocity under `key` is dropped. Neighbours and the layers `Ms` and `Mu` are kept where
        `adata` has them. Otherwise the neighbours come from the topic proportions, and the layers are the
        expected frequencies, on the velocity's square-root scale.

        Parameters
        ----------
        key
            scVelo's and CellRank's `vkey`. Choose another to keep scVelo's own velocity beside this one.
        refine
            As in `get_latent_representation`.
        """
        adata = self._data(adata)
        if key in (*self._layer_keys().values(), *SMOOTH_LAYERS, *SMOOTH_LAYERS.values()):
            raise ValueError(f"`key={key!r}` would overwrite a layer of expression. Choose another name.")
        self.annotate(adata, refine=refine)
        theta = torch.from_numpy(np.asarray(adata.obsm[PROPORTIONS])).to(self.device)
        with torch.no_grad():
            spliced, unspliced = batch_free_frequencies(self.module, theta, self._weights())
        layers = {
            key: velocity(spliced, unspliced, self._steady_state(), "sqrt"),
            SMOOTH_LAYERS[SPLICED]: spliced.sqrt_(),
            SMOOTH_LAYERS[UNSPLICED]: unspliced.sqrt_(),
        }
        places = align_genes(self.genes, adata.var_names, warn=False)
        write_velocity(adata, key, {name: values.cpu().numpy() for name, values in layers.items()}, places)

"""DeltaTopic: topics and their direction of change, from spliced and unspliced counts."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, cast

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from mudata import MuData
from numpy.typing import ArrayLike, NDArray

from .._checks import require_choice
from .._keys import DOMINANT_TOPIC, PROPORTIONS, RNA, SMOOTH_LAYERS, SPLICED, UNSPLICED, VELOCITY
from ..data import Data, Minibatch
from ..interop import write_velocity
from ..nn import DEFAULT_INCLUSION_PRIOR, DEFAULT_PROPORTION_PRIOR
from ..posterior import SCALES, batch_free_frequencies, velocity
from ._arguments import setup_arguments
from ._base import TopicModel
from ._prior import InclusionPrior, as_kept
from ._sparse_model import SparseTopicModel


class DeltaTopic(SparseTopicModel):
    """Topics from spliced and unspliced counts (Zhang, Khalilitousi and Park, 2023).

    The static loadings ρ act on both layers. The dynamic loadings δ act on spliced RNA alone, so a positive δ
    means more spliced RNA than the gene's unspliced level predicts.

    Parameters
    ----------
    adata
        Raw counts, registered with `setup_anndata` or `setup_mudata`.
    n_topics
        The number of topics; by default it comes from the data. Those that the data doesn't need are empty.
    inclusion_prior
        The prior probability π that a loading is not zero. A genes x topics table seeds the first topics' ρ with
        known genes and names them after its columns; δ, and the genes and topics that it leaves out, get 0.1.
    slab_variance
        The prior variance τ of a loading that is not zero.
    gene_bias
        `"per-layer"` gives each gene its own spliced share. With `"shared"`, the paper's choice, δ absorbs it.
    proportion_prior
        The prior on each cell's proportions. `"normal"` is the paper's.
    n_hidden
        The width of the encoder's hidden layer.
    registry
        Stands in for `adata` when a model is loaded without its data.

    Examples
    --------
    >>> DeltaTopic.setup_anndata(adata)
    >>> model = DeltaTopic(adata)
    >>> model.train()
    >>> model.get_gene_table("delta", fdr=0.05)
    """

    _design: ClassVar = {UNSPLICED: ("rho",), SPLICED: ("rho", "delta")}
    _layer_arguments: ClassVar = {SPLICED: "spliced_layer", UNSPLICED: "unspliced_layer"}

    def __init__(
        self,
        adata: Data | None = None,
        n_topics: int | None = None,
        inclusion_prior: InclusionPrior = DEFAULT_INCLUSION_PRIOR,
        slab_variance: float = 1.0,
        gene_bias: Literal["per-layer", "shared"] = "per-layer",
        *,
        proportion_prior: str = DEFAULT_PROPORTION_PRIOR,
        n_hidden: int = 128,
        registry: dict[str, Any] | None = None,
    ) -> None:
        inclusion_prior = as_kept(inclusion_prior)
        require_choice("gene_bias", gene_bias, ("per-layer", "shared"))
        TopicModel.__init__(self, adata, registry, n_topics)
        modalities = self._sparse_modalities(
            n_topics, inclusion_prior, slab_variance, shared_bias=gene_bias == "shared"
        )
        self._build(modalities, n_topics, n_hidden, proportion_prior)
        self.init_params_ = self._get_init_params(locals())

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        spliced_layer: str | None = SPLICED,
        unspliced_layer: str = UNSPLICED,
        batch_key: str | None = None,
        *,
        categorical_covariate_keys: Sequence[str] | None = None,
        continuous_covariate_keys: Sequence[str] | None = None,
        condition_key: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Check the counts and register them.

        Antibodies, hashtags and peaks that `var["feature_types"]` marks are left out. It adds scvi's bookkeeping,
        whose keys start with `_scvi`, to `obs`, `obsm` and `uns`.

        Parameters
        ----------
        adata
            Cells x genes.
        spliced_layer, unspliced_layer
            The layers with raw counts. `spliced_layer=None` takes `X`.
        batch_key
            A column of `obs`. Each batch gets its own offset for every gene.
        categorical_covariate_keys, continuous_covariate_keys
            Columns of `obs` whose effects on each gene are fitted and kept out of the topics.
        condition_key
            A column of `obs`, such as a treatment that whole batches got, whose effect the batches' offsets must
            leave to the topics.
        **kwargs
            What scvi-tools passes when it registers data for a saved model.
        """
        cls._register(adata, setup_arguments(locals()), **kwargs)

    @classmethod
    def setup_mudata(
        cls,
        mdata: MuData,
        rna: str = RNA,
        layers: Mapping[str, str | None] | None = None,
        batch_key: str | None = None,
        spliced_layer: str | None = SPLICED,
        unspliced_layer: str = UNSPLICED,
        *,
        categorical_covariate_keys: Sequence[str] | None = None,
        continuous_covariate_keys: Sequence[str] | None = None,
        condition_key: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Check the counts of several modalities and register them. Cells are joined by name, and may lack some.

        Parameters
        ----------
        mdata
            A MuData. Columns are looked up in its `obs`, and then in those of its modalities.
        rna
            The modality with the spliced and unspliced layers.
        layers
            For each other modality to use, its layer of raw counts, or None for `X`. By default every one's `X`.
        spliced_layer, unspliced_layer
            The layers with raw counts. `spliced_layer=None` takes `X`.
        batch_key
            A column of `obs`. Each batch gets its own offset for every gene.
        categorical_covariate_keys, continuous_covariate_keys
            Columns of `obs` whose effects on each gene are fitted and kept out of the topics.
        condition_key
            A column of `obs`, such as a treatment that whole batches got, whose effect the batches' offsets must
            leave to the topics.
        **kwargs
            What scvi-tools passes when it registers data for a saved model.
        """
        cls._register(mdata, setup_arguments(locals()), **kwargs)

    def _steady_state(self) -> torch.Tensor:
        return cast(torch.Tensor, self._results().steady_state)

    @torch.no_grad()
    def get_velocity(
        self,
        adata: Data | None = None,
        indices: ArrayLike | None = None,
        batch_size: int | None = None,
        *,
        scale: Literal["sqrt", "linear", "log"] = "sqrt",
        gene_list: Sequence[str] | None = None,
        refine: bool = True,
        return_numpy: bool = False,
    ) -> pd.DataFrame | NDArray[np.float32]:
        """Each cell's short-term change, positive where spliced RNA is about to rise.

        It is the step from a gene's expected spliced frequency to the one that its unspliced frequency would
        sustain. Batch effects are left out. `dt.tl.direction_test` tells whether the data holds a direction.

        Parameters
        ----------
        adata, indices, batch_size
            As in `get_latent_representation`.
        scale
            The scale of the step, which never changes its sign. On `"linear"` it is ds/dt, with each gene's
            mRNA lifetime as the unit of time, and a few abundant genes rule it. `"sqrt"` evens out the
            counting noise of all genes, and `"log"` gives the fold change to come.
        gene_list, refine, return_numpy
            As in `get_normalized_expression`.

        Returns
        -------
        Cells x genes. A cell without counts has none, so its row is zero.
        """
        require_choice("scale", scale, SCALES)
        places, steady_state, weights = (
            self.registration.places_of(gene_list),
            self._steady_state(),
            self.module.weights()[0],
        )

        def step(cells: Minibatch) -> torch.Tensor:
            theta = self.module.mixtures(cells, weights, refine=refine)
            steps = velocity(*batch_free_frequencies(self.module, theta, weights), steady_state, scale)
            steps *= cells.totals()[:, None] > 0
            return steps if gene_list is None else steps[:, places]

        values, names = self.map_cells(step, adata, indices, batch_size)
        return values if return_numpy else pd.DataFrame(values, names, self.genes[places], copy=False)

    @torch.no_grad()
    def annotate_velocity(
        self, adata: Data | None = None, *, key: str = VELOCITY, refine: bool = True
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
        adata, refine
            As in `get_latent_representation`.
        """
        if key in (*self.count_layers, *SMOOTH_LAYERS, *SMOOTH_LAYERS.values()):
            raise ValueError(f"`key={key!r}` would overwrite a layer of expression. Choose another name.")
        if (rna := self.registration.part(self.data(adata), self.modalities[0])) is None:
            raise ValueError(f"The data has no modality {self.modalities[0]!r} to hold the velocity.")
        self.annotate(adata, refine=refine)
        theta = torch.from_numpy(np.asarray(rna.obsm[PROPORTIONS])).to(self.device)[:, self.module.columns]
        spliced, unspliced = batch_free_frequencies(self.module, theta, self.module.weights()[0])
        has_counts = torch.tensor(rna.obs[DOMINANT_TOPIC].notna().to_numpy(), device=self.device)
        layers = {
            key: velocity(spliced, unspliced, self._steady_state(), "sqrt").mul_(has_counts[:, None]),
            SMOOTH_LAYERS[SPLICED]: spliced.sqrt_(),
            SMOOTH_LAYERS[UNSPLICED]: unspliced.sqrt_(),
        }
        places = self.registration.places_in(rna)
        write_velocity(rna, key, {name: values.cpu().numpy() for name, values in layers.items()}, places)

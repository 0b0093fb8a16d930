"""DeltaTopic: topics and their direction of change, from spliced and unspliced counts."""

from typing import Any, ClassVar, Literal

import pandas as pd
from anndata import AnnData

from .._keys import SPLICED, UNSPLICED
from ..module import DeltaTopicModule
from ._prior import DEFAULT_INCLUSION_PRIOR
from ._settings import require_choice
from ._sparse_model import SparseTopicModel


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

"""BALSAM: sparse topics from one count matrix."""

from typing import Any, ClassVar

import pandas as pd
from anndata import AnnData

from ..module import BALSAMModule
from ._prior import DEFAULT_INCLUSION_PRIOR
from ._sparse_model import SparseTopicModel


class BALSAM(SparseTopicModel):
    """Sparse topics from one count matrix (Zhang, Khalilitousi and Park, 2023).

    Parameters
    ----------
    adata
        Raw counts, registered with `setup_anndata`.
    n_topics
        The number of topics. Those that the data doesn't need fall out of use.
    inclusion_prior
        The prior probability π that a loading is not zero. A genes x topics table seeds the first topics with
        known genes and names them after its columns; genes and topics that it leaves out get 0.1.
    slab_variance
        The prior variance τ of a loading that is not zero.
    n_hidden
        The width of the encoder's hidden layer.
    registry
        Stands in for `adata` when a model is loaded without its data.

    Examples
    --------
    >>> BALSAM.setup_anndata(adata, layer="counts")
    >>> model = BALSAM(adata, n_topics=10)
    >>> model.train()
    >>> model.get_gene_table(fdr=0.05)
    """

    _module_cls = BALSAMModule
    _layer_arguments: ClassVar = {"counts": "layer"}

    def __init__(
        self,
        adata: AnnData | None = None,
        n_topics: int = 32,
        inclusion_prior: float | pd.DataFrame = DEFAULT_INCLUSION_PRIOR,
        slab_variance: float = 1.0,
        *,
        n_hidden: int = 128,
        registry: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(adata, registry, n_topics, inclusion_prior, slab_variance, n_hidden)
        self.init_params_ = self._get_init_params(locals())

    @classmethod
    def setup_anndata(
        cls, adata: AnnData, layer: str | None = None, batch_key: str | None = None, **kwargs: Any
    ) -> None:
        """Check the counts and register them.

        Parameters
        ----------
        layer
            The layer with raw counts; by default `adata.X`.
        batch_key
            A column of `obs`. Each batch gets its own offset for every gene.
        """
        cls._register(adata, {"layer": layer, "batch_key": batch_key}, **kwargs)

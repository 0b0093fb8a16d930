"""BALSAM: sparse topics from one count matrix."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from anndata import AnnData
from mudata import MuData

from ._arguments import setup_arguments
from ._sparse_model import SparseTopicModel


class BALSAM(SparseTopicModel):
    """Sparse topics from one count matrix (Zhang, Khalilitousi and Park, 2023).

    Parameters
    ----------
    adata
        Raw counts, registered with `setup_anndata` or `setup_mudata`.
    n_topics
        The number of topics; by default it comes from the data. Those that the data doesn't need are empty.
    inclusion_prior
        The prior probability π that a loading is not zero. A genes x topics table seeds the first topics with
        known genes and names them after its columns; genes and topics that it leaves out get 0.1.
    slab_variance
        The prior variance τ of a loading that is not zero.
    proportion_prior
        The prior on each cell's proportions. `"normal"` is the paper's.
    n_hidden
        The width of the encoder's hidden layer.
    registry
        Stands in for `adata` when a model is loaded without its data.

    Examples
    --------
    >>> BALSAM.setup_anndata(adata, layer="counts")
    >>> model = BALSAM(adata)
    >>> model.train()
    >>> model.get_gene_table(fdr=0.05)
    """

    _layer_arguments: ClassVar = {"counts": "layer"}

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        layer: str | None = None,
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
        layer
            The layer with raw counts. By default `adata.X`, or `adata.raw.X` if the counts are there.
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
        layers: Mapping[str, str | None] | None = None,
        batch_key: str | None = None,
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
        layers
            For each modality to use, its layer of raw counts, or None for `X`. By default every modality's `X`.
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

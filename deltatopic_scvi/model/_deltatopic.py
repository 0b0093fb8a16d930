"""DeltaTopic: topics and their direction of change, from spliced and unspliced counts."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from anndata import AnnData
from mudata import MuData

from .._checks import require_choice
from .._keys import RNA, SPLICED, UNSPLICED
from ..data import Data
from ..nn import DEFAULT_INCLUSION_PRIOR, DEFAULT_PROPORTION_PRIOR
from ._arguments import setup_arguments
from ._base import TopicModel
from ._prior import InclusionPrior, as_kept
from ._velocity import VelocityModel


class DeltaTopic(VelocityModel):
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

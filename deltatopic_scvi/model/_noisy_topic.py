"""NoisyTopic: topics that differ in expression noise as well as in mean."""

from typing import Any, ClassVar

from anndata import AnnData
from scvi import REGISTRY_KEYS

from .._checks import require_choice, require_count
from .._keys import topic_names
from ..module import ClusterModule, ConditionModule, NoisyTopicModule
from ._noise_model import NoiseModel
from ._topic_model import MAX_TOPICS

DEFAULT_N_TOPICS = 10
MAX_MIXED_NOISY_TOPICS = 64


class NoisyTopic(NoiseModel):
    """Topics with a mean μ and a Gamma dispersion φ for each gene, under Poisson sampling.

    Parameters
    ----------
    adata
        Raw counts, registered with `setup_anndata`.
    n_topics
        The number of topics: by default 10, or with `labels_key` one for each label.
    link
        Whether a cell mixes its topics' `"log"` means or, as in NMF, the means themselves (`"identity"`).
    dispersion
        `"gene-topic"` gives each topic its own φ for every gene, `"gene"` one φ a gene, and `None` plain Poisson.
    membership
        Whether a cell is a mixture of topics (`"mixed"`) or belongs to one cluster (`"single"`). With
        `labels_key`, its label decides.
    shrinkage
        Whether estimates from few counts are drawn toward those of other topics and genes. Without it they are
        maximum likelihood estimates.
    n_hidden
        The width of the encoder's hidden layer.
    registry
        Stands in for `adata` when a model is loaded without its data.

    Examples
    --------
    >>> NoisyTopic.setup_anndata(adata, layer="counts", labels_key="donor")
    >>> model = NoisyTopic(adata)
    >>> model.train()
    >>> model.get_differential_noise("donor_1", "donor_2")
    """

    _layer_arguments: ClassVar = {"counts": "layer"}

    def __init__(
        self,
        adata: AnnData | None = None,
        n_topics: int | None = None,
        link: str = "log",
        dispersion: str | None = "gene-topic",
        membership: str = "mixed",
        *,
        shrinkage: bool = True,
        n_hidden: int = 128,
        registry: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(adata, registry, 1 if n_topics is None else n_topics)
        require_choice("link", link, ("log", "identity"))
        require_choice("dispersion", dispersion, ("gene-topic", "gene", None))
        require_choice("membership", membership, ("mixed", "single"))
        require_choice("shrinkage", shrinkage, (True, False))
        require_count("n_hidden", n_hidden)
        module_cls = NoisyTopicModule if membership == "mixed" else ClusterModule
        if (labels_key := self.registry_["setup_args"]["labels_key"]) is not None:
            module_cls, self.topics = ConditionModule, self._categories(REGISTRY_KEYS.LABELS_KEY)
            self._check_labels(labels_key, n_topics)
        elif n_topics is None:
            n_cells = self.summary_stats.n_cells if registry is None else DEFAULT_N_TOPICS
            n_topics = min(DEFAULT_N_TOPICS, n_cells)
            self.topics = topic_names(n_topics)
        if module_cls.amortised and dispersion == "gene-topic" and self.n_topics > MAX_MIXED_NOISY_TOPICS:
            raise ValueError(
                f"Mixed topics with their own dispersions are limited to {MAX_MIXED_NOISY_TOPICS}, and `n_topics` "
                f"is {self.n_topics}. Ask for fewer, or pass `dispersion='gene'`."
            )
        self.module = module_cls(
            len(self.genes),
            self.n_topics,
            link=link,
            dispersion=dispersion,
            shrinkage=bool(shrinkage),
            n_batches=self.summary_stats.n_batch,
            n_hidden=int(n_hidden),
        )
        self.init_params_ = self._get_init_params(locals())

    def _check_labels(self, labels_key: str, n_topics: int | None) -> None:
        if self.n_topics > MAX_TOPICS:
            raise ValueError(
                f"`labels_key={labels_key!r}` has {self.n_topics} different values, and the limit is {MAX_TOPICS}. "
                "Name a column of conditions, such as donors or clusters."
            )
        if n_topics not in (None, self.n_topics):
            raise ValueError(
                f"`labels_key={labels_key!r}` makes a topic of each of its {self.n_topics} labels, but `n_topics` is "
                f"{n_topics}. Leave out `n_topics`, or leave out `labels_key` to learn the topics."
            )

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        layer: str | None = None,
        batch_key: str | None = None,
        labels_key: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Check the counts and register them.

        Parameters
        ----------
        layer
            The layer with raw counts; by default `adata.X`.
        batch_key
            A column of `obs`. Each batch gets its own offset for every gene's mean.
        labels_key
            A column of `obs` with known conditions, such as donors or clusters. Each becomes a topic of that name.
        """
        cls._register(adata, {"layer": layer, "batch_key": batch_key, "labels_key": labels_key}, **kwargs)

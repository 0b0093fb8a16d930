"""NoisyTopic: topics that differ in expression noise as well as in mean."""

from collections.abc import Sequence
from typing import Any, ClassVar, cast

import numpy as np
import pandas as pd
import torch
from anndata import AnnData

from .._checks import require_choice, require_positive
from .._keys import DISPERSIONS, MEANS, loadings_key
from ..nn import DEFAULT_PROPORTION_PRIOR, MAX_TOPICS, Modality, NoisyDecoder
from ..posterior import NoiseEstimates
from ..stats import differential_noise, top_genes
from ._arguments import setup_arguments
from ._base import TopicModel


class NoisyTopic(TopicModel):
    """Topics with a mean μ and a Gamma dispersion φ for each gene, under Poisson sampling.

    Parameters
    ----------
    adata
        Raw counts, registered with `setup_anndata`.
    n_topics
        The number of topics. By default it comes from the data, or with `labels_key` there is one for each label.
    link
        Whether a cell mixes its topics' `"log"` means or, as in NMF, the means themselves (`"identity"`).
    dispersion
        `"gene-topic"` gives each topic its own φ for every gene, `"gene"` one φ per gene, and `None` plain Poisson.
    membership
        Whether a cell is a mixture of topics (`"mixed"`) or belongs to one cluster (`"single"`). With
        `labels_key`, its label decides.
    shrinkage
        Whether estimates from few counts are drawn toward those of other topics and genes. Without it they are
        maximum likelihood estimates.
    proportion_prior
        The prior on each cell's proportions. `"normal"` is the paper's.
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
        proportion_prior: str = DEFAULT_PROPORTION_PRIOR,
        n_hidden: int = 128,
        registry: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(adata, registry, n_topics)
        require_choice("link", link, ("log", "identity"))
        require_choice("dispersion", dispersion, ("gene-topic", "gene", None))
        require_choice("membership", membership, ("mixed", "single"))
        require_choice("shrinkage", shrinkage, (True, False))
        known, n_columns, kind = self.registration, n_topics, membership
        if known.labels.column is not None:
            self.topic_names_, kind = known.categories(known.labels), "given"
            n_columns = _one_topic_per_label(known.labels.column, len(self.topic_names_), n_topics)
        modality = Modality(
            len(self.genes),
            {"counts": ("beta",)},
            "gamma-poisson",
            link,
            dispersion=dispersion,
            shrinkage=bool(shrinkage),
        )
        self._build({known.modalities[0]: modality}, n_columns, n_hidden, proportion_prior, kind)
        self.init_params_ = self._get_init_params(locals())

    @classmethod
    def setup_anndata(
        cls,
        adata: AnnData,
        layer: str | None = None,
        batch_key: str | None = None,
        labels_key: str | None = None,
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
        labels_key
            A column of `obs` with known conditions, such as donors or clusters. Each becomes a topic of that name.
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

    @property
    def _decoder(self) -> NoisyDecoder:
        return cast(NoisyDecoder, self.module.decoder_of("counts"))

    def _noise(self) -> NoiseEstimates:
        return self._results().noise[self.modalities[0]]

    def get_topic_means(self) -> pd.DataFrame:
        """Each gene's mean in each topic.

        Returns
        -------
        Genes x topics: μ, a gene's expected counts over the cell's total, in a cell of one topic alone.
        """
        return self._table(self._decoder.topic_means())

    def get_dispersions(self) -> pd.DataFrame:
        """Each gene's noise in each topic.

        Returns
        -------
        Genes x topics: φ, the squared coefficient of variation of true expression; 0 for plain Poisson.
        """
        pure = torch.eye(self.module.n_topics).to(self._decoder.bias)
        return self._table(self.module.weights()[0]["counts"].dispersions(pure).T)

    def get_expression_variance(self) -> pd.DataFrame:
        """The variance of true expression among cells of one topic alone.

        Returns
        -------
        Genes x topics: μ²φ.
        """
        return self.get_topic_means() ** 2 * self.get_dispersions()

    def get_loadings(self) -> pd.DataFrame:
        """How much each topic raises or lowers each gene.

        Returns
        -------
        Genes x topics: the natural-log fold change of each topic's μ over the topics' geometric mean.
        """
        folds = self._decoder.log_folds()
        return self._loadings_table(folds - folds.mean(1, keepdim=True))

    def get_top_genes(self, n_genes: int = 10, *, direction: str = "up") -> pd.DataFrame:
        """The genes with the largest loadings.

        Parameters
        ----------
        n_genes
            How many for each topic.
        direction
            `"up"`, `"down"` for the most negative, or `"both"` to rank by size.

        Returns
        -------
        Ranks x topics: the genes' names. An empty topic has none.
        """
        return top_genes(self.get_loadings(), n_genes, direction)

    def get_variance_components(self, *, shares: bool = False) -> pd.DataFrame:
        """Split the variance, over the training cells, of each gene's counts divided by the cell's total.

        Parameters
        ----------
        shares
            Whether to scale each row to a sum of 1.

        Returns
        -------
        For each gene, what differences between the cells' `topics` explain, what Gamma `noise` explains and
        what Poisson `sampling` explains. Batch offsets are left out.
        """
        values = self._noise().variance_components.numpy()
        table = pd.DataFrame(values, self.genes, ["topics", "noise", "sampling"], dtype=float)
        return table.div(table.sum(axis=1), axis=0) if shares else table

    def get_differential_noise(
        self, first: Any, second: Any, fdr: float = 0.05, *, min_fold: float = 1.1
    ) -> pd.DataFrame:
        """The genes whose dispersion differs between two topics, beyond what their means explain.

        Parameters
        ----------
        first, second
            Two of `model.topics`, which with `labels_key` are the labels.
        fdr
            The false discovery rate of the table; 1 lists every gene.
        min_fold
            The ratio of dispersions that a gene must exceed.

        Returns
        -------
        One row per `gene`, the surest first: its two means and shrunken dispersions, the natural `log_ratio` of
        the first dispersion to the second and its `sd`, the `effect` that the means leave unexplained, and
        `pvalue` and `qvalue`.
        """
        if self._decoder.dispersion != "gene-topic":
            raise ValueError(
                f"With `dispersion={self._decoder.dispersion!r}`, topics can't differ in noise. "
                "Train with `dispersion='gene-topic'`."
            )
        require_positive("fdr", fdr, at_most=1)
        require_positive("min_fold", min_fold)
        if min_fold < 1:
            raise ValueError(f"`min_fold` is a ratio and must be at least 1, not {min_fold!r}.")
        noise, held = self._noise(), [self.topics[column] for column in self.module.columns.tolist()]
        assert noise.log_dispersions is not None and noise.contrast_variance is not None
        require_choice("first", str(first), held)
        require_choice("second", str(second), [topic for topic in held if topic != str(first)])
        pair = [held.index(str(topic)) for topic in (first, second)]
        means, logs = self.get_topic_means()[held].to_numpy()[:, pair], noise.log_dispersions[:, pair].numpy()
        sd = noise.contrast_variance[:, pair].sum(1).sqrt().numpy()
        names = ["mean_first", "mean_second", "dispersion_first", "dispersion_second"]
        table = pd.DataFrame(np.hstack([means, np.exp(logs)]), columns=names)
        table.insert(0, "gene", self.genes)
        table = table.join(differential_noise(means, logs, sd, min_fold))
        return table[table["qvalue"] <= fdr].sort_values("pvalue", kind="stable", ignore_index=True)

    def _feature_tables(self, modality: str) -> dict[str, pd.DataFrame]:
        return {
            loadings_key("beta"): self.get_loadings(),
            MEANS: self.get_topic_means(),
            DISPERSIONS: self.get_dispersions(),
        }


def _one_topic_per_label(labels_key: str, n_labels: int, n_topics: int | None) -> int:
    if n_labels > MAX_TOPICS:
        raise ValueError(
            f"`labels_key={labels_key!r}` has {n_labels} different values, and the limit is {MAX_TOPICS}. "
            "Name a column of conditions, such as donors or clusters."
        )
    if n_topics not in (None, n_labels):
        raise ValueError(
            f"`labels_key={labels_key!r}` makes a topic of each of its {n_labels} labels, but `n_topics` is "
            f"{n_topics}. Leave out `n_topics`, or leave out `labels_key` to learn the topics."
        )
    return n_labels

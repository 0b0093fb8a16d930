"""What BALSAM and DeltaTopic share: sparse loadings, and gene calls with an error rate."""

from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from .._checks import require_choice, require_column, require_positive
from .._keys import loadings_key
from ..data import Data, find_column
from ..nn import (
    DEFAULT_INCLUSION_PRIOR,
    DEFAULT_PROPORTION_PRIOR,
    MOST_PANEL_FEATURES,
    PANEL,
    Modality,
    SparseDecoder,
    SpikeSlab,
)
from ..posterior import GeneCalls, call_by_sample
from ..stats import q_values, top_genes
from ._base import TopicModel
from ._prior import InclusionPrior, as_kept, seeds_from

_OWN_ERROR_SHARE = 0.125
"""Sure calls would otherwise pay for rows that are no better than a coin's toss. At 5%, a row needs a `pip` of 0.6."""
_DIRECTIONS = {"up": 1, "down": -1, "both": 0}


class SparseTopicModel(TopicModel):
    """A topic model with spike-and-slab loadings.

    A loading is the natural-log fold change that a topic brings to a gene in the cells that have most of it, against
    the gene's level where it is off.
    """

    _design: ClassVar[dict[str, tuple[str, ...]]] = {}
    """The components that sum into each layer of the main modality. Any other layer has one, β."""

    def __init__(
        self,
        adata: Data | None = None,
        n_topics: int | None = None,
        inclusion_prior: InclusionPrior = DEFAULT_INCLUSION_PRIOR,
        slab_variance: float = 1.0,
        *,
        proportion_prior: str = DEFAULT_PROPORTION_PRIOR,
        n_hidden: int = 128,
        registry: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(adata, registry, n_topics)
        inclusion_prior = as_kept(inclusion_prior)
        self._build(
            self._sparse_modalities(n_topics, inclusion_prior, slab_variance),
            n_topics,
            n_hidden,
            proportion_prior,
        )
        self.init_params_ = self._get_init_params(locals())

    def _sparse_modalities(
        self,
        n_topics: int | None,
        inclusion_prior: float | pd.DataFrame | dict[str, list[str]],
        slab_variance: float,
        *,
        shared_bias: bool = False,
    ) -> dict[str, Modality]:
        require_positive("slab_variance", slab_variance)
        known, seeds, modalities = self.registration, None, {}
        if isinstance(inclusion_prior, pd.DataFrame | dict):
            seeds, self.topic_names_ = seeds_from(inclusion_prior, known.features(), n_topics)
            inclusion_prior = DEFAULT_INCLUSION_PRIOR
        require_positive("inclusion_prior", inclusion_prior, at_most=1)
        for name in known.modalities:
            is_main = name == known.modalities[0]
            is_panel = not is_main and len(known.features(name)) <= MOST_PANEL_FEATURES
            modalities[name] = Modality(
                len(known.features(name)),
                self._design if is_main and self._design else dict.fromkeys(known.layers_of(name), ("beta",)),
                likelihood=PANEL if is_panel else Modality.likelihood,
                shared_bias=shared_bias,
                inclusion_prior=float(inclusion_prior),
                seeds=seeds if is_main else None,
                slab_variance=float(slab_variance),
            )
        return modalities

    def _locate(self, component: str | None, modality: str | None) -> tuple[str, str]:
        modality = self.registration.modality(modality)
        components = self.module.spec.modalities[modality].components
        if component is None and len(components) == 1:
            component = components[0]
        require_choice("component", component, components)
        return modality, str(component)

    def _calls(self, component: str | None, modality: str | None) -> GeneCalls:
        modality, component = self._locate(component, modality)
        return self._results().calls[modality][component]

    def _variational(self, component: str | None, modality: str | None) -> SpikeSlab:
        modality, component = self._locate(component, modality)
        decoder = self.module.decoders[modality]
        assert isinstance(decoder, SparseDecoder)
        return decoder.loadings[component]

    def get_loadings(
        self, component: str | None = None, *, calibrated: bool = True, modality: str | None = None
    ) -> pd.DataFrame:
        """How much each topic raises or lowers each gene.

        Parameters
        ----------
        component
            DeltaTopic's `"rho"` or `"delta"`. BALSAM, and any further modality, has only `"beta"` and needs none.
        calibrated
            With False, the variational means, which the decoder uses.
        modality
            Of a MuData; by default the RNA.

        Returns
        -------
        Genes x topics: the posterior mean loadings, as natural-log fold changes.
        """
        values = (
            self._calls(component, modality).effect
            if calibrated
            else self._variational(component, modality)()[0]
        )
        return self._loadings_table(values, modality)

    def get_inclusion_probabilities(
        self, component: str | None = None, *, calibrated: bool = True, modality: str | None = None
    ) -> pd.DataFrame:
        """How sure it is that each topic changes each gene.

        Parameters
        ----------
        component, modality
            As in `get_loadings`.
        calibrated
            With False, the variational probabilities, which are overconfident.

        Returns
        -------
        Genes x topics: the probability that each loading is not zero.
        """
        values = (
            self._calls(component, modality).pip
            if calibrated
            else self._variational(component, modality).logit.sigmoid()
        )
        return self._table(values, modality)

    def get_top_genes(
        self,
        component: str | int | None = None,
        n_genes: int = 10,
        *,
        direction: str = "up",
        modality: str | None = None,
    ) -> pd.DataFrame:
        """The genes with the largest loadings. Take genes to publish from `get_gene_table`, which has an error rate.

        A δ counts only if the topic's cells have 20 molecules of the gene in each layer.

        Parameters
        ----------
        component, modality
            As in `get_loadings`.
        n_genes
            How many for each topic. Where no component is needed it may come first: `get_top_genes(20)`.
        direction
            `"up"`, `"down"` for the most negative, or `"both"` to rank by size.

        Returns
        -------
        Ranks x topics: the genes' names. An empty topic has none.
        """
        if isinstance(component, int | Integral):
            n_genes, component = int(component), None
        return top_genes(self._rankable_loadings(component, modality), n_genes, direction)

    def _rankable_loadings(self, component: str | None, modality: str | None) -> pd.DataFrame:
        return self.get_loadings(component, modality=modality)

    def get_gene_table(
        self,
        component: str | None = None,
        fdr: float = 0.05,
        *,
        direction: str = "both",
        min_effect: float = 0,
        sample_key: str | None = None,
        modality: str | None = None,
    ) -> pd.DataFrame:
        """Each topic's marker genes, with the false discovery rate held over the whole table.

        Parameters
        ----------
        component, modality
            As in `get_loadings`.
        fdr
            The false discovery rate.
        direction
            `"up"` for raised genes alone, `"down"` for lowered ones, or `"both"`.
        min_effect
            The least size of a listed effect, as a natural-log fold change: 0.69 is twofold.
        sample_key
            A column of `obs` with donors or samples. They are then the replicates, and only effects that they share
            are listed. This reads the counts of the model's data again.

        Returns
        -------
        One row per discovery. Within a topic, raised genes come first, the largest effects on top.

        - `topic`, `gene`
        - `effect`, `sd`: the loading's posterior mean and standard deviation.
        - `pip`: the probability that it isn't zero. `qvalue`: the lowest `fdr` at which it is listed.
        - `expression`, `detection`: the gene's mean count in the topic's cells, and the share of them that have any.
          For DeltaTopic these are spliced counts.
        - `n_samples`, `n_samples_tested`, with `sample_key`: in how many samples the effect shows at half its size or
          more, and how many have the topic. `pip` is then the probability that the effect is shared.

        Examples
        --------
        >>> model.get_gene_table(direction="up", min_effect=0.69).groupby("topic").head(10)
        """
        require_positive("fdr", fdr, at_most=1)
        require_choice("direction", direction, _DIRECTIONS)
        require_positive("min_effect", min_effect or 1)
        calls, places = self._calls(component, modality), self.module.columns.cpu().numpy()
        effect = calls.effect.numpy()
        columns = {"effect": effect, "sd": calls.sd.numpy(), "pip": calls.pip.numpy()}
        # The rate is held among the rows that were asked for.
        wanted = (effect * _DIRECTIONS[direction] >= 0) & (np.abs(effect) >= min_effect)
        by_sample = {} if sample_key is None else self._by_sample(component, modality, sample_key)
        columns["pip"] = by_sample.pop("pip", columns["pip"])
        columns["qvalue"] = np.full(effect.shape, np.inf)
        columns["qvalue"][wanted] = np.maximum(
            q_values(columns["pip"][wanted]), (1 - columns["pip"][wanted]) * _OWN_ERROR_SHARE
        )
        counts = self._results().counts.get(self.registration.layer(None, modality))
        unknown = np.broadcast_to(np.float32("nan"), effect.shape)
        columns["expression"] = unknown if counts is None else counts.mean.numpy()
        columns["detection"] = unknown if counts is None else counts.detected.numpy()
        columns |= by_sample
        genes, topics = np.nonzero(columns["qvalue"] <= fdr)
        order = np.lexsort((-np.abs(effect[genes, topics]), effect[genes, topics] < 0, places[topics]))
        genes, topics = genes[order], topics[order]
        names = self.registration.features(modality).index.to_numpy(object)
        labels = {"topic": np.array(self.topics, dtype=object)[places[topics]], "gene": names[genes]}
        return pd.DataFrame(labels | {name: values[genes, topics] for name, values in columns.items()})

    def _by_sample(
        self, component: str | None, modality: str | None, sample_key: str
    ) -> dict[str, np.ndarray]:
        (modality, component), data = self._locate(component, modality), self.data()
        column = find_column(data, sample_key)
        codes = pd.factorize(require_column(data.obs, sample_key, "obs") if column is None else column)[0]
        decoder, calls = self.module.decoders[modality], self._results().calls[modality]
        assert isinstance(decoder, SparseDecoder)
        found = call_by_sample(self.module, decoder, self.read(), codes, calls, component)
        return {name: values.numpy() for name, values in found._asdict().items()}

    def _feature_tables(self, modality: str) -> dict[str, pd.DataFrame]:
        components = self.module.spec.modalities[modality].components
        return {loadings_key(name): self.get_loadings(name, modality=modality) for name in components}

"""What BALSAM and DeltaTopic share: sparse loadings, and gene calls with an error rate."""

from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from anndata import AnnData

from ..calls import calibrate, q_values
from ..module import SparseTopicModule
from ..train import TopicRunner
from ._prior import inclusion_priors
from ._settings import require_choice, require_count, require_positive
from ._topic_model import TopicModel


class SparseTopicModel(TopicModel):
    """A topic model with spike-and-slab loadings.

    A loading is the natural-log fold change of a gene's frequency in a cell made of one topic alone, against the
    gene's level in the topics where it is off. `component` is DeltaTopic's `"rho"` or `"delta"`; BALSAM has only
    `"beta"` and needs none.
    """

    module: SparseTopicModule
    _module_cls: ClassVar[type[SparseTopicModule]]
    _saved_attributes = (*TopicModel._saved_attributes, "gene_calls_")

    def __init__(
        self,
        adata: AnnData | None,
        registry: dict[str, Any] | None,
        n_topics: int,
        inclusion_prior: float | pd.DataFrame,
        slab_variance: float,
        n_hidden: int,
        **module_kwargs: Any,
    ) -> None:
        super().__init__(adata, registry, n_topics)
        require_positive("slab_variance", slab_variance)
        require_count("n_hidden", n_hidden)
        priors, self.topics = inclusion_priors(
            inclusion_prior, self.genes, int(n_topics), self._module_cls.components()
        )
        self.module = self._module_cls(
            priors,
            slab_variance=float(slab_variance),
            n_batches=self.summary_stats.n_batch,
            n_hidden=int(n_hidden),
            **module_kwargs,
        )
        self.gene_calls_: dict[str, dict[str, torch.Tensor]] | None = None

    def _run(self, runner: TopicRunner) -> None:
        learns_loadings = any(parameter.requires_grad for parameter in self.module.loadings.parameters())
        if learns_loadings:
            self.gene_calls_ = None
        # Calls are made at once, since the user's next step may well normalise the counts in place.
        if runner():
            self._calls()

    def _calls(self) -> dict[str, dict[str, torch.Tensor]]:
        self._require_trained()
        if self.gene_calls_ is None:
            self.gene_calls_ = calibrate(self.module, self._cells(None))
        return self.gene_calls_

    def _component(self, component: str | None) -> str:
        components = self.module.components()
        if component is None and len(components) == 1:
            return components[0]
        require_choice("component", component, components)
        return str(component)

    def _table(self, values: torch.Tensor) -> pd.DataFrame:
        return pd.DataFrame(values.detach().cpu().numpy(), self.genes, self.topics, copy=True)

    def get_loadings(self, component: str | None = None, *, calibrated: bool = True) -> pd.DataFrame:
        """Genes x topics: the posterior mean loadings, as natural-log fold changes.

        With `calibrated=False` they are the variational means, which the decoder uses.
        """
        name = self._component(component)
        if calibrated:
            return self._table(self._calls()[name]["effect"])
        self._require_trained()
        return self._table(self.module.loadings[name](sample=False)[0])

    def get_inclusion_probabilities(
        self, component: str | None = None, *, calibrated: bool = True
    ) -> pd.DataFrame:
        """Genes x topics: the probability that each loading is not zero.

        With `calibrated=False` they are the variational probabilities, which are overconfident.
        """
        name = self._component(component)
        if calibrated:
            return self._table(self._calls()[name]["pip"])
        self._require_trained()
        return self._table(self.module.loadings[name].logit.sigmoid())

    def get_top_genes(
        self, component: str | None = None, n_genes: int = 10, *, direction: str = "up"
    ) -> pd.DataFrame:
        """Ranks x topics: the names of the genes with the largest loadings.

        `direction` is `"up"`, `"down"` for the most negative, or `"both"` to rank by size. A topic that no cell uses
        still has a ranking, so take genes to publish from `get_gene_table`.
        """
        require_count("n_genes", n_genes)
        loadings = self.get_loadings(component).to_numpy()
        keys = {"up": -loadings, "down": loadings, "both": -np.abs(loadings)}
        require_choice("direction", direction, keys)
        order = np.argsort(keys[direction], axis=0, kind="stable")[:n_genes]
        return pd.DataFrame(
            self.get_var_names()[order], pd.RangeIndex(1, len(order) + 1, name="rank"), self.topics
        )

    def get_gene_table(self, component: str | None = None, fdr: float = 0.05) -> pd.DataFrame:
        """One row a discovery, of either sign, with the false discovery rate held over the whole table.

        Returns
        -------
        `topic`, `gene`, the loading's posterior mean `effect` and its `sd` (natural-log fold change), its
        inclusion probability `pip`, and `qvalue`, the lowest `fdr` at which it is listed. Within a topic, the
        largest effects come first.
        """
        require_positive("fdr", fdr, at_most=1)
        columns = {name: values.numpy() for name, values in self._calls()[self._component(component)].items()}
        columns["qvalue"] = q_values(columns["pip"])
        genes, topics = np.nonzero(columns["qvalue"] <= fdr)
        order = np.lexsort((-np.abs(columns["effect"][genes, topics]), topics))
        genes, topics = genes[order], topics[order]
        labels = {"topic": np.array(self.topics, dtype=object)[topics], "gene": self.get_var_names()[genes]}
        return pd.DataFrame(
            labels | {name: columns[name][genes, topics] for name in ("effect", "sd", "pip", "qvalue")}
        )

    def _gene_tables(self) -> dict[str, pd.DataFrame]:
        return {component: self.get_loadings(component) for component in self.module.components()}

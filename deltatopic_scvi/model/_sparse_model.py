"""What BALSAM and DeltaTopic share: sparse loadings, and gene calls with an error rate."""

from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from anndata import AnnData

from .._checks import require_choice, require_count, require_positive
from ..calls import calibrate, q_values
from ..data import Cells
from ..module import SparseTopicModule
from ._prior import inclusion_priors
from ._ranking import top_genes
from ._topic_model import TopicModel


class SparseTopicModel(TopicModel):
    """A topic model with spike-and-slab loadings.

    A loading is the natural-log fold change of a gene's frequency in a cell made of one topic alone, against the
    gene's level in the topics where it is off. `component` is DeltaTopic's `"rho"` or `"delta"`; BALSAM has only
    `"beta"` and needs none.
    """

    module: SparseTopicModule
    _module_cls: ClassVar[type[SparseTopicModule]]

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

    def _summarise_genes(self, cells: Cells) -> dict[str, torch.Tensor]:
        return calibrate(self.module, cells)

    def _component(self, component: str | None) -> str:
        components = self.module.components()
        if component is None and len(components) == 1:
            return components[0]
        require_choice("component", component, components)
        return str(component)

    def get_loadings(self, component: str | None = None, *, calibrated: bool = True) -> pd.DataFrame:
        """Genes x topics: the posterior mean loadings, as natural-log fold changes.

        With `calibrated=False` they are the variational means, which the decoder uses.
        """
        name = self._component(component)
        if calibrated:
            return self._table(self._gene_results()[f"{name}_effect"])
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
            return self._table(self._gene_results()[f"{name}_pip"])
        self._require_trained()
        return self._table(self.module.loadings[name].logit.sigmoid())

    def get_top_genes(
        self, component: str | None = None, n_genes: int = 10, *, direction: str = "up"
    ) -> pd.DataFrame:
        """Ranks x topics: the names of the genes with the largest loadings.

        `direction` is `"up"`, `"down"` for the most negative, or `"both"` to rank by size. A topic that no cell uses
        still has a ranking, so take genes to publish from `get_gene_table`.
        """
        return top_genes(self.get_loadings(component), n_genes, direction)

    def get_gene_table(self, component: str | None = None, fdr: float = 0.05) -> pd.DataFrame:
        """One row a discovery, of either sign, with the false discovery rate held over the whole table.

        Returns
        -------
        `topic`, `gene`, the loading's posterior mean `effect` and its `sd` (natural-log fold change), its
        inclusion probability `pip`, and `qvalue`, the lowest `fdr` at which it is listed. Within a topic, the
        largest effects come first.
        """
        require_positive("fdr", fdr, at_most=1)
        results, component = self._gene_results(), self._component(component)
        columns = {name: results[f"{component}_{name}"].numpy() for name in ("effect", "sd", "pip")}
        columns["qvalue"] = q_values(columns["pip"])
        genes, topics = np.nonzero(columns["qvalue"] <= fdr)
        order = np.lexsort((-np.abs(columns["effect"][genes, topics]), topics))
        genes, topics = genes[order], topics[order]
        labels = {"topic": np.array(self.topics, dtype=object)[topics], "gene": self.get_var_names()[genes]}
        return pd.DataFrame(labels | {name: values[genes, topics] for name, values in columns.items()})

    def _gene_tables(self) -> dict[str, pd.DataFrame]:
        return {component: self.get_loadings(component) for component in self.module.components()}

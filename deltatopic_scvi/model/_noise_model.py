"""What NoisyTopic says about genes: means, dispersions, variance and differences in noise."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from anndata import AnnData

from .._checks import require_choice, require_positive
from .._keys import DISPERSIONS, MEANS
from ..data import Cells
from ..module import NoisyTopicModule, finish_fit
from ..tl._noise import differential_noise
from ._ranking import top_genes
from ._topic_model import TopicModel


class NoiseModel(TopicModel):
    """A topic model with a mean μ and a dispersion φ for each gene and topic."""

    module: NoisyTopicModule

    def _summarise_genes(self, cells: Cells) -> dict[str, torch.Tensor]:
        if not self._holds_training_data():
            raise ValueError(
                "This model was saved midway through training, and its last steps need the cells that it was "
                "trained on. Load it with those."
            )
        return finish_fit(self.module, cells, np.sort(cells.rows(self.train_indices)))

    def get_topic_means(self) -> pd.DataFrame:
        """Genes x topics: μ, a gene's expected counts over the cell's total, in a cell of one topic alone."""
        self._require_trained()
        return self._table(self.module.topic_means())

    def get_dispersions(self) -> pd.DataFrame:
        """Genes x topics: φ, the squared coefficient of variation of true expression; 0 for plain Poisson."""
        self._require_trained()
        pure = torch.eye(self.n_topics).to(self.module.bias)
        return self._table(self.module.decoder(self._weights()).dispersions(pure).T)

    def get_expression_variance(self) -> pd.DataFrame:
        """Genes x topics: μ²φ, the variance of true expression among cells of one topic alone."""
        return self.get_topic_means() ** 2 * self.get_dispersions()

    def get_loadings(self) -> pd.DataFrame:
        """Genes x topics: the natural-log fold change of each topic's μ over the topics' geometric mean."""
        self._require_trained()
        folds = self.module.log_folds()
        return self._table(folds - folds.mean(1, keepdim=True))

    def get_top_genes(self, n_genes: int = 10, *, direction: str = "up") -> pd.DataFrame:
        """Ranks x topics: the names of the genes with the largest loadings.

        `direction` is `"up"`, `"down"` for the most negative, or `"both"` to rank by size.
        """
        return top_genes(self.get_loadings(), n_genes, direction)

    def get_variance_components(self, *, shares: bool = False) -> pd.DataFrame:
        """Split the variance, over the training cells, of each gene's counts divided by the cell's total.

        Returns
        -------
        For each gene, what differences between the cells' `topics` explain, what Gamma `noise` explains and
        what Poisson `sampling` explains. Batch offsets are left out. With `shares`, each row sums to 1.
        """
        values = self._gene_results()["variance_components"].numpy()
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
        One row a `gene`, the surest first: its two means and shrunken dispersions, the natural `log_ratio` of
        the first dispersion to the second and its `sd`, the `effect` that the means leave unexplained, and
        `pvalue` and `qvalue`.
        """
        if self.module.dispersion != "gene-topic":
            raise ValueError(
                f"With `dispersion={self.module.dispersion!r}`, topics can't differ in noise. "
                "Train with `dispersion='gene-topic'`."
            )
        require_positive("fdr", fdr, at_most=1)
        require_positive("min_fold", min_fold)
        if min_fold < 1:
            raise ValueError(f"`min_fold` is a ratio and must be at least 1, not {min_fold!r}.")
        require_choice("first", str(first), self.topics)
        require_choice("second", str(second), [topic for topic in self.topics if topic != str(first)])
        pair, results = [self.topics.index(str(topic)) for topic in (first, second)], self._gene_results()
        means, logs = self.get_topic_means().to_numpy()[:, pair], results["log_dispersions"][:, pair].numpy()
        sd = results["contrast_variance"][:, pair].sum(1).sqrt().numpy()
        names = ["mean_first", "mean_second", "dispersion_first", "dispersion_second"]
        table = pd.DataFrame(np.hstack([means, np.exp(logs)]), columns=names)
        table.insert(0, "gene", self.genes)
        table = table.join(differential_noise(means, logs, sd, min_fold))
        return table[table["qvalue"] <= fdr].sort_values("pvalue", kind="stable", ignore_index=True)

    def _gene_tables(self) -> dict[str, pd.DataFrame]:
        return {"beta": self.get_loadings()}

    def annotate(self, adata: AnnData | None = None, *, refine: bool = True) -> None:
        """Write the results into `adata`, by default the model's own, for scanpy and `dt.pl`.

        Beside what the other models write, `varm` gets `"topic_means"` and `"topic_dispersions"`.
        """
        super().annotate(adata, refine=refine)
        self._write_tables(
            self._data(adata), {MEANS: self.get_topic_means(), DISPERSIONS: self.get_dispersions()}
        )

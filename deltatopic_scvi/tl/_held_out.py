"""How well a model predicts genes that were hidden from it, in cells that it wasn't trained on."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.special import xlogy

from .._pooling import members, pool

_N_FOLDS = 6  # so that the genes that are seen still tell the topics
_MIN_GENES = 2 * _N_FOLDS
_MIN_CELLS = 20
_TEST_SHARE, _MAX_TEST_CELLS = 0.1, 2000
_BASELINE_CELLS = 10_000


class HeldOut:
    """A split of a model's cells, and of the test cells' genes into folds that are hidden in turn.

    Hiding random molecules instead would reward needless topics: with overdispersion, a gene's hidden
    molecules share their noise with those that are seen. Only the main modality is scored.
    """

    def __init__(self, model: Any, seed: int) -> None:
        cells, known = model.read(), model.registration
        # Genes are matched by name, so one whose name repeats can't be hidden alone.
        genes = np.flatnonzero(~model.genes.duplicated(keep=False))
        if len(cells) < _MIN_CELLS or len(genes) < _MIN_GENES:
            raise ValueError(
                f"Scoring needs at least {_MIN_CELLS} cells and {_MIN_GENES} uniquely named genes, and there "
                f"are {len(cells)} and {len(genes)}."
            )
        rng = np.random.default_rng(seed)
        test, train = np.split(
            rng.permutation(len(cells)), [min(int(_TEST_SHARE * len(cells)), _MAX_TEST_CELLS)]
        )
        self.train_rows, self.test_rows = np.sort(train), np.sort(test)
        self._folds = [np.sort(fold) for fold in np.array_split(rng.permutation(genes), _N_FOLDS)]
        tested, others = (cells.read(np.sort(rows)) for rows in (test, train[:_BASELINE_CELLS]))
        layers = known.layers_of(known.modalities[0])
        self._counts = {
            key: tested.counts[layer].to_scipy()
            for key, layer in zip(model.count_layers, layers, strict=True)
        }
        named = {key: counts for key, counts in self._counts.items() if key is not None}
        obs = model.adata.obs.iloc[self.test_rows]
        self._test = AnnData(
            self._counts.get(None), obs=obs, var=pd.DataFrame(index=model.genes), layers=named
        )
        self._baseline = np.zeros(len(test))
        for layer, counts in zip(layers, self._counts.values(), strict=True):
            sums = pool(
                others.counts[layer].to_scipy(), members(others.batch.numpy(), model.module.n_batches)
            )
            overall = sums.sum(1, keepdims=True) + 0.5
            # Each batch's average cell, smoothed toward that of all batches.
            averages = (sums + overall / overall.mean()).T[tested.batch.numpy()]
            for fold in self._folds:
                self._baseline += _within_fold(counts[:, fold], averages[:, fold])
        self._molecules_a_cell = sum(counts[:, genes].sum() for counts in self._counts.values()) / len(test)

    def gains(self, model: Any) -> np.ndarray:
        """What each test cell gains over its batch's average cell; their mean is in nats a hidden molecule."""
        total = -self._baseline
        for fold in self._folds:
            seen = self._test[:, np.setdiff1d(np.arange(self._test.n_vars), fold)]
            for layer, counts in self._counts.items():
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".* genes are missing from the data")
                    predicted = model.get_normalized_expression(
                        seen, layer=layer, gene_list=self._test.var_names[fold], return_numpy=True
                    )
                total += _within_fold(counts[:, fold], predicted)
        return total / self._molecules_a_cell


def _within_fold(counts: sparse.csr_matrix, predicted: np.ndarray) -> np.ndarray:
    """Each cell's multinomial log-likelihood of which of the fold's genes each molecule belongs to."""
    predicted = predicted.astype(float).clip(1e-30)
    return xlogy(counts.toarray(), predicted / predicted.sum(1, keepdims=True)).sum(1)

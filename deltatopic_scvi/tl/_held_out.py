"""How well a model predicts genes that were hidden from it, in cells that it wasn't trained on."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.special import xlogy

_N_FOLDS = 6  # so that the genes that are seen still tell the topics
_MIN_GENES = 2 * _N_FOLDS
_MIN_CELLS = 20
_TEST_SHARE, _MAX_TEST_CELLS = 0.1, 2000
_BASELINE_CELLS = 10_000


class HeldOut:
    """A split of the cells, and of the test cells' genes into folds that are hidden in turn.

    Hiding random molecules instead would reward needless topics: with overdispersion, a gene's hidden
    molecules share their noise with those that are seen.
    """

    def __init__(self, adata: AnnData, model: Any, seed: int) -> None:
        # Genes are matched by name, so one whose name repeats can't be hidden alone.
        genes = np.flatnonzero(~adata.var_names.duplicated(keep=False) & adata.var_names.isin(model.genes))
        if adata.n_obs < _MIN_CELLS or len(genes) < _MIN_GENES:
            raise ValueError(
                f"Scoring needs at least {_MIN_CELLS} cells and {_MIN_GENES} uniquely named genes, and there "
                f"are {adata.n_obs} and {len(genes)}."
            )
        rng = np.random.default_rng(seed)
        test, train = np.split(
            rng.permutation(adata.n_obs), [min(int(_TEST_SHARE * adata.n_obs), _MAX_TEST_CELLS)]
        )
        self.train_rows, self.test_rows = np.sort(train), np.sort(test)
        self._folds = [np.sort(fold) for fold in np.array_split(rng.permutation(genes), _N_FOLDS)]
        self._layers = model.count_layers
        self._test, others = (adata[np.sort(rows)].to_memory() for rows in (test, train[:_BASELINE_CELLS]))
        self._counts = {layer: _counts(self._test, layer) for layer in self._layers}
        self._baseline = np.zeros(len(test))
        for layer, counts in self._counts.items():
            for cells, average in _batch_averages(
                self._test, others, layer, model.get_setup_arg("batch_key")
            ):
                for fold in self._folds:
                    self._baseline[cells] += _within_fold(counts[cells][:, fold], average[None, fold])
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


def _counts(adata: AnnData, layer: str | None) -> sparse.csr_matrix:
    return sparse.csr_matrix(adata.X if layer is None else adata.layers[layer], dtype=float)


def _batch_averages(
    test: AnnData, others: AnnData, layer: str | None, batch_key: str | None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each batch's test cells, and its gene sums in the other cells, smoothed toward those of all batches."""
    batch, other_batch = (
        np.zeros(part.n_obs) if batch_key is None else part.obs[batch_key].to_numpy()
        for part in (test, others)
    )
    counts = _counts(others, layer)
    pooled = np.asarray(counts.sum(0)).ravel() + 0.5
    return [
        (batch == name, counts.T @ (other_batch == name) + pooled / pooled.mean())
        for name in pd.unique(batch)
    ]

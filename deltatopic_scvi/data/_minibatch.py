"""Some cells, as the module takes them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from anndata import AnnData
from numpy.typing import NDArray
from scipy import sparse
from scvi import REGISTRY_KEYS

from ..kernels import SparseCounts, to_device
from ._matrix import CountMatrix

Rows = NDArray[np.int64]

CONDITION_KEY, COVARIATES_KEY = "condition", "covariates"
"""Our additions to scvi's registry keys."""


@dataclass
class Minibatch:
    """Layers are those of all modalities. A cell that lacks a layer has no counts in it."""

    counts: dict[str, SparseCounts]
    measured: dict[str, torch.Tensor]
    """For each layer, 1 for each of the model's features that the data has, and 0 for the others."""
    batch: torch.Tensor
    labels: torch.Tensor
    condition: torch.Tensor
    """Codes of `condition_key`; -1 where new data doesn't say."""
    covariates: torch.Tensor
    """Cells x columns, centred on the training cells: scaled numbers, and a column per category."""
    features: torch.Tensor | None = None
    """The encoder's fixed features, for cells that training meets again and again."""

    def __len__(self) -> int:
        return len(self.batch)

    def totals(self) -> torch.Tensor:
        """Each cell's molecules in all layers."""
        return torch.stack([counts.totals for counts in self.counts.values()]).sum(0)

    def has_layers(self, layers: Iterable[str]) -> NDArray[np.bool_]:
        """Cells x layers, known without waiting for the device."""
        return np.stack([np.diff(self.counts[layer].host_offsets) > 0 for layer in layers], 1)

    def take(self, rows: Rows) -> "Minibatch":
        """A copy of some of the cells, on the device where they lie."""
        index = to_device(torch.from_numpy(rows), self.batch.device)
        counts = {layer: counts.take(rows) for layer, counts in self.counts.items()}
        return Minibatch(counts, self.measured, *self._per_cell(lambda values: values[index]))

    def to(self, device: torch.device) -> "Minibatch":
        """The same cells on `device`."""
        return Minibatch(
            {layer: counts.to(device) for layer, counts in self.counts.items()},
            {layer: to_device(mask, device) for layer, mask in self.measured.items()},
            *self._per_cell(lambda values: to_device(values, device)),
        )

    def _per_cell(self, change: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
        tensors = (self.batch, self.labels, self.condition, self.covariates, self.features)
        return [None if tensor is None else change(tensor) for tensor in tensors]

    @classmethod
    def from_scvi(cls, tensors: Mapping[str, Any], n_features: Mapping[str, int]) -> "Minibatch":
        """From a batch of scvi's own loader, which knows nothing of matching genes by name."""
        counts = {}
        for layer, width in n_features.items():
            dense = tensors.get(layer, tensors[REGISTRY_KEYS.X_KEY]).to_dense().cpu().numpy()
            if dense.shape[1] != width:
                raise ValueError(
                    f"scvi's loader gave {dense.shape[1]} features of {layer!r}, and the model has {width}. "
                    "Cut the data down to `model.genes`, or read it with `model.read(adata)`."
                )
            counts[layer] = CountMatrix(AnnData(sparse.csr_matrix(dense)), None).read()
        batch = tensors[REGISTRY_KEYS.BATCH_KEY]
        keys = (REGISTRY_KEYS.BATCH_KEY, REGISTRY_KEYS.LABELS_KEY, CONDITION_KEY)
        batch, labels, condition = (tensors.get(key, 0 * batch).flatten().long() for key in keys)
        covariates = tensors.get(COVARIATES_KEY, torch.zeros(len(batch), 0))
        measured = {layer: torch.ones(width) for layer, width in n_features.items()}
        return cls(counts, measured, batch, labels, condition, covariates)

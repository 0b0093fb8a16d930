"""An AnnData's cells as a model sees them."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from numpy.typing import NDArray

from ..kernels import SparseCounts, to_device
from ._genes import align_genes
from ._matrix import CountMatrix

Rows = NDArray[np.int64]

_SAMPLE_RUN = 32
_DENSE_VALUES_A_CHUNK, _DENSE_VALUES_IN_CACHE = 2**24, 2**21


class Tensors(TypedDict):
    """Some cells, as the modules take them."""

    counts: dict[str, SparseCounts]
    batch: torch.Tensor
    labels: torch.Tensor
    measured: torch.Tensor
    """1 for each of the model's genes that the data has, and 0 for the others."""


def take(tensors: Tensors, rows: Rows) -> Tensors:
    """A copy of some of the cells, on the device where they lie."""
    index = to_device(torch.from_numpy(rows), tensors["batch"].device)
    return Tensors(
        counts={layer: counts.take(rows) for layer, counts in tensors["counts"].items()},
        batch=tensors["batch"][index],
        labels=tensors["labels"][index],
        measured=tensors["measured"],
    )


def move(tensors: Tensors, device: torch.device) -> Tensors:
    """The same cells on `device`."""
    return Tensors(
        counts={layer: counts.to(device) for layer, counts in tensors["counts"].items()},
        batch=to_device(tensors["batch"], device),
        labels=to_device(tensors["labels"], device),
        measured=to_device(tensors["measured"], device),
    )


def cells_in_cache(n_genes: int, device: torch.device) -> int:
    """How many cells to work on at once, where each step makes a dense cells x genes array."""
    return max((_DENSE_VALUES_IN_CACHE if device.type == "cpu" else _DENSE_VALUES_A_CHUNK) // n_genes, 16)


class Cells:
    """Reads cells from memory or disk, with their counts checked and their genes in the model's order.

    Parameters
    ----------
    layers
        For each of the model's layers, its key in `adata.layers`, or `None` for `X`.
    genes
        The model's genes.
    batch, labels
        Each cell's integer codes.
    """

    def __init__(
        self, adata: AnnData, layers: Mapping[str, str | None], genes: pd.Index, batch: Rows, labels: Rows
    ) -> None:
        places = align_genes(genes, adata.var_names)
        self._matrices = {name: CountMatrix(adata, key, places, len(genes)) for name, key in layers.items()}
        self._measured = torch.ones(len(genes), dtype=torch.float32)
        if places is not None:
            self._measured[:] = torch.from_numpy(np.isin(np.arange(len(genes)), places))
        self.batch, self.labels = batch, labels
        self.names = adata.obs_names
        self.on_disk = any(matrix.on_disk for matrix in self._matrices.values())

    def __len__(self) -> int:
        return len(self.names)

    def rows(self, indices: Any = None) -> Rows:
        """Row numbers, from the positions, mask or cell names that a user gives; by default all."""
        everything = np.arange(len(self))
        wanted = everything if indices is None else np.atleast_1d(np.asarray(indices))
        if wanted.size and wanted.dtype.kind in "OUT":
            wanted = pd.Series(everything, self.names).loc[wanted].to_numpy()
        rows = everything[wanted] if wanted.size else everything[:0]
        if not rows.size:
            raise ValueError("No cell is selected: `indices` or the AnnData is empty.")
        return rows

    def read(self, rows: Rows | None = None) -> Tensors:
        """Some cells in the order given, or all, on the CPU."""
        index = slice(None) if rows is None else rows
        return Tensors(
            counts={name: matrix.read(rows) for name, matrix in self._matrices.items()},
            batch=torch.from_numpy(self.batch[index]),
            labels=torch.from_numpy(self.labels[index]),
            measured=self._measured,
        )

    def chunks(self, rows: Rows, device: torch.device, size: int | None = None) -> Iterator[Tensors]:
        """The cells in the order given, `size` at a time; by default as many as keep a dense chunk small."""
        size = size or int(np.clip(_DENSE_VALUES_A_CHUNK // len(self._measured), 256, 8192))
        for first in range(0, len(rows), size):
            yield move(self.read(rows[first : first + size]), device)

    def sample(self, rows: Rows, size: int, rng: np.random.Generator) -> Rows:
        """At most about `size` of the ascending `rows`, in short runs where reading one by one is slow."""
        if len(rows) <= size:
            return rows
        if not self.on_disk:
            return np.sort(rng.choice(rows, size, replace=False))
        strata = np.linspace(0, len(rows), size // _SAMPLE_RUN + 1).astype(int)
        starts = rng.integers(strata[:-1], strata[1:] - _SAMPLE_RUN + 1)
        return rows[(starts[:, None] + np.arange(_SAMPLE_RUN)).ravel()]

    def fingerprint(self) -> str:
        """A digest of the cells' names and codes and of some of their counts, to tell data sets apart."""
        digest = hashlib.sha256("\n".join(self.names).encode())
        rows = self.sample(self.rows(), 1024, np.random.default_rng(0))
        for array in (
            self.batch,
            self.labels,
            *(counts.values.numpy() for counts in self.read(rows)["counts"].values()),
        ):
            digest.update(array.tobytes())
        return digest.hexdigest()

"""A data set's cells as a model sees them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from numpy.typing import NDArray

from .._checks import some
from .._genes import is_gene
from ._layer import Layer
from ._minibatch import Minibatch, Rows

_SAMPLE_RUN = 32
_DENSE_VALUES_A_CHUNK = 2**24
_CELLS_A_CHUNK = (256, 8192)
_MOST_VALUES_TO_CHECK, _CHECKED_RUN, _RUNS_A_CHECKED_ONE = 500_000_000, 256, 16
CPU = torch.device("cpu")


@dataclass(eq=False)
class Cells:
    """Reads minibatches from memory or disk, with their counts checked and their features in the model's order."""

    names: pd.Index
    layers: dict[str, Layer]
    batch: Rows
    labels: Rows
    condition: Rows
    covariates: NDArray[np.float32]

    @classmethod
    def of_layers(cls, adata: AnnData, keys: Sequence[str | None]) -> "Cells":
        """The genes of some layers, named by their places, for a tool that has no model."""
        genes, codes = adata.var[is_gene(adata.var)], np.zeros(adata.n_obs, np.int64)
        layers = {str(place): Layer(adata, key, genes) for place, key in enumerate(keys)}
        return cls(adata.obs_names, layers, codes, codes, codes, np.zeros((adata.n_obs, 0), np.float32))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def on_disk(self) -> bool:
        """Whether any layer is read from a file."""
        return any(layer.matrix is not None and layer.matrix.on_disk for layer in self.layers.values())

    def rows(self, indices: Any = None) -> Rows:
        """Row numbers, from the positions, mask or cell names that a user gives; by default all."""
        if isinstance(indices, pd.Series) and pd.api.types.is_bool_dtype(indices):
            indices = self._mask_by_name(indices)
        everything = np.arange(len(self))
        wanted = everything if indices is None else np.atleast_1d(np.asarray(indices))
        if wanted.size and wanted.dtype.kind in "OUT":
            wanted = pd.Series(everything, self.names).loc[wanted].to_numpy()
        rows = everything[wanted] if wanted.size else everything[:0]
        if not rows.size:
            raise ValueError("No cell is selected: `indices` or the AnnData is empty.")
        return rows

    def _mask_by_name(self, mask: pd.Series) -> NDArray[np.bool_]:
        if not (isinstance(mask.index, pd.RangeIndex) or mask.index.equals(self.names)):
            if mask.index.has_duplicates or not self.names.isin(mask.index).all():
                raise ValueError(
                    f"`indices` is a mask over other cells ({some(mask.index)}), and must name each of the data's "
                    "once. Pass `.to_numpy()` to apply it by position."
                )
            mask = mask.loc[self.names]
        return mask.to_numpy(bool, na_value=False)

    def read(self, rows: Rows | None = None, *, counts: bool = True) -> Minibatch:
        """Some cells in the order given, or all, on the CPU. Predictions need no `counts`."""
        index = slice(None) if rows is None else rows
        return Minibatch(
            {name: layer.read(rows, len(self)) for name, layer in self.layers.items() if counts},
            {name: layer.measured for name, layer in self.layers.items()},
            *(torch.from_numpy(x[index]) for x in (self.batch, self.labels, self.condition, self.covariates)),
        )

    def chunk_size(self, device: torch.device, *, dense: bool = True) -> int:
        """As many cells as keep a dense chunk small. Only the CPU's kernels never make one unasked."""
        values = _DENSE_VALUES_A_CHUNK * (1 if dense or device != CPU else 2)
        width = max(len(layer.measured) for layer in self.layers.values())
        return int(np.clip(values // width, *_CELLS_A_CHUNK))

    def chunks(
        self, rows: Rows | None = None, device: torch.device = CPU, size: int | None = None
    ) -> Iterator[Minibatch]:
        """The cells in the order given, `size` or else `chunk_size` at a time."""
        rows = np.arange(len(self)) if rows is None else rows
        size = size or self.chunk_size(device)
        for first in range(0, len(rows), size):
            yield self.read(rows[first : first + size]).to(device)

    def filled(self, groupings: Sequence[NDArray] = ()) -> pd.DataFrame:
        """Cells x layers: whether there are counts. This checks them all, or of a very large file a sample.

        That sample still settles whether each group of the `groupings` has any. Every read checks its counts again,
        so nothing is ever computed from unchecked ones.
        """
        lengths = {name: layer.stored_lengths() for name, layer in self.layers.items()}
        known = [part for part in lengths.values() if part is not None]
        if len(known) < len(lengths) or sum(part.sum() for part in known) <= _MOST_VALUES_TO_CHECK:
            return self.totals() > 0
        filled, rows = pd.DataFrame(lengths) > 0, self.rows()
        checked = rows // _CHECKED_RUN % _RUNS_A_CHECKED_ONE == 0
        filled.loc[checked] = (self.totals(rows[checked], _CHECKED_RUN) > 0).to_numpy()
        for groups in (np.zeros(len(self)), *groupings):
            # What is stored may be zeros, or features that are left out.
            codes = pd.factorize(groups)[0]
            is_sure = (filled & checked[:, None]).groupby(codes).transform("any")
            doubtful = (filled & ~is_sure).any(axis=1).to_numpy()
            filled.loc[doubtful] = (self.totals(rows[doubtful]) > 0).to_numpy()
            checked |= doubtful
        return filled

    def totals(self, rows: Rows | None = None, size: int | None = None) -> pd.DataFrame:
        """Cells x layers: the molecules, from a pass that checks every count."""
        parts = [
            torch.stack([counts.totals for counts in chunk.counts.values()], 1)
            for chunk in self.chunks(rows, size=size)
        ]
        values = torch.cat([torch.zeros(0, len(self.layers)), *parts]).numpy()
        return pd.DataFrame(values, columns=list(self.layers), dtype=float)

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
        """A digest of the cells' names, covariates and counts, to tell data sets apart."""
        digest = hashlib.sha256("\n".join(self.names).encode())
        for array in (self.batch, self.labels, self.condition, self.covariates):
            digest.update(array.tobytes())
        for chunk in self.chunks():
            for counts in chunk.counts.values():
                for array in (counts.host_offsets, counts.genes.numpy(), counts.values.numpy()):
                    digest.update(array.data)
        return digest.hexdigest()

"""One layer of counts: where it lies in the data, and its features and cells in the model's order."""

import numpy as np
import pandas as pd
import torch
from anndata import AnnData

from .._checks import some
from .._genes import Places, match_genes
from ..kernels import SparseCounts
from ._matrix import CountMatrix
from ._minibatch import Rows

_CELLS_TO_TELL_COUNTS = 256


class Layer:
    """Reads the layer `key` of `adata`, or `X`; with no `adata`, every cell lacks the layer.

    `features` are the model's, and `row_places` each cell's row in `adata` or -1, if the two differ.
    Errors say `where` the layer is.
    """

    def __init__(
        self,
        adata: AnnData | None,
        key: str | None,
        features: pd.DataFrame,
        row_places: Rows | None = None,
        *,
        where: str = "",
    ) -> None:
        self._row_places, self._n_features = row_places, len(features)
        self.measured = torch.ones(len(features), dtype=torch.float32)
        self.matrix: CountMatrix | None = None
        if adata is None:
            return
        source = adata if key is not None else source_of_x(adata)
        places = feature_places(features, source.var)
        self.matrix = CountMatrix(source, key, places, len(features))
        if source is not adata:
            self.matrix.name = "`adata.raw.X`"
        self.matrix.name += where
        if places is not None:
            self.measured[:] = torch.from_numpy(np.isin(np.arange(len(features)), places))

    def stored_lengths(self) -> Rows | None:
        """Each cell's number of stored values, if a file tells them without being read."""
        lengths = None if self.matrix is None else self.matrix.stored_lengths()
        if lengths is None or self._row_places is None:
            return lengths
        return np.where(self._row_places >= 0, lengths[self._row_places], 0)

    def read(self, rows: Rows | None, n_cells: int) -> SparseCounts:
        """Some of the `n_cells` in the order given, or all."""
        if self.matrix is not None and self._row_places is None:
            return self.matrix.read(rows)
        rows = np.arange(n_cells) if rows is None else rows
        places = np.full(len(rows), -1) if self._row_places is None else self._row_places[rows]
        present, lengths, per_cell = places >= 0, np.zeros(len(rows) + 1, np.int64), torch.zeros(2, len(rows))
        genes, values = torch.zeros(0, dtype=torch.int32), torch.zeros(0)
        if self.matrix is not None and present.any():
            counts = self.matrix.read(places[present])
            genes, values, lengths[1:][present] = counts.genes, counts.values, np.diff(counts.host_offsets)
            per_cell[:, torch.from_numpy(present)] = torch.stack([counts.totals, counts.log_coefficients])
        return SparseCounts(lengths.cumsum(), genes, values, per_cell[0], per_cell[1], self._n_features)


def feature_places(features: pd.DataFrame, var: pd.DataFrame) -> Places | None:
    """For each row of `var`, its place among the model's `features` or -1; `None` if the two are alike."""
    places = match_genes(features, var)
    if (places < 0).all():
        raise ValueError(
            f"Only 0 of the model's {len(features)} genes match the data's. The model has {some(features.index)}, "
            f"and the data {some(var.index)}. Use the same species, and put names of the model's kind (Ensembl "
            "ids or symbols) in `var_names`, `var['gene_id']` or `var['gene_symbol']`."
        )
    return None if np.array_equal(places, np.arange(len(features))) else places


def holds_counts(adata: AnnData) -> bool:
    """Whether `X` looks like raw counts."""
    try:
        return bool(
            CountMatrix(adata, None).read(np.arange(min(adata.n_obs, _CELLS_TO_TELL_COUNTS))).totals.any()
        )
    except ValueError:
        return False


def source_of_x(adata: AnnData) -> AnnData:
    """`adata`, or its `raw` if the counts are there and not in `X`, as in CELLxGENE's files."""
    if adata.raw is None or holds_counts(adata):
        return adata
    raw = AnnData(adata.raw.X, var=adata.raw.var)
    return raw if holds_counts(raw) else adata

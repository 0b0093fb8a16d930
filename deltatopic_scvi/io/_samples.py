"""Several samples in one AnnData."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, Literal, TypeVar

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._checks import some
from .._keys import AMBIGUOUS, SPLICED, UNSPLICED, layer_names
from ._builder import as_counts, select
from ._dialects import COUNTS, holds_counts
from ._files import option

Join = Literal["exact", "inner", "outer"]
AnyPath = TypeVar("AnyPath", bound=PurePath)
_ENDING = re.compile(
    r"([-_.]((filtered|raw)_\w+_bc_)?matrix\.(mtx|h5)|\.(h5ad|h5mu|h5|loom|zarr|mtx|csv|tsv|txt))?(\.gz)?$"
)


def name_samples(paths: Sequence[AnyPath]) -> dict[str, AnyPath]:
    """Name each full path by the part that tells it from the others: `a/Solo.out`, `b/Solo.out` give a and b."""
    parts = [type(path)(os.path.normpath(path)).parts for path in paths]
    while all(len(part) > 1 and part[0] == parts[0][0] for part in parts):
        parts = [part[1:] for part in parts]
    while all(len(part) > 1 and part[-1] == parts[0][-1] for part in parts):
        parts = [part[:-1] for part in parts]
    # On Windows, the first part may be a drive.
    names = [_ENDING.sub("", "_".join(piece.strip(":\\/") for piece in part), count=1) for part in parts]
    if len(set(names)) < len(names):
        raise ValueError(
            f"These paths give repeated sample names: {names}. List each sample once, or name them: "
            "{'name': path, ...} (NAME=PATH)."
        )
    return dict(zip(names, paths, strict=True))


def _matrices(sample: AnnData) -> dict[str, Any]:
    layers = {name: sample.layers[name] for name in layer_names(sample)}
    return layers if sample.X is None else layers | {"X": sample.X}


def _is_empty(matrix: Any) -> bool:
    return not np.any(matrix.data if sparse.issparse(matrix) else matrix)


def require_counts(samples: Mapping[str, AnnData]) -> None:
    """Refuse a sample without counts, or without those of a layer that another sample has."""
    empty = {
        name: {key: _is_empty(matrix) for key, matrix in _matrices(sample).items()}
        for name, sample in samples.items()
    }
    for name, own in empty.items():
        # One file may hold annotations alone.
        if all(own.values()) and (own or len(samples) > 1):
            raise ValueError(
                f"Sample {name!r} is empty: it has no counts. Leave it out, or quantify it again."
            )
        for key in (SPLICED, UNSPLICED, COUNTS, "X"):
            if own.get(key) and not all(other.get(key, True) for other in empty.values()):
                raise ValueError(
                    f"Sample {name!r} has no counts in {key!r}, unlike the others. Leave it out, or quantify it again."
                )


def _share_layers(samples: Mapping[str, AnnData]) -> None:
    """Stacking would fill a layer that a sample lacks with zeros, which would pass for counts."""
    # Some tools' ambiguous counts have joined their spliced ones, so zero is right for those.
    for layer in sorted({name for sample in samples.values() for name in layer_names(sample)} - {AMBIGUOUS}):
        having = [name for name, sample in samples.items() if layer in sample.layers]
        if not (lacking := [name for name in samples if name not in having]):
            continue
        if layer in (SPLICED, UNSPLICED, COUNTS) or holds_counts(samples[having[0]].layers[layer]):
            raise ValueError(f"Samples {lacking} lack the {layer} layer of {having}. Read them apart.")
        warnings.warn(f"Samples {lacking} lack the layer {layer!r}, so it is left out.", stacklevel=5)
        for name in having:
            del samples[name].layers[layer]


def concatenate(
    samples: Mapping[str, AnnData], sample_key: str | None, join: Join | Literal["any"]
) -> AnnData:
    """Stack the samples, which are spent, by gene name. Cells are named `barcode-sample`.

    `"any"` is an outer join that needs no gene in common.
    """
    _share_layers(samples)
    spliced = all({SPLICED, UNSPLICED} <= set(sample.layers) for sample in samples.values())
    var = _join_genes({name: sample.var for name, sample in samples.items()}, join)
    aligned = {name: _with_genes(sample, var.index) for name, sample in samples.items()}
    # Taken out of the samples one layer at a time, so that only one is ever held twice.
    stacked = {
        layer: sparse.vstack([sample.layers.pop(layer) for sample in aligned.values()], format="csr")
        for layer in ((SPLICED, UNSPLICED) if spliced else ())
    }
    # The genes agree by now; "outer" keeps annotations that only some samples have.
    adata = anndata.concat(
        aligned, join="outer", label=sample_key, index_unique="-", merge="same", uns_merge="same"
    )
    adata.var = var
    for layer, counts in stacked.items():
        adata.layers[layer] = counts
    return adata


def _join_genes(tables: Mapping[str, pd.DataFrame], join: str) -> pd.DataFrame:
    (first, var), *others = tables.items()
    for name, table in others:
        if var.index.equals(table.index):
            continue
        if not (var.index.is_unique and table.index.is_unique):
            raise ValueError(
                f"Samples {first!r} and {name!r} list different genes, and some names repeat, so they cannot "
                "be aligned. Name the genes by id."
            )
        shared, new = var.index.isin(table.index), ~table.index.isin(var.index)
        if join != "any" and not shared.any():
            raise ValueError(
                f"Samples {first!r} ({some(var.index)}) and {name!r} ({some(table.index)}) share no "
                f"gene. Name the genes alike in both; {option('var_names', 'id')} does so for quantifiers' output."
            )
        if join == "exact" and (new.any() or not shared.all()):
            odd = var.index[~shared].append(table.index[new])
            raise ValueError(
                f"{len(odd):,} genes, such as {some(odd)}, are in only one of samples {first!r} and "
                f"{name!r}. Pass {option('join', 'inner')} to drop them, or {option('join', 'outer')} if absent "
                "means a count of zero."
            )
        var = pd.concat([var, table[new]]) if join in ("outer", "any") and new.any() else var
        var = var[shared] if join == "inner" else var
    return var


def _with_genes(sample: AnnData, genes: pd.Index) -> AnnData:
    """The sample over `genes`; anndata would fill a dense matrix's absent genes with NaN."""
    if sample.var_names.equals(genes):
        return sample
    cells, columns = np.arange(sample.n_obs), sample.var_names.get_indexer(genes)
    return AnnData(
        None if sample.X is None else select(as_counts(sample.X), cells, columns),
        obs=sample.obs,
        var=pd.DataFrame(index=genes),
        obsm=dict(sample.obsm),
        uns=sample.uns,
        layers={name: select(as_counts(sample.layers[name]), cells, columns) for name in layer_names(sample)},
    )

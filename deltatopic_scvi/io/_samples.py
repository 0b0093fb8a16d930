"""Several samples in one AnnData."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._checks import some
from .._keys import SPLICED, UNSPLICED, layer_names
from ._builder import as_counts, select

Join = Literal["exact", "inner", "outer"]
_EXTENSIONS = (".gz", ".h5ad", ".loom", ".zarr")


def name_samples(paths: Sequence[Path]) -> dict[str, Path]:
    """Name each path by the part that tells it from the others: `a/Solo.out`, `b/Solo.out` give a and b."""
    full_paths = [Path(os.path.normpath(path.absolute())) for path in paths]
    common = os.path.commonpath([path.parent for path in full_paths])
    parts = [path.relative_to(common).parts for path in full_paths]
    while all(len(part) > 1 and part[-1] == parts[0][-1] for part in parts):
        parts = [part[:-1] for part in parts]
    names = ["_".join(part) for part in parts]
    for extension in _EXTENSIONS:
        names = [name.removesuffix(extension) for name in names]
    if len(set(names)) < len(names):
        raise ValueError(
            f"These paths give repeated sample names: {names}. List each sample once, or name them: "
            "{'name': path, ...}."
        )
    return dict(zip(names, paths, strict=True))


def concatenate(samples: Mapping[str, AnnData], sample_key: str | None, join: Join) -> AnnData:
    """Stack the samples, which are spent, by gene name. Cells are named `barcode-sample`."""
    spliced = [name for name, sample in samples.items() if {SPLICED, UNSPLICED} <= set(sample.layers)]
    if 0 < len(spliced) < len(samples):
        lacking = [name for name in samples if name not in spliced]
        raise ValueError(
            f"Samples {lacking} lack the spliced and unspliced layers of {spliced}. Read them apart."
        )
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


def _join_genes(tables: Mapping[str, pd.DataFrame], join: Join) -> pd.DataFrame:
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
        if not shared.any():
            raise ValueError(
                f"Samples {first!r} ({some(var.index)}) and {name!r} ({some(table.index)}) share no "
                "gene. Name the genes alike in both; var_names='id' does so for quantifiers' output."
            )
        if join == "exact" and (new.any() or not shared.all()):
            odd = var.index[~shared].append(table.index[new])
            raise ValueError(
                f"{len(odd):,} genes, such as {some(odd)}, are in only one of samples {first!r} and "
                f"{name!r}. Pass join='inner' to drop them, or join='outer' if absent means a count of zero."
            )
        var = pd.concat([var, table[new]]) if join == "outer" and new.any() else var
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

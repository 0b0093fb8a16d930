"""Finding the same cells and genes in two AnnData objects that spell them differently."""

import re

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray

from .. import _genes
from .._checks import some

# Split-pool and inDrop barcodes come in several runs of bases.
_BASES = re.compile(r"[ACGTN]{6,}(?:[-_+][ACGTN]{6,})*")
_SEPARATORS = str.maketrans("", "", "-_+")
# Unrelated droplet samples share a percent or two of their barcodes by chance.
_MIN_SHARE = 0.2
_MAX_STRAY_SHARE = 0.02
_NAME_THE_SAMPLES = (
    "Pass sample_key (--sample-key), the obs column that names each cell's sample, and give the source those "
    "names: {'name': path, ...} (NAME=PATH)."
)


def _split_name(name: str) -> tuple[str, str]:
    """A cell's barcode and the rest of its name, which stands for its sample."""
    bases = max(_BASES.findall(name), key=len, default=None)
    if bases is None:  # plate-based: velocyto writes `run:cell.bam`
        sample, _, cell = name.rpartition(":")
        return cell.removesuffix(".bam"), sample
    before, _, after = name.partition(bases)
    rest = (before + after.removeprefix("x").removeprefix("-1-")).strip("-_:. ")
    return bases.translate(_SEPARATORS), re.sub(r"[-_:.]+1$", "", rest) if before else rest


def _cell_table(adata: AnnData, sample_key: str | None, side: str) -> pd.DataFrame:
    names = adata.obs_names.tolist()
    if sample_key is None:
        rows = [_split_name(name) for name in names]
    else:
        labelled = zip(names, map(str, adata.obs[sample_key].tolist()), strict=True)
        rows = [(_split_name(name.removesuffix(f"-{sample}"))[0], sample) for name, sample in labelled]
    table = pd.DataFrame(rows, columns=["barcode", "sample"])
    repeated = table.duplicated().to_numpy()
    if repeated.any():
        raise ValueError(
            f"{side} has the same barcode more than once within what looks like one sample "
            f"({some(adata.obs_names[repeated])}), so matches would be ambiguous. {_NAME_THE_SAMPLES}"
        )
    return table.reset_index(names="position")


def match_cells(
    adata: AnnData, source: AnnData, sample_key: str | None, source_key: str | None
) -> tuple[NDArray[np.intp], dict[str, str]]:
    """Each cell's position in `source` or -1, and which sample of the source each sample paired with.

    Barcodes recur between samples, so whole samples are paired first and cells only within a pair.
    """
    if sample_key is None and source.obs_names.is_unique and adata.obs_names.is_unique:
        positions = source.obs_names.get_indexer(adata.obs_names)
        if (positions >= 0).all():
            return positions, {}
    ours, theirs = _cell_table(adata, sample_key, "adata"), _cell_table(source, source_key, "The source")
    hits = ours.merge(theirs, on="barcode", suffixes=("", "_source"))
    our_sizes, their_sizes = ours["sample"].value_counts(), theirs["sample"].value_counts()
    pairs = [
        (own, other)
        for (own, other), shared in hits.value_counts(["sample", "sample_source"]).items()
        if shared >= _MIN_SHARE * min(our_sizes[own], their_sizes[other])
    ]
    if not pairs:
        raise ValueError(
            f"Only {hits['position'].nunique():,} of {adata.n_obs:,} cells ({some(adata.obs_names)}) are "
            f"in the source ({some(source.obs_names)}), too few for the same sample. Check the path."
        )
    # Cell Ranger ends every lone sample's barcodes in -1, so that alone names nothing.
    names_count = source_key is not None or list(their_sizes.index) not in ([""], ["1"])
    named = set(our_sizes.index) & set(their_sizes.index) if names_count else set()
    if sample_key is not None and (empty := named - {own for own, other in pairs if own == other}):
        raise ValueError(
            f"Samples {sorted(empty)} share almost no barcodes with the source's samples of the same names. "
            "Check which path belongs to which sample."
        )
    named &= {own for own, other in pairs if own == other}
    pairs = [(own, other) for own, other in pairs if own == other or not {own, other} & named]
    samples = dict(sorted(pairs))
    is_paired = hits["sample"].map(samples) == hits["sample_source"]
    positions = np.full(adata.n_obs, -1)
    positions[hits["position"][is_paired]] = hits["position_source"][is_paired]

    # Cells found only outside their sample's partner show that the "sample" is really a mixture.
    strays = hits[(positions[hits["position"]] < 0) & hits["sample"].isin(set(samples) - named)]
    n_strays = strays.groupby("sample")["position"].nunique()
    is_mixed = (n_strays > _MAX_STRAY_SHARE * our_sizes[n_strays.index]).any()
    if is_mixed or len(set(samples.values())) < len(pairs):
        raise ValueError(
            f"The barcodes are ambiguous: adata's samples {sorted(our_sizes.index)} do not pair one to one "
            f"with the source's {sorted(their_sizes.index)}. {_NAME_THE_SAMPLES}"
        )
    return positions, samples


def match_genes(adata: AnnData, source: AnnData) -> NDArray[np.intp]:
    """Each gene's position in `source` or -1, if enough of them are there."""
    positions = _genes.match_genes(source.var, adata.var)
    if (n_matched := (positions >= 0).sum()) < _MIN_SHARE * min(adata.n_vars, source.n_vars):
        raise ValueError(
            f"Only {n_matched:,} of {adata.n_vars:,} genes ({some(adata.var_names)}) are in the source "
            f"({some(source.var_names)}). Put names of the source's kind in adata.var['gene_id'] or "
            "adata.var['gene_symbol']."
        )
    return positions

"""Adding spliced and unspliced counts to data that is already annotated."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from anndata import AnnData

from .._checks import require_column
from .._keys import AMBIGUOUS, ATTACHED, SAMPLE, SPLICED, UNSPLICED, layer_names
from ._builder import as_counts, select
from ._matching import match_cells, match_genes
from ._read import Paths, read_counts


@dataclass(frozen=True)
class LayerMatch:
    """What `attach_layers` found of the annotated data in the source."""

    n_cells_matched: int
    n_cells: int
    n_genes_matched: int
    n_genes: int
    samples: dict[str, str]
    """The source's sample for each of the data's; empty if all cells matched by their full names."""

    def __str__(self) -> str:
        pairs = ", ".join(f"{own!r} from {other!r}" for own, other in self.samples.items())
        return (
            f"Matched {self.n_cells_matched:,} of {self.n_cells:,} cells and {self.n_genes_matched:,} of "
            f"{self.n_genes:,} genes" + (f" (samples: {pairs})." if len(self.samples) > 1 else ".")
        )


def attach_layers(
    adata: AnnData,
    source: AnnData | Paths,
    *,
    sample_key: str | None = None,
    overwrite: bool = False,
    **read_options: Any,
) -> LayerMatch:
    """Add spliced and unspliced counts to annotated data, in place.

    Cells are matched by the bases of their barcodes, so `sample:AAACx`, `AAAC-1` and `sample_AAAC` agree,
    and only within one sample. Genes are matched by id or symbol. Samples that cannot be paired one to one
    are refused, and `adata` is then left as it was.

    Parameters
    ----------
    adata
        Gains `layers["spliced"]`, `layers["unspliced"]` and, if the source has it, `layers["ambiguous"]`. Cells and
        genes that the source lacks get zeros, and False in `obs["layers_attached"]` or `var["layers_attached"]`.
    source
        An AnnData with those layers, or whatever `read_counts` takes.
    sample_key
        The column of `adata.obs` that names each cell's sample. By default samples are told apart by
        what surrounds the barcode, and paired with the source's by the barcodes that they share: at least a
        fifth of the smaller one's. Equal names decide between candidates.
    overwrite
        Replace layers that `adata` already has, such as ones that scVelo has normalised.
    **read_options
        Passed to `read_counts`.

    Returns
    -------
    The numbers of cells and genes that matched, and how the samples were paired.

    Examples
    --------
    >>> attach_layers(adata, "sample.loom")
    >>> attach_layers(adata, {"tumour": "t.loom", "normal": "n.loom"}, sample_key="tissue")
    """
    if sample_key is not None:
        require_column(adata.obs, sample_key, "obs", ValueError)
    if not overwrite and (present := sorted({SPLICED, UNSPLICED, AMBIGUOUS} & set(adata.layers))):
        raise ValueError(f"adata already has the layers {present}. Pass overwrite=True to replace them.")
    source_keys = [sample_key, SAMPLE]
    if isinstance(source, AnnData):
        if read_options:
            raise TypeError(f"{sorted(read_options)} apply to reading files, but the source is an AnnData.")
    else:
        if not isinstance(source, str | os.PathLike):
            source_keys = [read_options.setdefault("sample_key", "_source_sample")]
        source = read_counts(source, **read_options)
        source = (
            source
            if isinstance(source, AnnData)
            else next((part for part in source.mod.values() if SPLICED in part.layers), AnnData())
        )
    if not {SPLICED, UNSPLICED} <= set(source.layers):
        raise ValueError(f"The source needs spliced and unspliced layers, but has {layer_names(source)}.")

    source_key = next((key for key in source_keys if key in source.obs), None)
    cells, samples = match_cells(adata, source, sample_key, source_key)
    genes = match_genes(adata, source)
    layers = {
        name: select(as_counts(source.layers[name]), cells, genes)
        for name in (SPLICED, UNSPLICED, AMBIGUOUS)
        if name in source.layers
    }
    if AMBIGUOUS in adata.layers:  # it belongs to the counts being replaced
        del adata.layers[AMBIGUOUS]
    for name, counts in layers.items():
        adata.layers[name] = counts
    adata.obs[ATTACHED], adata.var[ATTACHED] = cells >= 0, genes >= 0

    match = LayerMatch(int(np.sum(cells >= 0)), adata.n_obs, int(np.sum(genes >= 0)), adata.n_vars, samples)
    if match.n_cells_matched < match.n_cells or match.n_genes_matched < match.n_genes:
        warnings.warn(
            f"{match} The others have zeros in the new layers; to drop them, take "
            f"adata[adata.obs[{ATTACHED!r}], adata.var[{ATTACHED!r}]].copy().",
            stacklevel=2,
        )
    return match

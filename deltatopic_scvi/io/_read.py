"""One call for every format."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from anndata import AnnData

from .._checks import require_choice
from .._keys import AMBIGUOUS, MATURE, NASCENT, SAMPLE, SPLICED, UNSPLICED
from ._builder import as_counts
from ._locate import locate
from ._samples import Join, concatenate, name_samples
from ._stores import CONVERT_FIRST, read_store

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike] | Mapping[str, PathLike]
Ambiguous = Literal["auto", "spliced", "unspliced", "separate"]
VarNames = Literal["symbol", "id"]


def read_counts(
    path: Paths,
    *,
    ambiguous: Ambiguous = "auto",
    filtered: bool = True,
    var_names: VarNames = "symbol",
    sample_key: str = SAMPLE,
    join: Join = "exact",
    backed: bool = False,
) -> AnnData:
    """Read the counts of one or several samples.

    Parameters
    ----------
    path
        A loom, h5ad or zarr file, or the output folder of kb-python (`nac` or `lamanno`), STARsolo or
        alevin-fry, with plain or gzipped files. For several samples, a list of these, or a dict from
        sample name to path.
    ambiguous
        The layer to which ambiguous counts are added, or `"separate"` to keep them as a layer of their
        own. `"auto"` adds those of kb `nac` and alevin-fry to `spliced`, and keeps all others separate.
    filtered
        Where a folder has both, read the cells that the tool called rather than every barcode.
    var_names
        Name genes by symbol, where the tool gives symbols, or by id. An h5ad or zarr keeps its names.
    sample_key
        The `obs` column for the names of several samples. A list of h5ad files that all have this column
        keeps its values.
    join
        What to do if samples list different genes: refuse (`"exact"`), keep the shared genes (`"inner"`),
        or take an absent gene's counts as zero (`"outer"`).
    backed
        Leave `X` and the layers of one h5ad or zarr on disk, read-only, for the models to stream.
        Annotations are loaded, and `raw` is left out.

    Returns
    -------
    Cells x genes, with `spliced` and `unspliced` as float32 CSR layers if the input has them. An h5ad or
    zarr keeps its `X` and annotations; otherwise `X` is a copy of `spliced`, and `var` has `gene_id` and,
    where known, `gene_symbol`.

    Examples
    --------
    >>> adata = read_counts("sample.loom")
    >>> adata = read_counts({"tumour": "run1/Solo.out", "normal": "run2/Solo.out"})
    """
    require_choice("ambiguous", ambiguous, get_args(Ambiguous))
    require_choice("var_names", var_names, get_args(VarNames))
    require_choice("join", join, get_args(Join))
    options: dict[str, Any] = {
        "ambiguous": ambiguous,
        "filtered": filtered,
        "by_symbol": var_names == "symbol",
    }
    if isinstance(path, str | os.PathLike):
        return _with_x(_read_sample(_as_path(path), backed=backed, **options), backed=backed)
    if backed:
        raise ValueError(f"backed=True reads one h5ad or zarr, not a list of samples. {CONVERT_FIRST}")

    paths = [_as_path(one) for one in (path.values() if isinstance(path, Mapping) else path)]
    if not paths:
        raise ValueError("There is no sample to read: the list of paths is empty.")
    named = (
        dict(zip(map(str, path), paths, strict=True)) if isinstance(path, Mapping) else name_samples(paths)
    )
    samples = {name: _read_sample(one, backed=False, **options) for name, one in named.items()}
    labelled = [name for name, sample in samples.items() if sample_key in sample.obs]
    if labelled and (isinstance(path, Mapping) or len(labelled) < len(samples)):
        raise ValueError(
            f"Sample {labelled[0]!r} already has obs[{sample_key!r}]. Pass another sample_key to keep both."
        )
    if any(sample.X is not None for sample in samples.values()):
        samples = {name: _with_x(sample) for name, sample in samples.items()}
    adata = concatenate(samples, None if labelled else sample_key, join)
    del samples  # before X takes its memory
    return _with_x(adata)


def _as_path(path: PathLike) -> Path:
    return Path(path).expanduser()


def _read_sample(
    path: Path, *, ambiguous: Ambiguous, filtered: bool, by_symbol: bool, backed: bool
) -> AnnData:
    source = locate(path, filtered=filtered)
    if isinstance(source, Path):
        adata = read_store(source, backed=backed, by_symbol=by_symbol)
        exonic = _rename_kb_layers(adata) and AMBIGUOUS in adata.layers
    elif backed:
        raise ValueError(f"backed=True needs h5ad or zarr, but {path} holds mtx files. {CONVERT_FIRST}")
    else:
        adata, exonic = source.read(by_symbol=by_symbol)
    if not backed:
        for layer in {SPLICED, UNSPLICED, AMBIGUOUS} & set(adata.layers):
            adata.layers[layer] = as_counts(adata.layers[layer])

    if ambiguous == "auto":
        ambiguous = "spliced" if exonic else "separate"
    if ambiguous != "separate":
        if not {ambiguous, AMBIGUOUS} <= set(adata.layers):
            raise ValueError(f"{path} has no ambiguous counts to add to {ambiguous}. Use ambiguous='auto'.")
        if backed:
            raise ValueError(
                f"The ambiguous counts of {path} must be added to its {ambiguous} counts, which backed=True "
                f"cannot do on disk. {CONVERT_FIRST}"
            )
        # The layer goes, so that saving and reading again cannot add it twice.
        adata.layers[ambiguous] = adata.layers[ambiguous] + adata.layers.pop(AMBIGUOUS)
    return adata


def _rename_kb_layers(adata: AnnData) -> bool:
    """Give kb-python's layers our names, unless the user has made those layers already."""
    layers = set(adata.layers)
    if not {MATURE, NASCENT} <= layers or {SPLICED, UNSPLICED} & layers:
        return False
    adata.layers[SPLICED], adata.layers[UNSPLICED] = adata.layers.pop(MATURE), adata.layers.pop(NASCENT)
    return True


def _with_x(adata: AnnData, *, backed: bool = False) -> AnnData:
    if not backed and adata.X is None and SPLICED in adata.layers:
        adata.X = adata.layers[SPLICED].copy()  # scanpy normalises X in place, which must not reach the layer
    return adata

"""One call for every format."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import pandas as pd
from anndata import AnnData

from .._checks import require_choice
from .._keys import AMBIGUOUS, RNA, SAMPLE, SPLICED, UNSPLICED
from ._builder import as_counts
from ._cellranger import join_genomes
from ._dialects import adopt_splicing_layers
from ._features import Modalities, as_mudata, genes_with_rest, split
from ._files import CONVERT_FIRST, extension, option
from ._locate import TABLE_EXTENSIONS, locate
from ._quantifiers import Output
from ._samples import Join, concatenate, name_samples, require_counts
from ._stores import Sample, read_store
from ._tables import GenesIn, read_table_of_counts
from ._triplets import read_triplet
from ._writable import make_writable

if TYPE_CHECKING:
    from mudata import MuData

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
    genes_in: GenesIn = "auto",
    modalities: str | Sequence[str] | None = None,
) -> "AnnData | MuData":
    """Read the counts of one or several samples.

    Parameters
    ----------
    path
        An h5ad, h5mu, zarr, loom, Cell Ranger `.h5` or `.mtx` file, a text table of counts, or the output
        folder of Cell Ranger, STARsolo, kb-python or alevin-fry, with plain or gzipped files. For several
        samples, a list of these, or a dict from sample name to path.
    ambiguous
        The layer to which ambiguous counts are added, or `"separate"` to keep them as a layer of their
        own. `"auto"` adds those of kb `nac` and alevin-fry to `spliced`, and keeps all others separate.
    filtered
        Where a folder has both, read the cells that the tool called rather than every barcode.
    var_names
        Name genes by symbol, where the tool gives symbols, or by id. An h5ad or zarr keeps its names,
        unless its counts come from `raw` and it has CELLxGENE's `feature_name`.
    sample_key
        The `obs` column for the names of several samples. A list of h5ad files that all have this column
        keeps its values.
    join
        What to do if samples list different genes: refuse (`"exact"`), keep the shared genes (`"inner"`),
        or take an absent gene's counts as zero (`"outer"`).
    backed
        Leave `X` and the layers of one h5ad, h5mu or zarr on disk, read-only, for the models to stream.
        Annotations are loaded. Save results into the file with `write_annotations`.
    genes_in
        Whether a text table's genes are its `"rows"` or `"columns"`. `"auto"` tells from the names, and
        refuses a table whose names could be either.
    modalities
        Return a MuData of these modalities, such as `["rna", "protein"]`, or of `"all"`.

    Returns
    -------
    Cells x genes, with `spliced` and `unspliced` as float32 CSR layers if the input has them. `X` holds the
    counts, or a copy of `spliced`, and `var` has `gene_id` and `gene_symbol` where known. Cell Ranger's other
    features go to `obsm["protein"]`, `obsm["atac"]` and so on, with their names in `uns["protein_features"]`.
    An h5ad or zarr keeps its `X` and annotations, unless its only counts are in `raw`, which then takes the
    place of `X`. An h5mu, or a call with `modalities`, gives a MuData.

    Notes
    -----
    - **Names.** A repeated symbol becomes `symbol_id`, and several genomes lie side by side. A loom's
      `sample:BARCODEx` becomes `BARCODE`, and the original stays in `obs["CellID"]`. A loom that combines samples,
      and kb's `--batch-barcodes` output, are named as several samples are.
    - **Ambiguous counts** have no layer of their own once they are added, so they can't be counted twice. velocyto
      and STARsolo keep the word for reads that are exonic in one isoform and intronic in another.
    - **Looms.** Seurat's `counts` layer becomes `X`, and `scale.data` is left out. Smart-seq2's `spanning` layer is
      added to `unspliced`.
    - **h5ad and zarr.** In kb's, `X` is the sum of the layers. When `raw` takes the place of `X`, the old `X` becomes
      `layers["normalized"]`, or is left out with the other layers if it has fewer genes. Columns that anndata can
      read but not write are mended.
    - **Hashtags** that Cell Ranger marks as "Antibody Capture" are part of `protein`. Drop them before fitting it.
    - **Text tables** may have tabs, commas, semicolons or spaces, a title, or R's short header. Rows and columns of
      text, featureCounts' `Chr` to `Length`, htseq's `__no_feature` and cells' totals go to `obs` or `var`, and ERCC
      spike-ins to `obsm["spike_in"]`. All other numbers are taken for counts. A blank or `NA` among them is refused.
    - **Samples** that are empty, or lack a layer of counts that the others have, are refused.
    - **A dense zarr** stores no chunk of zeros, so a lost chunk shows only where counts run up to the gap.

    Examples
    --------
    >>> adata = read_counts("pbmc/outs")
    >>> mdata = read_counts("filtered_feature_bc_matrix.h5", modalities=["rna", "protein"])
    >>> adata = read_counts({"tumour": "run1/Solo.out", "normal": "run2/Solo.out"})
    """
    require_choice("ambiguous", ambiguous, get_args(Ambiguous))
    require_choice("var_names", var_names, get_args(VarNames))
    require_choice("join", join, get_args(Join))
    require_choice("genes_in", genes_in, get_args(GenesIn))
    is_one = isinstance(path, str | os.PathLike)
    if backed and not is_one:
        raise ValueError(f"Only one h5ad or zarr can stay on disk, not a list of samples. {CONVERT_FIRST}")
    samples = {}
    for name, one in _name_paths(path).items():
        sample = _read_sample(one, filtered, genes_in, by_symbol=var_names == "symbol", backed=backed)
        _settle_layers(sample, one, ambiguous, backed=backed)
        if modalities is not None:
            sample.parts = _choose(sample, modalities, one, backed=backed)
        samples[name] = sample
    wants_mudata = modalities is not None or any(sample.shared is not None for sample in samples.values())
    if not backed:
        require_counts({name: next(iter(sample.parts.values())) for name, sample in samples.items()})
    if is_one:
        parts, shared = sample.parts, sample.shared or {}
    else:
        parts, shared = _stack(
            samples, sample_key, join, named=isinstance(path, Mapping), mudata=wants_mudata
        )
    del samples, sample  # before X takes its memory
    for part in parts.values():
        make_writable(part if backed else _with_x(part))
    return as_mudata(parts, shared) if wants_mudata else genes_with_rest(parts)


def _name_paths(path: Paths) -> dict[str, Path]:
    if isinstance(path, str | os.PathLike):
        return {str(path): Path(path).expanduser()}
    if isinstance(path, Mapping):
        named = {str(name): Path(one).expanduser() for name, one in path.items()}
    else:
        paths = [Path(one).expanduser().absolute() for one in path]
        named = name_samples(paths) if paths else {}
    if not named:
        raise ValueError("There is no sample to read: the list of paths is empty.")
    return named


def _read_sample(path: Path, filtered: bool, genes_in: GenesIn, *, by_symbol: bool, backed: bool) -> Sample:
    found = locate(path, filtered=filtered)
    kind = ".mtx" if isinstance(found, Output) else extension(found[0])
    if backed and kind in (".mtx", *TABLE_EXTENSIONS):
        raise ValueError(f"Only an h5ad, h5mu or zarr can stay on disk, unlike {path}. {CONVERT_FIRST}")
    if isinstance(found, Output):
        adata, exonic = found.read(by_symbol=by_symbol)
        return Sample({RNA: adata}, exonic={RNA} if exonic else set())
    if kind == ".mtx":
        genomes = {file.parent.name: read_triplet(file, by_symbol=by_symbol) for file in found}
        return Sample(join_genomes(genomes, by_symbol=by_symbol))
    if kind in TABLE_EXTENSIONS:
        return Sample(read_table_of_counts(found[0], genes_in=genes_in, by_symbol=by_symbol))
    sample = read_store(found[0], backed=backed, by_symbol=by_symbol)
    sample.exonic = {name for name, part in sample.parts.items() if adopt_splicing_layers(part)}
    return sample


def _settle_layers(sample: Sample, path: Path, ambiguous: Ambiguous, *, backed: bool) -> None:
    """Make the splicing layers sparse, and put the ambiguous counts where they belong."""
    for adata in () if backed else sample.parts.values():
        for layer in {SPLICED, UNSPLICED, AMBIGUOUS} & set(adata.layers):
            adata.layers[layer] = as_counts(adata.layers[layer])
    if ambiguous == "separate":
        return
    target = SPLICED if ambiguous == "auto" else ambiguous
    names = [name for name, part in sample.parts.items() if {target, AMBIGUOUS} <= set(part.layers)]
    if ambiguous != "auto" and not names:
        raise ValueError(
            f"{path} has no ambiguous counts to add to {target}. Use {option('ambiguous', 'auto')}."
        )
    for name in sample.exonic if ambiguous == "auto" else names:
        if backed:
            raise ValueError(
                f"The ambiguous counts of {path} must be added to its {target} counts, which cannot be done on "
                f"disk. {CONVERT_FIRST}"
            )
        # The layer goes, so that saving and reading again cannot add it twice.
        layers = sample.parts[name].layers
        layers[target] = layers[target] + layers.pop(AMBIGUOUS)


def _choose(sample: Sample, modalities: str | Sequence[str], path: Path, *, backed: bool) -> Modalities:
    parts = sample.parts
    if sample.shared is None and list(parts) == [RNA]:
        if backed:
            raise ValueError(
                f"The features of {path} cannot be split into modalities on disk. Save it as h5mu."
            )
        parts = split(parts[RNA])
    wanted = [modalities] if isinstance(modalities, str) else list(modalities)
    if wanted == ["all"]:
        return parts
    if not wanted or set(wanted) - set(parts):
        raise ValueError(
            f"{path} has the modalities {list(parts)}, not {wanted}. Name some of those, or 'all'."
        )
    return {name: parts[name] for name in wanted}


def _stack(
    samples: Mapping[str, Sample], sample_key: str, join: Join, *, named: bool, mudata: bool
) -> tuple[Modalities, dict[str, Any]]:
    """Each modality over the samples that have it, and the annotations of the cells that they share."""
    firsts = {name: next(iter(sample.parts)) for name, sample in samples.items()}
    if not mudata and len(set(firsts.values())) > 1:
        raise ValueError(f"The samples hold different kinds of feature: {firsts}. Read them apart.")
    tables = {
        name: (sample.shared or {}).get("obs", sample.parts[firsts[name]].obs)
        for name, sample in samples.items()
    }
    labelled = [name for name, table in tables.items() if sample_key in table]
    if labelled and (named or len(labelled) < len(samples)):
        raise ValueError(
            f"Sample {labelled[0]!r} already has obs[{sample_key!r}]. Pass another sample_key (--sample-key) to "
            "keep both."
        )
    stacked: Modalities = {}
    for modality in dict.fromkeys(key for sample in samples.values() for key in sample.parts):
        parts = {name: sample.parts[modality] for name, sample in samples.items() if modality in sample.parts}
        if any(part.X is not None for part in parts.values()):
            parts = {name: _with_x(part) for name, part in parts.items()}
        # Features that are only carried along, such as each sample's own peaks, must not stop the genes.
        is_carried = bool(stacked) and not mudata
        stacked[modality] = concatenate(
            parts, None if labelled else sample_key, "any" if is_carried else join
        )
    if not mudata:
        return stacked, {}
    obs = pd.concat(
        table.set_axis(table.index + f"-{name}").assign(**({} if labelled else {sample_key: name}))
        for name, table in tables.items()
    )
    return stacked, {"obs": obs.astype({sample_key: "category"})}


def _with_x(adata: AnnData) -> AnnData:
    if adata.X is None and SPLICED in adata.layers:
        adata.X = adata.layers[SPLICED].copy()  # scanpy normalises X in place, which must not reach the layer
    return adata

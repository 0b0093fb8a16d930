"""From the command's inputs to one AnnData or MuData, for `fit` and `score`."""

import warnings
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from anndata import AnnData

from .._keys import AMBIGUOUS, ATTACHED, RNA, SAMPLE, SPLICED, UNSPLICED, layer_names
from ..io import attach_layers, attach_metadata, read_counts
from ._folder import check_folder

# Modalities that label cells, and whose counts would take over the topics.
_LABELS = ("hto", "hashtag", "hashtags", "hashing", "cmo", "multiplexing", "crispr", "gdo")


def given(options: Namespace, *names: str) -> dict[str, Any]:
    """The options that the user set; the library has the defaults of the rest."""
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def read(options: Namespace, *other_inputs: Path) -> Any:
    """Check the output folder, and read the counts: an AnnData, or a MuData if there are modalities."""
    named = [_split_name(text) for text in options.inputs]
    others = [
        path for path in (options.attach_to, options.gene_sets, options.metadata, *other_inputs) if path
    ]
    check_folder(options.out, overwrite=options.overwrite, inputs=[path for _, path in named] + others)
    data = _read_counts(_samples(named), options)
    if options.metadata is not None:
        attach_metadata(data, options.metadata, sample_key=options.sample_key or SAMPLE)
    if isinstance(data, AnnData):
        return data
    for part in data.mod.values():  # each modality is written, and one is reported, with the cells' columns
        shared = data.obs if part.obs_names.equals(data.obs_names) else data.obs.loc[part.obs_names]
        for name in shared.columns.difference(part.obs.columns, sort=False):
            if ":" not in name:  # MuData's copies of the modalities' own columns
                part.obs[name] = shared[name].array
    return data if data.n_mod > 1 else main_part(data)


def modalities_to_fit(mdata: Any, options: Namespace) -> list[str]:
    """Those that the user named, or else all but hashtags and guides; the genes first."""
    named = options.modalities not in (None, ["all"])
    names = [name for name in mdata.mod if named or name.lower() not in _LABELS] or list(mdata.mod)
    return sorted(
        names, key=lambda name: (name.lower() not in (RNA, "gex"), SPLICED not in mdata[name].layers)
    )


def main_part(data: Any, modality: str | None = None) -> AnnData:
    """The AnnData that the report shows."""
    if isinstance(data, AnnData):
        return data
    return data[modality or modalities_to_fit(data, Namespace(modalities=None))[0]]


def _split_name(text: str) -> tuple[str | None, Path]:
    name, _, path = text.partition("=")
    if name and path and Path(name).name == name and not Path(text).exists():
        return name, Path(path).expanduser()
    return None, Path(text).expanduser()


def _samples(named: list[tuple[str | None, Path]]) -> Any:
    """The inputs as `read_counts` takes them."""
    names, paths = zip(*named, strict=True)
    if not any(names):
        return paths[0] if len(paths) == 1 else paths
    if not all(names) or len(set(names)) < len(names):
        raise ValueError("Give every input its own name, as NAME=PATH, or name none of them.")
    return dict(named)


def _read_counts(samples: Any, options: Namespace) -> Any:
    reading = given(options, "ambiguous", "var_names", "sample_key", "join", "genes_in")
    reading["filtered"] = not options.unfiltered
    if options.attach_to is None:
        if options.replace_layers:
            raise ValueError("--replace-layers applies only with --attach-to.")
        return read_counts(samples, backed=options.backed, modalities=options.modalities, **reading)
    if options.backed or options.modalities:
        raise ValueError("--attach-to adds layers to one AnnData in memory: drop --backed and --modalities.")
    adata = read_counts(options.attach_to)
    if not isinstance(adata, AnnData):
        raise ValueError(f"--attach-to takes an h5ad, and {options.attach_to} has several modalities.")
    if not options.replace_layers and (
        present := sorted({SPLICED, UNSPLICED, AMBIGUOUS} & set(adata.layers))
    ):
        raise ValueError(f"{options.attach_to} already has the layers {present}. Pass --replace-layers.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Matched [0-9,]+ of")
        print(attach_layers(adata, samples, overwrite=True, **reading))
    matched = adata.obs[ATTACHED]
    if matched.all():
        return adata
    warnings.warn(f"{(~matched).sum():,} cells are not in the input, and are left out.", stacklevel=1)
    return adata[matched.to_numpy()].copy()


def counts_layer(adata: AnnData, options: Namespace) -> str | None:
    """The layer for a model of one matrix, with None for `X`."""
    present = layer_names(adata)
    is_spliced = options.attach_to or (adata.X is None and SPLICED in present)
    return layer_or_x(options.layer or (SPLICED if is_spliced else "counts" if "counts" in present else "X"))


def layer_or_x(name: str) -> str | None:
    """A layer as the models name it."""
    return None if name == "X" else name


def describe(adata: AnnData, layers: Iterable[str | None], modality: str | None = None) -> None:
    """Say what the model gets."""
    sources = " and ".join("X" if layer is None else f"layer {layer!r}" for layer in layers)
    features = "genes" if modality is None else f"features of {modality!r}"
    print(f"{adata.n_obs:,} cells x {adata.n_vars:,} {features}, with the counts in {sources}.")

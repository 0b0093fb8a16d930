"""`fit`: from the user's files to a model that is ready to train."""

import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from anndata import AnnData

from .._keys import ATTACHED, SAMPLE, SPLICED, UNSPLICED, layer_names
from ..io import attach_layers, read_counts
from ._folder import check_folder

_CLASS_NAMES = {"deltatopic": "DeltaTopic", "balsam": "BALSAM", "noisytopic": "NoisyTopic"}


def run(options: Namespace) -> None:
    """Read, check, train and write."""
    named = [_split_name(text) for text in options.inputs]
    others = [path for path in (options.attach_to, options.gene_sets) if path]
    check_folder(options.out, overwrite=options.overwrite, inputs=[path for _, path in named] + others)
    adata = _read(_samples(named), options)
    class_name, layers = _choose_model(adata, options)
    sample_key = options.sample_key or SAMPLE
    several = len(named) > 1 and sample_key in adata.obs
    groupby = options.groupby or (sample_key if several else None)

    # Imported last, so that a mistake in the files shows before scvi has loaded.
    from .. import model as models
    from ._results import train_and_write

    model_cls = getattr(models, class_name)
    model_cls.setup_anndata(adata, batch_key=options.batch_key, **layers)
    model = model_cls(adata, **_given(options, "n_topics"))
    sources = " and ".join("X" if layer is None else f"layer {layer!r}" for layer in layers.values())
    print(f"{adata.n_obs:,} cells x {adata.n_vars:,} genes, with the counts in {sources}.")
    print(f"Training {class_name} with {model.n_topics} topics.", flush=True)
    train_and_write(
        model,
        options.out,
        overwrite=options.overwrite,
        groupby=groupby,
        gene_sets=options.gene_sets,
        gene_symbols=options.gene_symbols,
        fdr=options.fdr,
        keep_counts=not options.backed,
        **_given(options, "seed", "max_epochs", "batch_size", "accelerator", "checkpoint_dir"),
    )


def _given(options: Namespace, *names: str) -> dict[str, Any]:
    """The options that the user set; the library has the defaults of the rest."""
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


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


def _read(samples: Any, options: Namespace) -> AnnData:
    reading = _given(options, "ambiguous", "var_names", "sample_key", "join")
    reading["filtered"] = not options.unfiltered
    if options.attach_to is None:
        if options.replace_layers:
            raise ValueError("--replace-layers applies only with --attach-to.")
        return read_counts(samples, backed=options.backed, **reading)
    if options.backed:
        raise ValueError("--attach-to adds layers in memory, so it cannot go with --backed.")
    adata = read_counts(options.attach_to)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Matched ")
        print(attach_layers(adata, samples, overwrite=options.replace_layers, **reading))
    matched = adata.obs[ATTACHED]
    if matched.all():
        return adata
    # Without counts they would get a topic that means nothing.
    warnings.warn(f"{(~matched).sum():,} cells are not in the input, and are left out.", stacklevel=1)
    return adata[matched.to_numpy()].copy()


def _choose_model(adata: AnnData, options: Namespace) -> tuple[str, dict[str, str | None]]:
    """The model's class, and the layers to register."""
    present, two_layers = layer_names(adata), _given(options, "spliced_layer", "unspliced_layer")
    has_both = {SPLICED, UNSPLICED} <= set(present)
    name = options.model or ("deltatopic" if two_layers or (has_both and not options.layer) else "balsam")
    if options.layer if name == "deltatopic" else two_layers:
        raise ValueError(
            "DeltaTopic takes --spliced-layer and --unspliced-layer, and the other models take --layer."
        )
    if name == "deltatopic":
        layers = {"spliced_layer": SPLICED, "unspliced_layer": UNSPLICED} | two_layers
    else:
        default = SPLICED if options.attach_to else "counts" if "counts" in present else "X"
        layers = {"layer": options.layer or default}
    return _CLASS_NAMES[name], {key: None if layer == "X" else layer for key, layer in layers.items()}

"""`fit`: from the user's files to a trained model and its results."""

from argparse import Namespace
from typing import Any

from anndata import AnnData

from .._keys import SPLICED, UNSPLICED, layer_names
from . import _data
from ._data import given

_CLASS_NAMES = {"deltatopic": "DeltaTopic", "balsam": "BALSAM", "noisytopic": "NoisyTopic"}


def run(options: Namespace) -> None:
    """Read, check, train and write."""
    data = _data.read(options)
    main, *others = [None] if isinstance(data, AnnData) else _data.modalities_to_fit(data, options)
    adata = _data.main_part(data, main)
    class_name, layers = _choose_model(adata, options)
    _data.describe(adata, layers.values(), main)
    other_layers = {name: "counts" if "counts" in data[name].layers else None for name in others}
    for name, layer in other_layers.items():
        _data.describe(data[name], [layer], name)
    if others and options.model == "noisytopic":
        raise ValueError(f"NoisyTopic fits one modality. Pass --modalities {main}.")

    # Imported last, so that a mistake in the files shows before scvi has loaded.
    from .. import model as models
    from . import _results

    contents = _results.contents(adata, options)
    model_cls, design = getattr(models, class_name), _design(options)
    if not others:
        model_cls.setup_anndata(adata, **layers, **design)
    elif "layer" in layers:
        model_cls.setup_mudata(data, layers={main: layers["layer"], **other_layers}, **design)
    else:
        model_cls.setup_mudata(data, rna=main, layers=other_layers, **layers, **design)
    model = model_cls(data if others else adata, n_topics=options.n_topics)
    training = given(options, "seed", "max_epochs", "batch_size", "accelerator", "checkpoint_dir")
    with _results.folder(data, options) as stage:
        print(
            f"Training {class_name}" + (f" with {options.n_topics} topics." if options.n_topics else "."),
            flush=True,
        )
        _results.train(model, stage, **training)
        if options.n_topics is None:
            print(f"Topics found in the data: {model.n_topics}.")
        model.annotate()
        _results.write_data(data, stage, keep_counts=not options.backed)
        _results.write_report(model, adata, stage, **contents)


def _design(options: Namespace) -> dict[str, Any]:
    """The columns whose effects the model removes, and the condition that they must leave to the topics."""
    design = given(options, "batch_key", "categorical_covariate_keys", "continuous_covariate_keys")
    return design | (given(options, "condition_key") if options.batch_key else {})


def _choose_model(adata: AnnData, options: Namespace) -> tuple[str, dict[str, str | None]]:
    """The model's class, and the layers to register."""
    two_layers = given(options, "spliced_layer", "unspliced_layer")
    has_both = {SPLICED, UNSPLICED} <= set(layer_names(adata))
    name = options.model or ("deltatopic" if two_layers or (has_both and not options.layer) else "balsam")
    if options.layer if name == "deltatopic" else two_layers:
        raise ValueError(
            "DeltaTopic takes --spliced-layer and --unspliced-layer, and the other models take --layer."
        )
    if name != "deltatopic":
        return _CLASS_NAMES[name], {"layer": _data.counts_layer(adata, options)}
    layers = {"spliced_layer": SPLICED, "unspliced_layer": UNSPLICED} | two_layers
    return _CLASS_NAMES[name], {key: _data.layer_or_x(layer) for key, layer in layers.items()}

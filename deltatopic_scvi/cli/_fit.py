"""`fit`: from the user's files to a trained model and its results."""

from argparse import Namespace

from anndata import AnnData

from .._keys import SPLICED, UNSPLICED, layer_names
from . import _data
from ._data import given

_CLASS_NAMES = {"deltatopic": "DeltaTopic", "balsam": "BALSAM", "noisytopic": "NoisyTopic"}


def run(options: Namespace) -> None:
    """Read, check, train and write."""
    adata = _data.read(options)
    class_name, layers = _choose_model(adata, options)
    _data.describe(adata, list(layers.values()), options)

    # Imported last, so that a mistake in the files shows before scvi has loaded.
    from .. import model as models
    from . import _results

    contents = _results.contents(adata, options)
    model_cls = getattr(models, class_name)
    model_cls.setup_anndata(adata, batch_key=options.batch_key, **layers)
    model = model_cls(adata, **given(options, "n_topics"))
    topics = f"{options.n_topics} topics" if options.n_topics else "as many topics as the data shows"
    print(f"Training {class_name} with {topics}.", flush=True)
    training = given(options, "seed", "max_epochs", "batch_size", "accelerator", "checkpoint_dir")
    with _results.folder(adata, options) as stage:
        _results.train(model, stage, **training)
        model.annotate()
        _results.write_data(adata, stage, keep_counts=not options.backed)
        _results.write_report(model, adata, stage, **contents)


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

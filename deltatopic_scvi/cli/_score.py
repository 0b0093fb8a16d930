"""`score`: a saved model's topics in new cells."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from anndata import AnnData

from .._keys import SAMPLE, SPLICED, UNSPLICED, layer_names
from . import _data, _folder

_ONE_BATCH = "query"


def run(options: Namespace) -> None:
    """Read, map, annotate and write."""
    saved = _model_folder(options.saved_model)
    adata = _data.read(options, saved / _folder.MODEL_NAME)

    # Imported last, so that a mistake in the files shows before scvi has loaded.
    from .. import model as models
    from . import _results

    registry = models.TopicModel.load_registry(saved)
    model_cls, setup = getattr(models, registry["model_name"]), registry["setup_args"]
    sources = _sources(adata, setup, options)
    _data.describe(adata, list(sources.values()), options)
    contents = _results.contents(adata, options)
    batch_key = _batch_key(adata, setup["batch_key"], options)
    # The model finds the counts under the names that it was trained with.
    matrices = {name: adata.X if layer is None else adata.layers[layer] for name, layer in sources.items()}
    query = _results.annotations_of(adata, X=matrices.pop(None, None), layers=matrices)

    with _results.folder(adata, options) as stage:
        if batch_key is None:
            model = model_cls.load(saved, False, accelerator=options.accelerator)
            model.annotate(query)
            model.save(stage / _folder.MODEL)
        else:
            model = model_cls.load_query_data(
                query, saved, batch_key=batch_key, accelerator=options.accelerator
            )
            _results.train(model, stage, seed=options.seed, accelerator=options.accelerator)
            model.annotate(query)
        print(f"Scored the {model.n_topics} topics of the {model_cls.__name__} in {saved}.")
        layers = {name: adata.layers[name] for name in layer_names(adata)}
        annotated = _results.annotations_of(query, X=adata.X, layers=layers, raw=adata.raw)
        _results.write_data(annotated, stage, keep_counts=not options.backed)
        _results.write_report(model, query, stage, **contents)


def _model_folder(path: Path) -> Path:
    for folder in (path, path / _folder.MODEL, path.parent if path.is_file() else path):
        if (folder / _folder.MODEL_NAME).is_file():
            return folder
    raise FileNotFoundError(
        f"There is no saved model in {path}. Give the folder of `fit` or of `model.save`."
    )


def _sources(adata: AnnData, setup: dict[str, Any], options: Namespace) -> dict[str | None, str | None]:
    """For each layer of the model, the one that holds those counts in the new data. None is `X`."""
    present = layer_names(adata)
    if "spliced_layer" not in setup:
        own = setup["layer"]
        sources = {own: own if own in present and not options.layer else _data.counts_layer(adata, options)}
    else:
        sources = {}
        for usual in (SPLICED, UNSPLICED):
            own, chosen = setup[f"{usual}_layer"], getattr(options, f"{usual}_layer")
            if found := chosen or next((name for name in (own, usual) if name in present), None):
                sources[own] = _data.layer_or_x(found)
        if options.layer or setup["spliced_layer"] not in sources:
            sources[setup["spliced_layer"]] = _data.counts_layer(adata, options)
    for layer in sources.values():
        if adata.X is None if layer is None else layer not in present:
            raise ValueError(f"The input has no {layer or 'X'!r}. Its layers are {present}.")
    return sources


def _batch_key(adata: AnnData, of_model: str | None, options: Namespace) -> str | None:
    """A model with batches needs one for each new cell: by default its own column, the samples, or one for all."""
    if options.batch_key or of_model is None:
        return options.batch_key
    if found := next((key for key in (of_model, options.sample_key or SAMPLE) if key in adata.obs), None):
        return found
    adata.obs[of_model] = _ONE_BATCH
    return of_model

"""`score`: a saved model's topics in new cells."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from anndata import AnnData

from .._keys import SAMPLE, SPLICED, UNSPLICED, layer_names
from . import _data, _folder


def run(options: Namespace) -> None:
    """Read, map, annotate and write."""
    saved = _model_folder(options.saved_model)
    data = _data.read(options, saved / _folder.MODEL_NAME)

    # Imported last, so that a mistake in the files shows before scvi has loaded.
    from .. import model as models
    from . import _results

    model = models.TopicModel.load(saved, False, accelerator=options.accelerator)
    setup, present = model.registry["setup_args"], getattr(data, "mod", {})
    main = next((name for name in model.modalities if name in present), None)
    if len(model.modalities) > 1:
        query = data
    else:
        data = _data.main_part(data, main)
        query = _with_layers_of(model, data, options)
    adata = _data.main_part(query, main)
    contents = _results.contents(adata, options)
    batch_key = options.batch_key
    if batch_key is None and setup["batch_key"] is not None:
        batch_key = next(
            (key for key in (setup["batch_key"], options.sample_key or SAMPLE) if key in adata.obs), None
        )

    with _results.folder(data, options) as stage:
        if batch_key or setup["batch_key"] or setup.get("categorical_covariate_keys"):
            model = type(model).load_query_data(
                query, model, batch_key=batch_key, accelerator=options.accelerator
            )
            _results.train(model, stage, seed=options.seed, accelerator=options.accelerator)
        model.annotate(query)
        model.save(stage / _folder.MODEL, overwrite=True)
        print(f"Scored the {model.n_topics} topics of the {type(model).__name__} in {saved}.")
        if query is not data:
            layers = {name: data.layers[name] for name in layer_names(data)}
            data = _results.annotations_of(query, X=data.X, layers=layers, raw=data.raw)
        _results.write_data(data, stage, keep_counts=not options.backed)
        _results.write_report(model, adata, stage, **contents)


def _model_folder(path: Path) -> Path:
    for folder in (path, path / _folder.MODEL, path.parent if path.is_file() else path):
        if (folder / _folder.MODEL_NAME).is_file():
            return folder
    raise FileNotFoundError(
        f"There is no saved model in {path}. Give the folder of `fit` or of `model.save`."
    )


def _with_layers_of(model: Any, adata: AnnData, options: Namespace) -> AnnData:
    """The new data, with its counts under the names that the model was trained with."""
    from ._results import annotations_of

    present, (first, *second) = layer_names(adata), model.count_layers

    def source(chosen: str | None, *usual: str | None) -> str | None:
        return chosen or next((name for name in usual if name in present), None)

    found = source(options.layer or options.spliced_layer, first, SPLICED if second else None)
    sources = {first: _data.layer_or_x(found) if found else _data.counts_layer(adata, options)}
    if second and (found := source(options.unspliced_layer, *second, UNSPLICED)):
        sources[second[0]] = _data.layer_or_x(found)
    for layer in sources.values():
        if adata.X is None if layer is None else layer not in present:
            raise ValueError(f"The input has no {layer or 'X'!r}. Its layers are {present}.")
    _data.describe(adata, sources.values())
    if all(name == layer for name, layer in sources.items()):
        return adata
    matrices = {name: adata.X if layer is None else adata.layers[layer] for name, layer in sources.items()}
    return annotations_of(adata, X=matrices.pop(None, None), layers=matrices)

"""Writing a model's results into an AnnData, and dropping what was derived from another model's."""

import hashlib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from numpy.typing import NDArray

from .. import _keys
from .._checks import some
from .._inputs import EXPRESSION
from ..data import Data, Minibatch
from ..pl import topic_colors
from ._model import Model
from ._scvelo import forget_velocity

_FIELD_KEYS = (_keys.FIELD_POSITIONS, _keys.FIELD_ARROWS)


@torch.no_grad()
def write_annotations(
    model: Model,
    data: Data,
    tables: Mapping[str, Mapping[str, pd.DataFrame]],
    expression: Mapping[str, NDArray],
    *,
    refine: bool,
) -> None:
    """Do a model's `annotate`, given each modality's features x topics `tables` by their keys in `varm`."""
    module, known, weights = model.module, model.registration, model.module.weights()[0]

    def proportions(cells: Minibatch) -> torch.Tensor:
        theta = module.proportions(module.mixtures(cells, weights, refine=refine))
        return torch.cat([theta, torch.where(cells.totals() > 0, theta.argmax(1), -1)[:, None]], 1)

    values = model.map_cells(proportions, data, None, None, dense=False)[0]
    if not isinstance(data, AnnData):
        _write_cells(data, values, model, [])
    for modality, by_key in tables.items():
        if (part := known.part(data, modality)) is None:
            continue
        rows = (
            slice(None)
            if part.obs_names.equals(data.obs_names)
            else data.obs_names.get_indexer(part.obs_names)
        )
        places = known.places_in(part, modality)
        _write_cells(part, values[rows], model, list(module.spec.modalities[modality].components))
        part.var[EXPRESSION] = np.where(places >= 0, expression[modality][places], np.nan)
        for key, table in by_key.items():  # features that the model doesn't know get NaN
            part.varm[key] = (
                pd.DataFrame(table.to_numpy(), columns=table.columns).reindex(places).set_axis(part.var_names)
            )


def rename_annotations(model: Model, data: Data) -> None:
    """Give what this model wrote into the data the topics' present names, without reading the counts."""
    for part in [data, *getattr(data, "mod", {}).values()]:
        if (earlier := part.uns.get(_keys.TOPICS, {})).get("fit") != _digest(model):
            continue
        old, labels = list(earlier["names"]), part.obs[_keys.DOMINANT_TOPIC]
        colors = topic_colors(old, palette=part) if isinstance(part, AnnData) else topic_colors(old)
        values = np.column_stack([part.obsm[_keys.PROPORTIONS], pd.Index(old).get_indexer(labels)])
        _write_cells(part, values.astype(np.float32), model, list(earlier["components"]))
        part.uns[_keys.TOPIC_COLORS] = list(colors.values())
        for key, table in list(part.varm.items()):
            if isinstance(table, pd.DataFrame) and list(table.columns) == old:
                part.varm[key] = table.set_axis(model.topics, axis=1)


def _digest(model: Model) -> str:
    """Of weights that any training of the topics changes, and a query's doesn't."""
    biases = (decoder.bias.detach().cpu().numpy().tobytes() for decoder in model.module.decoders.values())
    return hashlib.sha256(b"".join(biases)).hexdigest()


def _write_cells(data: Data, values: NDArray, model: Model, components: list[str]) -> None:
    """`values` are the proportions, and then the largest topic or -1."""
    topics, fit = model.topics, _digest(model)
    theta, earlier = np.ascontiguousarray(values[:, :-1]), data.uns.get(_keys.TOPICS)
    earlier = dict(earlier) if isinstance(earlier, Mapping) else {}
    if earlier and earlier.get("fit") != fit:
        _drop_derived(data, earlier)
        earlier["layers"] = []
    obs = data.obs.drop(columns=list(earlier.get("columns", [])), errors="ignore")
    obs[_keys.DOMINANT_TOPIC] = pd.Categorical.from_codes(values[:, -1].astype(int), topics)
    # scanpy can't plot a name that is both a gene and a column.
    taken = [name for name in topics if name in obs or name in data.var_names]
    if taken:
        warnings.warn(
            f"{some(taken)} already names a gene or a column of `obs`, so that topic's proportions are only in "
            f"`obsm[{_keys.PROPORTIONS!r}]`. Give it another name with `rename_topics`.",
            stacklevel=5,
        )
    empty = values[:, -1] < 0
    columns = {
        name: np.where(empty, np.nan, theta[:, k]) for k, name in enumerate(topics) if name not in taken
    }
    data.obs = pd.concat([obs, pd.DataFrame(columns, obs.index, copy=False)], axis=1)
    data.obsm[_keys.PROPORTIONS] = theta
    data.uns[_keys.TOPIC_COLORS] = list(topic_colors(topics).values())
    data.uns[_keys.TOPICS] = {
        "names": list(topics),
        "programs": model.programs,
        "components": components,
        "fit": fit,
        "columns": list(columns),
        "layers": list(earlier.get("layers", [])),
    }


def _drop_derived(data: Data, earlier: dict[str, Any]) -> None:
    """Remove every result that came from the topics of an earlier fit."""
    for key in (*map(_keys.loadings_key, earlier.get("components", [])), _keys.MEANS, _keys.DISPERSIONS):
        data.varm.pop(key, None)
    for key in _FIELD_KEYS:
        data.obsm.pop(key, None)
    for key in earlier.get("layers", []):
        layer = data.layers.get(key)
        # Ours are dense and within ±1. Anything else has since replaced it, as scVelo's own results do.
        if isinstance(layer, np.ndarray) and -1 <= layer.min() <= layer.max() <= 1:
            del data.layers[key]
            if key not in _keys.SMOOTH_LAYERS.values():
                forget_velocity(data, key)
                data.var = data.var.drop(columns=_keys.velocity_genes_key(key), errors="ignore")
    neighbours = data.uns.get("neighbors", {})
    if _keys.PROPORTIONS in str(neighbours.get("params")):
        for name in ("connectivities", "distances"):
            data.obsp.pop(neighbours.get(f"{name}_key", name), None)
        del data.uns["neighbors"]

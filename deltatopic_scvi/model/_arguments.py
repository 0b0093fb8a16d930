"""Checks of what users pass to a setup call and to `rename_topics`."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from anndata import AnnData
from mudata import MuData

from .._checks import require_choice, some
from .._keys import RNA
from ..data import Data


def setup_arguments(local_names: dict[str, Any]) -> dict[str, Any]:
    """The arguments to record, from a setup call's `locals()`."""
    return {
        name: value for name, value in local_names.items() if name not in ("cls", "adata", "mdata", "kwargs")
    }


def as_setup_args(data: Data, arguments: dict[str, Any], *, is_new: bool) -> tuple[dict[str, Any], bool]:
    """The arguments as the registry keeps them, and whether they are `setup_mudata`'s.

    Data that `is_new` to a trained model may be of either kind, and lack modalities.
    """
    arguments, in_mudata = dict(arguments), "layers" in arguments
    if not isinstance(data, (AnnData, MuData) if is_new else MuData if in_mudata else AnnData):
        raise TypeError(
            f"`setup_anndata` takes an AnnData and `setup_mudata` a MuData, and this is a {type(data).__name__}. "
            "Wrap a matrix in `anndata.AnnData`."
        )
    for name in ("categorical_covariate_keys", "continuous_covariate_keys"):
        if (keys := arguments.get(name)) is not None:
            arguments[name] = [keys] if isinstance(keys, str) else list(keys)
    if in_mudata and not is_new:
        main, layers = arguments.get("rna"), arguments["layers"]
        layers = dict.fromkeys(data.mod) if layers is None else layers
        if not isinstance(layers, Mapping) or not (layers or main):
            raise ValueError(
                f"`layers` must map modalities to their layers, or to None for `X`, not be {layers!r}."
            )
        for modality in [*layers, *filter(None, [main])]:
            require_choice("modality", modality, data.mod)
        arguments["layers"] = {
            name: layers[name]
            for name in sorted(layers, key=lambda name: name.lower() != RNA)
            if name != main
        }
    return arguments, in_mudata


def renamed(topics: list[str], names: Mapping[str, str] | Sequence[str]) -> list[str]:
    """Every topic's name, given new ones for some or for all."""
    if isinstance(names, Mapping | pd.Series):
        if unknown := [name for name in dict(names) if name not in topics]:
            raise KeyError(f"No topic is named {some(unknown)}. The topics are {some(topics, 20)}.")
        names = [names.get(topic, topic) for topic in topics]
    if isinstance(names, str) or len(names) != len(topics):
        raise ValueError(f"Give a name for each of the {len(topics)} topics, or a dict of old names to new.")
    if unfit := [
        name
        for name in names
        if not isinstance(name, str) or name.strip() in ("", ".", "_index") or "/" in name
    ]:
        raise ValueError(
            f"A topic's name must be text without a slash, which h5ad files can't hold, not {some(unfit)}."
        )
    if (index := pd.Index(names)).has_duplicates:
        raise ValueError(f"Topics need different names, and {some(index[index.duplicated()])} repeats.")
    return [str(name) for name in names]

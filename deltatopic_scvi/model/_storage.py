"""The saved-model file: scvi's `model.pt` layout, holding only tensors and plain Python values.

That lets torch's restricted unpickler read it, so opening a file runs no code from it, and it ties the file
to no version of pandas or numpy.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import anndata
import numpy as np
import pandas as pd
import torch

from ..train._files import load_tensors
from ..train._files import replacing as replacing

FORMAT_VERSION = 1
MODEL_FILE = "model.pt"
DATA_FILE = "adata.h5ad"

_KIND = "__kind__"


class Saved(NamedTuple):
    """What a model file holds."""

    state: dict[str, torch.Tensor]
    genes: list[str]
    attributes: dict[str, Any]


def locate(folder: str | os.PathLike, prefix: str | None = None) -> tuple[Path, Path]:
    """Where a saved model and its data lie."""
    start = Path(folder).expanduser()
    return start / f"{prefix or ''}{MODEL_FILE}", start / f"{prefix or ''}{DATA_FILE}"


def write(path: Path, saved: Saved, **save_kwargs: Any) -> None:
    """Write a model file, and raise unless it reads back. Use it with `replacing`."""
    contents = {
        "format_version": FORMAT_VERSION,
        "model_state_dict": {name: tensor.cpu() for name, tensor in saved.state.items()},
        "var_names": saved.genes,
        "attr_dict": _to_plain(saved.attributes),
    }
    with path.open("wb") as file:
        torch.save(contents, file, **save_kwargs)
    try:
        load_tensors(path, cure="")
    except ValueError as error:
        cause = (
            f"Leave out `save_kwargs={save_kwargs}`" if save_kwargs else "Check the disk and torch's settings"
        )
        raise ValueError(
            f"Nothing was saved in {path.parent}, because `load` could not have read the file. {cause}."
        ) from error


def read(folder: str | os.PathLike, prefix: str | None = None) -> Saved:
    """Read the model file in a folder, onto the CPU."""
    path = locate(folder, prefix)[0]
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no {path}. Give the folder that was passed to `save`, and the same `prefix`."
        )
    contents = load_tensors(path, cure="Copy or download the original again, or train the model anew.")
    version = contents.get("format_version") if isinstance(contents, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{path} is not a deltatopic_scvi model. Load it with the package that saved it.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. It was saved by a "
            "newer deltatopic_scvi: upgrade the package."
        )
    try:
        return Saved(contents["model_state_dict"], contents["var_names"], _from_plain(contents["attr_dict"]))
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks {error}. Copy or download it again.") from error


def read_data(path: Path) -> anndata.AnnData:
    """Read the data that was saved beside a model."""
    try:
        return anndata.read_h5ad(path)
    except MemoryError:
        raise
    except Exception as error:  # h5py and anndata have many kinds for a file that they can't make out
        if getattr(error, "errno", None):
            raise
        raise ValueError(
            f"{path} is truncated or damaged ({error}). Copy it again, or pass `adata` to `load`: the data, or "
            "False for none."
        ) from error


def _to_plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        labels = {
            "index": value.index.tolist(),
            "index_name": value.index.name,
            "columns": value.columns.tolist(),
        }
        return {_KIND: "frame", "values": torch.tensor(value.to_numpy(float)), **_to_plain(labels)}
    if isinstance(value, np.ndarray):
        return {
            _KIND: "array",
            "values": _to_plain(value.tolist()) if value.dtype.kind in "OUT" else torch.tensor(value),
        }
    if isinstance(value, Mapping):
        return {_to_plain(key): _to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (str, int, float, bool, torch.Tensor):
        return value
    raise TypeError(
        f"A model file can't hold a {type(value).__name__}: {value!r}. Use text or numbers instead."
    )


def _from_plain(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value.get(_KIND) == "frame":
        return pd.DataFrame(
            value["values"].numpy(), pd.Index(value["index"], name=value["index_name"]), value["columns"]
        )
    if value.get(_KIND) == "array":
        values = value["values"]
        return np.array(values, dtype=object) if isinstance(values, list) else values.numpy()
    return {key: _from_plain(item) for key, item in value.items()}

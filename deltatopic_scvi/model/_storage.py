"""The saved-model file: scvi's `model.pt` layout, holding only tensors and plain Python values.

That lets torch's restricted unpickler read it, so opening a file runs no code from it, and it ties the file
to no version of pandas or numpy.
"""

import os
import pickle
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

FORMAT_VERSION = 1
MODEL_FILE = "model.pt"
DATA_FILE = "adata.h5ad"

_KIND = "__kind__"


class Saved(NamedTuple):
    """What a model file holds."""

    state: dict[str, torch.Tensor]
    genes: list[str]
    attributes: dict[str, Any]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name to write to, which takes `path`'s place only once it is complete and on disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, saved: Saved, **save_kwargs: Any) -> None:
    """Write a model file; use it with `replacing`."""
    contents = {
        "format_version": FORMAT_VERSION,
        "model_state_dict": {name: tensor.cpu() for name, tensor in saved.state.items()},
        "var_names": saved.genes,
        "attr_dict": _to_plain(saved.attributes),
    }
    with path.open("wb") as file:
        torch.save(contents, file, **save_kwargs)


def read(folder: str | os.PathLike, prefix: str | None = None) -> Saved:
    """Read the model file in a folder, onto the CPU."""
    path = Path(folder) / f"{prefix or ''}{MODEL_FILE}"
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no {path}. Give the folder that was passed to `save`, and the same `prefix`."
        )
    _check_intact(path)
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise ValueError(
            f"{path} holds more than tensors and plain values, and loading it could run code, so it is refused. "
            "It wasn't written by deltatopic_scvi's `save`: ask for the original, or train the model again."
        ) from error
    version = contents.get("format_version") if isinstance(contents, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{path} is not a deltatopic_scvi model. Load it with the package that saved it.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. It was saved by a "
            "newer deltatopic_scvi: upgrade the package."
        )
    return Saved(contents["model_state_dict"], contents["var_names"], _from_plain(contents["attr_dict"]))


def _check_intact(path: Path) -> None:
    """Torch ignores the checksums that it writes, and would inflate a compressed entry to any size."""
    try:
        with zipfile.ZipFile(path) as archive:
            intact = (
                sum(entry.file_size for entry in archive.infolist()) <= path.stat().st_size
                and not archive.testzip()
            )
    except zipfile.BadZipFile:
        intact = False
    if not intact:
        raise ValueError(f"{path} is truncated or damaged, or not a model file. Copy or download it again.")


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

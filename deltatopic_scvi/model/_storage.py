"""The saved-model file: scvi's `model.pt` layout, holding only tensors and plain Python values.

That lets torch's restricted unpickler read it, so opening a file runs no code from it, and it ties the file
to no version of pandas or numpy.
"""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import anndata
import mudata
import numpy as np
import pandas as pd
import torch

from .._checks import require_new
from .._files import load_tensors, replacing
from .._sparse import check_loaded
from ..data import Data
from ..posterior import Results
from ._migration import MIGRATIONS

FORMAT_VERSION = 2
MODEL_FILE = "model.pt"
DATA_FILE, MUDATA_FILE = "adata.h5ad", "mdata.h5mu"

_ATTRIBUTES = (
    "init_params_", "registry_", "is_trained_", "history_", "train_indices_", "validation_indices_",
    "test_indices_", "topic_names_", "stability_", "reference_sizes_", "results_", "is_numbered_",
)  # fmt: skip

_KIND = "__kind__"


class Saved(NamedTuple):
    """What a model file holds."""

    state: dict[str, torch.Tensor]
    genes: list[str]
    attributes: dict[str, Any]
    with_data: bool
    """False if the data beside the file was left there by a model that this one replaced."""


def save(
    self: Any,
    dir_path: str | os.PathLike,
    prefix: str | None = None,
    overwrite: bool = False,
    save_anndata: bool = False,
    save_kwargs: dict[str, Any] | None = None,
    **anndata_write_kwargs: Any,
) -> None:
    """Save the model to `model.pt` in a folder. A save that fails leaves an earlier one as it was.

    Parameters
    ----------
    dir_path
        The folder, which is created.
    prefix
        Text to put before the file names, to keep several models in one folder.
    overwrite
        Whether to replace a model saved there before. Data saved with that one stays, and `load` ignores it.
    save_anndata
        Whether to save the data too, as `adata.h5ad`, which `load` then finds.
    save_kwargs, anndata_write_kwargs
        Passed to `torch.save` and `anndata.io.write_h5ad`.
    """
    path, *data_paths = locate(dir_path, prefix)
    data = self.data() if save_anndata else None
    data_path = data_paths[isinstance(data, mudata.MuData)]
    for target in [path, data_path][: 1 + save_anndata]:
        require_new(target, overwrite)
    with_data = save_anndata or not (path.exists() and any(target.exists() for target in data_paths))
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial_model:
        write(partial_model, snapshot(self)._replace(with_data=with_data), **(save_kwargs or {}))
        if data is not None:
            with replacing(data_path) as partial_data:
                # The methods of these names would tie backed data to the temporary file.
                writer = anndata.io.write_h5ad if isinstance(data, anndata.AnnData) else mudata.write_h5mu
                writer(partial_data, data, **anndata_write_kwargs)


def load(
    cls: Any,
    dir_path: str | os.PathLike,
    adata: Data | None = None,
    accelerator: str = "auto",
    device: int | str = "auto",
    prefix: str | None = None,
) -> Any:
    """Load a saved model. No code in the file is run. `TopicModel.load` opens a model of any class.

    Parameters
    ----------
    dir_path
        The folder given to `save`.
    adata
        The data to attach; its genes are matched by name. By default the data saved with the model, if any.
        Without data, loadings and gene tables work, and the other getters take `adata`. `False` attaches none.
    accelerator, device
        Where to put the model: `"cpu"`, `"gpu"` or `"auto"`, and which card.
    prefix
        The one given to `save`.

    Returns
    -------
    The model.
    """
    saved = read(dir_path, prefix)
    data_path = locate(dir_path, prefix)[
        1 + (saved.attributes["registry_"]["setup_method_name"] == "setup_mudata")
    ]
    if adata is None and saved.with_data and data_path.exists():
        adata = read_data(data_path)
    model = rebuild(cls, saved, None if adata is False else adata)
    model.module.load_state_dict(saved.state)
    model.to_device(pick_device(accelerator, device))
    if model.adata is not None:
        model.read()  # which refuses data that lacks too much
    return model


def snapshot(model: Any) -> Saved:
    """All that `rebuild` needs. It shares memory with the model."""
    attributes = {name: getattr(model, name) for name in _ATTRIBUTES}
    attributes["results_"] = model.results_ and asdict(model.results_)
    return Saved(model.module.state_dict(), list(model.get_var_names()), attributes, with_data=False)


def rebuild(cls: Any, saved: Saved, data: Data | None, **transfer_kwargs: Any) -> Any:
    """A model of `cls` or a subclass with the saved settings and results, but not yet the weights."""
    attributes = dict(saved.attributes)
    registry, candidates = attributes.pop("registry_"), [cls]
    for candidate in candidates:
        candidates += candidate.__subclasses__()
    found = next(
        (candidate for candidate in candidates if candidate.__name__ == registry["model_name"]), None
    )
    if found is None:
        raise ValueError(
            f"This is a {registry['model_name']} model, not {cls.__name__}. Load it with that class."
        )
    if data is not None:
        setup = getattr(found, registry["setup_method_name"])
        setup(data, **registry["setup_args"], source_registry=registry, **transfer_kwargs)
    model = found(data, registry=registry, **attributes["init_params_"]["non_kwargs"])
    attributes["results_"] = attributes["results_"] and Results.from_dict(attributes["results_"])
    for name in attributes.keys() & _ATTRIBUTES:
        setattr(model, name, attributes[name])
    model.module.eval()
    return model


def pick_device(accelerator: str, device: int | str) -> torch.device:
    """The device that scvi's two arguments name. As in Lightning, `"gpu"` is a CUDA card or a Mac's."""
    if accelerator == "auto":
        accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    if accelerator == "gpu" and not torch.cuda.is_available() and torch.backends.mps.is_available():
        accelerator = "mps"
    if accelerator not in ("gpu", "cuda"):
        return torch.device(accelerator)
    if not torch.cuda.is_available():
        raise ValueError("There is no CUDA GPU here. Load with `accelerator='cpu'`.")
    return torch.device("cuda", torch.cuda.current_device() if device == "auto" else int(device))


def locate(folder: str | os.PathLike, prefix: str | None = None) -> list[Path]:
    """Where a saved model, its AnnData and its MuData lie."""
    return [
        Path(folder).expanduser() / f"{prefix or ''}{name}" for name in (MODEL_FILE, DATA_FILE, MUDATA_FILE)
    ]


def write(path: Path, saved: Saved, **save_kwargs: Any) -> None:
    """Write a model file, and raise unless it reads back. Use it with `replacing`."""
    contents = {
        "format_version": FORMAT_VERSION,
        "model_state_dict": {name: tensor.cpu() for name, tensor in saved.state.items()},
        "var_names": saved.genes,
        "with_data": saved.with_data,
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
        contents["attr_dict"] = _from_plain(contents["attr_dict"])
        for older in range(version, FORMAT_VERSION):
            contents = MIGRATIONS[older](contents)
        return Saved(*(contents[key] for key in ("model_state_dict", "var_names", "attr_dict", "with_data")))
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks {error}. Copy or download it again.") from error


def read_data(path: Path) -> Data:
    """Read the data that was saved beside a model."""
    try:
        data = mudata.read_h5mu(path) if path.suffix == ".h5mu" else anndata.read_h5ad(path)
    except MemoryError:
        raise
    except Exception as error:  # h5py and anndata have many kinds for a file that they can't make out
        if getattr(error, "errno", None):
            raise
        raise ValueError(
            f"{path} is truncated or damaged ({error}). Copy it again, or pass `adata` to `load`: the data, or "
            "False for none."
        ) from error
    for part in getattr(data, "mod", {"": data}).values():
        check_loaded(part, path)
    return data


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
    if isinstance(value, list):
        return [_from_plain(item) for item in value]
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

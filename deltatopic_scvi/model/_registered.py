"""What ties a model to its data and its file: registration, reading cells, saving and loading."""

import os
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Self

import anndata
import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager
from scvi.model.base import BaseModelClass

from .._checks import require_new
from ..data import CategoryField, Cells, CountsField, category_codes
from ..module import TopicModule
from . import _storage

_CATEGORY_ARGUMENTS = {REGISTRY_KEYS.BATCH_KEY: "batch_key", REGISTRY_KEYS.LABELS_KEY: "labels_key"}


class RegisteredModel(BaseModelClass):
    """scvi's base class, with data checked and matched by gene name, and files that are safe to write and open."""

    module: TopicModule

    _layer_arguments: ClassVar[dict[str, str]]
    """For each of the module's layers, the argument of `setup_anndata` that locates it. The first is scvi's `X`."""

    _saved_attributes: ClassVar[tuple[str, ...]] = (
        "init_params_", "registry_", "is_trained_", "history_", "train_indices_", "validation_indices_",
        "test_indices_", "stability_", "n_reference_batches_", "gene_results_",
    )  # fmt: skip

    gene_results_: dict[str, torch.Tensor] | None = None
    stability_: pd.DataFrame | None = None
    """Set by `dt.tl.consensus`."""

    n_reference_batches_: int | None = None
    """In a query model, how many batches came with the reference and are never trained."""

    @classmethod
    def _register(cls, adata: AnnData, setup_args: dict[str, str | None], **transfer_kwargs: Any) -> None:
        """The body of every `setup_anndata`."""
        if not isinstance(adata, AnnData):
            raise TypeError(
                f"`adata` must be an AnnData, not a {type(adata).__name__}. Wrap a matrix in `anndata.AnnData`."
            )
        layers = [setup_args[argument] for argument in cls._layer_arguments.values()]
        if len(set(layers)) < len(layers):
            raise ValueError(
                f"{' and '.join(cls._layer_arguments.values())} both name {layers[0]!r}. Give two different layers."
            )
        keys = [REGISTRY_KEYS.X_KEY, *list(cls._layer_arguments)[1:]]
        fields = [CountsField(key, layer) for key, layer in zip(keys, layers, strict=True)]
        fields += [
            CategoryField(key, setup_args.get(argument)) for key, argument in _CATEGORY_ARGUMENTS.items()
        ]
        manager = AnnDataManager(fields, cls._get_setup_method_args(cls=cls, adata=adata, **setup_args))
        manager.register_fields(adata, **transfer_kwargs)
        cls.register_manager(manager)

    @property
    def genes(self) -> pd.Index:
        """The genes that the model was built on, in its order."""
        return pd.Index(self.get_var_names())

    def get_var_names(self, legacy_mudata_format: bool = False) -> np.ndarray:
        """The model's genes, whatever has happened to the AnnData since."""
        return self.get_state_registry(REGISTRY_KEYS.X_KEY)[CountsField.COLUMN_NAMES_KEY]

    def _categories(self, registry_key: str) -> list[str]:
        return list(self.get_state_registry(registry_key)[CategoryField.CATEGORICAL_MAPPING_KEY])

    def _data(self, adata: AnnData | None) -> AnnData:
        adata = self.adata if adata is None else adata
        if adata is None:
            raise ValueError("The model was loaded without its data. Pass `adata` here, or to `load`.")
        return adata

    def _layer_keys(self) -> dict[str, str | None]:
        """For each of the module's layers, its key in `adata.layers`, or None for `X`."""
        return {name: self.get_setup_arg(argument) for name, argument in self._layer_arguments.items()}

    def _cells(self, adata: AnnData | None) -> Cells:
        """The cells of `adata`, by default the model's own, read as `setup_anndata` was told to."""
        adata, arguments = self._data(adata), self.registry_["setup_args"]
        layers = {layer: self._layer_keys()[layer] for layer in self.module.layers}
        batch, labels = (
            category_codes(adata, arguments.get(argument), self._categories(key))
            for key, argument in _CATEGORY_ARGUMENTS.items()
        )
        return Cells(adata, layers, self.genes, batch, labels)

    @abstractmethod
    def _summarise_genes(self, cells: Cells) -> dict[str, torch.Tensor]:
        """What the getters need to know of the training counts, which is saved with the model."""

    def _gene_results(self) -> dict[str, torch.Tensor]:
        self._require_trained()
        if self.gene_results_ is None:
            self.gene_results_ = self._summarise_genes(self._cells(None))
        return self.gene_results_

    def _holds_training_data(self) -> bool:
        """Whether the attached data has as many cells as were split for training."""
        split = (self.train_indices, self.validation_indices, self.test_indices)
        return self.adata is not None and self.adata.n_obs == sum(
            len(part) for part in split if part is not None
        )

    def _require_trained(self) -> None:
        self._check_if_trained(warn=False, message="The model isn't trained yet. Call `train()` first.")

    def save(
        self,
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
            Whether to replace a model saved there before.
        save_anndata
            Whether to save the data too, as `adata.h5ad`, which `load` then finds.
        save_kwargs, anndata_write_kwargs
            Passed to `torch.save` and `anndata.io.write_h5ad`.
        """
        folder = Path(dir_path)
        model_path, data_path = (
            folder / f"{prefix or ''}{name}" for name in (_storage.MODEL_FILE, _storage.DATA_FILE)
        )
        for path in [model_path, data_path][: 1 + save_anndata]:
            require_new(path, overwrite)
        folder.mkdir(parents=True, exist_ok=True)
        with _storage.replacing(model_path) as partial_model:
            _storage.write(partial_model, self._snapshot(), **(save_kwargs or {}))
            if save_anndata:
                with _storage.replacing(data_path) as partial_data:
                    # The method of that name would tie a backed AnnData to the temporary file.
                    anndata.io.write_h5ad(partial_data, self._data(None), **anndata_write_kwargs)

    def _snapshot(self) -> _storage.Saved:
        attributes = {name: getattr(self, name) for name in self._saved_attributes}
        return _storage.Saved(self.module.state_dict(), list(self.get_var_names()), attributes)

    @classmethod
    def load(
        cls,
        dir_path: str | os.PathLike,
        adata: AnnData | None = None,
        accelerator: str = "auto",
        device: int | str = "auto",
        prefix: str | None = None,
    ) -> Self:
        """Load a saved model. No code in the file is run.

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
        """
        saved = _storage.read(dir_path, prefix)
        data_path = Path(dir_path) / f"{prefix or ''}{_storage.DATA_FILE}"
        if adata is None and data_path.exists():
            adata = anndata.read_h5ad(data_path)
        model = cls._rebuild(saved, None if adata is False else adata)
        model.module.load_state_dict(saved.state)
        model.to_device(pick_device(accelerator, device))
        # A model that a callback saved midway lacks them, and NoisyTopic's topics move as they are worked out.
        if model.is_trained_ and model._holds_training_data():
            model._gene_results()
        return model

    @classmethod
    def _rebuild(cls, saved: _storage.Saved, adata: AnnData | None, **transfer_kwargs: Any) -> Self:
        """A model with the saved settings and results, but not yet the weights."""
        attributes = dict(saved.attributes)
        registry = attributes.pop("registry_")
        if registry["model_name"] != cls.__name__:
            raise ValueError(
                f"This is a {registry['model_name']} model, not {cls.__name__}. Load it with that class."
            )
        if adata is not None:
            cls._register(adata, registry["setup_args"], source_registry=registry, **transfer_kwargs)
        model = cls(adata, registry=registry, **attributes["init_params_"]["non_kwargs"])
        for name in attributes.keys() & cls._saved_attributes:
            setattr(model, name, attributes[name])
        model.module.eval()
        return model

    @staticmethod
    def load_registry(dir_path: str | os.PathLike, prefix: str | None = None) -> dict[str, Any]:
        """How a saved model's data was registered."""
        return _storage.read(dir_path, prefix).attributes["registry_"]

    @staticmethod
    def view_setup_args(dir_path: str | os.PathLike, prefix: str | None = None) -> None:
        """Print the arguments that a saved model's `setup_anndata` was given."""
        AnnDataManager.view_setup_method_args(RegisteredModel.load_registry(dir_path, prefix))

    @classmethod
    def convert_legacy_save(cls, *_args: Any, **_kwargs: Any) -> None:
        """Doesn't apply: these models have no legacy format."""
        raise NotImplementedError(
            f"`convert_legacy_save` doesn't apply to {cls.__name__}, which has no legacy format."
        )


def pick_device(accelerator: str, device: int | str) -> torch.device:
    """The device that scvi's two arguments name."""
    if accelerator == "auto":
        accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    if accelerator in ("gpu", "cuda"):
        if not torch.cuda.is_available():
            raise ValueError("There is no CUDA GPU here. Load with `accelerator='cpu'`.")
        return torch.device("cuda", torch.cuda.current_device() if device == "auto" else int(device))
    return torch.device(accelerator)

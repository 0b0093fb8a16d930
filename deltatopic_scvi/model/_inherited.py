"""scvi's methods that show the setup, mended so that each works with or without data."""

import os
from typing import Any

import numpy as np
import rich.pretty  # noqa: F401  (scvi's `view_*` methods use it without importing it)
from scvi.data import AnnDataManager
from scvi.model.base import BaseModelClass

from ..data import Data
from . import _storage


def get_var_names(self: Any, legacy_mudata_format: bool = False) -> np.ndarray:
    """The model's genes, whatever has happened to the data since.

    Parameters
    ----------
    legacy_mudata_format
        Accepted as in scvi-tools; it changes nothing.

    Returns
    -------
    Their names.
    """
    return self.genes.to_numpy(dtype=object)


def load_registry(dir_path: str | os.PathLike, prefix: str | None = None) -> dict[str, Any]:
    """How a saved model's data was registered.

    Parameters
    ----------
    dir_path, prefix
        As in `load`.

    Returns
    -------
    scvi's registry.
    """
    return _storage.read(dir_path, prefix).attributes["registry_"]


def view_setup_args(dir_path: str | os.PathLike, prefix: str | None = None) -> None:
    """Print the arguments that a saved model's `setup_anndata` was given.

    Parameters
    ----------
    dir_path, prefix
        As in `load`.
    """
    AnnDataManager.view_setup_method_args(load_registry(dir_path, prefix))


def view_anndata_setup(self: Any, adata: Data | None = None, hide_state_registries: bool = False) -> None:
    """Print how the data was registered. Any other `adata` is read in the same way.

    Parameters
    ----------
    adata
        Accepted as in scvi-tools; it changes nothing.
    hide_state_registries
        Whether to leave out the details of each field.
    """
    self.view_registry(hide_state_registries)


def view_registry(self: Any, hide_state_registries: bool = False) -> None:
    """Print how the data was registered; without data, only the arguments.

    Parameters
    ----------
    hide_state_registries
        Whether to leave out the details of each field.
    """
    if self.adata_manager is None:
        self.view_setup_method_args()
    else:
        self.adata_manager.view_registry(hide_state_registries)


def update_setup_method_args(self: Any, setup_method_args: dict[str, Any]) -> None:
    """Change the recorded arguments of `setup_anndata`, say after a layer was renamed.

    Parameters
    ----------
    setup_method_args
        The new values, by the arguments' names.
    """
    self.registry_["setup_args"].update(setup_method_args)


def deregister_manager(self: Any, adata: Data | None = None) -> None:
    """Forget the registration of `adata`, or of all data but the model's own.

    Parameters
    ----------
    adata
        The data to forget.
    """
    if self.adata_manager is not None:
        BaseModelClass.deregister_manager(self, adata)

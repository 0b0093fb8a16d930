"""Mapping new batches onto a trained model, under the names that scvi-tools uses."""

import os
import warnings
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
from scvi import REGISTRY_KEYS
from scvi.model.base import BaseModelClass

from ..data import CategoryField, Data, find_column
from ..train import adapt_to_query
from . import _storage

_REFERENCE_BATCH, _QUERY_BATCH = "reference", "query"
_QUERY_COLUMN = "_scvi_query_batch"


def load_query_data(
    cls: Any,
    adata: Data,
    reference_model: str | os.PathLike | BaseModelClass,
    registry: None = None,
    inplace_subset_query_vars: bool = False,
    accelerator: str = "auto",
    device: int | str = "auto",
    unfrozen: bool = False,
    *,
    batch_key: str | None = None,
    **freeze_options: bool,
) -> Any:
    """Map cells from new batches onto a reference's topics.

    The model that is returned can be used at once. Its `train` refines the new batches' gene offsets and
    encoder shifts, and leaves the topics, the gene calls and the reference's batches exactly as they are.

    Parameters
    ----------
    adata
        Raw counts in the layers that the reference used, with no need for `setup_anndata`. Genes are
        matched by name.
    reference_model
        A trained model, which isn't changed, or the folder that it was saved to.
    registry, **freeze_options
        Accepted as in scvi-tools, such as `freeze_dropout`; they have nothing to act on.
    inplace_subset_query_vars
        Whether to cut `adata` down to the reference's genes, in its order. The result is the same.
    accelerator, device
        As in `load`.
    unfrozen
        Whether `train` may change everything, so that topics and gene calls come to describe the query.
    batch_key
        The query's column of batches; by default the reference's. If the reference had none, its cells
        form the batch `"reference"`. A query without the reference's column is one new batch, `"query"`.

    Returns
    -------
    A model of the query's cells.
    """
    if unknown := [name for name in freeze_options if not name.startswith("freeze_")]:
        raise TypeError(f"`load_query_data` has no argument {unknown[0]!r}.")
    saved = _read_reference(reference_model)
    attributes = saved.attributes
    if not attributes["is_trained_"]:
        raise ValueError("The reference isn't trained yet. Call its `train()` first.")
    _name_batches(attributes["registry_"], adata, batch_key)
    if inplace_subset_query_vars:
        known = _storage.rebuild(cls, saved, None).registration
        for modality in known.modalities:
            if (part := known.part(adata, modality)) is not None:
                places = known.places_in(part, modality)
                part._inplace_subset_var(np.argsort(places)[np.sum(places < 0) :])
    attributes |= {"history_": None, "validation_indices_": None, "test_indices_": None}
    attributes |= {
        "train_indices_": np.arange(adata.n_obs),
        "stability_": None if unfrozen else attributes["stability_"],
    }
    model = _storage.rebuild(cls, saved, adata, extend_categories=True)
    model.to_device(_storage.pick_device(accelerator, device))
    sizes = adapt_to_query(model.module, saved.state, model.read)
    model.reference_sizes_ = None if unfrozen else sizes
    if (sizes["batches"], sizes["covariates"]) == (model.module.n_batches, model.module.spec.n_covariates):
        warnings.warn(
            "The query has no batch that is new to the reference, so no offsets are fitted for it. If its "
            "cells were measured apart, give them new batch names, in the column that `batch_key` names.",
            stacklevel=2,
        )
    return model


def _name_batches(registry: dict[str, Any], data: Data, batch_key: str | None) -> None:
    """Point a copy of the reference's registry at the query's column of batches."""
    arguments, batches = (
        registry["setup_args"],
        registry["field_registries"][REGISTRY_KEYS.BATCH_KEY]["state_registry"],
    )
    if (
        batch_key is None
        and arguments["batch_key"] is not None
        and find_column(data, arguments["batch_key"]) is None
    ):
        name = _QUERY_BATCH
        while name in list(batches[CategoryField.CATEGORICAL_MAPPING_KEY]):
            name += "+"
        batch_key, data.obs[_QUERY_COLUMN] = _QUERY_COLUMN, pd.Categorical([name] * data.n_obs)
    if batch_key is not None:
        if arguments["batch_key"] is None:
            batches[CategoryField.CATEGORICAL_MAPPING_KEY] = [_REFERENCE_BATCH]
        arguments["batch_key"] = batch_key


def prepare_query_anndata(
    cls: Any,
    adata: Data,
    reference_model: str | os.PathLike | BaseModelClass,
    return_reference_var_names: bool = False,
    inplace: bool = True,
) -> Data | pd.Index | None:
    """Check that the query has enough of the reference's genes. It is never needed, and changes nothing.

    scvi-tools pads missing genes with zeros here. These models leave them out of the likelihood.

    Parameters
    ----------
    adata, reference_model
        As in `load_query_data`.
    return_reference_var_names, inplace
        What to return.

    Returns
    -------
    The reference's genes with `return_reference_var_names`, or a copy of `adata` with `inplace=False`.
    """
    saved = _read_reference(reference_model)
    if return_reference_var_names:
        return pd.Index(saved.genes)
    model = _storage.rebuild(cls, saved, None)
    model.module.load_state_dict(saved.state)
    model.read(adata, counts_only=True)
    return None if inplace else adata.copy()


def _read_reference(reference: str | os.PathLike | BaseModelClass) -> _storage.Saved:
    if hasattr(reference, "registration"):
        return deepcopy(_storage.snapshot(reference))
    if not isinstance(reference, str | os.PathLike):
        raise TypeError(f"`reference_model` must be a model or its folder, not a {type(reference).__name__}.")
    return _storage.read(reference)

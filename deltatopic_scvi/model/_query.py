"""Mapping new batches onto a trained model, under the names that scvi-tools uses."""

import os
import warnings
from copy import deepcopy
from typing import TypeVar

import numpy as np
import pandas as pd
from anndata import AnnData
from scvi import REGISTRY_KEYS

from ..data import CategoryField, align_genes
from ..train import start_batches, with_more_batches
from . import _storage
from ._registered import RegisteredModel, pick_device

Model = TypeVar("Model", bound=RegisteredModel)

_REFERENCE_BATCH = "reference"


def load_query_data(
    cls: type[Model],
    adata: AnnData,
    reference_model: str | os.PathLike | RegisteredModel,
    registry: None = None,
    inplace_subset_query_vars: bool = False,
    accelerator: str = "auto",
    device: int | str = "auto",
    unfrozen: bool = False,
    *,
    batch_key: str | None = None,
    **freeze_options: bool,
) -> Model:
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
        form the batch `"reference"`.
    """
    if unknown := [name for name in freeze_options if not name.startswith("freeze_")]:
        raise TypeError(f"`load_query_data` has no argument {unknown[0]!r}.")
    saved = _read_reference(reference_model)
    attributes, cut = saved.attributes, inplace_subset_query_vars
    if not attributes["is_trained_"]:
        raise ValueError("The reference isn't trained yet. Call its `train()` first.")
    arguments = attributes["registry_"]["setup_args"]
    batches = attributes["registry_"]["field_registries"][REGISTRY_KEYS.BATCH_KEY]["state_registry"]
    if batch_key is not None:
        if arguments["batch_key"] is None:
            batches[CategoryField.CATEGORICAL_MAPPING_KEY] = [_REFERENCE_BATCH]
        arguments["batch_key"] = batch_key
    n_old = len(batches[CategoryField.CATEGORICAL_MAPPING_KEY])
    if cut and (places := align_genes(pd.Index(saved.genes), adata.var_names, warn=False)) is not None:
        adata._inplace_subset_var(np.argsort(places)[np.sum(places < 0) :])
    attributes |= {"history_": None, "validation_indices_": None, "test_indices_": None}
    attributes |= {"n_reference_batches_": None if unfrozen else n_old}
    if unfrozen:
        attributes["stability_"] = None
    model = cls._rebuild(saved, adata, extend_categories=True)
    model.train_indices_ = np.arange(adata.n_obs)
    model.module.load_state_dict(with_more_batches(saved.state, model.module.n_batches))
    model.to_device(pick_device(accelerator, device))
    if model.module.n_batches == n_old:
        warnings.warn(
            "The query has no batch that is new to the reference, so no offsets are fitted for it. If its "
            "cells were measured apart, give them new batch names, in the column that `batch_key` names.",
            stacklevel=2,
        )
    start_batches(model.module, model._cells(None), n_old)
    return model


def prepare_query_anndata(
    adata: AnnData,
    reference_model: str | os.PathLike | RegisteredModel,
    return_reference_var_names: bool = False,
    inplace: bool = True,
) -> AnnData | pd.Index | None:
    """Check that the query has enough of the reference's genes. It is never needed, and changes nothing.

    scvi-tools pads missing genes with zeros here. These models leave them out of the likelihood, where
    zeros would pass for silence. The result is the reference's genes with `return_reference_var_names`,
    and a copy of `adata` with `inplace=False`.
    """
    genes = pd.Index(_read_reference(reference_model).genes)
    if return_reference_var_names:
        return genes
    align_genes(genes, adata.var_names)
    return None if inplace else adata.copy()


def _read_reference(reference: str | os.PathLike | RegisteredModel) -> _storage.Saved:
    if isinstance(reference, RegisteredModel):
        return deepcopy(reference._snapshot())
    if not isinstance(reference, str | os.PathLike):
        raise TypeError(f"`reference_model` must be a model or its folder, not a {type(reference).__name__}.")
    return _storage.read(reference)

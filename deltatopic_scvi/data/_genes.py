"""Matching new data's genes to a model's, by name."""

import warnings

import numpy as np
import pandas as pd
from numpy.typing import NDArray

MIN_OVERLAP = 0.8
"""The share of a model's genes that new data must have."""


def align_genes(model_genes: pd.Index, data_genes: pd.Index, *, warn: bool = True) -> NDArray[np.intp] | None:
    """For each of the data's genes, its place in the model or -1; `None` if the two lists are equal."""
    data_genes = data_genes.astype(str)
    if model_genes.equals(data_genes):
        return None
    # A repeated name can't say which column is which, so its columns are left out.
    repeated = model_genes[model_genes.duplicated()].union(data_genes[data_genes.duplicated()])
    usable = np.flatnonzero(~model_genes.isin(repeated))
    places = np.append(usable, -1)[model_genes[usable].get_indexer(data_genes)]
    if _same_order(model_genes, data_genes):
        places[data_genes.isin(model_genes)] = np.flatnonzero(model_genes.isin(data_genes))
    missing = model_genes.delete(places[places >= 0])
    n_found = len(model_genes) - len(missing)
    n_repeated = missing.isin(repeated).sum()
    why = f" {n_repeated} of them can't be told apart because their names repeat." if n_repeated else ""
    if n_found < MIN_OVERLAP * len(model_genes):
        raise ValueError(
            f"Only {n_found} of the model's {len(model_genes)} genes match `adata.var_names`, and at least "
            f"{MIN_OVERLAP:.0%} must. The model's missing genes include {missing[:4].tolist()}; the data's genes "
            f"include {data_genes[:4].tolist()}.{why} Use the same kind of name (Ensembl ids or symbols) and "
            "species as in training, and don't filter genes first."
        )
    if warn and len(missing):
        warnings.warn(
            f"{len(missing)} of the model's {len(model_genes)} genes are missing from the data and are left out "
            f"of the likelihood, such as {missing[:4].tolist()}.{why}",
            UserWarning,
            stacklevel=2,
        )
    return places


def _same_order(model_genes: pd.Index, data_genes: pd.Index) -> bool:
    """Whether the shared genes come in one order, so that even repeated names pair up."""
    return model_genes[model_genes.isin(data_genes)].equals(data_genes[data_genes.isin(model_genes)])

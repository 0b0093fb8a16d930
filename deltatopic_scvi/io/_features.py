"""Antibodies, hashtags, guides and peaks, kept apart from the genes."""

import re
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._genes import TYPE_COLUMNS, is_gene
from .._keys import RNA
from ._builder import as_counts, select
from ._naming import with_gene_names

if TYPE_CHECKING:
    from mudata import MuData

Modalities = dict[str, AnnData]

FEATURE_TYPES = TYPE_COLUMNS[0]
GENE_EXPRESSION = "Gene Expression"
_MODALITIES = {
    "antibody_capture": "protein",
    "adt": "protein",
    "peaks": "atac",
    "crispr_guide_capture": "crispr",
    "multiplexing_capture": "multiplexing",
}


def _places(var: pd.DataFrame) -> dict[str, np.ndarray]:
    """The positions of each modality's features, the genes first."""
    column = next((name for name in TYPE_COLUMNS if name in var), None)
    if column is None:
        return {RNA: np.arange(len(var))}
    # With one gene for company, since `is_gene` takes a list without any for all genes.
    types = pd.concat([var[column].astype(object), pd.Series([""], dtype=object)]).to_frame(column)
    genes = is_gene(types)[:-1]
    kinds = var[column].astype(str).map(lambda kind: re.sub(r"\W+", "_", kind.strip().lower()))
    names = np.where(genes, RNA, kinds.replace(_MODALITIES))
    return {
        str(name): np.flatnonzero(names == name) for name in sorted(set(names), key=lambda n: (n != RNA, n))
    }


def from_features(
    counts: sparse.csr_matrix, obs: pd.DataFrame, features: pd.DataFrame, *, by_symbol: bool
) -> Modalities:
    """One AnnData per kind of feature. Each is named apart, since an antibody may have its gene's symbol."""
    places = _places(features)
    return {
        name: AnnData(
            counts if len(places) == 1 else counts[:, columns],
            obs=obs.copy(),
            var=with_gene_names(features.iloc[columns], by_symbol=by_symbol),
        )
        for name, columns in places.items()
    }


def split(adata: AnnData) -> Modalities:
    """The modalities of an AnnData that has them side by side, or apart as `genes_with_rest` left them."""
    places = _places(adata.var)
    parts = {
        name: adata if len(places) == 1 else adata[:, columns].copy() for name, columns in places.items()
    }
    main = next(iter(parts.values()))
    for name in [name for name in main.obsm if _features_key(name) in main.uns]:
        parts[name] = AnnData(main.obsm.pop(name), obs=main.obs.copy(), var=main.uns.pop(_features_key(name)))
    return parts


def genes_with_rest(parts: Modalities) -> AnnData:
    """The first modality, with each other's counts in `obsm` and its features in `uns`."""
    (_, main), *others = parts.items()
    for name, other in others:
        counts = as_counts(other.X)
        if not other.obs_names.equals(main.obs_names):
            counts = select(counts, other.obs_names.get_indexer(main.obs_names), np.arange(other.n_vars))
        main.obsm[name], main.uns[_features_key(name)] = counts, other.var
    return main


def _features_key(modality: str) -> str:
    return f"{modality}_features"


def as_mudata(parts: Modalities, annotations: Mapping[str, Any]) -> "MuData":
    """The modalities, joined by cell name, with the annotations that they share."""
    from mudata import MuData  # its import takes a moment, and most data has no need of it

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning, module="mudata")
        # An antibody often has its gene's symbol, which is harmless: features are looked up by modality.
        warnings.filterwarnings("ignore", ".*(var_names|Variable names|same name|identical names)")
        mdata = MuData(parts)
    for table in (annotations.get("obs"), *(part.obs for part in parts.values())):
        if table is not None and len(table) == mdata.n_obs:
            same_order = table.index.equals(mdata.obs_names)
            for name in table.columns.difference(mdata.obs.columns, sort=False):
                mdata.obs[name] = table[name].array if same_order else table[name]
    mdata.uns.update(annotations.get("uns", {}))
    cells = annotations["obs"].index if "obs" in annotations else None
    for name, matrix in annotations.get("obsm", {}).items():
        if name not in parts and cells is not None and cells.equals(mdata.obs_names):
            mdata.obsm[name] = matrix
    return mdata

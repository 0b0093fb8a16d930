"""How counts and categories are registered with scvi's `AnnDataManager`."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray
from scvi import REGISTRY_KEYS
from scvi.data.fields import CategoricalObsField, LayerField

from .._checks import require_column
from .._keys import layer_names
from ._genes import align_genes
from ._matrix import CountMatrix

_CELLS_CHECKED_AT_ONCE = 8192


class CountsField(LayerField):
    """A layer of raw counts. Every value is checked, nothing is converted, and genes are matched by name."""

    def __init__(self, registry_key: str, layer: str | None) -> None:
        super().__init__(registry_key, layer, is_count_data=False, correct_data_format=False)

    def validate_field(self, adata: AnnData) -> None:
        """Raise unless the layer holds raw counts."""
        matrix = CountMatrix(adata, self.attr_key)
        chunks = (
            np.array_split(np.arange(adata.n_obs), -(-adata.n_obs // _CELLS_CHECKED_AT_ONCE))
            if adata.n_obs
            else []
        )
        if not sum(float(matrix.read(rows).totals.sum()) for rows in chunks):
            raise ValueError(
                f"{matrix.name} has no counts at all, in {adata.n_obs} cells and {adata.n_vars} genes. Name the layer "
                f"that holds them; `adata.layers` has {layer_names(adata)}."
            )

    def register_field(self, adata: AnnData) -> dict[str, Any]:
        """Check the counts and note the genes."""
        state = super().register_field(adata)
        return state | {self.COLUMN_NAMES_KEY: adata.var_names.astype(str).to_numpy(dtype=object)}

    def transfer_field(
        self, state_registry: dict[str, Any], adata_target: AnnData, **_: Any
    ) -> dict[str, Any]:
        """Keep the model's genes, which new data need only cover."""
        align_genes(pd.Index(state_registry[self.COLUMN_NAMES_KEY]), adata_target.var_names)
        self.validate_field(adata_target)
        return state_registry | {self.N_OBS_KEY: adata_target.n_obs}


class CategoryField(CategoricalObsField):
    """A column of `obs` such as the batch. Categories are kept as text, so any model file can hold them."""

    def __init__(self, registry_key: str, column: str | None) -> None:
        super().__init__(registry_key, column)
        self._column = column

    def register_field(self, adata: AnnData) -> dict[str, Any]:
        """Note the categories that occur."""
        return self.transfer_field({self.CATEGORICAL_MAPPING_KEY: []}, adata, extend_categories=True)

    def transfer_field(
        self, state_registry: dict[str, Any], adata_target: AnnData, extend_categories: bool = False, **_: Any
    ) -> dict[str, Any]:
        """Keep the model's categories, and add new ones if asked."""
        known = pd.Index(state_registry[self.CATEGORICAL_MAPPING_KEY], dtype=object)
        # Labels are topics, which a query can't add to.
        if extend_categories and (known.empty or self.registry_key == REGISTRY_KEYS.BATCH_KEY):
            known = known.append(
                _as_text(adata_target, self._column).categories.difference(known, sort=False)
            )
        adata_target.obs[self.attr_key] = category_codes(adata_target, self._column, known)
        mapping = known.to_numpy(dtype=object)
        return {self.CATEGORICAL_MAPPING_KEY: mapping, self.ORIGINAL_ATTR_KEY: self._column or self.attr_key}


def category_codes(adata: AnnData, column: str | None, known: Any) -> NDArray[np.int64]:
    """Each cell's place among the `known` categories."""
    values = _as_text(adata, column)
    places = pd.Index(known, dtype=object).get_indexer(values.categories)
    if (places < 0).any():
        raise ValueError(
            f"`adata.obs[{column!r}]` has {values.categories[places < 0][:5].tolist()}, which the model "
            f"wasn't trained on; it knows {list(known[:10])}. If these are new batches, map them onto the "
            "topics with `load_query_data`."
        )
    return places[values.codes].astype(np.int64)


def _as_text(adata: AnnData, column: str | None) -> pd.Categorical:
    if column is None:
        return pd.Categorical.from_codes(np.zeros(adata.n_obs, np.int8), pd.Index(["0"], dtype=object))
    values = pd.Categorical(require_column(adata.obs, column, "obs", ValueError)).remove_unused_categories()
    if values.isna().any():
        raise ValueError(
            f"`adata.obs[{column!r}]` is missing for {values.isna().sum()} cells. Fill it in, or drop those cells."
        )
    return values.rename_categories(pd.Index([str(name) for name in values.categories], dtype=object))

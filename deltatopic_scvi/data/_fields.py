"""The fields of scvi's `AnnDataManager`. Each notes what a model must remember, and reads any data by that."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from numpy.typing import NDArray
from scvi.data.fields import CategoricalObsField, LayerField, ObsmField

from .._checks import require_column, some
from .._genes import gene_names, is_gene
from ._minibatch import COVARIATES_KEY, Rows

Data: TypeAlias = AnnData | MuData
State: TypeAlias = Mapping[str, Any]

_NAME_COLUMNS = "other_names"
_MAX_COVARIATE_COLUMNS = 512


class CountsField(LayerField):
    """The counts of the module's `layer`, which lie in the AnnData's layer `key`, or in `X` if that is None."""

    def __init__(
        self, registry_key: str, modality: str, layer: str, key: str | None, *, in_mudata: bool = False
    ) -> None:
        super().__init__(registry_key, key, is_count_data=False, correct_data_format=False)
        self.modality, self.layer, self._in_mudata = modality, layer, in_mudata

    @property
    def mod_key(self) -> str | None:
        """Where scvi looks in a MuData."""
        return self.modality if self._in_mudata else None

    def register_field(self, data: Data) -> dict[str, Any]:
        """Note the features, with their ids and symbols. Antibodies and the like among genes are left out."""
        var = (data.mod[self.modality] if self._in_mudata else data).var
        names = gene_names(var[is_gene(var)])
        return {
            self.N_OBS_KEY: data.n_obs,
            self.N_VARS_KEY: len(names),
            self.COLUMN_NAMES_KEY: names.index.astype(str).to_numpy(dtype=object),
            _NAME_COLUMNS: {key: column.to_numpy(dtype=object) for key, column in names.items()},
        }

    def transfer_field(self, state_registry: State, adata_target: Data, **_: Any) -> dict[str, Any]:
        """Keep the model's features, to which new data is matched by name."""
        return {**state_registry, self.N_OBS_KEY: adata_target.n_obs}

    def features(self, state: State) -> pd.DataFrame:
        """The model's `var`."""
        return pd.DataFrame(dict(state.get(_NAME_COLUMNS, {})), pd.Index(state[self.COLUMN_NAMES_KEY]))


class CategoryField(CategoricalObsField):
    """A column of `obs`, named by the setup's `argument`. Categories are text, so any model file can hold them.

    A query may add categories if the field `grows`. If it is `optional`, new data may lack or extend it.
    """

    def __init__(
        self,
        registry_key: str,
        argument: str,
        column: str | None,
        *,
        grows: bool = False,
        optional: bool = False,
    ) -> None:
        super().__init__(registry_key, column)
        self.argument, self.column, self._grows, self._optional = argument, column, grows, optional

    def register_field(self, data: Data) -> dict[str, Any]:
        """Note the categories that occur."""
        if self.column is not None:
            _refuse_measurement(data, self.column, self.argument)
        known = _as_categories(data, self.column).categories
        return self.transfer_field({self.CATEGORICAL_MAPPING_KEY: known}, data)

    def transfer_field(
        self, state_registry: State, adata_target: Data, extend_categories: bool = False, **_: Any
    ) -> dict[str, Any]:
        """Keep the model's categories, and add new ones if asked."""
        known = pd.Index(state_registry[self.CATEGORICAL_MAPPING_KEY], dtype=object)
        if extend_categories and self._grows:
            found = _as_categories(adata_target, self.column).categories
            known = known.append(found.difference(known, sort=False))
        state = {
            **state_registry,
            self.CATEGORICAL_MAPPING_KEY: known.to_numpy(dtype=object),
            self.ORIGINAL_ATTR_KEY: self.column or self.attr_key,
        }
        adata_target.obs[self.attr_key] = self.read(adata_target, state)
        return state

    def read(self, data: Data, state: State) -> Rows:
        """Each cell's place among the model's categories."""
        known = pd.Index(state[self.CATEGORICAL_MAPPING_KEY], dtype=object)
        if not self._optional:
            return _codes(_as_categories(data, self.column), known, self.column)
        if (values := find_column(data, str(self.column))) is None:
            return np.full(data.n_obs, -1)
        values = pd.Categorical(values)
        return np.append(known.get_indexer([str(name) for name in values.categories]), -1)[values.codes]


class CovariatesField(ObsmField):
    """Covariates as the columns of one matrix, each with its `key` in `obs`, `level`, `centre` and `scale`."""

    def __init__(self, categorical: Sequence[str], continuous: Sequence[str]) -> None:
        super().__init__(COVARIATES_KEY, "_scvi_covariates", correct_data_format=False)
        self._categorical, self._continuous = categorical, continuous

    def register_field(self, data: Data) -> dict[str, Any]:
        """Centre every column, so that the model's baseline is that of the average cell."""
        columns = []
        for key in self._continuous:
            values = _as_numbers(data, key)
            columns.append({"key": key, "level": None, "centre": values.mean(), "scale": values.std() or 1.0})
        for key in self._categorical:
            _refuse_measurement(data, key, "categorical_covariate_keys")
            shares = pd.Series(_as_categories(data, key)).value_counts(normalize=True, sort=False)
            columns += [{"key": key, "level": name, "centre": p, "scale": 1.0} for name, p in shares.items()]
        return self.transfer_field({"columns": columns}, data)

    def transfer_field(
        self, state_registry: State, adata_target: Data, extend_categories: bool = False, **_: Any
    ) -> dict[str, Any]:
        """Keep the model's columns, and add those of new categories after them if asked."""
        columns = list(state_registry["columns"])
        for key in self._categorical if extend_categories else ():
            known = [column["level"] for column in columns if column["key"] == key]
            new = _as_categories(adata_target, key).categories.difference(known, sort=False)
            columns += [{"key": key, "level": name, "centre": 0.0, "scale": 1.0} for name in new]
        if len(columns) > _MAX_COVARIATE_COLUMNS:
            raise ValueError(
                f"The covariates have {len(columns)} levels in all, and the limit is {_MAX_COVARIATE_COLUMNS}. Give "
                "the one with the most as `batch_key`, and numbers as `continuous_covariate_keys`."
            )
        adata_target.obsm[self.attr_key] = self.read(adata_target, {"columns": columns})
        return {"columns": columns}

    def read(self, data: Data, state: State) -> NDArray[np.float32]:
        """Cells x columns."""
        table = pd.DataFrame(state["columns"])
        matrix = np.empty((data.n_obs, len(table)), np.float32)
        for key, columns in table.groupby("key"):
            if key in self._continuous:
                values = _as_numbers(data, key)[:, None]
            else:
                codes = _codes(_as_categories(data, key), pd.Index(columns["level"], dtype=object), key)
                values = codes[:, None] == np.arange(len(columns))
            matrix[:, columns.index] = (values - columns["centre"].to_numpy()) / columns["scale"].to_numpy()
        return matrix

    def get_summary_stats(self, state_registry: State) -> dict[str, int]:
        """The number of columns."""
        return {f"n_{COVARIATES_KEY}": len(state_registry["columns"])}

    def view_state_registry(self, _state_registry: State) -> None:
        """The setup's arguments say it all."""


def find_column(data: Data, key: str) -> pd.Series | None:
    """A column of `obs`, which for a MuData may be in its modalities' own, each speaking for its cells."""
    if key in data.obs:
        return data.obs[key]
    if not isinstance(data, MuData):
        return None
    parts = [part.obs[key] for part in data.mod.values() if key in part.obs]
    if not parts:
        return None
    joined = pd.concat(parts).dropna()
    return joined[~joined.index.duplicated()].reindex(data.obs_names)


def _column(data: Data, key: str) -> pd.Series:
    values = find_column(data, key)
    values = require_column(data.obs, key, "obs", ValueError) if values is None else values
    if values.isna().any():
        raise ValueError(
            f"`adata.obs[{key!r}]` is missing for {values.isna().sum()} cells. Fill it in, or drop those cells."
        )
    return values


def _as_numbers(data: Data, key: str) -> NDArray[np.float64]:
    values = _column(data, key)
    if not pd.api.types.is_numeric_dtype(values) or not np.isfinite(values.to_numpy(float)).all():
        raise ValueError(
            f"`adata.obs[{key!r}]` must hold finite numbers to be a continuous covariate, and it has "
            f"{some(values.unique())}. Give categories as `categorical_covariate_keys`."
        )
    return values.to_numpy(float)


def _as_categories(data: Data, key: str | None) -> pd.Categorical:
    """A column with the categories that occur, as text."""
    if key is None:
        return pd.Categorical.from_codes(np.zeros(data.n_obs, np.int8), pd.Index(["0"], dtype=object))
    values = pd.Categorical(_column(data, key)).remove_unused_categories()
    return values.rename_categories(pd.Index([str(name) for name in values.categories], dtype=object))


def _refuse_measurement(data: Data, key: str, argument: str) -> None:
    column = _column(data, key)
    # Whole numbers often arrive as floats, and a few doses are categories too.
    if pd.api.types.is_float_dtype(column) and column.nunique() > max(np.sqrt(len(column)), 2):
        raise ValueError(
            f"`{argument}` names categories, but `adata.obs[{key!r}]` holds {column.nunique()} different "
            "floating-point numbers. Give it as one of `continuous_covariate_keys`, or, if each number is a "
            "category, convert it with `.astype('category')`."
        )


def _codes(values: pd.Categorical, known: pd.Index, key: str | None) -> Rows:
    places = known.get_indexer(values.categories)
    if (places < 0).any():
        raise ValueError(
            f"`adata.obs[{key!r}]` has {some(values.categories[places < 0])}, which the model wasn't trained on; "
            f"it knows {some(known, 10)}. If these are new batches, map them onto the topics with "
            "`load_query_data`."
        )
    return places[values.codes].astype(np.int64)

"""What a model knows of its data: scvi's registry, read through the fields that wrote it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager, AnnDataManagerValidationCheck

from .._checks import require_choice, some
from .._genes import Places, match_genes
from .._keys import RNA, SAMPLE, layer_names
from ._cells import Cells
from ._fields import CategoryField, CountsField, CovariatesField, Data, State, find_column
from ._layer import Layer, feature_places, holds_counts, source_of_x
from ._minibatch import CONDITION_KEY

_LEAST_CELLS_A_SAMPLE = 10
"""A smaller group in `obs["sample"]` may be one well of a plate, and those do come out empty."""

_ONE_CONDITION = 0.95
"""A batch with this share of its cells in one condition can't show that condition's effect."""

_BATCH_CONDITIONS = "condition_of_batch"


class Registration:
    """The fields that the arguments of a setup call declare, and the state that they have in `registry`.

    Parameters
    ----------
    layer_arguments
        For each layer of the model's main modality, the argument that locates it. The first is scvi's `X`.
    registry
        Before `register`, it need only have the `setup_args`.
    """

    def __init__(self, layer_arguments: Mapping[str, str], registry: dict[str, Any]) -> None:
        self._registry, self._layer_arguments, arguments = registry, layer_arguments, registry["setup_args"]
        self.in_mudata = registry.get("setup_method_name") == "setup_mudata"
        main = arguments.get("rna", RNA)
        sources = [
            (main, layer, arguments[name]) for layer, name in layer_arguments.items() if name in arguments
        ]
        sources += [(modality, modality, key) for modality, key in arguments.get("layers", {}).items()]
        self.counts = {
            layer: CountsField(
                layer if i else REGISTRY_KEYS.X_KEY, modality, layer, key, in_mudata=self.in_mudata
            )
            for i, (modality, layer, key) in enumerate(sources)
        }
        self.batch, self.labels, self.condition = (
            CategoryField(key, f"{key}_key", arguments.get(f"{key}_key"), **options)
            for key, options in (
                (REGISTRY_KEYS.BATCH_KEY, {"grows": True}),
                (REGISTRY_KEYS.LABELS_KEY, {}),
                (CONDITION_KEY, {"optional": True}),
            )
        )
        keys = [arguments.get(f"{kind}_covariate_keys") or [] for kind in ("categorical", "continuous")]
        self._covariate_keys = [*keys[0], *keys[1]]
        self.covariates = CovariatesField(*keys) if self._covariate_keys else None

    def register(self, data: Data, **transfer_kwargs: Any) -> AnnDataManager:
        """Check the counts and register the fields; with scvi's `source_registry`, as data new to a model."""
        self._check_arguments(data)
        optional = [self.condition if self.condition.column else None, self.covariates]
        fields = [*self.counts.values(), self.batch, self.labels, *filter(None, optional)]
        checks = AnnDataManagerValidationCheck(check_fully_paired_mudata=False)
        manager = AnnDataManager(fields, self._registry, checks)
        manager.register_fields(data, **transfer_kwargs)
        self._registry, is_new = manager.registry, "source_registry" in transfer_kwargs
        cells = self.read(data, complete=not is_new)
        columns = (find_column(data, key) for key in (SAMPLE, self.batch.column) if key is not None)
        filled = cells.filled([column.to_numpy() for column in columns if column is not None])
        self._check_layers(data, filled, complete=not is_new)
        # A saved model must open with whatever it was trained on.
        if not is_new or transfer_kwargs.get("extend_categories"):
            self._check_samples(data, filled, complete=not is_new)
        if self.condition.column and not is_new:
            shares = pd.crosstab(cells.batch, cells.condition, normalize="index").to_numpy()
            pure = np.where(shares.max(1) >= _ONE_CONDITION, shares.argmax(1), -1)
            self._state(self.condition)[_BATCH_CONDITIONS] = pure.tolist()
        return manager

    def _check_arguments(self, data: Data) -> None:
        keys = [field.attr_key for layer, field in self.counts.items() if layer in self._layer_arguments]
        if len(set(keys)) < len(keys):
            raise ValueError(
                f"{' and '.join(self._layer_arguments.values())} both name {keys[0]!r}. Give two different layers."
            )
        columns = pd.Index([*filter(None, [self.batch.column, self.condition.column]), *self._covariate_keys])
        if columns.has_duplicates:
            raise ValueError(
                f"`obs[{columns[columns.duplicated()][0]!r}]` is given twice. A column is either the batch, a "
                "covariate whose effect is removed, or the condition whose effect is kept."
            )

    def _check_layers(self, data: Data, filled: pd.DataFrame, *, complete: bool) -> None:
        """Refuse data without counts, or if it must be `complete`, an empty layer. `filled` is cells x layers."""
        for layer, field in self.counts.items():
            if not (filled[layer].any() if complete else filled.any(axis=None)):
                raise ValueError(
                    f"{self._describe(field)} has no counts at all, in {len(filled)} cells. Name the layer that holds "
                    f"them; `adata.layers` has {layer_names(self.part(data, field.modality) or AnnData())}."
                )
        if complete and len(self.modalities) > 1:
            by_modality = filled.T.groupby([field.modality for field in self.counts.values()]).any().T
            if alone := [name for name, has in by_modality.items() if by_modality[has].sum(axis=1).max() < 2]:
                raise ValueError(
                    f"The modality {alone[0]!r} has no cell in common with the others. Give each cell the same name "
                    "in all modalities."
                )

    def _check_samples(self, data: Data, filled: pd.DataFrame, *, complete: bool) -> None:
        """Refuse an empty sample, and if the data must be `complete`, one that lacks a layer."""
        for key, least in {SAMPLE: _LEAST_CELLS_A_SAMPLE, self.batch.column: 1}.items():
            if key is None or (groups := find_column(data, key)) is None:
                continue
            grouped = filled.groupby(groups.to_numpy())
            has = grouped.any()[grouped.size() >= least]
            if len(empty := has.index[~has.any(axis=1)]):
                raise ValueError(
                    f"{some(empty)} in `obs[{key!r}]` is empty: its cells have no counts. Check its files, or drop it."
                )
            for layer, field in self.counts.items() if complete else ():
                if len(lacking := has.index[has[self.layers_of(field.modality)].any(axis=1) & ~has[layer]]):
                    raise ValueError(
                        f"{self._describe(field)} has no counts in {some(lacking)} of `obs[{key!r}]`, though the "
                        "other samples have some. Quantify it as the others were, or drop it."
                    )

    def _describe(self, field: CountsField) -> str:
        matrix = "`adata.X`" if field.attr_key is None else f"Layer {field.attr_key!r}"
        return matrix + self._where(field.modality)

    def _where(self, modality: str) -> str:
        return f" of the modality {modality!r}" if self.in_mudata else ""

    def _state(self, field: Any) -> dict[str, Any]:
        return self._registry["field_registries"][field.registry_key]["state_registry"]

    @property
    def modalities(self) -> list[str]:
        """Their names, the main one first."""
        return list(dict.fromkeys(field.modality for field in self.counts.values()))

    def modality(self, name: str | None) -> str:
        """The modality that a user means; by default the main one."""
        require_choice("modality", name or self.modalities[0], self.modalities)
        return name or self.modalities[0]

    def layers_of(self, modality: str) -> list[str]:
        """The module's names for a modality's layers."""
        return [layer for layer, field in self.counts.items() if field.modality == modality]

    def layer(self, name: str | None = None, modality: str | None = None) -> str:
        """The module's name for the layer that a user means; by default the modality's first."""
        layers = self.layers_of(self.modality(modality))
        names = {self.counts[layer].attr_key: layer for layer in layers}
        names |= {None: layers[0]} | {layer: layer for layer in layers}
        require_choice("layer", name, names)
        return names[name]

    def features(self, modality: str | None = None) -> pd.DataFrame:
        """A modality's features in the model's order, with the ids and symbols that its `var` had."""
        field = self.counts[self.layer(None, modality)]
        return field.features(self._state(field))

    def places_of(self, names: Sequence[str] | None, modality: str | None = None) -> Places:
        """The places of the features that a user names; by default all."""
        features = self.features(modality)
        if names is None:
            return np.arange(len(features))
        wanted = pd.Index([names] if isinstance(names, str) else names)
        if wanted.isin(features.index).all():
            return features.index.get_indexer_non_unique(wanted)[0]
        places = match_genes(features, wanted.unique())[wanted.unique().get_indexer(wanted)]
        if (places < 0).any():
            raise ValueError(
                f"The model has no genes {some(wanted[places < 0])}. See `model.genes` for its names."
            )
        return places

    def places_in(self, adata: AnnData, modality: str | None = None) -> Places:
        """For each of `adata`'s features, its place in the model or -1."""
        places = feature_places(self.features(modality), adata.var)
        return np.arange(adata.n_vars) if places is None else places

    def categories(self, field: CategoryField) -> list[str]:
        """The model's names for the codes of `self.batch` or `self.labels`."""
        return list(self._state(field)[field.CATEGORICAL_MAPPING_KEY])

    def batch_code(self, batch: Any) -> int:
        """The code of the batch that a user names."""
        require_choice("transform_batch", str(batch), batches := self.categories(self.batch))
        return batches.index(str(batch))

    def batch_conditions(self) -> tuple[int, ...]:
        """For each batch, the condition that all of it has, or -1."""
        known: State = self._state(self.condition) if self.condition.column else {}
        codes = known.get(_BATCH_CONDITIONS, [])
        return (*codes, *[-1] * (len(self.categories(self.batch)) - len(codes)))

    def part(self, data: Data, modality: str) -> AnnData | None:
        """A modality's AnnData, if the data has it. A plain AnnData is the modality whose features it has."""
        if isinstance(data, MuData):
            return data.mod.get(modality)
        if len(self.modalities) == 1:
            return data
        best = max(self.modalities, key=lambda name: (match_genes(self.features(name), data.var) >= 0).sum())
        return data if modality == best else None

    def read(self, data: Data, *, complete: bool = False, counts_only: bool = False) -> Cells:
        """Any data's cells, which is not modified. Unless it must be `complete`, it may lack layers and modalities."""
        layers: dict[str, Layer] = {}
        for modality in self.modalities:
            layers |= self._open(data, modality, complete=complete)
        if all(layer.matrix is None for layer in layers.values()):
            raise ValueError(f"The data has none of the model's modalities, which are {self.modalities}.")
        n_covariates = 0 if self.covariates is None else len(self._state(self.covariates)["columns"])
        blanks = [*np.zeros((3, data.n_obs), np.int64), np.zeros((data.n_obs, n_covariates), np.float32)]
        fields = (self.batch, self.labels, self.condition if self.condition.column else None, self.covariates)
        per_cell: list[Any] = [
            blank if field is None or counts_only else field.read(data, self._state(field))
            for field, blank in zip(fields, blanks, strict=True)
        ]
        return Cells(data.obs_names, layers, *per_cell)

    def _open(self, data: Data, modality: str, *, complete: bool) -> dict[str, Layer]:
        adata, features, rows = self.part(data, modality), self.features(modality), None
        wanted = keys = {layer: self.counts[layer].attr_key for layer in self.layers_of(modality)}
        if adata is None:
            return {layer: Layer(None, None, features) for layer in wanted}
        if not adata.obs_names.equals(data.obs_names):
            if adata.obs_names.has_duplicates:
                raise ValueError(
                    f"Cell names repeat in the modality {modality!r}, so cells can't be joined by name."
                )
            rows = adata.obs_names.get_indexer(data.obs_names)
        if not complete:
            keys = {layer: key for layer, key in wanted.items() if key is None or key in layer_names(adata)}
            if not keys:  # another study keeps its counts where it likes
                keys = {next(iter(wanted)): None} if holds_counts(source_of_x(adata)) else wanted
        return {
            layer: Layer(adata, keys[layer], features, rows, where=self._where(modality))
            if layer in keys
            else Layer(None, None, features)
            for layer in wanted
        }

"""The one base class: what ties a module to its data, and gathers the models' methods."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from mudata import MuData
from numpy.typing import ArrayLike, NDArray
from scvi.model.base import BaseModelClass

from .. import _keys, interop, posterior
from .._checks import require_choice, require_count
from .._inputs import with_expression
from ..data import Cells, Data, Minibatch, Registration
from ..module import TopicModule, check_overlap
from ..nn import MAX_TOPICS, PROPORTION_PRIORS, Modality, Spec
from ..train import ReferenceSizes
from . import _arguments, _given_topics, _inherited, _proportions, _query, _storage, _training


def _not_applicable(name: str, instead: str) -> Any:
    def refuse(cls: type, *_args: Any, **_kwargs: Any) -> None:
        raise NotImplementedError(f"`{name}` doesn't apply to {cls.__name__}. {instead}")

    refuse.__doc__ = f"Doesn't apply. {instead}"
    return classmethod(refuse)


class TopicModel(BaseModelClass):
    """The part of BALSAM, DeltaTopic and NoisyTopic that doesn't depend on the likelihood.

    A subclass names its layers in `_layer_arguments`, and passes its modalities to `_build`.
    """

    module: TopicModule

    _layer_arguments: ClassVar[dict[str, str]]
    """For each layer of the main modality, the setup's argument that locates it. The first is scvi's `X`."""

    results_: posterior.Results | None = None
    is_numbered_: bool = True
    """False until the end of a first run, which drops the unused topics and numbers the rest by size."""
    stability_: pd.DataFrame | None = None
    topic_names_: Sequence[str] = ()
    """Of the first topics, from seeds, labels or `rename_topics`."""
    reference_sizes_: ReferenceSizes | None = None
    """In a query model, what came with the reference and is never trained."""

    train = _training.train
    finish = _training.finish
    get_latent_representation = _proportions.get_latent_representation
    get_proportions = _proportions.get_proportions
    measure_stability = _proportions.measure_stability
    get_topic_stability = _proportions.get_topic_stability
    get_var_names = _inherited.get_var_names
    load_registry = staticmethod(_inherited.load_registry)
    view_setup_args = staticmethod(_inherited.view_setup_args)
    view_anndata_setup = _inherited.view_anndata_setup
    view_registry = _inherited.view_registry
    update_setup_method_args = _inherited.update_setup_method_args
    deregister_manager = _inherited.deregister_manager
    get_normalized_expression = interop.get_normalized_expression
    get_elbo = interop.get_elbo
    get_reconstruction_error = interop.get_reconstruction_error
    get_perplexity = interop.get_perplexity
    get_marginal_ll = interop.get_marginal_ll
    differential_expression = interop.differential_expression
    posterior_predictive_sample = interop.posterior_predictive_sample
    get_count_distribution = interop.get_count_distribution
    for_criticism = interop.for_criticism
    save_for_hub = interop.save_for_hub
    write_report = interop.write_report
    train_to_proportions = _given_topics.train_to_proportions
    load_query_data: Any = classmethod(_query.load_query_data)
    prepare_query_anndata: Any = classmethod(_query.prepare_query_anndata)
    save = _storage.save
    load: Any = classmethod(_storage.load)

    setup_annbatch = _not_applicable(
        "setup_annbatch", "To train from disk, register `dt.io.read_counts(path, backed=True)`."
    )
    differential_abundance = _not_applicable(
        "differential_abundance", "`dt.tl.differential_usage` compares conditions."
    )
    convert_legacy_save = _not_applicable("convert_legacy_save", "`load` opens every earlier format.")

    @classmethod
    def _register(cls, data: Data, setup_args: dict[str, Any], **transfer_kwargs: Any) -> None:
        """The body of every `setup_anndata` and `setup_mudata`."""
        source = transfer_kwargs.get("source_registry")
        if transfer_kwargs and source is None:
            raise TypeError(f"The setup of {cls.__name__} has no argument {next(iter(transfer_kwargs))!r}.")
        setup_args, in_mudata = _arguments.as_setup_args(data, setup_args, is_new=source is not None)
        header = cls._get_setup_method_args(
            cls=cls, **{"mdata" if in_mudata else "adata": data}, **setup_args
        )
        cls.register_manager(Registration(cls._layer_arguments, header).register(data, **transfer_kwargs))

    def _build(
        self,
        modalities: Mapping[str, Modality],
        n_topics: int | None,
        n_hidden: int,
        proportion_prior: str,
        membership: str = "mixed",
    ) -> None:
        """Check what all models take, and make the module."""
        require_count("n_topics", 1 if n_topics is None else n_topics, at_most=MAX_TOPICS)
        require_count("n_hidden", n_hidden)
        require_choice("proportion_prior", proportion_prior, PROPORTION_PRIORS)
        n_covariates, conditions = (
            self.summary_stats.get("n_covariates", 0),
            self.registration.batch_conditions(),
        )
        spec = Spec(
            modalities,
            n_topics and int(n_topics),
            conditions,
            n_covariates,
            int(n_hidden),
            membership,
            proportion_prior,
        )
        if (n_topics or 0) > spec.max_topics:
            raise ValueError(
                f"Mixed topics with their own dispersions are limited to {spec.max_topics}, and `n_topics` is "
                f"{n_topics}. Ask for fewer, or pass `dispersion='gene'`."
            )
        self.module = TopicModule(spec)

    def __init__(self, adata: Data | None, registry: dict[str, Any] | None, n_topics: int | None) -> None:
        super().__init__(adata, registry)
        if registry is None and adata is not None and isinstance(n_topics, int) and n_topics > adata.n_obs:
            raise ValueError(
                f"`n_topics` is {n_topics}, but there are only {adata.n_obs} cells. Ask for fewer topics."
            )

    def __repr__(self) -> str:
        return self.summary_string

    @property
    def summary_string(self) -> str:
        """The model in one line."""
        topics = "topics from the data" if self.n_topics is None else f"{self.n_topics} topics"
        others = "".join(
            f", {len(self.registration.features(name))} in {name}" for name in self.modalities[1:]
        )
        batches = f", {self.module.n_batches} batches" if self.module.n_batches > 1 else ""
        state = f"trained for {self.n_epochs} epochs" if self.is_trained_ else "not trained"
        return f"{type(self).__name__}: {topics}, {len(self.genes)} genes{others}{batches}; {state}"

    @property
    def registration(self) -> Registration:
        """The model's features, layers and categories, and how any data is read by them."""
        return Registration(self._layer_arguments, self.registry_)

    @property
    def genes(self) -> pd.Index:
        """The genes that the model was built on, in its order."""
        return self.registration.features().index

    @property
    def modalities(self) -> list[str]:
        """The choices of `modality`, the default first."""
        return self.registration.modalities

    @property
    def components(self) -> list[str]:
        """The names of the main modality's loadings."""
        return list(self.module.spec.modalities[self.modalities[0]].components)

    @property
    def count_layers(self) -> list[str | None]:
        """The keys in `layers` of the main modality's counts, with None for `X`."""
        known = self.registration
        return [known.counts[layer].attr_key for layer in known.layers_of(known.modalities[0])]

    @property
    def n_epochs(self) -> int:
        """How long the model has been trained."""
        return len((self.history_ or {}).get("elbo_train", ()))

    @property
    def n_topics(self) -> int | None:
        """The number of topics. If none was given, it is None until training has found it."""
        return self.module.n_columns if self.is_trained_ else self.module.spec.n_topics

    @property
    def topics(self) -> list[str]:
        """The topics' names, in the order of every result's columns."""
        names = [*self.topic_names_, *_keys.topic_names(self.n_topics or 0)[len(self.topic_names_) :]]
        return names[: self.n_topics]

    @property
    def programs(self) -> list[str]:
        """The topics that come on top of a cell's type, such as a response that several types share."""
        return [
            self.topics[column]
            for column in sorted(self.module.columns[self.module.prior.is_program].tolist())
        ]

    def rename_topics(self, names: Mapping[str, str] | Sequence[str]) -> None:
        """Give topics names of your own, which reach every table, plot and saved file from now on.

        The model's own data is updated if it was annotated. Annotate any other data again.

        Parameters
        ----------
        names
            A new name for some of the present names, or one for each topic in order.

        Examples
        --------
        >>> model.rename_topics({"topic_0": "T cells", "topic_4": "interferon"})
        """
        self.require_trained()
        self.topic_names_, self.is_numbered_ = _arguments.renamed(self.topics, names), True
        if self.adata is not None:
            interop.rename_annotations(self, self.adata)

    def require_trained(self) -> None:
        """Raise unless the model has been trained."""
        self._check_if_trained(warn=False, message="The model isn't trained yet. Call `train()` first.")

    def data(self, adata: Data | None = None) -> Data:
        """The data that a getter means.

        Parameters
        ----------
        adata
            The getter's argument.

        Returns
        -------
        That, or else the model's own.
        """
        if (adata := self.adata if adata is None else adata) is None:
            raise ValueError("The model was loaded without its data. Pass `adata` here, or to `load`.")
        if not isinstance(adata, AnnData | MuData):
            raise TypeError(f"`adata` must be an AnnData or a MuData, not a {type(adata).__name__}.")
        return adata

    def read(self, adata: Data | None = None, *, counts_only: bool = False) -> Cells:
        """Open data as the module takes it, and refuse it if it lacks too much of what the topics rest on.

        Parameters
        ----------
        adata
            By default the model's own. It isn't changed.
        counts_only
            Whether to ignore `obs`, and take every cell for one of the first batch with average covariates.

        Returns
        -------
        A reader of minibatches, with counts checked and features matched by name.
        """
        known = self.registration
        cells = known.read(self.data(adata), complete=not self.is_trained_, counts_only=counts_only)
        for modality in known.modalities if self.is_trained_ else ():
            check_overlap(self.module, cells, modality, known.features(modality).index, self.topics)
        return cells

    @torch.no_grad()
    def map_cells(
        self,
        compute: Callable[[Minibatch], torch.Tensor],
        adata: Data | None = None,
        indices: ArrayLike | None = None,
        batch_size: int | None = None,
        *,
        dense: bool = True,
    ) -> tuple[NDArray[np.float32], pd.Index]:
        """The one loop behind every getter.

        Parameters
        ----------
        compute
            Gives a row per cell of a minibatch, which lies on the model's device.
        adata, indices, batch_size
            As in `get_latent_representation`.
        dense
            Whether `compute` makes cells x genes arrays. If not, it is given more cells at a time.

        Returns
        -------
        The rows, and the cells' names.
        """
        self.require_trained()
        require_count("batch_size", 1 if batch_size is None else batch_size)
        cells = self.read(adata)
        rows, done, out = cells.rows(indices), 0, np.empty(0, np.float32)
        for chunk in cells.chunks(
            rows, self.device, batch_size or cells.chunk_size(self.device, dense=dense)
        ):
            part = compute(chunk).cpu().numpy()
            if not done:
                out = np.empty((len(rows), *part.shape[1:]), part.dtype)
            out[done : done + len(part)] = part
            done += len(part)
        return out, cells.names[rows]

    def _results(self) -> posterior.Results:
        if self.results_ is None:
            _training.finish_copy(self)
        assert self.results_ is not None
        return self.results_

    def _table(self, values: torch.Tensor, modality: str | None = None) -> pd.DataFrame:
        """Features x topics, from a column for each topic that the module holds."""
        self.require_trained()
        padded = self.module.pad(values.detach()).cpu().numpy()
        return pd.DataFrame(padded, self.registration.features(modality).index, self.topics)

    @torch.no_grad()
    def _expression(self, modality: str | None) -> NDArray[np.float32]:
        """Each feature's mean count, by which enrichment compares like with like; failing that, the model's own."""
        known, module = self.registration, self.module
        if self.results_ is not None and self.results_.expression:
            return self.results_.expression[known.modality(modality)].numpy()
        pure = module.typical_mixtures()[~module.prior.is_program]
        return (
            module.frequencies(known.layer(None, modality), None, pure, module.weights()[0])
            .mean(0)
            .cpu()
            .numpy()
        )

    def _loadings_table(self, values: torch.Tensor, modality: str | None = None) -> pd.DataFrame:
        return with_expression(self._table(values, modality), self._expression(modality))

    def annotate(self, adata: Data | None = None, *, refine: bool = True) -> None:
        """Write the results into the data, for scanpy, `dt.tl` and `dt.pl`.

        It gets the proportions in `obsm["X_topics"]` and in a column of `obs` per topic, each cell's largest
        topic in `obs["topic"]`, the loadings in `varm["loadings_<component>"]`, each gene's mean count in
        `var["topics_mean_expression"]`, and the topics' names and colours in `uns["topics"]` and `uns["topic_colors"]`.
        NoisyTopic adds `varm["topic_means"]` and `varm["topic_dispersions"]`. A MuData gets the cells'
        results, and each modality gets all of its own.

        A cell without counts is NaN in `obs`. What was derived from another fit's topics is removed: its
        loadings, vector field and velocity, and neighbours that were found in its proportions.

        Parameters
        ----------
        adata, refine
            As in `get_latent_representation`.

        Examples
        --------
        >>> model.annotate()
        >>> sc.pl.umap(adata, color=["topic", "topic_1"])
        """
        tables = {modality: self._feature_tables(modality) for modality in self.modalities}
        expression = {modality: self._expression(modality) for modality in self.modalities}
        interop.write_annotations(self, self.data(adata), tables, expression, refine=refine)

    def _feature_tables(self, modality: str) -> dict[str, pd.DataFrame]:
        """The features x topics tables that `annotate` writes, by their keys in `varm`."""
        raise NotImplementedError

    def _validate_anndata(self, adata: Data | None = None, copy_if_view: bool = True) -> Data:
        """`scvi.criticism` compares our draws with the `X` of what this returns, so it must be counts."""
        adata = super()._validate_anndata(self.data(adata), copy_if_view)
        return (
            adata
            if self.read(adata).on_disk
            else interop.with_counts_in_x(self, adata, self.registration.layer())
        )

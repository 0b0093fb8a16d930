"""The one base class: what ties a module to its data, trains it, and reads its cells' topics."""

import os
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import rich.pretty  # noqa: F401  (scvi's `view_*` methods use it without importing it)
import torch
from anndata import AnnData
from mudata import MuData
from numpy.typing import ArrayLike, NDArray
from scvi.data import AnnDataManager
from scvi.model.base import BaseModelClass

from .. import _keys, interop, posterior
from .._checks import require_choice, require_count
from .._inputs import Proportions, with_expression
from ..data import Cells, Data, Minibatch, Registration, Rows
from ..module import TopicModule, check_overlap
from ..nn import MAX_TOPICS, PROPORTION_PRIORS, Modality, Spec
from ..start import settle_topics
from ..stats import STABLE, Fits
from ..train import ReferenceSizes, keeping_the_model, prepare_run
from . import _arguments, _given_topics, _query, _storage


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
    ) -> tuple[NDArray[np.float32], pd.Index]:
        """The one loop behind every getter.

        Parameters
        ----------
        compute
            Gives a row per cell of a minibatch, which lies on the model's device.
        adata, indices, batch_size
            As in `get_latent_representation`.

        Returns
        -------
        The rows, and the cells' names.
        """
        self.require_trained()
        require_count("batch_size", 1 if batch_size is None else batch_size)
        cells = self.read(adata)
        rows, done, out = cells.rows(indices), 0, np.empty(0, np.float32)
        for chunk in cells.chunks(rows, self.device, batch_size):
            part = compute(chunk).cpu().numpy()
            if not done:
                out = np.empty((len(rows), *part.shape[1:]), part.dtype)
            out[done : done + len(part)] = part
            done += len(part)
        return out, cells.names[rows]

    def train(
        self,
        max_epochs: int | None = None,
        accelerator: str = "auto",
        devices: int | list[int] | str = "auto",
        train_size: float | None = None,
        validation_size: float | None = None,
        shuffle_set_split: bool = True,
        load_sparse_tensor: bool = True,
        batch_size: int | None = None,
        early_stopping: bool | None = None,
        datasplitter_kwargs: dict[str, Any] | None = None,
        plan_kwargs: dict[str, Any] | None = None,
        *,
        seed: int | None = None,
        tolerance: float = 3e-3,
        checkpoint_dir: str | os.PathLike | None = None,
        finish: bool = True,
        **trainer_kwargs: Any,
    ) -> None:
        """Fit the model. With no arguments it starts from the data and stops when it has converged.

        A second call continues from the present weights. Ctrl-C leaves a usable model.

        Parameters
        ----------
        max_epochs
            Train for this many passes over the cells, not until convergence. Without it, a fit of over 32,768
            cells counts about 16,384 of them as an epoch.
        accelerator, devices
            As in Lightning. Several devices train by DDP.
        train_size, validation_size, shuffle_set_split, datasplitter_kwargs
            As in scvi-tools, but by default every cell is trained on, unless another argument needs validation.
        load_sparse_tensor
            Accepted as in scvi-tools; minibatches are always sparse.
        batch_size
            Cells per step in each process. By default it follows the number of cells and the device.
        early_stopping
            Whether to stop at convergence; by default only when `max_epochs` isn't given. With any of scvi's
            `early_stopping_*` arguments, scvi's own rule on the validation ELBO is used instead.
        plan_kwargs
            For the training plan, such as `lr`.
        seed
            Decides the split, the start and every draw. By default `scvi.settings.seed`, or else 0.
        tolerance
            Convergence is an improvement of the ELBO by less than this share per 100 steps.
        checkpoint_dir
            A folder that gets a checkpoint after every epoch. Running the same call again resumes from it.
        finish
            Whether to end with `finish`. Leave it out for a fit of which only the proportions are wanted.
        **trainer_kwargs
            For `scvi.train.Trainer`, such as `callbacks`, `logger` or `strategy`.
        """
        run = prepare_run(
            self,
            max_epochs=max_epochs,
            accelerator=accelerator,
            devices=devices,
            train_size=train_size,
            validation_size=validation_size,
            batch_size=batch_size,
            early_stopping=early_stopping,
            datasplitter_kwargs={"shuffle_set_split": shuffle_set_split, **(datasplitter_kwargs or {})},
            plan_kwargs=plan_kwargs,
            seed=seed,
            tolerance=tolerance,
            checkpoint_dir=checkpoint_dir,
            **trainer_kwargs,
        )
        if (
            self.reference_sizes_ is not None
        ):  # a query's topics are its reference's, and so are their results
            run()
            return
        self.is_numbered_ = self.is_numbered_ and self.is_trained
        try:
            self.results_ = self.stability_ = None
            run()
        finally:
            self.results_ = None  # a callback may have asked for them midway
        self._number_topics()
        if finish:  # at once, since the user's next step may normalise the counts
            with keeping_the_model(self):
                self.finish()

    def finish(self) -> None:
        """Do the last step of `train`: call the genes, or settle NoisyTopic's dispersions.

        It is needed only after `train(finish=False)`, a failure of that step, or a save from midway. Until then,
        getters work out what they need from the attached data and leave the weights as they are.
        """
        self._number_topics()
        self.module.load_state_dict(self._finish_copy().state_dict())

    def _number_topics(self) -> None:
        if not self.is_numbered_:
            settle_topics(self.module, *self._training_cells())
            self.is_numbered_, self.results_ = True, None

    def _finish_copy(self) -> TopicModule:
        """Finishing may change a module, so one that fails halfway has only spoilt a copy."""
        module = deepcopy(self.module)
        self.results_ = posterior.finish(module, *self._training_cells())
        return module

    def _training_cells(self) -> tuple[Cells, Rows]:
        self.require_trained()
        if self.reference_sizes_ is not None:
            raise ValueError(
                "A query model has its reference's gene results. Call `finish()` on the reference first."
            )
        cells = self.read()
        split = [
            part
            for part in (self.train_indices, self.validation_indices, self.test_indices)
            if part is not None
        ]
        if sum(map(len, split)) != len(cells):
            raise ValueError(
                "This model was saved before the last step of training, which needs the cells that it was trained "
                "on. Load it with those, and call `finish()`."
            )
        return cells, np.sort(cells.rows(self.train_indices))

    def _results(self) -> posterior.Results:
        if self.results_ is None:
            self._finish_copy()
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

    @torch.no_grad()
    def get_latent_representation(
        self,
        adata: Data | None = None,
        indices: ArrayLike | None = None,
        batch_size: int | None = None,
        *,
        refine: bool = True,
        give_mean: bool = True,
        mc_samples: int | None = None,
    ) -> NDArray[np.float32]:
        """Each cell's topic proportions, as an array. `get_proportions` gives them with names.

        Parameters
        ----------
        adata
            By default the model's own. Genes are matched by name, and layers or modalities may be missing.
        indices
            Positions, a mask or cell names. Results come in that order.
        batch_size
            Cells at a time, which changes no result.
        refine
            Whether to optimise each cell from the encoder's answer, which fits its counts better and takes several
            times as long.
        give_mean
            With False, a seeded draw from each cell's posterior.
        mc_samples
            Accepted as in scvi-tools; nothing here is a Monte Carlo mean.

        Returns
        -------
        Cells x topics. Rows sum to 1, and the columns are `model.topics`.
        """
        module, weights, rng = self.module, self.module.weights()[0], np.random.default_rng(0)

        def proportions(cells: Minibatch) -> torch.Tensor:
            mean, sd = module.best_logits(cells, weights, refine=refine)
            return module.proportions(
                module.prior.mix(mean) if give_mean else module.draw_mixtures(mean, sd, rng)
            )

        return self.map_cells(proportions, adata, indices, batch_size)[0]

    @torch.no_grad()
    def get_proportions(
        self,
        adata: Data | None = None,
        indices: ArrayLike | None = None,
        batch_size: int | None = None,
        *,
        refine: bool = True,
    ) -> pd.DataFrame:
        """Each cell's topic proportions, with the names of cells and topics.

        Parameters
        ----------
        adata, indices, batch_size, refine
            As in `get_latent_representation`.

        Returns
        -------
        Cells x topics. Rows sum to 1, but that of a cell without counts is NaN.
        """
        module, weights = self.module, self.module.weights()[0]

        def proportions(cells: Minibatch) -> torch.Tensor:
            theta = module.proportions(module.mixtures(cells, weights, refine=refine))
            return theta.masked_fill(cells.totals()[:, None] == 0, torch.nan)

        return pd.DataFrame(*self.map_cells(proportions, adata, indices, batch_size), self.topics)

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

    def measure_stability(self, fits: Sequence[Proportions], indices: ArrayLike | None = None) -> None:
        """Compare the topics with those of other fits, for `get_topic_stability`. `dt.tl.consensus` ends with this.

        Parameters
        ----------
        fits
            The cells x topics proportions of at least three fits.
        indices
            The model's cells that their rows belong to; by default all.
        """
        single, stability = Fits(np.stack(fits)).agreement(self.get_latent_representation(indices=indices))
        self.stability_ = pd.DataFrame({"stability": stability, "seed_correlation": single}, dtype=float)

    def get_topic_stability(self) -> pd.DataFrame:
        """Which topics of a model from `dt.tl.consensus` other cells would give again.

        Returns
        -------
        One row per topic: `stability`, the correlation of its proportions with the average of a quarter of the fits
        to parts of the cells; `seed_correlation`, the mean correlation with its partner in single fits; and
        `stable`, whether `stability` is at least 0.95.
        """
        if self.stability_ is None:
            raise ValueError(
                "Stability is measured over several seeds. Fit the model with `dt.tl.consensus`."
            )
        table = self.stability_.set_axis(pd.Index(self.topics, name="topic"))
        return table.assign(stable=table["stability"] >= STABLE)

    # The rest mends inherited methods, so that each works with or without data.

    def _validate_anndata(self, adata: Data | None = None, copy_if_view: bool = True) -> Data:
        """`scvi.criticism` compares our draws with the `X` of what this returns, so it must be counts."""
        adata = super()._validate_anndata(self.data(adata), copy_if_view)
        return (
            adata
            if self.read(adata).on_disk
            else interop.with_counts_in_x(self, adata, self.registration.layer())
        )

    def get_var_names(self, legacy_mudata_format: bool = False) -> np.ndarray:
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

    @staticmethod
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

    @staticmethod
    def view_setup_args(dir_path: str | os.PathLike, prefix: str | None = None) -> None:
        """Print the arguments that a saved model's `setup_anndata` was given.

        Parameters
        ----------
        dir_path, prefix
            As in `load`.
        """
        AnnDataManager.view_setup_method_args(TopicModel.load_registry(dir_path, prefix))

    def view_anndata_setup(self, adata: Data | None = None, hide_state_registries: bool = False) -> None:
        """Print how the data was registered. Any other `adata` is read in the same way.

        Parameters
        ----------
        adata
            Accepted as in scvi-tools; it changes nothing.
        hide_state_registries
            Whether to leave out the details of each field.
        """
        self.view_registry(hide_state_registries)

    def view_registry(self, hide_state_registries: bool = False) -> None:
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

    def update_setup_method_args(self, setup_method_args: dict[str, Any]) -> None:
        """Change the recorded arguments of `setup_anndata`, say after a layer was renamed.

        Parameters
        ----------
        setup_method_args
            The new values, by the arguments' names.
        """
        self.registry_["setup_args"].update(setup_method_args)

    def deregister_manager(self, adata: Data | None = None) -> None:
        """Forget the registration of `adata`, or of all data but the model's own.

        Parameters
        ----------
        adata
            The data to forget.
        """
        if self.adata_manager is not None:
            super().deregister_manager(adata)

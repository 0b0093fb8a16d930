"""`train`, which every model shares."""

import os
from typing import Any

import scvi
import torch
from numpy.typing import ArrayLike
from scvi.train import merge_kwargs

from .._checks import require_count, require_positive
from .._inputs import Proportions, as_proportions
from ..data import move
from ..train import TopicRunner, TopicSplitter, TopicTrainingPlan, needs_validation, start_from_proportions
from ._registered import RegisteredModel

_EPOCH_LIMIT = 2000
_SETTLING_RATE = 0.002


class TrainableModel(RegisteredModel):
    """Turns scvi's training arguments into a run."""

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
        **trainer_kwargs: Any,
    ) -> None:
        """Fit the model. With no arguments it starts from the data and stops when it has converged.

        A second call continues from the present weights. Ctrl-C leaves a usable model.

        Parameters
        ----------
        max_epochs
            Train for this many epochs, not until convergence.
        accelerator, devices
            As in Lightning. Several devices train by DDP.
        train_size, validation_size, shuffle_set_split, datasplitter_kwargs
            As in scvi-tools, but by default every cell is trained on, unless another argument needs validation.
        load_sparse_tensor
            Accepted as in scvi-tools; minibatches are always sparse.
        batch_size
            Cells a step in each process. By default it follows the number of cells and the device.
        early_stopping
            Whether to stop at convergence; by default only when `max_epochs` isn't given. With any of scvi's
            `early_stopping_*` arguments, scvi's own rule on the validation ELBO is used instead.
        plan_kwargs
            For the training plan, such as `lr`.
        seed
            Decides the split, the start and every draw. By default `scvi.settings.seed`, or else 0.
        tolerance
            Convergence is an improvement of the ELBO by less than this share in 100 steps, or in one epoch if
            that is longer.
        checkpoint_dir
            A folder that gets a checkpoint after every epoch. Running the same call again resumes from it.
        **trainer_kwargs
            For `scvi.train.Trainer`, such as `callbacks`, `logger` or `strategy`.
        """
        seed = (scvi.settings.seed or 0) if seed is None else seed
        require_count("seed", seed, at_least=0)
        require_count("max_epochs", _EPOCH_LIMIT if max_epochs is None else max_epochs)
        require_count("batch_size", 1 if batch_size is None else batch_size)
        require_positive("train_size", 1 if train_size is None else train_size, at_most=1)
        require_positive("tolerance", tolerance)
        plan_kwargs = merge_kwargs(trainer_kwargs.pop("plan_config", None), plan_kwargs, name="plan")
        trainer_kwargs = merge_kwargs(
            trainer_kwargs.pop("trainer_config", None), trainer_kwargs, name="trainer"
        )
        require_positive("lr", plan_kwargs.get("lr", 1))

        converge = max_epochs is None if early_stopping is None else early_stopping
        if early_stopping is not False and any(key.startswith("early_stopping_") for key in trainer_kwargs):
            trainer_kwargs["early_stopping"], converge = True, False
        if train_size is None:
            held_out = 0.1 * needs_validation(plan_kwargs, trainer_kwargs)
            train_size = 1 - (held_out if validation_size is None else validation_size)
        splitter = TopicSplitter(
            self.adata_manager,
            self._cells(None),
            batch_size=batch_size,
            seed=int(seed),
            train_size=train_size,
            validation_size=validation_size,
            shuffle_set_split=shuffle_set_split,
            **(datasplitter_kwargs or {}),
        )
        plan = TopicTrainingPlan(
            self.module,
            from_data=not self.is_trained_,
            tolerance=tolerance if converge else None,
            n_reference_batches=self.n_reference_batches_,
            **plan_kwargs,
        )
        runner = TopicRunner(
            self,
            plan,
            splitter,
            max_epochs=max_epochs or _EPOCH_LIMIT,
            checkpoint_dir=checkpoint_dir,
            accelerator=accelerator,
            devices=devices,
            **trainer_kwargs,
        )
        self._run(runner)

    def train_to_proportions(
        self, proportions: Proportions, indices: ArrayLike | None = None, **train_kwargs: Any
    ) -> None:
        """Fit a trained model again, so that its topics become ones that were found another way.

        The encoder learns to give the proportions and the loadings are fitted to it. Both then settle on the
        counts, gently enough that the topics stay. `dt.tl.consensus` ends with this.

        Parameters
        ----------
        proportions
            Cells x topics, with rows that sum to 1 and the columns in the order of `model.topics`.
        indices
            The model's cells that the rows belong to; by default all. They are held in memory, and some
            thousands are enough.
        **train_kwargs
            For `train`.
        """
        self._require_trained()
        if self.n_reference_batches_ is not None:
            raise ValueError("A query model keeps its reference's topics. Load it with `unfrozen=True`.")
        cells, table = self._cells(None), as_proportions(proportions)
        rows, theta = cells.rows(indices), table.to_numpy("float32")
        if theta.shape != (shape := (len(rows), self.module.n_topics)):
            raise ValueError(f"`proportions` must be cells x topics, which is {shape}, not {theta.shape}.")
        if table.index.isin(cells.names).any() and not table.index.equals(cells.names[rows]):
            raise ValueError(
                "The rows of `proportions` name the cells in another order. Pass their names as `indices`."
            )
        if "checkpoint_dir" in train_kwargs:
            raise ValueError("This trains twice, so it can't resume. Leave out `checkpoint_dir`.")
        self.gene_results_ = self.stability_ = None
        start_from_proportions(
            self.module, move(cells.read(rows), self.device), torch.tensor(theta).to(self.device)
        )
        n_before = self._n_epochs()
        self.module.encoder.requires_grad_(False)
        try:
            self.train(**train_kwargs)
        finally:
            self.module.encoder.requires_grad_(self.module.amortised)
        if not self.trainer.interrupted:
            train_kwargs["max_epochs"] = -(-(self._n_epochs() - n_before) // 2)
            train_kwargs["plan_kwargs"] = (train_kwargs.get("plan_kwargs") or {}) | {"lr": _SETTLING_RATE}
            self.train(**train_kwargs)

    def _n_epochs(self) -> int:
        return len((self.history_ or {}).get("elbo_train", ()))

    def _run(self, runner: TopicRunner) -> None:
        """Train, then work out the gene results at once: the user's next step may normalise the counts."""
        # A query model's topics are its reference's, and so are their results.
        learns_topics = self.n_reference_batches_ is None
        if learns_topics:
            self.gene_results_ = self.stability_ = None
        try:
            runner()
        except FloatingPointError:
            self._gene_results()
            raise
        if learns_topics:
            self.gene_results_ = None  # a callback may have asked for them midway
        self._gene_results()

"""One call of `train`: scvi's arguments, turned into a run that loses nothing when it is cut short."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import scvi
import torch
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.trainer.states import TrainerStatus
from scvi.train import TrainRunner, merge_kwargs

from .._checks import require_count, require_positive
from ._callbacks import EpochBar
from ._minibatches import TopicSplitter
from ._plan import TopicTrainingPlan
from ._resume import ResumePoint, describe_run
from ._signals import TERMINATED, Terminated, stopping_on_signals

_EPOCH_LIMIT = 2000
_VALIDATION_SHARE = 0.1
_CELLS_FOR_A_CARD = 10_000
"""With fewer, the CPU is done in a few seconds, which leaves a card little to gain."""

# None of these is something that a user could act on.
_NOISE = (
    "early_stopping was automatically disabled",
    "GPU available but not used",
    "The number of training batches",
    "Total length of .* across ranks is zero",
    "It is recommended to use `self.log",
    "Checkpoint directory .* exists and is not empty",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
)


def prepare_run(
    model: Any,
    *,
    max_epochs: int | None,
    train_size: float | None,
    validation_size: float | None,
    batch_size: int | None,
    early_stopping: bool | None,
    datasplitter_kwargs: dict[str, Any],
    plan_kwargs: dict[str, Any] | None,
    seed: int | None,
    tolerance: float,
    **trainer_kwargs: Any,
) -> "TopicRunner":
    """Check the arguments of a model's `train`, and lay out the run."""
    seed = (scvi.settings.seed or 0) if seed is None else seed
    require_count("seed", seed, at_least=0)
    require_count("max_epochs", _EPOCH_LIMIT if max_epochs is None else max_epochs)
    require_count("batch_size", 1 if batch_size is None else batch_size)
    require_positive("train_size", 1 if train_size is None else train_size, at_most=1)
    require_positive("tolerance", tolerance)
    plan_options = merge_kwargs(trainer_kwargs.pop("plan_config", None), plan_kwargs, name="plan")
    trainer_kwargs = merge_kwargs(trainer_kwargs.pop("trainer_config", None), trainer_kwargs, name="trainer")
    require_positive("lr", plan_options.get("lr", 1))

    converge = max_epochs is None if early_stopping is None else early_stopping
    if early_stopping is not False and any(key.startswith("early_stopping_") for key in trainer_kwargs):
        trainer_kwargs["early_stopping"], converge = True, False
    if train_size is None:
        held_out = _VALIDATION_SHARE * _needs_validation(plan_options, trainer_kwargs)
        train_size = 1 - (held_out if validation_size is None else validation_size)
    splitter = TopicSplitter(
        model.adata_manager,
        model.read(),
        batch_size=batch_size,
        seed=int(seed),
        to_convergence=converge and max_epochs is None and not plan_options.get("n_epochs_kl_warmup"),
        train_size=train_size,
        validation_size=validation_size,
        **datasplitter_kwargs,
    )
    if len(splitter.cells) < _CELLS_FOR_A_CARD and _leaves_the_device_open(trainer_kwargs):
        trainer_kwargs["accelerator"] = "cpu"
    plan = TopicTrainingPlan(
        model.module,
        from_data=not model.is_trained,
        tolerance=tolerance if converge else None,
        reference=model.reference_sizes_,
        **plan_options,
    )
    return TopicRunner(model, plan, splitter, max_epochs=max_epochs or _EPOCH_LIMIT, **trainer_kwargs)


def _leaves_the_device_open(trainer_kwargs: dict[str, Any]) -> bool:
    return all(
        trainer_kwargs.get(key, "auto") == "auto"
        for key in ("accelerator", "devices", "strategy", "precision")
    )


def _needs_validation(plan_kwargs: dict[str, Any], trainer_kwargs: dict[str, Any]) -> bool:
    """Whether an argument asks for scores on held-out cells."""
    watchers = [c for c in trainer_kwargs.get("callbacks") or [] if isinstance(c, EarlyStopping | Checkpoint)]
    return (
        any("validation" in (getattr(watcher, "monitor", None) or "") for watcher in watchers)
        or any(
            trainer_kwargs.get(key)
            for key in ("early_stopping", "enable_checkpointing", "check_val_every_n_epoch")
        )
        or bool(plan_kwargs.get("reduce_lr_on_plateau"))
    )


class TopicRunner(TrainRunner):
    """Leaves the model usable after Ctrl-C, SIGTERM or a NaN, and resumes from `checkpoint_dir`."""

    training_plan: TopicTrainingPlan
    data_splitter: TopicSplitter

    def __init__(
        self,
        model: Any,
        plan: TopicTrainingPlan,
        splitter: TopicSplitter,
        *,
        max_epochs: int,
        checkpoint_dir: str | os.PathLike | None,
        **trainer_kwargs: Any,
    ) -> None:
        callbacks = list(trainer_kwargs.pop("callbacks", None) or [])
        show = trainer_kwargs.setdefault("enable_progress_bar", True) and trainer_kwargs.get(
            "progress_bar_refresh_rate", 1
        )
        if not show:
            trainer_kwargs["enable_progress_bar"] = False
        elif trainer_kwargs.get("simple_progress_bar", True) and not any(
            isinstance(c, ProgressBar) for c in callbacks
        ):
            callbacks.append(EpochBar(open_ended=plan.schedule.tolerance is not None))
        # The plan keeps the history, whichever logger there is.
        if trainer_kwargs.get("logger") is None and not trainer_kwargs.get("log_save_dir"):
            trainer_kwargs["logger"] = DummyLogger()
        if splitter.n_val:
            trainer_kwargs.setdefault("check_val_every_n_epoch", 1)
        else:
            trainer_kwargs["limit_val_batches"] = 0
        with _quietly():
            trainer_kwargs |= {"callbacks": callbacks, "simple_progress_bar": False}
            super().__init__(model, plan, splitter, max_epochs, **trainer_kwargs)
        if checkpoint_dir is not None:
            point = ResumePoint(checkpoint_dir, model, describe_run(model, plan, splitter, self.trainer))
            self.trainer.callbacks.append(point)
            if point.path.exists():
                point.check(model)
                self.ckpt_path, plan.resumes = point.path, True

    def __call__(self) -> None:
        """Train."""
        plan, model = self.training_plan, self.model
        plan.continue_history(model.history_ or {})
        # Set now, so that a model saved by a callback has them.
        model.train_indices = self.data_splitter.train_idx
        model.validation_indices = self.data_splitter.val_idx
        model.test_indices = self.data_splitter.test_idx
        try:
            with _quietly(), stopping_on_signals():
                super().__call__()
        except KeyboardInterrupt as interruption:
            if plan.needs_start:
                raise
            message = "Training was interrupted. The model is usable, and `train()` continues from here."
            if isinstance(interruption, Terminated):
                message = (
                    "Training was interrupted by SIGTERM. The model is usable and can be saved, and the process "
                    f"will end with status {TERMINATED}."
                )
            warnings.warn(message, stacklevel=3)
        except torch.cuda.OutOfMemoryError as error:
            raise MemoryError(
                "The GPU ran out of memory. Pass a smaller `batch_size`, free the card of other work, or train with "
                "`accelerator='cpu'`."
            ) from error

    def _run_training_core(self) -> None:
        """Scvi's hook inside its MLflow run. Its own version leaves an interrupted model untrained."""
        plan, model = self.training_plan, self.model
        try:
            self.trainer.fit(plan, self.data_splitter, ckpt_path=self.ckpt_path)
        finally:
            self.data_splitter.release()
            self.trainer.strategy.optimizers = []
            model.module.zero_grad()
            model.module.float().eval()
            model.history_ = plan.history_frames()
            model.is_trained_, model.trainer = not plan.needs_start, self.trainer
        # A process that has started CUDA can't fork again, so after `ddp_notebook` the model stays on the CPU.
        launcher = self.trainer.strategy.launcher
        if launcher is None or not launcher.is_interactive_compatible:
            model.to_device(self.trainer.strategy.root_device)


@contextmanager
def keeping_the_model(model: Any) -> Iterator[None]:
    """Around the last step of `train`: whatever stops it, the script goes on and can save the trained model."""
    try:
        with stopping_on_signals(outside_lightning=True):
            yield
    except (KeyboardInterrupt, MemoryError, RuntimeError) as error:
        cause = f"The gene results failed ({type(error).__name__}: {error})"
        if isinstance(error, KeyboardInterrupt):
            model.trainer.state.status = TrainerStatus.INTERRUPTED
            cause = "Training was interrupted in its last step, the gene results"
        warnings.warn(
            f"{cause}. The model is trained and can be saved; `finish()` tries again.", stacklevel=4
        )


@contextmanager
def _quietly() -> Iterator[None]:
    """Hold back Lightning's banners and adverts."""
    loggers = [logging.getLogger(f"lightning.{part}.utilities.rank_zero") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for message in _NOISE:
            warnings.filterwarnings("ignore", message=message)
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)

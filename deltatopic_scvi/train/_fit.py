"""One call of `train`: scvi's arguments, turned into a run that loses nothing when it is cut short."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar
from lightning.pytorch.loggers.logger import DummyLogger
from scvi.train import TrainRunner

from ._callbacks import EpochBar
from ._minibatches import TopicSplitter
from ._plan import TopicTrainingPlan
from ._resume import ResumePoint, describe_run
from ._signals import TERMINATED, Terminated, stopping_on_signals

# None of these is something that a user could act on.
_NOISE = (
    "early_stopping was automatically disabled",
    "The number of training batches",
    "Total length of .* across ranks is zero",
    "It is recommended to use `self.log",
    "Checkpoint directory .* exists and is not empty",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
)


def needs_validation(plan_kwargs: dict[str, Any], trainer_kwargs: dict[str, Any]) -> bool:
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
                self.ckpt_path = point.path

    def __call__(self) -> None:
        """Train."""
        plan, model = self.training_plan, self.model
        plan.continue_history(model.history_ or {})
        # Set now, so that a model saved by a callback has them.
        model.train_indices = self.data_splitter.train_idx
        model.validation_indices = self.data_splitter.val_idx
        model.test_indices = self.data_splitter.test_idx
        try:
            with _quietly(), stopping_on_signals(), torch.random.fork_rng([]):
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

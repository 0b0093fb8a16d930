"""The checkpoint from which a killed run resumes, and what tells it from another run's."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint

from .._files import commit, load_tensors
from ._minibatches import TopicSplitter
from ._plan import TopicTrainingPlan

_TRAINER_OPTIONS = (
    "max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm",
    "precision", "world_size", "limit_train_batches",
)  # fmt: skip
_PLAN_STATE = ("needs_start", "resumes", "training")
# Repeated on another node, a run's losses differ by rounding.
_SAME_LOSS = 1e-4


def describe_run(
    model: Any, plan: TopicTrainingPlan, splitter: TopicSplitter, trainer: Trainer
) -> dict[str, str]:
    """A digest of each thing that decides where a run ends, under the name that a refusal gives it."""
    stopper = trainer.early_stopping_callback
    parts = {
        "data": splitter.cells.fingerprint(),
        "gene names": model.get_var_names(),
        "model settings": (type(model).__name__, model.init_params_),
        "split": (splitter.train_idx, splitter.val_idx),
        "`seed`": splitter.seed,
        "`batch_size`": splitter.batch_size,
        "`tolerance`": plan.schedule.tolerance,
        "early stopping": stopper and (stopper.monitor, stopper.patience, stopper.min_delta),
        "loss options": plan.loss_kwargs,
        "optimiser": plan.optimizer_creator,
    }
    parts |= {f"`{name}`": getattr(trainer, name) for name in _TRAINER_OPTIONS}
    # The plan keeps each of its options as an attribute, so one that scvi adds is covered too.
    parts |= {
        f"`{name}`": value
        for name, value in vars(plan).items()
        if isinstance(value, str | int | float | np.number | None)
        and name[0] != "_"
        and name not in _PLAN_STATE
    }
    return {
        name: hashlib.sha256(json.dumps(part, default=_spelt_out, sort_keys=True).encode()).hexdigest()
        for name, part in parts.items()
    }


def _spelt_out(value: Any) -> Any:
    """In full, since the `repr` of an array leaves out its middle and that of a function has its address."""
    if isinstance(value, pd.DataFrame):
        return value.to_dict("split")
    return (
        value.tolist() if hasattr(value, "tolist") else getattr(value, "__qualname__", type(value).__name__)
    )


def _losses(model: Any) -> list[float]:
    history = model.history_ or {}
    return history["elbo_train"].iloc[:, 0].tolist() if "elbo_train" in history else []


class ResumePoint(Checkpoint):
    """Replaces one checkpoint after every epoch, and refuses to resume from another run's.

    `run` comes from `describe_run`.
    """

    def __init__(self, folder: str | os.PathLike, model: Any, run: dict[str, str]) -> None:
        self.path = Path(folder).expanduser() / "last.ckpt"
        self._run, self._losses = run, _losses(model)
        self._first_epoch = len(self._losses)

    def state_dict(self) -> dict[str, Any]:
        """The run's description, how long the model had trained before it, and every epoch's loss."""
        return {"run": self._run, "first_epoch": self._first_epoch, "losses": self._losses}

    def check(self, model: Any) -> None:
        """Raise if the checkpoint is damaged, belongs to another run, or would undo some of the model's training."""
        checkpoint = load_tensors(
            self.path, cure="Delete it to start again, or give another `checkpoint_dir`."
        )
        saved = (
            checkpoint.get("callbacks", {}).get(self.state_key, {}) if isinstance(checkpoint, dict) else {}
        )
        if "run" not in saved:
            raise ValueError(
                f"{self.path} comes from another program or release. Give another `checkpoint_dir`."
            )
        if differences := [name for name, value in self._run.items() if saved["run"].get(name) != value]:
            raise ValueError(
                f"{self.path} comes from a run with other {', '.join(differences)}. Resume with the same call on the "
                "same data, or give another `checkpoint_dir`."
            )
        own, theirs = self._losses, saved["losses"]
        # An interruption can fall between the end of an epoch and its checkpoint.
        if len(own) == len(theirs) + 1 and getattr(model.trainer, "interrupted", False):
            own = own[:-1]
        if not (
            saved["first_epoch"] <= len(own) <= len(theirs)
            and np.allclose(own, theirs[: len(own)], rtol=_SAME_LOSS, atol=0)
        ):
            raise ValueError(
                f"{self.path} comes from a run with other weights: it covers epochs {saved['first_epoch'] + 1} to "
                f"{len(theirs)}, and this model's {len(self._losses)} epochs don't lead up to it. To train on from "
                "the present weights, give another `checkpoint_dir`."
            )
        self._first_epoch = saved["first_epoch"]

    def on_train_epoch_end(self, trainer: Trainer, plan: Any) -> None:
        """Write the checkpoint beside the last one, which it replaces only when complete."""
        self._losses = list(plan.history["elbo_train"].values())
        partial = self.path.with_suffix(".partial")
        trainer.save_checkpoint(partial, weights_only=False)
        if trainer.is_global_zero:
            commit(partial, self.path)

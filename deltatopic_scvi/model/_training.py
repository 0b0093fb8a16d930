"""Training a model, and the last step that follows it."""

import os
from copy import deepcopy
from typing import Any

import numpy as np

from .. import posterior
from ..data import Cells, Rows
from ..module import TopicModule
from ..start import settle_topics
from ..train import keeping_the_model, prepare_run


def train(
    self: Any,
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
    tolerance: float | None = None,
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
        As in Lightning, but under 10,000 cells `"auto"` is the CPU. Several devices train by DDP.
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
        Convergence is an improvement of the ELBO by less than this share per 100 steps. By default 0.006, or
        0.003 for NoisyTopic.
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
        tolerance=self.module.pace.tolerance if tolerance is None else tolerance,
        checkpoint_dir=checkpoint_dir,
        **trainer_kwargs,
    )
    if self.reference_sizes_ is not None:  # a query's topics are its reference's, and so are their results
        run()
        return
    self.is_numbered_ = self.is_numbered_ and self.is_trained
    try:
        self.results_ = self.stability_ = None
        run()
    finally:
        self.results_ = None  # a callback may have asked for them midway
    _number_topics(self, run.data_splitter.cells)
    if finish:  # at once, since the user's next step may normalise the counts
        with keeping_the_model(self):
            self.finish()


def finish(self: Any) -> None:
    """Do the last step of `train`: call the genes, or settle NoisyTopic's dispersions.

    It is needed only after `train(finish=False)`, a failure of that step, or a save from midway. Until then,
    getters work out what they need from the attached data and leave the weights as they are.
    """
    _number_topics(self)
    self.module.load_state_dict(finish_copy(self).state_dict())


def _number_topics(model: Any, cells: Cells | None = None) -> None:
    if not model.is_numbered_:
        settle_topics(model.module, *_training_cells(model, cells))
        model.is_numbered_, model.results_ = True, None


def finish_copy(model: Any) -> TopicModule:
    """Finishing may change a module, so one that fails halfway has only spoilt a copy."""
    module = deepcopy(model.module)
    model.results_ = posterior.finish(module, *_training_cells(model))
    return module


def _training_cells(model: Any, cells: Cells | None = None) -> tuple[Cells, Rows]:
    model.require_trained()
    if model.reference_sizes_ is not None:
        raise ValueError(
            "A query model has its reference's gene results. Call `finish()` on the reference first."
        )
    cells = model.read() if cells is None else cells
    split = [
        part
        for part in (model.train_indices, model.validation_indices, model.test_indices)
        if part is not None
    ]
    if sum(map(len, split)) != len(cells):
        raise ValueError(
            "This model was saved before the last step of training, which needs the cells that it was trained "
            "on. Load it with those, and call `finish()`."
        )
    return cells, np.sort(cells.rows(model.train_indices))

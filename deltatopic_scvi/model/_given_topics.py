"""Fitting a model to topics that were found another way."""

from typing import Any

import torch
from numpy.typing import ArrayLike

from .._inputs import Proportions, as_proportions
from ..start import start_from_proportions

_SETTLING_RATE = 0.002
"""Low enough that the topics stay, and high enough that the encoder's errors go."""


def train_to_proportions(
    self: Any, proportions: Proportions, indices: ArrayLike | None = None, **train_kwargs: Any
) -> None:
    """Fit the model so that its topics become ones that were found another way.

    The encoder learns to give the proportions and the loadings are fitted to it. Both then settle on the
    counts, gently enough that the topics stay.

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
    if self.reference_sizes_ is not None:
        raise ValueError("A query model keeps its reference's topics. Load it with `unfrozen=True`.")
    module, cells, table = self.module, self.read(), as_proportions(proportions, keep_empty=True)
    rows, theta = cells.rows(indices), table.to_numpy("float32")
    if theta.shape != (shape := (len(rows), module.spec.n_topics or theta.shape[1])):
        raise ValueError(f"`proportions` must be cells x topics, which is {shape}, not {theta.shape}.")
    if table.index.isin(cells.names).any() and not table.index.equals(cells.names[rows]):
        raise ValueError(
            "The rows of `proportions` name the cells in another order. Pass their names as `indices`."
        )
    if "checkpoint_dir" in train_kwargs:
        raise ValueError("This trains twice, so it can't resume. Leave out `checkpoint_dir`.")
    self.results_ = self.stability_ = None
    sample, targets = cells.read(rows[theta.any(1)]), torch.tensor(theta[theta.any(1)])
    start_from_proportions(module, sample.to(self.device), targets.to(self.device))
    self.is_trained, self.is_numbered_, n_before = True, True, self.n_epochs
    with module.frozen(module.encoder):
        self.train(**train_kwargs | {"finish": False})
    if not self.trainer.interrupted:
        train_kwargs["max_epochs"] = -(-(self.n_epochs - n_before) // 2)
        train_kwargs["plan_kwargs"] = (train_kwargs.get("plan_kwargs") or {}) | {"lr": _SETTLING_RATE}
        self.train(**train_kwargs)

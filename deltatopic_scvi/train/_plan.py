"""The Lightning side of a fit: the start, the optimiser, the history and the guard against NaN."""

import math
from collections import defaultdict
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
import torch
from scvi.module.base import LossOutput
from scvi.train import TrainingPlan

from ..data import Cells, Minibatch, Rows
from ..module import TopicModule
from ..start import start_from_data
from ._query import Reference, ReferenceSizes
from ._schedule import Schedule

_START_CELLS, _START_VALUES, _CELLS_TO_COUNT_VALUES = 16_384, 48_000_000, 256
"""Where the start takes a sample, it holds at most so many cells, and about so many non-zeros to bound its memory."""


class TopicTrainingPlan(TrainingPlan):
    """scvi's plan with defaults that suit topic models: no weight decay, no KL warm-up, a rate a parameter.

    Parameters
    ----------
    from_data
        Whether to start from the data, or from the module's present weights.
    tolerance
        Training winds down when the loss improves by less than this share per 100 steps, or per epoch if that
        is longer. `None` runs all the epochs.
    reference
        In a query model, the batches and covariates that stay fixed, as do the topics.
    lr
        The encoder's learning rate; the other parameters' rates scale with it.
    """

    module: TopicModule

    def __init__(
        self,
        module: TopicModule,
        *,
        from_data: bool,
        tolerance: float | None,
        reference: ReferenceSizes | None = None,
        lr: float = 0.01,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        n_epochs_kl_warmup: int | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.pop("compile", False):
            raise ValueError(
                "`compile` doesn't apply: minibatches are sparse and differ in shape. Leave it out."
            )
        super().__init__(
            module, lr=lr, eps=eps, weight_decay=weight_decay, n_epochs_kl_warmup=n_epochs_kl_warmup, **kwargs
        )
        if reference is not None and weight_decay:
            raise ValueError(
                "`weight_decay` would change the reference's batches. Leave it at 0 for a query."
            )
        self._reference = None if reference is None else Reference(module, reference)
        self.needs_start, self.resumes = from_data, False
        self.schedule = Schedule(0, 0, tolerance)
        self.history: dict[str, dict[int, float]] = {}
        self._sums: dict[str, dict[str, Any]] = {}
        self._last_good: dict[str, torch.Tensor] = {}

    def continue_history(self, frames: dict[str, pd.DataFrame]) -> None:
        """Number this run's epochs after those of earlier runs."""
        self.history = {name: frame[name].to_dict() for name, frame in frames.items()}

    def history_frames(self) -> dict[str, pd.DataFrame]:
        """The history as scvi-tools gives it, one frame a metric."""
        return {
            name: pd.Series(values, name=name, dtype=float).rename_axis("epoch").to_frame()
            for name, values in self.history.items()
        }

    def get_extra_state(self) -> dict[str, Any]:
        """What checkpoints, and processes spawned for training, pass on beside the weights."""
        return {"needs_start": self.needs_start, "schedule": asdict(self.schedule), "history": self.history}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Take up what `get_extra_state` gave."""
        self.needs_start, self.history = state["needs_start"], state["history"]
        self.schedule = Schedule(**state["schedule"])

    def configure_optimizers(self) -> dict[str, Any]:
        """Fused Adam by default, with a group for each learning rate."""
        groups = defaultdict(list)
        for name, parameter in self.module.named_parameters():
            if parameter.requires_grad:
                groups[self.module.relative_learning_rate(name)].append(parameter)
        if self.optimizer_name == "Custom":
            optimizer = self.optimizer_creator(
                [parameter for group in groups.values() for parameter in group]
            )
        else:
            optimizer = {"Adam": torch.optim.Adam, "AdamW": torch.optim.AdamW}[self.optimizer_name](
                [{"params": group, "lr": self.lr * rate} for rate, group in groups.items()],
                betas=self.module.pace.adam_memory,
                eps=self.eps,
                weight_decay=self.weight_decay,
                # Lightning won't clip the gradients of a fused optimiser in mixed precision.
                fused=self.trainer.precision == "32-true",
            )
        if not self.reduce_lr_on_plateau:
            return {"optimizer": optimizer}
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, "min", self.lr_factor, self.lr_patience, self.lr_threshold, "abs", min_lr=self.lr_min
        )
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": plateau, "monitor": self.lr_scheduler_metric},
        }

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        """Step at the schedule's share of each group's rate, which other schedulers remain free to change."""
        rates = [group["lr"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["lr"] *= self.schedule.rate(epoch * self.schedule.steps_an_epoch + batch_idx)
        super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        """Keep a query's reference as it is."""
        if self._reference is not None:
            self._reference.correct_gradients()

    def setup(self, stage: str) -> None:
        """Start from the data, the same in every process. It may resize the module, so it precedes the optimiser."""
        self.module.train()
        if not self.needs_start or self.resumes:
            return
        data, strategy = self.trainer.datamodule, self.trainer.strategy
        rows = _start_rows(data.cells, np.sort(data.train_idx))
        sample = data.cells.read(rows).to(strategy.root_device)
        start_from_data(self.module.to(strategy.root_device), sample)
        if self.trainer.world_size > 1:
            state = {name: tensor.cpu() for name, tensor in self.module.state_dict().items()}
            self.module.load_state_dict(strategy.broadcast(state))
        self.needs_start = False

    def on_train_start(self) -> None:
        """Lay out the schedule, unless a checkpoint brought one."""
        schedule, trainer = self.schedule, self.trainer
        if not schedule.converged:
            schedule.steps_an_epoch, schedule.n_epochs = int(trainer.num_training_batches), trainer.max_epochs
            if trainer.max_steps > 0:
                steps = trainer.max_steps * trainer.accumulate_grad_batches
                schedule.n_epochs = min(schedule.n_epochs, -(-steps // schedule.steps_an_epoch))
        trainer.fit_loop.max_epochs = schedule.n_epochs
        self._remember_weights()

    def on_train_epoch_start(self) -> None:
        """Seed the epoch, so that a resumed run draws what an unbroken one would."""
        entropy = [self.trainer.datamodule.seed, self.current_epoch, self.global_rank]
        self.module.seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    @property
    def kl_weight(self) -> Any:
        """Scvi's KL weight, as a number when there is no warm-up, since a tensor costs a copy to the device."""
        return super().kl_weight if self.n_epochs_kl_warmup or self.n_steps_kl_warmup else self.max_kl_weight

    def training_step(self, batch: Minibatch, batch_idx: int) -> torch.Tensor:
        """The loss of a minibatch."""
        self.loss_kwargs["kl_weight"] = self.kl_weight
        return self._step(batch, "train")

    def validation_step(self, batch: Minibatch, batch_idx: int) -> None:
        """Score held-out cells, with the loadings' KL spread over the training cells as in the loss."""
        self._step(batch, "validation")

    def on_train_batch_end(self, *_: Any) -> None:
        """Close the epoch before validation and callbacks look at it."""
        if self.trainer.is_last_batch or self.global_step == self.trainer.max_steps:
            sums = self._sums["train"]
            size = self.trainer.strategy.reduce(sums["values"].new_tensor(sums["n_values"] / sums["n_cells"]))
            elbo = self._publish("train")
            if not math.isfinite(elbo + float(sum(p.detach().sum() for p in self.module.parameters()))):
                self._stop_at_last_good_weights()
            self._remember_weights()
            # Short epochs hold different cells, whose depth would move the loss by more than the tolerance.
            self.schedule.end_epoch(elbo / (float(size) + 1))
            self.trainer.fit_loop.max_epochs = self.schedule.n_epochs

    def on_validation_epoch_end(self) -> None:
        """Log the validation terms."""
        self._publish("validation")

    def _step(self, batch: Minibatch, stage: str) -> torch.Tensor:
        out: LossOutput = self.forward(batch, loss_kwargs=self.loss_kwargs)[2]
        n_cells = out.n_obs_minibatch
        with torch.no_grad():
            terms = {
                "loss": out.loss * n_cells,
                "kl_local": out.kl_local_sum,
                "kl_global": out.kl_global_sum * n_cells,
            }
            terms |= {
                f"reconstruction_loss_{layer}": loss.sum() for layer, loss in out.reconstruction_loss.items()
            }
            # Sums stay on the device until the epoch ends, so that a step never waits for it.
            sums = self._sums.setdefault(
                stage, {"names": list(terms), "values": 0, "n_cells": 0, "n_values": 0}
            )
            sums["values"] += torch.stack(list(terms.values())).float()
            sums["n_cells"] += n_cells
            sums["n_values"] += sum(len(counts.values) for counts in batch.counts.values())
        if self.on_step and stage == "train":
            self.log("train_loss_step", out.loss, on_step=True, on_epoch=False)
        return out.loss

    def _publish(self, stage: str) -> float:
        """Log an epoch's means under scvi's names, and return the negative ELBO a cell."""
        sums = self._sums.pop(stage)
        totals = torch.cat([sums["values"], sums["values"].new_tensor([sums["n_cells"]])])
        *values, n_cells = self.trainer.strategy.reduce(totals, reduce_op="sum").tolist()
        means = {name: value / n_cells for name, value in zip(sums["names"], values, strict=True)}
        loss = means.pop("loss")
        means["reconstruction_loss"] = sum(
            means[f"reconstruction_loss_{layer}"] for layer in self.module.layers
        )
        means["elbo"] = (
            means["reconstruction_loss"] + means["kl_local"] + means["kl_global"] / self.n_obs_training
        )
        if len(self.module.layers) == 1:
            del means[f"reconstruction_loss_{self.module.layers[0]}"]
        if self.trainer.sanity_checking:
            return means["elbo"]
        epoch = len(self.history.get("elbo_train", ())) - (stage == "validation")
        for name, value in (
            {f"{name}_{stage}": mean for name, mean in means.items()} | {f"{stage}_loss": loss}
        ).items():
            self.history.setdefault(name, {})[epoch] = value
            self.log(
                name, value, on_step=False, on_epoch=True, batch_size=1, prog_bar=name == f"elbo_{stage}"
            )
        return means["elbo"]

    def _remember_weights(self) -> None:
        self._last_good = {name: p.detach().clone() for name, p in self.module.named_parameters()}

    def _stop_at_last_good_weights(self) -> None:
        epoch = len(self.history["elbo_train"]) - 1
        terms = [name for name, values in self.history.items() if not math.isfinite(values.get(epoch, 0))]
        weights = [name for name, p in self.module.named_parameters() if not p.isfinite().all()]
        self.module.load_state_dict(self._last_good, strict=False)
        for values in self.history.values():
            values.pop(epoch, None)
        raise FloatingPointError(
            f"Training diverged in epoch {epoch + 1}: NaN or infinity in {', '.join(terms or weights)}. "
            "The model keeps the weights from before that epoch. The usual causes are too high a learning rate "
            f"(it is {self.lr:g}; lower it with `plan_kwargs={{'lr': ...}}`) and half precision."
        )


def _start_rows(cells: Cells, rows: Rows) -> Rows:
    if len(rows) <= _START_CELLS:
        return rows
    few = cells.read(cells.sample(rows, _CELLS_TO_COUNT_VALUES, np.random.default_rng(0)))
    n_values = sum(len(counts.values) for counts in few.counts.values())
    size = np.clip(_START_VALUES * len(few) // (n_values + 1), _START_CELLS // 4, _START_CELLS)
    return cells.sample(rows, int(size), np.random.default_rng(0))

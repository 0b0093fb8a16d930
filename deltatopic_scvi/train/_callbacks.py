"""The progress bar."""

from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm


class EpochBar(ProgressBar):
    """Counts epochs, and learns their number when training converges."""

    def __init__(self, *, open_ended: bool) -> None:
        super().__init__()
        self._open_ended, self._enabled = open_ended, True
        self._bar: tqdm | None = None

    def disable(self) -> None:
        """Lightning calls this in all processes but the first."""
        self._enabled = False

    def enable(self) -> None:
        """Show the bar."""
        self._enabled = True

    def on_train_start(self, trainer: Trainer, _plan: Any) -> None:
        """Open the bar."""
        total = None if self._open_ended else trainer.max_epochs
        self._bar = tqdm(
            desc="Training",
            unit=" epochs",
            initial=trainer.current_epoch,
            total=total,
            disable=not self._enabled,
        )

    def on_train_epoch_end(self, trainer: Trainer, plan: Any) -> None:
        """Show the epoch's negative ELBO."""
        if self._bar is not None:
            if plan.schedule.converged:
                self._bar.total = plan.schedule.n_epochs
            self._bar.set_postfix(
                {name: f"{value:.1f}" for name, value in trainer.progress_bar_metrics.items()}, refresh=False
            )
            self._bar.update()

    def on_train_end(self, *_: Any) -> None:
        """Close the bar."""
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def on_exception(self, *_: Any, **_named: Any) -> None:
        """Close the bar."""
        self.on_train_end()

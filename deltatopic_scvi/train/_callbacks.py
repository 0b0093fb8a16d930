"""The progress bar, and the checkpoint from which a killed run resumes."""

from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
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


class ResumePoint(Checkpoint):
    """Replaces one checkpoint after every epoch, and refuses to resume from another run's.

    `run` describes what must stay the same: the data, the model and the settings.
    """

    def __init__(self, folder: Path, run: dict[str, str]) -> None:
        self.path, self._run = folder / "last.ckpt", run

    def state_dict(self) -> dict[str, Any]:
        """The run's description."""
        return self._run

    def check(self, checkpoint: dict[str, Any]) -> None:
        """Raise if the checkpoint belongs to another run."""
        saved = checkpoint.get("callbacks", {}).get(self.state_key, {})
        if differences := [name for name, value in self._run.items() if saved.get(name) != value]:
            raise ValueError(
                f"{self.path} comes from a run with other {', '.join(differences)}. Resume with the same call on the "
                "same data, or give another `checkpoint_dir`."
            )

    def on_train_epoch_end(self, trainer: Trainer, _plan: Any) -> None:
        """Write the checkpoint beside the last one, which it replaces only when complete."""
        partial = self.path.with_suffix(".partial")
        trainer.save_checkpoint(partial, weights_only=False)
        if trainer.is_global_zero:
            partial.replace(self.path)

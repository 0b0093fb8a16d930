"""When the learning rate falls and training ends."""

from dataclasses import dataclass, field

_WARM_UP_STEPS = 5
_COOLING_SHARE = 0.3
_STEPS_A_WINDOW, _FEWEST_STEPS_A_WINDOW = 100, 24
"""A young run is judged by its last two thirds, so one that starts nearly converged can end early."""


@dataclass
class Schedule:
    """A constant learning rate that falls to zero over the last part of training.

    With a `tolerance`, the end is brought forward once a window of epochs improves the loss by less than that
    share of it. The gain from the falling rate is large, so training always ends with it.
    """

    n_epochs: int
    steps_an_epoch: int
    tolerance: float | None
    converged: bool = False
    losses: list[float] = field(default_factory=list)

    def rate(self, step: int) -> float:
        """The share of the full learning rate that a step takes."""
        n_steps = self.n_epochs * self.steps_an_epoch
        return max(min(1.0, (step + 1) / _WARM_UP_STEPS, (n_steps - step) / (_COOLING_SHARE * n_steps)), 0.0)

    def end_epoch(self, loss: float) -> None:
        """Take note of an epoch's mean loss."""
        self.losses.append(loss)
        full = -(-_STEPS_A_WINDOW // self.steps_an_epoch)
        window = min(full, (len(self.losses) + 1) // 3)
        if self.tolerance is None or self.converged or window * self.steps_an_epoch < _FEWEST_STEPS_A_WINDOW:
            return
        improvement = (sum(self.losses[-2 * window : -window]) - sum(self.losses[-window:])) / window
        if improvement * full / window < self.tolerance * abs(loss):
            self.converged = True
            self.n_epochs = min(self.n_epochs, int(len(self.losses) / (1 - _COOLING_SHARE)) + 1)

"""Adding batches to a trained module, whose topics stay as they are."""

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from ..data import Cells, Tensors
from ..kernels import sum_by_gene
from ..module import TopicModule

_BATCH_PARAMETERS = ("batch_offsets", "encoder.batch_shifts")
_CELLS_A_BATCH = 4096
_TETHER = 100.0
_ROUNDS = 2
_SHIFT_STEPS = 20


def with_more_batches(state: dict[str, torch.Tensor], n_batches: int) -> dict[str, torch.Tensor]:
    """The weights with rows for new batches, each like the average of the old."""
    grown = dict(state)
    for name in _BATCH_PARAMETERS:
        old = state[name]
        grown[name] = torch.cat([old, old.mean(0).expand(n_batches - len(old), *old.shape[1:])])
    return grown


class Reference:
    """Holds a query model's topics and first `n_batches` batches still while the rest trains."""

    def __init__(self, module: TopicModule, n_batches: int) -> None:
        self._module, self._n_batches = module, n_batches
        self._shifts = module.encoder.batch_shifts.detach().clone()
        module.requires_grad_(False)
        module.batch_offsets.requires_grad_()
        module.encoder.batch_shifts.requires_grad_(module.amortised)

    @torch.no_grad()
    def correct_gradients(self) -> None:
        """Clear those of the reference's batches, and tie the new shifts to their start.

        Left free, the shifts would let the offsets absorb whatever a batch's cells have in common, since the
        prior prefers every cell to be an even mixture.
        """
        shifts = self._module.encoder.batch_shifts
        if shifts.grad is not None:
            shifts.grad += _TETHER * (shifts - self._shifts.to(shifts))
        for gradient in (shifts.grad, self._module.batch_offsets.grad):
            if gradient is not None:
                gradient[: self._n_batches] = 0


def start_batches(module: TopicModule, cells: Cells, first: int) -> None:
    """Fit the offsets and the encoder's shift of every batch from `first` on."""
    for batch in range(first, module.n_batches):
        rows = cells.sample(np.flatnonzero(cells.batch == batch), _CELLS_A_BATCH, np.random.default_rng(0))
        _start_batch(module, batch, list(cells.chunks(rows, module.device)))


@torch.no_grad()
def _start_batch(module: TopicModule, batch: int, chunks: list[Tensors]) -> None:
    """Fit one new batch to a sample of its cells: their topics, then the offsets given those, in turn.

    The batch's mean isn't taken for its offset, as it also reflects which cell types the batch holds.
    """
    weights = module.weights()[0]
    for _ in range(_ROUNDS):
        thetas = [module.proportions(chunk, weights, refine=True) for chunk in chunks]
        for index, layer in enumerate(module.layers):
            observed = expected = torch.ones_like(module.bias[0])  # a pseudocount, which missing genes keep
            for chunk, theta in zip(chunks, thetas, strict=True):
                counts = chunk["counts"][layer]
                frequencies = module.frequencies(layer, theta, chunk["batch"], weights) * chunk["measured"]
                expected = expected + (counts.totals / frequencies.sum(1)) @ frequencies
                observed = observed + sum_by_gene(counts, counts.values, torch.ones_like(theta[:, :1]))[:, 0]
            module.batch_offsets[batch, index] += torch.log(observed / expected)
        if module.amortised:
            features = torch.cat([module.encoder.features(chunk) for chunk in chunks])
            _fit_shift(module, batch, features, torch.cat(thetas))


def _fit_shift(module: TopicModule, batch: int, features: torch.Tensor, theta: torch.Tensor) -> None:
    """Move the batch's shift so that the encoder's answers agree with `theta`."""
    move = torch.zeros_like(features[0], requires_grad=True)
    codes = torch.full((len(theta),), batch, device=theta.device)
    optimizer = torch.optim.LBFGS([move], max_iter=_SHIFT_STEPS, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        logits = module.encoder.head(features - move, codes)[0]
        value = cross_entropy(logits, theta) + 1e-3 * move.square().sum()
        (move.grad,) = torch.autograd.grad(value, move)
        return value

    optimizer.step(loss)
    module.encoder.batch_shifts[batch] += move

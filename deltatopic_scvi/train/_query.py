"""Adding batches, and categories of covariates, to a trained module whose topics stay as they are."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from ..data import Cells, Minibatch
from ..kernels import sum_by_gene
from ..module import TopicModule

ReferenceSizes: TypeAlias = Mapping[str, int]
"""How many of the `"batches"` and of the columns of `"covariates"` came with the reference."""

_PARAMETERS = {
    "batches": ("batch_offsets", "batch_shifts"),
    "covariates": ("covariate_weights", "covariate_shifts"),
}
"""The decoders' and the encoder's parameter with a row for each."""

_CELLS_A_BATCH = 4096
_TETHER = 100.0
_ROUNDS = 2
_SHIFT_STEPS = 20


def _parameters(module: TopicModule, kind: str) -> tuple[list[torch.Tensor], torch.Tensor]:
    offsets, shifts = _PARAMETERS[kind]
    return [part.get_parameter(offsets) for part in module.decoders.values()], module.encoder.get_parameter(
        shifts
    )


class Reference:
    """Holds a query model's topics and the reference's batches still while the rest trains."""

    def __init__(self, module: TopicModule, sizes: ReferenceSizes) -> None:
        self._module, self._sizes, self._starts = module, sizes, {}
        module.requires_grad_(False)
        for kind in sizes:
            offsets, shifts = _parameters(module, kind)
            self._starts[kind] = shifts.detach().clone()
            for parameter in [*offsets, *[shifts] * module.amortised]:
                parameter.requires_grad_(len(parameter) > 0)

    @torch.no_grad()
    def correct_gradients(self) -> None:
        """Clear those of the reference's rows, and tie the new shifts to their start.

        Left free, the shifts would let the offsets absorb whatever a batch's cells have in common.
        """
        for kind, n_old in self._sizes.items():
            offsets, shifts = _parameters(self._module, kind)
            if shifts.grad is not None:
                shifts.grad += _TETHER * (shifts - self._starts[kind].to(shifts))
            for parameter in (shifts, *offsets):
                if parameter.grad is not None:
                    parameter.grad[:n_old] = 0


def adapt_to_query(
    module: TopicModule, state: Mapping[str, torch.Tensor], read: Callable[[], Cells]
) -> ReferenceSizes:
    """Load a reference's `state` into a module with more batches or categories, and fit those to the cells."""
    grown, sizes = dict(state), {}
    for kind, names in _PARAMETERS.items():
        sizes[kind], n_rows = len(state[f"encoder.{names[1]}"]), len(_parameters(module, kind)[1])
        for name, old in state.items():
            if name.endswith(names):
                # The covariates are centred, so their average effect is zero.
                average = old.mean(0) if kind == "batches" else old.new_zeros(old.shape[1:])
                grown[name] = torch.cat([old, average.expand(n_rows - len(old), *old.shape[1:])])
    module.load_state_dict(grown)
    cells = read()
    for kind, n_old in sizes.items():
        for row in range(n_old, len(_parameters(module, kind)[1])):
            inside = cells.batch == row if kind == "batches" else cells.covariates[:, row] > 0
            rows = cells.sample(np.flatnonzero(inside), _CELLS_A_BATCH, np.random.default_rng(0))
            _fit_row(module, kind, row, list(cells.chunks(rows, module.device)))
    return sizes


@torch.no_grad()
def _fit_row(module: TopicModule, kind: str, row: int, chunks: list[Minibatch]) -> None:
    """Fit one new batch to a sample of its cells: their topics, then the offsets given those, in turn.

    The batch's mean isn't taken for its offset, as it also reflects which cell types the batch holds.
    """
    weights, encoder, (all_offsets, shifts) = module.weights()[0], module.encoder, _parameters(module, kind)
    for _ in range(_ROUNDS):
        thetas = [module.mixtures(chunk, weights, refine=True) for chunk in chunks]
        for decoder, offsets in zip(module.decoders.values(), all_offsets, strict=True):
            for index, layer in enumerate(decoder.layers):
                observed = expected = torch.ones_like(
                    decoder.bias[0]
                )  # a pseudocount, which missing genes keep
                for chunk, theta in zip(chunks, thetas, strict=True):
                    counts, rates = chunk.counts[layer], decoder.rates(layer, chunk, theta, weights)
                    rates *= chunk.measured[layer]
                    expected = expected + (counts.totals / rates.sum(1)) @ rates
                    observed = (
                        observed + sum_by_gene(counts, counts.values, torch.ones_like(theta[:, :1]))[:, 0]
                    )
                offsets[row, index] += torch.log(observed / expected)
        if module.amortised:
            features = torch.cat([encoder.corrected(encoder.features(chunk), chunk) for chunk in chunks])
            shifts[row] += _best_shift(module, features, torch.cat(thetas))


def _best_shift(module: TopicModule, features: torch.Tensor, theta: torch.Tensor) -> torch.Tensor:
    """What to take from the features so that the encoder's answers agree with `theta`."""
    move = torch.zeros_like(features[0], requires_grad=True)
    optimizer = torch.optim.LBFGS([move], max_iter=_SHIFT_STEPS, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        logits, is_program = module.encoder.head(features - move)[0], module.prior.is_program
        value = cross_entropy(logits[:, ~is_program], theta[:, ~is_program]) + 1e-3 * move.square().sum()
        value = value + (module.prior.mix(logits) - theta)[:, is_program].square().sum(1).mean()
        (move.grad,) = torch.autograd.grad(value, move)
        return value

    optimizer.step(loss)
    return move

"""From topic proportions to RNA velocity, by the rate equation ds/dt = βu − γs."""

from collections.abc import Callable

import numpy as np
import torch

from .._keys import SPLICED, UNSPLICED
from ..data import Cells, cells_in_cache
from ..module import TopicModule
from ..nn import Weights

SCALES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "sqrt": torch.sqrt,
    "linear": torch.clone,
    "log": torch.log,
}

_CELLS_FOR_STEADY_STATE = 8192
_SMALLEST_FREQUENCY = 1e-15  # its square is still a float32


def batch_free_frequencies(
    module: TopicModule, theta: torch.Tensor, weights: Weights
) -> tuple[torch.Tensor, torch.Tensor]:
    """Cells x genes: the expected spliced and unspliced frequencies, in an average batch."""
    spliced, unspliced = (
        module.frequencies(layer, None, theta, weights).clamp_min_(_SMALLEST_FREQUENCY)
        for layer in (SPLICED, UNSPLICED)
    )
    return spliced, unspliced


@torch.no_grad()
def fit_steady_state(module: TopicModule, cells: Cells) -> torch.Tensor:
    """Each gene's ratio of unspliced to spliced RNA at rest: the least-squares slope through the origin.

    The cells that express a gene decide the slope. The model's own baseline, δ = 0, won't do: sparsity puts
    it in the many topics where the gene is off, and there the ratio is that of background reads.
    """
    weights = module.weights()[0]
    rows = cells.sample(cells.rows(), _CELLS_FOR_STEADY_STATE, np.random.default_rng(0))
    n_genes = module.decoder_of(SPLICED).n_features
    products, squares = torch.zeros(2, n_genes, device=module.device)
    for chunk in cells.chunks(rows, module.device, cells_in_cache(n_genes, module.device)):
        theta = module.mixtures(chunk, weights, refine=False)[chunk.totals() > 0]
        spliced, unspliced = batch_free_frequencies(module, theta, weights)
        products += unspliced.mul_(spliced).sum(0)
        squares += spliced.square_().sum(0)
    return (products / squares).cpu()


def velocity(
    spliced: torch.Tensor, unspliced: torch.Tensor, steady_state: torch.Tensor, scale: str
) -> torch.Tensor:
    """The step from the spliced level to the one that the unspliced level would sustain."""
    return SCALES[scale](unspliced / steady_state.to(unspliced)).sub_(SCALES[scale](spliced))

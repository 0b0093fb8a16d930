"""The velocity of models saved in format 1, whose results hold only each gene's ratio of the layers at rest."""

from collections.abc import Callable

import torch

_TRANSFORMS: dict[str, Callable[..., torch.Tensor]] = {
    "sqrt": torch.sqrt,
    "linear": torch.clone,
    "log": torch.log,
}


def steady_state_velocity(
    spliced: torch.Tensor, unspliced: torch.Tensor, steady_state: torch.Tensor, scale: str
) -> torch.Tensor:
    """The step from the spliced level to the one that the unspliced level would sustain."""
    return _TRANSFORMS[scale](unspliced / steady_state.to(unspliced)).sub_(_TRANSFORMS[scale](spliced))

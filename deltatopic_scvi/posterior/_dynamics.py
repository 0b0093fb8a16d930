"""Reading the states' velocities: in cells, gene by gene, and as the reason for a δ."""

import numpy as np
import torch
from numpy.typing import NDArray

from ..stats import FEWEST_MOLECULES, state_weights
from ._results import Dynamics

SCALES = {"sqrt": (0.5, 0.5), "linear": (1.0, 0.0), "log": (1.0, 1.0)}
"""By the chain rule, a rate on each scale is ds/dt times a factor, over a power of s."""

FEW_MOLECULES = "few molecules"

_OFF, _ON = 0.02, 0.1  # shares of a gene's peak, between which its reads cease to be taken for background
_SURE = 2.0  # standard errors
_SLOWEST_SWITCH = 0.1  # a change of 10% per mRNA lifetime


def cell_velocity(dynamics: Dynamics, theta: torch.Tensor, scale: str, *, sd: bool = False) -> torch.Tensor:
    """Cells x genes: the velocity of cells with these proportions, or its standard deviation."""
    weights = torch.from_numpy(state_weights(theta.cpu().numpy(), dynamics.centres.numpy())).float()
    weights = torch.where(weights > 1e-6, weights, 0).to(theta)  # subnormal numbers are slow
    level, values = (weights @ part.to(theta) for part in (dynamics.spliced, dynamics.velocity))
    peak = dynamics.spliced.amax(0).to(theta).clamp_min(1e-15)
    if sd:
        values = weights @ dynamics.sd.to(theta)
    else:  # a gene that is only starting to rise isn't off
        values *= values.clamp_min(0).add_(level).div_(peak).sub_(_OFF).div_(_ON - _OFF).clamp_(0, 1)
    factor, power = SCALES[scale]
    return values.mul_(factor).div_(level.clamp_min_(_OFF * peak).pow_(power))


def trusted_genes(dynamics: Dynamics) -> NDArray[np.bool_]:
    """The genes whose own unspliced counts are enough to show their velocity, and don't contradict it."""
    enough = (dynamics.support >= 0.5) & (dynamics.molecules >= FEWEST_MOLECULES)
    return (enough & (dynamics.agreement > -_SURE)).numpy()


def topic_rates(dynamics: Dynamics) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Genes x topics: the relative change of spliced RNA per lifetime in each topic's cells, and its error."""
    weights = (dynamics.centres >= dynamics.centres.amax(0) / 2) * dynamics.sizes[:, None]
    level = (dynamics.spliced.T @ weights).clamp_min(1e-15)
    return (dynamics.velocity.T @ weights / level).numpy(), (dynamics.sd.T @ weights / level).numpy()


def explain_delta(
    delta: NDArray[np.floating],
    rate: NDArray[np.floating],
    sd: NDArray[np.floating],
    molecules: NDArray[np.integer],
) -> NDArray[np.object_]:
    """What each δ means, given the gene's rate in the topic's cells, and their molecules in the scarcer layer.

    A rising gene has more unspliced RNA than at rest, so a rate r explains a δ of about −r.
    """
    explained = -np.sign(delta) * rate
    switching = explained >= np.maximum(_SURE * sd, _SLOWEST_SWITCH)
    unexplained = explained + _SURE * sd < np.abs(delta) / 2
    return np.select(
        [molecules < FEWEST_MOLECULES, switching & (delta < 0), switching, unexplained],
        [FEW_MOLECULES, "switching on", "switching off", "intronic share"],
        "unclear",
    ).astype(object)

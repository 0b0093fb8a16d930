"""Triton kernels for CUDA cards. Each gives what its plain function one folder up gives, the same on every run."""

from ._dirichlet_multinomial import dirichlet_multinomial
from ._quadratic import minimise_quadratic
from ._sparse import copy_rows, scatter, times
from ._spike_slab import run_spike_slab

__all__ = [
    "copy_rows",
    "dirichlet_multinomial",
    "minimise_quadratic",
    "run_spike_slab",
    "scatter",
    "times",
]

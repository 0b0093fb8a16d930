"""Tuned CPU code, each piece beside the plain torch function that defines it and serves other devices."""

from ._counts import RowSummary, SparseCounts, summarise_rows, to_device
from ._dirichlet_multinomial import dirichlet_multinomial, log_rates
from ._gamma_poisson import NoisyWeights
from ._gamma_poisson_tiles import gamma_poisson
from ._pooled import add_to_pools
from ._projection import log_normalise, project, sum_by_gene
from ._spike_slab import spike_slab
from ._tiles import ABSENT

__all__ = [
    "ABSENT",
    "NoisyWeights",
    "RowSummary",
    "SparseCounts",
    "add_to_pools",
    "dirichlet_multinomial",
    "gamma_poisson",
    "log_normalise",
    "log_rates",
    "project",
    "spike_slab",
    "sum_by_gene",
    "summarise_rows",
    "to_device",
]

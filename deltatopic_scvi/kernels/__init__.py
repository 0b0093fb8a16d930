"""Tuned CPU code, each piece beside the plain torch function that defines it and serves other devices."""

from ._aligned import values_at
from ._cholesky import factors
from ._counts import RowSummary, SparseCounts, copy_rows, summarise_rows, to_device
from ._dirichlet_multinomial import dirichlet_multinomial, log_rates
from ._gamma_poisson import NoisyWeights
from ._gamma_poisson_tiles import gamma_poisson
from ._lbfgs import Objective, dot, minimise
from ._pooled import add_to_pools, project_by_fold
from ._projection import log_normalise, project, sum_by_gene
from ._quadratic import Link, Quadratic, minimise_quadratic
from ._scatter import scatter
from ._spike_slab import spike_slab
from ._tiles import ABSENT

__all__ = [
    "ABSENT",
    "Link",
    "NoisyWeights",
    "Objective",
    "Quadratic",
    "RowSummary",
    "SparseCounts",
    "add_to_pools",
    "copy_rows",
    "dirichlet_multinomial",
    "dot",
    "factors",
    "gamma_poisson",
    "log_normalise",
    "log_rates",
    "minimise",
    "minimise_quadratic",
    "project",
    "project_by_fold",
    "scatter",
    "spike_slab",
    "sum_by_gene",
    "summarise_rows",
    "to_device",
    "values_at",
]

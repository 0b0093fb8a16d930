import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deltatopic_scvi.kernels import Quadratic, minimise, minimise_quadratic
from deltatopic_scvi.module._refine import link_of, with_prior
from deltatopic_scvi.nn import SparsePrior


def quadratic_problem(n_cells, n_types, n_programs):
    torch.manual_seed(0)
    shape = (n_cells, n_types + n_programs)
    prior = SparsePrior(shape[1])
    prior.start(torch.zeros(0, n_types), (torch.rand(n_types, n_programs) < 0.6).float())
    for centre in prior.parameters():
        centre.normal_()
    roots, z, variance = torch.randn(*shape, 30), 2 * torch.randn(shape), 0.1 + torch.rand(shape)
    return (
        prior,
        Quadratic(prior.mix(z + torch.randn(shape)), torch.randn(shape), roots @ roots.mT),
        z,
        variance,
    )


@settings(max_examples=15)
@given(st.integers(1, 70), st.integers(1, 9), st.integers(0, 4), st.integers(2, 6))
@torch.no_grad()
def test_the_kernel_takes_the_plain_steps(n_cells, n_types, n_programs, n_evaluations):
    prior, quadratic, z, variance = quadratic_problem(n_cells, n_types, n_programs)
    torch.testing.assert_close(
        minimise_quadratic(quadratic, link_of(prior), z, variance, n_evaluations),
        minimise(with_prior(prior, quadratic), z, variance, n_evaluations),
        atol=5e-3,
        rtol=0,
    )

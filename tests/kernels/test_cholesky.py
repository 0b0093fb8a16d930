import torch
from hypothesis import given
from hypothesis import strategies as st

from deltatopic_scvi.kernels._cholesky import PlainFactors, factors


@given(st.integers(1, 70), st.integers(1, 40), st.integers(1, 300))
def test_factors_equal_plain_and_the_inverse(n_matrices, size, n_rows):
    torch.manual_seed(0)
    design, weights = torch.randn(n_rows, size), torch.rand(n_matrices, n_rows)
    ridges, vectors = 3 + torch.rand(n_matrices, size), torch.randn(n_matrices, size)
    inverses = (design.T * weights[:, None] @ design + ridges.diag_embed()).double().inverse().float()
    for make in (factors, PlainFactors):
        factored, close = make(design, weights, ridges), {"rtol": 1e-3, "atol": 1e-4}
        torch.testing.assert_close(factored.solve(vectors), (inverses * vectors[:, None]).sum(2), **close)
        torch.testing.assert_close(factored.inverse_diagonals(), inverses.diagonal(0, 1, 2), **close)

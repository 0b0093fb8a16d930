import torch
from hypothesis import given
from hypothesis import strategies as st

from deltatopic_scvi.kernels._cholesky import PlainFactors, factors


@given(st.integers(1, 70), st.integers(1, 40))
def test_factors_equal_plain_and_the_inverse(n_matrices, size):
    torch.manual_seed(0)
    roots, vectors = torch.randn(n_matrices, size, 2 * size + 5), torch.randn(n_matrices, size)
    matrices, (rows, columns) = roots @ roots.mT, torch.tril_indices(size, size)
    inverses = matrices.double().inverse().float()
    for make in (factors, PlainFactors):
        factored = make(matrices[:, rows, columns].T, size)
        torch.testing.assert_close(factored.solve(vectors), (inverses * vectors[:, None]).sum(2))
        torch.testing.assert_close(factored.inverse_diagonals(), inverses.diagonal(0, 1, 2))

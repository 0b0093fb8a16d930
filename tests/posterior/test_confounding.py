from types import SimpleNamespace

import numpy as np
import statsmodels.api as sm
import torch

from deltatopic_scvi.posterior._confounding import variance_inflation


def test_the_inflation_is_that_of_a_regression_with_the_batches():
    rng = np.random.default_rng(0)
    batches = np.eye(3)[rng.integers(3, size=200)]
    design = rng.random((200, 2)) + batches[:, :1] * [0.6, 0]
    decoder = SimpleNamespace(without_conditions=lambda by_batch: by_batch)
    found = variance_inflation(torch.tensor(design), torch.tensor(batches), decoder)
    expected = [1 / (1 - sm.OLS(column, batches).fit().rsquared) for column in design.T]
    np.testing.assert_allclose(found, expected)
    assert found[0] > 1.5

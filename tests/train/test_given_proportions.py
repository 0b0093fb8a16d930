import numpy as np
import pandas as pd
import pytest

import deltatopic_scvi as dt
from tests import small

QUICK = {"max_epochs": 10, "enable_progress_bar": False, "accelerator": "cpu"}


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_the_topics_become_the_given_ones_in_their_order(order):
    adata = small.simulate(n_batches=2)
    model = small.train(small.build(adata, setup={"batch_key": "batch"}))
    rows = np.arange(299, 0, -2)
    model.train_to_proportions(adata.obsm["theta"][rows][:, order], rows, **QUICK)
    for found, truth in (
        (model.get_latent_representation(), adata.obsm["theta"]),
        (model.get_loadings("rho").to_numpy(), adata.varm["rho"]),
    ):
        assert np.corrcoef(found.T, truth[:, order].T).diagonal(3).min() > 0.6
    assert all(weights.requires_grad for weights in model.module.encoder.parameters() if weights.numel())


def test_wrong_proportions_change_nothing():
    adata = small.simulate()
    model, theta = small.fit(adata, dt.BALSAM), adata.obsm["theta"]
    before = model.get_loadings()
    for wrong, message in (
        (theta[:5], r"\(300, 3\), not \(5, 3\)"),
        (2 * theta, "sum to 1"),
        (pd.DataFrame(theta, adata.obs_names)[::-1], "another order"),
    ):
        with pytest.raises(ValueError, match=message):
            model.train_to_proportions(wrong)
    assert model.get_loadings().equals(before)

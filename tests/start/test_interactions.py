"""A batch's effects on single types are no topics, and types or conditions that batches differ in still are."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import normalized_mutual_info_score

import deltatopic_scvi as dt
from deltatopic_scvi.start._interactions import Interactions
from tests import small
from tests.posterior.donors import simulate


def largest_topics(adata, **setup):
    model = small.build(adata, dt.BALSAM, setup={"batch_key": "donor"} | setup, n_topics=None)
    return small.train(model, max_epochs=2).get_latent_representation().argmax(1), model.n_topics


@pytest.mark.parametrize("n_donors", [2, 4])
def test_a_type_has_one_topic_in_all_batches_and_one_batchs_type_has_its_own(n_donors):
    adata = simulate(n_donors, 0, n_cells=1800, n_topics=6)
    adata = adata[(adata.obs["label"] > 0) | (adata.obs["donor"] == "donor_0")].copy()
    topic, n_topics = largest_topics(adata)
    assert n_topics == 6
    assert normalized_mutual_info_score(adata.obs["label"], topic) > 0.98


def test_what_the_conditions_do_to_each_type_is_kept():
    adata = simulate(2, 0, n_cells=1800)
    adata.obs["condition"] = adata.obs["donor"]
    adata.obs["donor"] = adata.obs["donor"].astype(str) + np.resize(["a", "b"], adata.n_obs)
    assert largest_topics(adata)[1] == 5
    assert largest_topics(adata, condition_key="condition")[1] >= 9


def test_related_types_that_batches_do_not_share_stay_apart():
    rng = np.random.default_rng(0)
    profiles = rng.normal(0, 1.2, (6, 500)) * (rng.random((6, 500)) < 0.15)
    profiles[1] = profiles[0] + 0.6 * profiles[1]
    label = rng.integers(6, size=1200)
    adata = dt.datasets.simulate(1200, 500, 1)
    adata.X = rng.poisson(np.exp(rng.normal(size=500) + profiles[label])).astype(np.float32)
    adata.obs["donor"] = np.where(label < 2, label, rng.integers(2, size=1200)).astype(str)
    assert normalized_mutual_info_score(label, largest_topics(adata)[0]) > 0.98


def test_effects_are_a_types_mean_in_its_batch_less_that_in_its_condition():
    rng, conditions = np.random.default_rng(0), (0, 0, 1, 1, -1)
    table = pd.DataFrame({"type": rng.integers(3, size=200), "batch": rng.integers(5, size=200)})
    table = table.assign(condition=np.take(conditions, table["batch"]), value=rng.normal(size=200))
    in_batch, in_condition = (
        table.groupby(["type", key])["value"].transform("mean") for key in ("batch", "condition")
    )
    types, batch, values = (torch.tensor(table[name].to_numpy()) for name in ("type", "batch", "value"))
    interactions = Interactions(types, batch, conditions)
    assert np.allclose(interactions.effects(values[:, None], torch.ones(200))[:, 0], in_batch - in_condition)
    assert interactions.chance == pytest.approx((15 - 9) / 200)

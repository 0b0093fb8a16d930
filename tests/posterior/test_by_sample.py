import numpy as np
import pytest
import torch

import deltatopic_scvi as dt
from deltatopic_scvi.posterior._by_sample import share_probability
from tests import small
from tests.posterior.donors import score, simulate


@pytest.fixture(scope="module")
def model():
    adata = simulate(5, 1, n_cells=1400, n_genes=400, n_topics=7)
    return small.train(small.build(adata, setup={"batch_key": "donor"}, n_topics=7), max_epochs=20)


@pytest.mark.parametrize("component", ["rho", "delta"])
def test_one_donors_effects_are_not_called_and_shared_ones_are(model, component):
    pooled, replicated = (score(model, component, sample_key=key) for key in (None, "donor"))
    assert replicated["false"] <= 0.06 < 0.15 < pooled["false"]
    assert replicated["power"] > 0.85


def test_a_type_that_is_split_by_donor_gets_few_false_calls():
    model = small.train(small.build(simulate(4, 0), dt.BALSAM, n_topics=None), max_epochs=20)
    assert model.n_topics > 8
    assert score(model, "beta", sample_key="donor")["false"] <= 0.06


def test_the_table_counts_the_samples(model):
    table = model.get_gene_table("rho", sample_key="donor")
    assert (table["n_samples_tested"] == 5).all()
    assert table["n_samples"].min() >= 2
    assert table["n_samples"].median() == 5


def test_one_sample_is_no_replicate(model, monkeypatch):
    monkeypatch.setattr(model.adata, "obs", model.adata.obs.assign(study="a"))
    with pytest.raises(ValueError, match="at least two"):
        model.get_gene_table("rho", sample_key="study")
    with pytest.raises(KeyError, match="no column 'patient'"):
        model.get_gene_table("rho", sample_key="patient")


def test_the_probabilities_are_calibrated_on_normal_estimates():
    rng = np.random.default_rng(0)
    shared, sd = rng.random(3000) < 0.6, rng.uniform(0.2, 0.8, (3000, 4))
    present = shared[:, None] | (rng.integers(4, size=(3000, 1)) == np.arange(4))
    effects = rng.normal(size=(3000, 1))
    effects[np.abs(effects) < 0.2] = 0  # too small to count as any
    shared, estimates = shared & (effects[:, 0] != 0), effects * present + rng.normal(0, sd)
    chances = share_probability(torch.tensor(estimates), torch.tensor(sd**2)).numpy()
    for part in (chances < 0.4, chances > 0.8):
        assert shared[part].mean() == pytest.approx(chances[part].mean(), abs=0.07)

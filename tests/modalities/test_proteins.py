"""A protein's effect is its fold change over the background."""

import anndata
import numpy as np
import pandas as pd
import pytest
from mudata import MuData

import deltatopic_scvi as dt
from tests import small
from tests.modalities.simulation import score_calls, simulate
from tests.reference import shared_path

pytestmark = pytest.mark.filterwarnings("ignore:From 0.4")


def with_effects(effects, *, closed=False, lacking=0):
    """A model of cells whose proteins have these effects. The second batch lacks the first few proteins."""
    mdata, rng = simulate(480, 200, len(effects), 10, effects.shape[1]), np.random.default_rng(0)
    label, batch = (mdata.obs[key].to_numpy(int) for key in ("label", "batch"))
    means = rng.lognormal(4, 0.5, (2, len(effects)))[batch] * np.exp(effects.T)[label]
    means *= rng.lognormal(0, 0.3, means.shape) * rng.lognormal(0, 0.4, (len(means), 1))
    means *= 5000 / means.sum(1, keepdims=True) if closed else 1
    means[batch == 1, :lacking] = 0
    mdata["protein"].X, mdata["protein"].varm["effects"] = rng.poisson(means).astype(np.float32), effects
    dt.BALSAM.setup_mudata(mdata, layers={"rna": None, "protein": None}, batch_key="batch")
    return small.train(dt.BALSAM(mdata), max_epochs=10)


def assert_finds_the_effects(model):
    mdata = model.adata
    type_of = model.get_proportions().groupby(mdata.obs["label"], observed=True).mean().idxmax()
    truth = mdata["protein"].varm["effects"][:, type_of.to_numpy(int)]
    np.testing.assert_allclose(model.get_loadings(modality="protein"), truth, atol=0.45)
    scores = score_calls(model, mdata).loc["protein"]
    assert (scores["false"], scores["power"]) == (0, 1)


def test_effects_have_their_true_size_where_a_protein_defines_a_topic(fitted):
    assert_finds_the_effects(fitted)


def test_a_marker_of_most_types_is_raised_in_those_and_not_lowered_in_the_rest():
    effects = np.zeros((10, 6))
    effects[0, :4], effects[1, :2], effects[2, 2:4], effects[3, 4], effects[4, 5] = 3.5, 4, 4, 4.5, 3
    assert_finds_the_effects(with_effects(effects, lacking=2))


@pytest.mark.parametrize("n_types", [2, 5])
def test_one_type_without_a_marker_shows_its_background(n_types):
    effects = np.zeros((10, n_types))
    effects[0, 1:], effects[1, 0], effects[2, 1] = 3.5, 3, 2
    assert_finds_the_effects(with_effects(effects))


def test_a_protein_can_be_lowered_and_a_fixed_total_moves_no_other():
    effects = np.zeros((16, 6))
    effects[np.arange(12), np.arange(12) % 6] = [3, 2, 1.5, 2, 1.5, 1, -1.5, -1, -2, -1, -1.5, -2]
    assert_finds_the_effects(with_effects(effects, closed=True))


def test_blood_cells_markers_are_those_of_plain_means():
    parts = {
        name: anndata.read_h5ad(shared_path(f"data/cite_pbmc_{name}.h5ad")) for name in ("rna", "protein")
    }
    logs, types = np.log1p(parts["protein"].to_df().astype(float)), parts["rna"].obs["cell_type"]
    dt.BALSAM.setup_mudata(mdata := MuData(parts))
    model = small.train(dt.BALSAM(mdata), max_epochs=5)
    effects, means = model.get_loadings(modality="protein"), logs.groupby(types, observed=True).mean()
    topic_of = pd.crosstab(types, model.get_proportions().idxmax(axis=1)).idxmax(axis=1)
    for protein, kind, without in [
        ("CD19", "B cells", "CD4+ T cells"),
        ("CD3", "CD4+ T cells", "NK cells"),
        ("CD14", "CD14+ monocytes", "NK cells"),
    ]:
        plain = means.loc[kind, protein] - means.loc[without, protein]
        assert effects.loc[protein, topic_of[kind]] == pytest.approx(plain, rel=0.25)
        assert abs(effects.loc[protein, topic_of[without]]) < 0.2

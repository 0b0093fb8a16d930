import numpy as np
import pytest
import torch
from mudata import MuData
from sklearn.metrics import adjusted_rand_score

import deltatopic_scvi as dt
from deltatopic_scvi.module._anchors import _with_neighbours
from tests import small
from tests.modalities.simulation import score_calls, simulate

pytestmark = pytest.mark.filterwarnings("ignore:From 0.4")


def fit(mdata, **setup):
    dt.BALSAM.setup_mudata(mdata, **setup)
    return small.train(dt.BALSAM(mdata), finish=False)


def test_a_few_proteins_part_the_types_that_nothing_else_does(fitted):
    cells = fitted.adata["protein"].obs
    assert fitted.n_topics == 5
    assert adjusted_rand_score(cells["label"], cells["topic"]) > 0.97


def test_calls_hold_their_rate_in_each_modality(fitted):
    scores = score_calls(fitted, fitted.adata)
    # One small table scatters around the rate, and the benchmark has the mean of larger ones.
    assert (scores["false"] <= 0.05 + 2 * (0.05 / scores["calls"]) ** 0.5).all()
    assert (scores["power"] > [0.8, 0.9, 0.1]).all()


@pytest.mark.parametrize(("modality", "least"), [("protein", 0.97), ("atac", 0.7)])
def test_one_modality_places_new_cells_and_predicts_the_others(fitted, modality, least, tmp_path):
    fitted.save(tmp_path, overwrite=True)
    new = fitted.adata[modality].copy()
    type_of = fitted.get_proportions().groupby(fitted.adata.obs["label"], observed=True).mean().idxmax()
    loaded = dt.BALSAM.load(tmp_path, accelerator="cpu")
    theta = loaded.get_proportions(new)
    np.testing.assert_allclose(theta, fitted.get_proportions(new, batch_size=97), atol=0.02)
    placed, label = type_of[theta.idxmax(axis=1)].to_numpy(int), new.obs["label"].to_numpy(int)
    assert np.mean(placed.clip(1) == label.clip(1)) > least
    predicted = loaded.get_normalized_expression(new, modality="rna").groupby(label).mean()
    observed = fitted.adata["rna"].to_df().groupby(fitted.adata["rna"].obs["label"], observed=True).mean()
    changes = (np.log(table.to_numpy() / table.to_numpy().mean(0) + 0.1) for table in (predicted, observed))
    assert np.corrcoef(*map(np.ravel, changes))[0, 1] > 0.8


def test_anchors_draw_a_cell_halfway_unless_they_are_of_other_types():
    anchors, own = torch.tensor([[1.0, 0, 0, 0.8]]).repeat(20, 1), torch.eye(4)[:2]
    moved = _with_neighbours(own, anchors, torch.linspace(0, 50, 20).repeat(2, 1), torch.arange(4) == 3)
    np.testing.assert_allclose(moved, [[1, 0, 0, 0.4], [0, 1, 0, 0]], atol=1e-5)


def test_background_makes_no_topic():
    with pytest.warns(UserWarning, match="no structure"):
        assert fit(simulate(300, 100, 40, 600, strength=0, background_sd=1)).n_topics == 1


def test_proteins_that_carry_nothing_do_not_drown_the_rna():
    mdata = simulate(300, 200)
    protein = mdata["protein"].copy()
    protein.X = simulate(300, 200, strength=0)["protein"].X * 20
    theta = fit(MuData({"rna": mdata["rna"].copy(), "protein": protein})).get_latent_representation()
    assert adjusted_rand_score(mdata.obs["label"], theta.argmax(1)) > 0.95


def test_a_batch_may_lack_part_of_the_panel_and_no_cell_need_be_complete():
    mdata = simulate(450, 200, 12, 600, missing=1 / 3)
    protein = mdata["protein"]
    protein.X = protein.X.toarray() * ((protein.obs[["batch"]] == 0).to_numpy() | (np.arange(12) > 3))
    theta = fit(mdata, batch_key="batch").get_latent_representation()
    assert adjusted_rand_score(mdata.obs["label"], theta.argmax(1)) > 0.9


def test_the_panels_likelihood_is_the_integral_over_staining_and_background(fitted):
    module, cells = fitted.module, fitted.read().read(np.flatnonzero(fitted.adata.obsm["protein"])[:6])
    decoder, weights = module.decoders["protein"], module.weights()[0]
    with torch.no_grad():
        theta = module.mixtures(cells, weights, refine=False)
        ours = decoder.log_likelihood("protein", cells, theta, weights)[1]
        means, dispersions = decoder.count_parameters("protein", cells, theta, weights)
        rates, counts = decoder.rates("protein", cells, theta, weights), cells.counts["protein"].to_dense()
        off, grid = (decoder.floors - theta @ weights["protein"].T).sigmoid(), torch.linspace(-3, 3, 121)
        staining, background = torch.cartesian_prod(grid, grid).T[:, :, None, None]
        trials = rates * (means / rates).log().mean(1, True).add(staining + background * off).exp()
        fits = decoder.count_distribution(trials, dispersions).log_prob(counts)
        fits += torch.distributions.Normal(0, 0.5).log_prob(background[:, 0])
    # The staining's flat prior has the height of a standard normal.
    np.testing.assert_allclose(ours, fits.logsumexp(0) + np.log(0.05**2 / (2 * np.pi) ** 0.5), atol=0.2)


@pytest.mark.parametrize("layer", ["atac", "protein"])
def test_the_quick_comparison_ranks_mixtures_as_the_likelihood_does(fitted, layer):
    module, cells = fitted.module, fitted.read().read(np.flatnonzero(fitted.adata.obsm[layer])[:20])
    decoder, weights, pure = module.decoder_of(layer), module.weights()[0], torch.eye(5)
    with torch.no_grad():
        quick = decoder.compare(layer, cells, pure, weights)
        full = torch.stack(
            [decoder.log_likelihood(layer, cells, row.repeat(20, 1), weights)[1] for row in pure], 1
        )
    np.testing.assert_allclose(quick.softmax(1), full.softmax(1), atol=0.05)

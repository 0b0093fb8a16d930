import anndata
import numpy as np
import pandas as pd
import pytest
from lightning.pytorch.callbacks import LambdaCallback
from matplotlib.figure import Figure

import deltatopic_scvi as dt
from deltatopic_scvi.tl._held_out import HeldOut
from deltatopic_scvi.tl._select import _recommend
from tests import small

QUICK = {"train_kwargs": {"max_epochs": 12, "accelerator": "cpu"}, "progress": False, "seeds": 1}


@pytest.mark.parametrize("name", ["DeltaTopic", "NoisyTopic"])
def test_picks_the_true_number(name):
    adata, model_class = dt.datasets.simulate(500, 300, 4, n_batches=2), getattr(dt, name)
    model_class.setup_anndata(adata, batch_key="batch")
    before = repr(adata)
    result = dt.tl.select_n_topics(adata, model_class, [8, 2, 4], **QUICK)
    assert result.n_topics == 4
    assert repr(adata) == before


def test_numbers_beyond_what_the_data_holds_are_fitted_once():
    adata, fits = small.simulate(), []
    dt.BALSAM.setup_anndata(adata)
    options = {"max_epochs": 2, "callbacks": [LambdaCallback(on_fit_start=lambda *_: fits.append(1))]}
    result = dt.tl.select_n_topics(adata, dt.BALSAM, [2, 8, 16, 64], train_kwargs=options, progress=False)
    assert (len(fits), result.n_topics, result.fits["n_used"].tolist()) == (2, 8, [2, 3, 3, 3])


def test_priors_on_backed_data_with_repeated_gene_names(tmp_path):
    adata = small.simulate(300, 100, 3)
    adata.var_names = [*adata.var_names[:-1], "gene_0"]
    adata.write_h5ad(tmp_path / "a.h5ad")
    with pytest.warns(UserWarning, match="not unique"):
        adata = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    dt.BALSAM.setup_anndata(adata)
    with pytest.warns(UserWarning) as caught:
        result = dt.tl.select_n_topics(adata, dt.BALSAM, [1, 3], inclusion_prior=[0.01, 0.1], **QUICK)
    assert any("still rises at 3" in str(warning.message) for warning in caught)
    assert result.table["gain"][:2].abs().max() < 0.02  # one topic is the average cell
    ax = result.plot(ax=Figure().subplots())
    assert [line.get_label() for line in ax.lines] == ["π = 0.01", "π = 0.1"]
    assert np.allclose(ax.lines[1].get_ydata(), result.table.query("inclusion_prior == 0.1")["gain"])
    assert ax.collections[-1].get_offsets().tolist() == [[3, result.table["gain"].max()]]


def test_the_gain_of_the_truth_is_its_divergence_and_scored_genes_are_hidden():
    rng = np.random.default_rng(0)
    kind, high = rng.integers(2, size=2000), rng.integers(2, size=600)
    rates = np.where(kind[:, None] == high, 3.0, 1.0)
    adata = anndata.AnnData(rng.poisson(rates))

    class Oracle:
        def get_normalized_expression(self, seen, gene_list, **_):
            assert not seen.var_names.isin(gene_list).any()
            return rates[np.ix_(seen.obs_names.astype(int), gene_list.astype(int))]

    held_out = HeldOut(small.build(adata, dt.BALSAM), 0)
    assert held_out.gains(Oracle()).mean() == pytest.approx(
        0.75 * np.log(1.5) + 0.25 * np.log(0.5), abs=0.004
    )
    assert not np.intersect1d(held_out.train_rows, held_out.test_rows).size


@pytest.mark.parametrize(
    ("gains", "expected"),
    [([0.2, 0.2, 0.3, 0.3, 0.302, 0.302], 8), ([0.2, 0.2, 0.3, 0.3, 0.29, 0.33], 8), ([-0.01] * 6, 4)],
)
def test_negligible_or_uncertain_gains_buy_no_more_topics(gains, expected):
    fits = pd.DataFrame({"n_topics": np.repeat([4, 8, 16], 2), "gain": gains})
    assert _recommend(fits, pd.DataFrame(np.outer(gains, np.ones(5))), ["n_topics"]).n_topics == expected


@pytest.mark.parametrize(("scatter", "expected"), [(0.001, 8), (0.05, 4)])
def test_a_lead_that_rests_on_a_few_test_cells_buys_no_more_topics(scatter, expected):
    cells = np.random.default_rng(0).normal(0.3, 0.2, 20)
    by_cell = pd.DataFrame([cells - 0.2, cells, cells + 0.01 + scatter * np.resize([-1, 1], 20), cells])
    fits = pd.DataFrame({"n_topics": [2, 4, 8, 16], "gain": by_cell.mean(axis=1)})
    assert _recommend(fits, by_cell, ["n_topics"]).n_topics == expected


@pytest.mark.parametrize(("grid", "message"), [([], "nothing to try"), ([2, 64], "only 30 cells")])
def test_a_bad_grid_is_refused(grid, message):
    adata = dt.datasets.simulate(30, 20, 2)
    dt.BALSAM.setup_anndata(adata)
    with pytest.raises(ValueError, match=message):
        dt.tl.select_n_topics(adata, dt.BALSAM, grid)

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback

import deltatopic_scvi as dt
from deltatopic_scvi.stats._alignment import Fits
from tests import small

QUICK = {"max_epochs": 12, "accelerator": "cpu"}


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(2, 7), st.integers(3, 6), st.integers(0, 99))
def test_shuffled_copies_of_one_fit_agree_with_it(n_topics, n_fits, seed):
    rng = np.random.default_rng(seed)
    theta = rng.dirichlet(np.ones(n_topics), 50)
    copies = np.stack([theta[:, rng.permutation(n_topics)] for _ in range(n_fits)])
    assert np.allclose(Fits(copies).agreement(theta), 1)


def test_stability_is_the_correlation_with_the_average_of_a_quarter_of_the_fits():
    rng = np.random.default_rng(0)
    signal, noise = rng.normal(size=(2000, 3)), np.array([0.1, 1, 2])
    single, stability = Fits(signal + noise * rng.normal(size=(16, 2000, 3))).agreement(signal)
    assert np.allclose(single, (1 + noise**2) ** -0.5, atol=0.02)
    assert np.allclose(stability, (1 + noise**2 / 4) ** -0.5, atol=0.02)


@pytest.mark.parametrize(
    ("name", "options"), [("DeltaTopic", {}), ("NoisyTopic", {}), ("NoisyTopic", {"membership": "single"})]
)
def test_the_consensus_finds_the_truth_and_saves(name, options, tmp_path):
    adata, model_class = dt.datasets.simulate(300, 200, 3, depth=600), getattr(dt, name)
    model_class.setup_anndata(adata)
    before = repr(adata)
    model = dt.tl.consensus(
        adata, model_class, seeds=3, n_topics=3, train_kwargs=QUICK, progress=False, **options
    )
    assert repr(adata) == before
    assert model.adata is adata
    theta = model.get_latent_representation()
    single = model_class(adata, 3, **options)
    single.train(enable_progress_bar=False, **QUICK)
    ours, alone = (
        dt.tl.match_topics(found, adata.obsm["theta"])["correlation"].min()
        for found in (theta, single.get_latent_representation())
    )
    assert ours > max(0.9, alone - 0.01)
    assert model.get_topic_stability()["stable"].all()
    model.save(tmp_path)
    loaded = model_class.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.get_topic_stability(), model.get_topic_stability())
    assert np.allclose(loaded.get_latent_representation(adata), theta)


def test_each_fit_sees_its_own_cells_and_the_number_of_topics_comes_from_the_data():
    adata, seen = small.simulate(), []
    watcher = LambdaCallback(on_fit_start=lambda trainer, _: seen.append(tuple(trainer.datamodule.train_idx)))
    dt.BALSAM.setup_anndata(adata)
    model = dt.tl.consensus(
        adata, dt.BALSAM, seeds=3, train_kwargs=QUICK | {"callbacks": [watcher]}, progress=False
    )
    assert [len(rows) for rows in seen] == [300, 240, 240, 240]
    assert len(set(seen)) == 4
    assert model.get_topic_stability()["stable"].tolist() == [True] * 3


def test_seeded_topics_keep_their_names():
    adata = small.simulate()
    prior = pd.DataFrame(np.where(adata.varm["rho"] > 1, 0.8, np.nan), adata.var_names, ["a", "b", "c"])
    dt.DeltaTopic.setup_anndata(adata)
    model = dt.tl.consensus(
        adata, dt.DeltaTopic, seeds=3, n_topics=3, inclusion_prior=prior, train_kwargs=QUICK, progress=False
    )
    assert model.topics == ["a", "b", "c"]
    assert (model.get_latent_representation().argmax(1) == adata.obs["label"].cat.codes).mean() > 0.95


@pytest.mark.parametrize("tool", [dt.tl.consensus, dt.tl.select_n_topics])
def test_ctrl_c_ends_the_whole_series(tool):
    adata, presses = small.simulate(), []
    dt.BALSAM.setup_anndata(adata)

    def press(*_):
        presses.append(True)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tool(adata, dt.BALSAM, train_kwargs={"callbacks": [LambdaCallback(on_train_epoch_end=press)]})
    assert len(presses) == 1


def test_bad_arguments_are_refused_before_any_fit():
    adata = dt.datasets.simulate(30, 20, 2)
    with pytest.raises(ValueError, match="setup_anndata"):
        dt.tl.consensus(adata, dt.BALSAM, progress=False)
    with pytest.raises(TypeError, match="AnnData and then"):
        dt.tl.consensus(dt.BALSAM, adata)
    for seeds in (2, [1, 1, 2, 3], [-1, 0, 1]):
        with pytest.raises(ValueError, match="`seeds`"):
            dt.tl.consensus(adata, dt.BALSAM, seeds=seeds)
    with pytest.raises(ValueError, match="checkpoint_dir"):
        dt.tl.consensus(adata, dt.BALSAM, train_kwargs={"checkpoint_dir": "x"})
    dt.BALSAM.setup_anndata(adata)
    with pytest.raises(ValueError, match="consensus"):
        dt.BALSAM(adata, 2).get_topic_stability()

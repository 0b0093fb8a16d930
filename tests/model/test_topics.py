"""The module may hold fewer topics than the results have columns."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import deltatopic_scvi as dt
from tests import small

HELD = [0, 1, 2]


@pytest.mark.parametrize(("name", "n_topics"), [("DeltaTopic", 70), ("NoisyTopic", 5), ("BALSAM", 4)])
def test_surplus_topics_are_exactly_empty_in_every_result(counts, tmp_path, name, n_topics):
    model = small.build(counts, getattr(dt, name), n_topics=n_topics)
    assert model.n_topics == n_topics
    small.train(model).save(tmp_path)
    with pytest.warns(UserWarning, match="no batch that is new"):
        query = type(model).load_query_data(counts.copy(), tmp_path)
    for fit in (model, dt.model.TopicModel.load(tmp_path, counts.copy(), "cpu"), query):
        assert (fit.module.n_topics, fit.n_topics) == (3, n_topics)
        fit.annotate()
        for table in (
            fit.get_proportions(),
            *(fit.adata.varm[f"loadings_{part}"] for part in fit.components),
        ):
            assert table.columns.tolist() == fit.topics
            assert np.flatnonzero(table.to_numpy().any(0)).tolist() == HELD
        np.testing.assert_array_equal(fit.get_latent_representation(), model.get_latent_representation())
    if name == "BALSAM":
        assert set(model.get_gene_table()["topic"]) == {"topic_0", "topic_1", "topic_2"}
        assert model.get_top_genes(20).notna().sum().tolist() == [20, 20, 20, 0]


def test_a_checkpoint_brings_its_number_of_topics(counts, tmp_path):
    def press(trainer, _plan):
        if trainer.current_epoch == 2:
            raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="interrupted"):
        small.train(
            small.build(counts, n_topics=6),
            checkpoint_dir=tmp_path,
            callbacks=[LambdaCallback(on_train_epoch_start=press)],
        )
    resumed = small.train(small.build(counts, n_topics=6), checkpoint_dir=tmp_path)
    unbroken = small.train(small.build(counts, n_topics=6))
    np.testing.assert_array_equal(resumed.get_latent_representation(), unbroken.get_latent_representation())


@pytest.mark.parametrize(
    ("name", "options"), [("DeltaTopic", {}), ("NoisyTopic", {}), ("NoisyTopic", {"membership": "single"})]
)
def test_selecting_topics_keeps_their_weights(counts, name, options):
    model = small.train(small.build(counts, getattr(dt, name), **options), max_epochs=2, finish=False)
    module, cells = model.module, model.read().read()
    layer, pure = module.layers[-1], torch.eye(3)
    for order in ([2, 0, 1], [2, 0]):
        chosen = copy.deepcopy(module)
        chosen.select_topics(order)
        torch.testing.assert_close(
            chosen.frequencies(layer, None, torch.eye(len(order)), chosen.weights()[0]),
            module.frequencies(layer, None, pure[order], module.weights()[0]),
        )
        kept, everything = chosen.logits(cells), module.logits(cells)
        torch.testing.assert_close(kept[0].softmax(1), everything[0][:, order].softmax(1), atol=1e-3, rtol=0)
        torch.testing.assert_close(kept[1], everything[1][:, order])


def test_an_untrained_model_takes_given_topics_and_leaves_an_empty_one_empty(counts):
    theta = np.insert(counts.obsm["theta"], 1, 0, axis=1)
    model = small.build(counts, dt.BALSAM, n_topics=None)
    model.train_to_proportions(theta, max_epochs=6, enable_progress_bar=False, accelerator="cpu")
    found = model.get_latent_representation()
    assert not found[:, 1].any()
    assert (found.argmax(1) == theta.argmax(1)).mean() > 0.95


def test_new_names_reach_tables_annotations_and_files(counts, tmp_path):
    model = small.fit(counts)
    model.annotate()
    model.module.prior.is_program[2] = True
    before, names = counts.copy(), ["T cells", "topic_1", "topic_0"]
    model.rename_topics({"topic_0": "T cells", "topic_2": "topic_0"})
    model.save(tmp_path)
    assert set(dt.DeltaTopic.load(tmp_path).get_gene_table("rho")["topic"]) == set(names)
    assert (
        counts.varm["loadings_rho"].columns.tolist() == counts.obs["topic"].cat.categories.tolist() == names
    )
    np.testing.assert_array_equal(counts.obs[names], before.obsm["X_topics"])
    pd.testing.assert_series_equal(counts.obs["topic"].cat.codes, before.obs["topic"].cat.codes)
    assert "topic_2" not in counts.obs
    assert counts.uns["topics"]["programs"] == ["topic_0"]
    for wrong, message in [
        (["a", "a", "b"], "repeats"),
        (["a"], "each of the 3"),
        (["a/b", "c", "d"], "slash"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.rename_topics(wrong)
    with pytest.raises(KeyError, match="No topic is named 'topic_2'"):
        model.rename_topics({"topic_2": "B"})
    with pytest.warns(UserWarning, match="'label' already names"):
        model.rename_topics({"topic_1": "label"})
    assert counts.obs["label"].equals(before.obs["label"])

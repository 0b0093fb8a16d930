import re

import numpy as np
import pytest
import scvi
import torch
from lightning.pytorch.callbacks import LambdaCallback
from scvi.train import SaveCheckpoint
from sklearn.metrics import normalized_mutual_info_score

import deltatopic_scvi as dt
from deltatopic_scvi.train._schedule import Schedule
from tests import small


@pytest.mark.parametrize("model_class", [dt.BALSAM, dt.DeltaTopic])
def test_no_arguments_fit_a_hundred_cells(model_class, capsys, recwarn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = small.build(small.simulate(100), model_class)
    model.train()
    assert (
        normalized_mutual_info_score(model.adata.obs["label"], model.get_latent_representation().argmax(1))
        > 0.9
    )
    assert len(model.history["elbo_train"]) < 600
    assert "Training: 100%" in capsys.readouterr().err
    assert not [str(w.message) for w in recwarn if issubclass(w.category, UserWarning)]
    assert not list(tmp_path.iterdir())


def test_history_has_every_term_and_they_add_up(counts):
    model = small.fit(counts, train_size=0.8)
    for stage in ("train", "validation"):
        terms = {name.removesuffix(f"_{stage}"): frame[name] for name, frame in model.history.items()}
        layers = terms["reconstruction_loss_spliced"] + terms["reconstruction_loss_unspliced"]
        last = {
            name: model.history[f"{name}_{stage}"].iloc[:, 0]
            for name in ("elbo", "kl_local", "kl_global", "reconstruction_loss")
        }
        np.testing.assert_allclose(last["reconstruction_loss"], layers)
        np.testing.assert_allclose(last["elbo"], layers + last["kl_local"] + last["kl_global"] / 240)
        np.testing.assert_allclose(last["elbo"], terms[f"{stage}_loss"], rtol=1e-5)
        assert last["elbo"].index.tolist() == [0, 1, 2, 3, 4]
    assert sorted([*model.train_indices, *model.validation_indices]) == list(range(300))


@pytest.mark.parametrize("batch_size", [1, 37, 299, 1000])
def test_the_loadings_kl_counts_once_an_epoch(counts, batch_size):
    model, seen = small.build(counts), []

    def record(_module, _inputs, outputs):
        loss = outputs[2]
        seen.append(
            float(
                (loss.loss * loss.n_obs_minibatch - loss.reconstruction_loss_sum - loss.kl_local_sum).detach()
            )
        )

    model.module.register_forward_hook(record)
    small.train(model, max_epochs=1, batch_size=batch_size, plan_kwargs={"lr": 1e-12})
    assert sum(seen) == pytest.approx(float(model.module.weights()[1].detach()), rel=1e-3)


def test_one_seed_gives_one_result_and_leaves_the_users_generator(counts, monkeypatch):
    def result(**options):
        model = small.build(counts)
        state = torch.get_rng_state()
        small.train(model, train_size=0.9, **options)
        assert torch.equal(state, torch.get_rng_state())
        return np.concatenate([model.get_latent_representation(), model.get_loadings("rho")])

    first = result(seed=1)
    np.testing.assert_array_equal(first, result(seed=1))
    assert not np.array_equal(first, result(seed=2))
    monkeypatch.setattr(scvi.settings, "_seed", 1)
    np.testing.assert_array_equal(first, result())


def test_a_second_call_continues(counts):
    model = small.fit(counts, max_epochs=10)
    calls = model.get_loadings("rho")
    elbo = small.train(model, max_epochs=10).history["elbo_train"]["elbo_train"]
    assert elbo.index.tolist() == list(range(20))
    assert elbo[10] < elbo[0]
    assert not calls.equals(model.get_loadings("rho"))


def test_scvis_early_stopping_holds_out_cells(counts):
    model = small.fit(
        counts, max_epochs=50, early_stopping=True, early_stopping_patience=2, early_stopping_min_delta=1e3
    )
    assert len(model.history["elbo_validation"]) == 3
    assert len(model.validation_indices) == 30


@pytest.mark.parametrize(
    "options",
    [
        {"plan_kwargs": {"n_epochs_kl_warmup": 3, "weight_decay": 1e-6, "optimizer": "AdamW"}},
        {"plan_kwargs": {"reduce_lr_on_plateau": True}},
        {"plan_kwargs": {"optimizer": "Custom", "optimizer_creator": lambda p: torch.optim.RMSprop(p, 1e-3)}},
        {"gradient_clip_val": 10.0, "accumulate_grad_batches": 2},
        {"precision": "bf16-mixed"},
        {"precision": "64-true"},
        {"validation_size": 0.2, "shuffle_set_split": False, "num_sanity_val_steps": 1},
        {"datasplitter_kwargs": {"external_indexing": [np.arange(200), np.arange(200, 300), np.arange(0)]}},
        {"limit_train_batches": 2, "logger": False},
    ],
    ids=lambda options: re.sub(r" at 0x\w+", "", str(options)),
)
def test_scvis_and_lightnings_arguments_work(counts, options):
    model = small.fit(counts, max_epochs=12, **options)
    elbo = model.history["elbo_train"]["elbo_train"]
    assert len(elbo) == 12
    assert elbo.iloc[-1] < elbo.iloc[0]
    assert (
        normalized_mutual_info_score(counts.obs["label"], model.get_latent_representation().argmax(1)) > 0.9
    )


def test_callbacks_see_the_epochs_own_metrics(counts):
    seen = []
    watcher = LambdaCallback(
        on_train_epoch_end=lambda trainer, _: seen.append(float(trainer.callback_metrics["elbo_train"]))
    )
    model = small.fit(counts, callbacks=[watcher])
    np.testing.assert_allclose(seen, model.history["elbo_train"]["elbo_train"], rtol=1e-6)


def test_scvis_checkpoints_load(counts, tmp_path):
    saver = SaveCheckpoint(dirpath=tmp_path, load_best_on_end=True)
    model = small.fit(counts, callbacks=[saver])
    best = dt.DeltaTopic.load(saver.best_model_path, counts, "cpu")
    best.finish()
    np.testing.assert_array_equal(best.get_loadings("rho"), model.get_loadings("rho"))


def test_the_schedule_winds_down_after_a_plateau():
    schedule = Schedule(n_epochs=1000, steps_an_epoch=50, tolerance=1e-3)
    for loss in [200, 150, 120, 110, *[100] * 1000]:
        schedule.end_epoch(loss)
        if len(schedule.losses) == schedule.n_epochs:
            break
    rates = [schedule.rate(step) for step in range(8 * 50 - 1, schedule.n_epochs * 50)]
    assert schedule.n_epochs == 12
    assert rates[0] == 1
    assert rates[-1] < 0.01
    assert rates == sorted(rates, reverse=True)

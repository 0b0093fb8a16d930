import os
import shutil
import signal

import pytest
import scvi
from lightning.pytorch.callbacks import LambdaCallback

from tests import small


@pytest.fixture(scope="module")
def two_epochs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    small.fit(small.simulate(), max_epochs=2, checkpoint_dir=folder)
    return folder


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"max_epochs": None}, "max_epochs"),
        ({"early_stopping": True, "tolerance": 0.1}, "tolerance"),
        ({"plan_kwargs": {"weight_decay": 0.1}}, "weight_decay"),
        ({"plan_kwargs": {"n_epochs_kl_warmup": 5}}, "n_epochs_kl_warmup"),
        ({"plan_kwargs": {"optimizer": "AdamW"}}, "optimizer"),
        ({"gradient_clip_val": 1.0}, "gradient_clip_val"),
        ({"seed": 1}, "seed"),
    ],
)
def test_a_checkpoint_of_other_settings_is_refused(counts, two_epochs, options, named):
    with pytest.raises(ValueError, match=rf"last\.ckpt comes from a run with other .*{named}"):
        small.fit(counts, checkpoint_dir=two_epochs, **{"max_epochs": 2} | options)


def test_a_checkpoint_of_other_genes_is_refused(counts, two_epochs):
    counts.var_names = counts.var_names[::-1]
    with pytest.raises(ValueError, match="gene names"):
        small.fit(counts, max_epochs=2, checkpoint_dir=two_epochs)


def test_a_checkpoint_never_rolls_a_model_back(counts, two_epochs):
    model = small.train(small.fit(counts, max_epochs=2, checkpoint_dir=two_epochs), max_epochs=1)
    table = model.get_gene_table("rho")
    with pytest.raises(ValueError, match="other weights"):
        small.train(model, max_epochs=2, checkpoint_dir=two_epochs)
    assert len(model.history["elbo_train"]) == 3
    assert model.get_gene_table("rho").equals(table)


@pytest.mark.parametrize("keep_the_rest", [True, False])
def test_a_damaged_checkpoint_is_refused_by_name(counts, two_epochs, tmp_path, monkeypatch, keep_the_rest):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    path = shutil.copytree(two_epochs, tmp_path / "run") / "last.ckpt"
    data = path.read_bytes()
    middle = len(data) // 2
    path.write_bytes(data[:middle] + (bytes(4096) + data[middle + 4096 :]) * keep_the_rest)
    with pytest.raises(ValueError, match=r"last\.ckpt is truncated or damaged"):
        small.fit(counts, max_epochs=2, checkpoint_dir="~/run")


def terminate_in_epoch(epoch):
    def send(trainer, _plan):
        if trainer.current_epoch == epoch:
            os.kill(os.getpid(), signal.SIGTERM)

    return LambdaCallback(on_train_epoch_start=send)


@pytest.mark.skipif(os.name == "nt", reason="Windows never delivers SIGTERM")
def test_after_sigterm_a_script_saves_its_model_starts_no_other_and_fails(tmp_path):
    code = """
import sys
from tests import small
from tests.train.test_resuming import terminate_in_epoch
model = small.fit(small.simulate(), callbacks=[terminate_in_epoch(3)])
model.save(sys.argv[1])
log = open(sys.argv[1] + "/never_closed.txt", "w")
try:
    small.train(model)
except SystemExit as error:
    log.write(f"{len(model.history['elbo_train'])} epochs, then {error.code}")
"""
    result = small.run_python(code, tmp_path, cwd=small.ROOT)
    assert result.returncode == 143, result.stderr
    assert "interrupted by SIGTERM" in result.stderr
    assert (tmp_path / "never_closed.txt").read_text() == "3 epochs, then 143"
    assert len(small.dt.DeltaTopic.load(tmp_path).get_gene_table("rho"))


def test_ddp_notebook_moves_nothing_to_a_device_in_the_parent(counts, monkeypatch):
    model, moves = small.fit(counts, max_epochs=1), []
    monkeypatch.setattr(scvi.train.Trainer, "fit", lambda *_args, **_kwargs: None)
    monkeypatch.setattr(model, "to_device", moves.append)
    small.train(model, strategy="ddp_notebook", devices=2)
    assert not moves
    small.train(model)
    assert moves


def test_scvi_still_trains_through_the_hook_that_we_override():
    class Probe(scvi.train.TrainRunner):
        def __init__(self):
            self.data_splitter, self.n_calls = None, 0

        def _run_training_core(self):
            self.n_calls += 1

    probe = Probe()
    probe()
    assert probe.n_calls == 1, "TopicRunner relies on TrainRunner.__call__ calling _run_training_core"

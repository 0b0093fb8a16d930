import signal

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import deltatopic_scvi as dt
from tests import small


def at_epoch(epoch, action):
    return LambdaCallback(
        on_train_batch_start=lambda trainer, plan, *_: (
            action(plan) if trainer.current_epoch == epoch else None
        )
    )


def test_ctrl_c_leaves_a_usable_model_and_a_live_process(counts, tmp_path):
    handler, model = signal.getsignal(signal.SIGINT), small.build(counts)

    def press(_plan):
        raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="interrupted"):
        small.train(model, callbacks=[at_epoch(3, press)])
    assert signal.getsignal(signal.SIGINT) is handler
    assert len(model.history["elbo_train"]) == 3
    model.save(tmp_path)
    assert len(dt.DeltaTopic.load(tmp_path).get_gene_table("rho"))
    assert len(small.train(model).history["elbo_train"]) == 8


def test_a_nan_stops_training_at_the_last_good_weights(counts):
    model, good = small.build(counts), {}

    def poison(plan):
        good.setdefault("bias", plan.module.decoders["rna"].bias.detach().clone())
        plan.module.decoders["rna"].loadings["rho"].mean.data[0, 0] = torch.nan

    with pytest.raises(FloatingPointError, match=r"epoch 3: NaN or infinity in .*kl_global.*learning rate"):
        small.train(model, callbacks=[at_epoch(2, poison)])
    assert torch.equal(model.module.decoders["rna"].bias, good["bias"])
    assert np.isfinite(model.get_latent_representation()).all()
    assert len(model.history["elbo_train"]) == 2


RUN = {"max_epochs": None, "train_size": 0.8, "batch_size": 12, "seed": 3}


def test_a_killed_run_resumes_and_ends_where_an_unbroken_one_does(counts, tmp_path):
    code = f"""
import os, sys
from tests import small
from tests.train.test_interruptions import at_epoch
kill = at_epoch(4, lambda plan: os.kill(os.getpid(), 9))
small.fit(small.simulate(), checkpoint_dir=sys.argv[1], callbacks=[kill], **{RUN})
"""
    assert small.run_python(code, tmp_path, cwd=small.ROOT).returncode == -signal.SIGKILL
    epochs = []
    watcher = LambdaCallback(on_train_epoch_start=lambda trainer, _: epochs.append(trainer.current_epoch))
    resumed = small.fit(counts, checkpoint_dir=tmp_path, callbacks=[watcher], **RUN)
    unbroken = small.fit(counts, **RUN)
    assert epochs[0] == 4
    np.testing.assert_array_equal(resumed.validation_indices, unbroken.validation_indices)
    np.testing.assert_array_equal(resumed.history["elbo_validation"], unbroken.history["elbo_validation"])
    np.testing.assert_array_equal(resumed.get_loadings("delta"), unbroken.get_loadings("delta"))
    finished = small.fit(counts, checkpoint_dir=tmp_path, **RUN)
    np.testing.assert_array_equal(finished.get_loadings("delta"), unbroken.get_loadings("delta"))


def test_resuming_in_the_same_session_repeats_no_history(counts, tmp_path):
    model = small.build(counts)

    def press(_plan):
        raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="interrupted"):
        small.train(model, checkpoint_dir=tmp_path, callbacks=[at_epoch(3, press)])
    small.train(model, checkpoint_dir=tmp_path)
    np.testing.assert_array_equal(model.history["elbo_train"], small.fit(counts).history["elbo_train"])


def test_another_runs_checkpoint_is_refused(counts, tmp_path):
    small.fit(counts, max_epochs=1, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="run with other data"):
        small.fit(small.simulate(seed=1), checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="run with other model settings"):
        small.train(small.build(counts, slab_variance=2), checkpoint_dir=tmp_path)

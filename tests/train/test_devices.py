import copy

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from tests import small
from tests.gpu.checks import outcome


def test_a_step_on_resident_counts_reads_nothing_back_from_the_device(trained):
    # Meta tensors have no values and mix with no other device, so a wait or a stray host tensor raises.
    module = copy.deepcopy(trained.module).to("meta").train()
    minibatch = trained.read().read().to(torch.device("meta")).take(np.array([5, 1, 3]))
    module(minibatch, loss_kwargs={"n_obs": 300})[2].loss.backward()
    assert all(p.grad.is_meta for p in module.parameters() if p.requires_grad)
    assert module.mixtures(minibatch, module.weights()[0], refine=False).shape == (3, 3)


def test_the_plain_torch_path_fits_what_the_tuned_one_does(counts, trained, monkeypatch):
    for name in ("_dirichlet_multinomial", "_projection", "_spike_slab"):
        monkeypatch.setattr(f"deltatopic_scvi.kernels.{name}.is_tuned_for", lambda *_: False)
    plain = small.fit(counts, max_epochs=30)
    np.testing.assert_allclose(plain.history["elbo_train"], trained.history["elbo_train"], rtol=2e-3)
    tuned = outcome(trained)
    assert np.abs(outcome(plain, like=tuned)["proportions"] - tuned["proportions"]).mean() < 0.01


def test_running_out_of_device_memory_names_the_cure(counts):
    def exhaust(*_):
        raise torch.cuda.OutOfMemoryError

    with pytest.raises(MemoryError, match="smaller `batch_size`"):
        small.fit(counts, callbacks=[LambdaCallback(on_train_batch_start=exhaust)])

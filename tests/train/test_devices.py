import copy

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from sklearn.metrics import normalized_mutual_info_score

import deltatopic_scvi as dt
from tests import small

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")]


def on_gpu(test):
    return needs_gpu[0](needs_gpu[1](test))


def test_a_step_on_resident_counts_reads_nothing_back_from_the_device(trained):
    # Meta tensors have no values and mix with no other device, so a wait or a stray host tensor raises.
    module = copy.deepcopy(trained.module).to("meta").train()
    minibatch = trained.read().read().to(torch.device("meta")).take(np.array([5, 1, 3]))
    module(minibatch, loss_kwargs={"n_obs": 300})[2].loss.backward()
    assert all(p.grad.is_meta for p in module.parameters() if p.requires_grad)
    assert module.mixtures(minibatch, module.weights()[0], refine=True).shape == (3, 3)


def test_the_plain_torch_path_fits_what_the_tuned_one_does(counts, trained, monkeypatch):
    for name in ("_dirichlet_multinomial", "_projection", "_spike_slab"):
        monkeypatch.setattr(f"deltatopic_scvi.kernels.{name}.is_tuned_for", lambda *_: False)
    plain = small.fit(counts, max_epochs=30)
    np.testing.assert_allclose(plain.history["elbo_train"], trained.history["elbo_train"], rtol=2e-3)
    assert np.abs(plain.get_latent_representation() - trained.get_latent_representation()).mean() < 0.01


def test_running_out_of_device_memory_names_the_cure(counts):
    def exhaust(*_):
        raise torch.cuda.OutOfMemoryError

    with pytest.raises(MemoryError, match="smaller `batch_size`"):
        small.fit(counts, callbacks=[LambdaCallback(on_train_batch_start=exhaust)])


@on_gpu
def test_a_cpu_model_gives_equal_results_on_the_gpu(trained, counts, tmp_path):
    trained.save(tmp_path)
    moved = dt.DeltaTopic.load(tmp_path, counts, accelerator="gpu")
    assert moved.device.type == "cuda"
    np.testing.assert_allclose(
        moved.get_latent_representation(), trained.get_latent_representation(), atol=1e-3
    )


@on_gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_a_gpu_fit_loads_on_the_cpu(counts, trained, tmp_path, precision):
    small.fit(counts, max_epochs=30, accelerator="gpu", precision=precision).save(tmp_path)
    model = dt.DeltaTopic.load(tmp_path, counts, accelerator="cpu")
    assert model.get_elbo() == pytest.approx(trained.get_elbo(), rel=0.01)
    assert (
        normalized_mutual_info_score(counts.obs["label"], model.get_latent_representation().argmax(1)) > 0.9
    )


@on_gpu
def test_a_step_never_waits_for_the_gpu(trained):
    module = copy.deepcopy(trained.module).cuda().train()
    resident = trained.read().read().to(module.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = module(resident.take(np.arange(100)), loss_kwargs={"n_obs": 300})[2].loss
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()

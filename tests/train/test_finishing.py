import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import deltatopic_scvi as dt
from deltatopic_scvi import posterior
from tests import small


@pytest.mark.parametrize(("error", "message"), [(MemoryError, "failed"), (KeyboardInterrupt, "interrupted")])
def test_the_model_outlives_its_gene_calls(counts, tmp_path, monkeypatch, error, message):
    def fail(module, *_):
        module.decoders["rna"].bias.data.fill_(torch.nan)
        raise error

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match=f"{message}.* can be saved"):
        patch.setattr(posterior, "finish", fail)
        model = small.fit(counts)
    assert model.trainer.interrupted == (error is KeyboardInterrupt)
    model.save(tmp_path)
    loaded = dt.DeltaTopic.load(tmp_path, counts, "cpu")
    assert loaded.get_gene_table("rho").equals(small.fit(counts).get_gene_table("rho"))


@pytest.mark.skipif(os.name == "nt", reason="Windows never delivers SIGTERM")
def test_sigterm_in_the_gene_calls_stops_them_as_ctrl_c_does(counts, monkeypatch):
    exits = []
    monkeypatch.setattr("deltatopic_scvi.train._signals._fail_at_exit", lambda: exits.append(1))
    monkeypatch.setattr("deltatopic_scvi.train._signals._told_to_end.set", lambda: None)
    monkeypatch.setattr("multiprocessing.parent_process", lambda: None)
    monkeypatch.setattr(
        posterior, "finish", lambda *_: signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
    )
    with pytest.warns(UserWarning, match="interrupted in its last step"):
        assert small.fit(counts, max_epochs=1).is_trained
    assert exits == [1]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_only_finishing_settles_the_dispersions(counts):
    model = small.fit(counts, dt.NoisyTopic, finish=False)
    assert model.results_ is None
    unsettled = model.get_dispersions()
    model.get_variance_components()
    assert model.get_dispersions().equals(unsettled)
    model.finish()
    assert model.get_dispersions().equals(small.fit(counts, dt.NoisyTopic).get_dispersions())
    assert not model.get_dispersions().equals(unsettled)


def test_fits_in_threads_keep_their_seeds_and_leave_the_global_generator(counts):
    def fit(seed):
        return small.fit(counts.copy(), seed=seed).get_loadings("rho").to_numpy()

    state = torch.get_rng_state()
    with ThreadPoolExecutor(2) as threads, ThreadPoolExecutor(1) as thread:
        together = list(threads.map(fit, [1, 2]))
        np.testing.assert_array_equal(together, list(thread.map(fit, [1, 2])))
    assert np.abs(together[0] - together[1]).max() > 0.01
    assert torch.equal(state, torch.get_rng_state())

import pytest

from deltatopic_scvi.data import Minibatch
from tests.gpu import checks
from tests.gpu.emulator import emulating
from tests.gpu.fits import FITS


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    """Each emulated operation is slow, and the encoder's first lessons repeat the same ones."""
    for file in ("_start", "_given"):
        monkeypatch.setattr(f"deltatopic_scvi.start.{file}._HEAD_STEPS", 3)


@pytest.fixture(autouse=True)
def counts_fit_on_the_device(monkeypatch):
    monkeypatch.setattr("deltatopic_scvi.train._minibatches._on_device_if_it_fits", Minibatch.to)


@pytest.mark.parametrize("fit", FITS)
def test_a_fit_and_its_getters_equal_the_cpus(fit):
    checks.a_fit_and_its_getters_equal_the_cpus(emulating, fit, tolerance=0.05)


@pytest.mark.parametrize("check", checks.WITH_ANY_DEVICE)
def test_the_rest_of_a_models_life(check):
    check(emulating)

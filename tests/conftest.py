import os

# Tests run side by side, where threads that spin for each other cost far more than they gain.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
os.environ.setdefault("MPLBACKEND", "Agg")

import pytest
import torch
from hypothesis import settings

from tests import small

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


N_THREADS = torch.get_num_threads()


@pytest.fixture(autouse=True)
def same_threads():
    """Other packages' numba code resets OpenMP's thread count, and with it the rounding of every later fit."""
    yield
    torch.set_num_threads(N_THREADS)


@pytest.fixture
def counts():
    return small.simulate()


@pytest.fixture(scope="session")
def trained():
    """A DeltaTopic on `small.simulate()`, which tests must not change."""
    return small.fit(small.simulate(), max_epochs=30)

import pytest

from tests.noisy.simulation import fit, simulate


@pytest.fixture(scope="session")
def conditions():
    """Three known conditions, between which a tenth of the genes differ in noise."""
    return fit(simulate(2400, 200, 3, noisy_share=0.1, noise_sd=1.0), labels_key="label")


@pytest.fixture(scope="session")
def mixtures():
    return fit(simulate(3000, 150, 3, concentration=0.2), 3)

import pytest

from tests.ecosystem.models import NAMES, trained


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture
def model(name):
    return trained(name)


@pytest.fixture(params=[*((name, "spliced") for name in NAMES), ("DeltaTopic", "unspliced")], ids="-".join)
def model_and_layer(request):
    return trained(request.param[0]), request.param[1]

import pytest

import deltatopic_scvi as dt
from tests import small
from tests.modalities.simulation import simulate


@pytest.fixture(scope="package")
def fitted():
    """Three modalities that a tenth of the cells each lack, with two types that only proteins tell apart."""
    mdata = simulate(twins=True, missing=0.1)
    dt.BALSAM.setup_mudata(mdata)
    model = small.train(dt.BALSAM(mdata), max_epochs=20)
    model.annotate()
    return model

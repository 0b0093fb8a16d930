import sys
from contextlib import nullcontext

import pytest
import torch

from tests.gpu import checks, fits

ON_A_CARD = checks.on_a_card()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
@pytest.mark.parametrize("name", ON_A_CARD)
def test_on_a_card(name):
    ON_A_CARD[name](lambda: nullcontext("cuda"))


@pytest.mark.parametrize("fit", fits.EACH_LIKELIHOOD)
def test_half_precision_stays_within_the_steps(fit, monkeypatch):
    for name, module in list(sys.modules.items()):  # the plain functions, as on a card
        if name.startswith("deltatopic_scvi.") and hasattr(module, "is_tuned_for"):
            monkeypatch.setattr(module, "is_tuned_for", lambda *_: False)
    checks.half_precision_stays_within_the_steps(lambda: nullcontext("cpu"), fit, "bf16-mixed")

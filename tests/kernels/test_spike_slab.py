import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from deltatopic_scvi.kernels._spike_slab import plain_spike_slab, spike_slab


@pytest.mark.parametrize("function", [plain_spike_slab, spike_slab])
@pytest.mark.parametrize(
    ("on", "mean", "sd", "prior", "tau"), [(0.3, 1.2, 0.4, 0.1, 1.0), (0.99, -2, 0.1, 0.5, 3.0)]
)
def test_kl_equals_a_numerical_integral(function, on, mean, sd, prior, tau):
    def slab_part(w):
        posterior, expected = on * stats.norm.pdf(w, mean, sd), prior * stats.norm.pdf(w, 0, tau**0.5)
        return special.rel_entr(posterior, expected)

    expected = integrate.quad(slab_part, mean - 10 * sd, mean + 10 * sd)[0] + special.rel_entr(
        1 - on, 1 - prior
    )
    inputs = torch.tensor(
        [[special.logit(on)], [mean], [2 * np.log(sd)], [special.logit(prior)], [0]]
    ).float()
    assert float(function(*inputs, tau)[1]) == pytest.approx(expected, rel=1e-5)


def test_draws_have_the_posteriors_mean_and_variance():
    noise = torch.randn(200_000, generator=torch.Generator().manual_seed(0))
    logit, mean, log_variance = (torch.full_like(noise, value) for value in (0.0, 2.0, 0.0))
    draw = spike_slab(logit, mean, log_variance, logit, noise, 1.0)[0]
    assert float(draw.mean()) == pytest.approx(0.5 * 2, abs=0.01)
    assert float(draw.var()) == pytest.approx(0.5 * (1 + 4) - 1, abs=0.02)


@given(st.integers(0, 1000), st.integers(1, 90), st.integers(1, 9), st.floats(0.1, 10))
def test_tuned_equals_plain(seed, n_genes, n_topics, tau):
    inputs = torch.randn(6, n_genes, n_topics, generator=torch.Generator().manual_seed(seed))
    inputs[0] *= 8

    def evaluate(function, inputs):
        free = [tensor.clone().requires_grad_() for tensor in inputs[:3]]
        draw, kl = function(*free, inputs[3], inputs[4], tau)
        return draw, kl, *torch.autograd.grad((draw * inputs[5]).sum() + 0.3 * kl, free)

    for tuned, plain in zip(
        evaluate(spike_slab, inputs), evaluate(plain_spike_slab, inputs.double()), strict=True
    ):
        torch.testing.assert_close(tuned.double(), plain, rtol=1e-4, atol=1e-4)

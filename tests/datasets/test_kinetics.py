import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

from deltatopic_scvi.datasets import simulate_kinetics
from deltatopic_scvi.datasets._kinetics import _step_response

RATES = st.sampled_from([0.5, 3.0, 3.0 + 1e-12, 40.0])


@settings(derandomize=True, deadline=None, max_examples=16)
@given(RATES, RATES)
def test_the_closed_form_solves_the_rate_equations(beta, gamma):
    times = np.linspace(0, 1, 7)
    solved = solve_ivp(
        lambda _, y: [1 - beta * y[0], beta * y[0] - gamma * y[1]],
        (0, 1),
        [0, 0],
        t_eval=times,
        rtol=1e-9,
        atol=1e-11,
    )
    np.testing.assert_allclose(_step_response(times, beta, gamma), solved.y, atol=1e-7)


def test_the_true_velocity_is_the_derivative_along_each_branch():
    adata = simulate_kinetics(4000, 20)
    for _, cells in adata.obs.sort_values("time").groupby("branch", observed=True):
        path = adata[cells.index].copy()
        slope = np.gradient(path.layers["true_spliced"].astype(float), cells["time"].to_numpy(), axis=0)
        velocity = path.layers["true_velocity"]
        assert np.abs(slope - velocity).sum() < 0.02 * np.abs(velocity).sum()


def test_counts_follow_the_truth_and_the_seed():
    adata = simulate_kinetics(1000, 50, depth=(900, 300), background=0)
    np.testing.assert_allclose(
        adata.layers["spliced"].sum(0).A1, adata.layers["true_spliced"].sum(0), rtol=0.2
    )
    assert adata.layers["unspliced"].sum() / 1000 == pytest.approx(300, rel=0.03)
    assert (simulate_kinetics(1000, 50, depth=(900, 300), background=0).X != adata.X).nnz == 0


@pytest.mark.parametrize("option", [{"n_branches": 0}, {"depth": 5}, {"half_life": 0}, {"background": -1}])
def test_impossible_settings_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        simulate_kinetics(**option)

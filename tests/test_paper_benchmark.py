import numpy as np
import pytest

from tests.benchmarks.paper import main, pair_factors, precision


def test_precision_counts_only_true_top_genes_of_the_right_sign():
    truth, fitted = np.array([[3.0, 2, 1, 0, -1]]).T, np.array([[5.0, 1, 4, 3, 2]]).T
    assert [precision(truth, fitted, cutoff) for cutoff in (1, 2, 4)] == [1, 0.5, 0.5]


def test_topics_share_a_factor_only_when_factors_run_out():
    label = np.repeat([0, 1, 2], 4)
    assert pair_factors(label, np.eye(3)[[2, 0, 1]][label]).tolist() == [2, 0, 1]
    assert pair_factors(label, np.eye(2)[[1, 0, 0]][label]).tolist() == [1, 0, 0]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_deltatopic_leads_on_delta_in_a_small_run():
    methods = "DeltaTopic BALSAM PCA PCA-concat NMF"
    results = main(f"--topics 6 --cells-per-topic 100 --genes 500 --seeds 1 --methods {methods}".split())
    top = results.query("score.str.startswith('delta') and cutoff == 10").groupby("method")["value"].mean()
    assert top.sort_values().index[-2:].tolist() == ["DeltaTopic", "truth"]

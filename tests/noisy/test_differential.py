from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from tests.noisy.simulation import fit, simulate


def all_pairs(model, fdr):
    return pd.concat(model.get_differential_noise(*pair, fdr) for pair in combinations(model.topics, 2))


@pytest.mark.parametrize(
    ("labels_key", "options"),
    [("label", {}), ("label", {"trend": -0.3}), (None, {"concentration": 0.2})],
    ids=["equal noise", "noise follows the mean", "mixtures"],
)
def test_different_means_alone_make_no_discoveries(labels_key, options):
    model = fit(simulate(2400, 200, 3, noisy_share=0, **options), 3, labels_key=labels_key, max_epochs=15)
    table = all_pairs(model, 1)
    assert len(table) == 3 * 200
    assert (table["pvalue"] < 0.05).mean() < 0.05
    assert (table["qvalue"] > 0.05).all()


def test_a_gene_that_swells_the_total_makes_no_discoveries():
    adata, rng = simulate(3000, 100, 2, noisy_share=0), np.random.default_rng(0)
    counts = adata.X.toarray()
    share = np.where(adata.obs["label"] == "c0", 0.4, 0.01)
    counts[:, 0] = rng.poisson(share * counts.sum(1) * rng.gamma(1, size=len(counts)))
    adata.X = sparse.csr_matrix(counts)
    assert fit(adata, labels_key="label", max_epochs=10).get_differential_noise("c0", "c1").empty


def test_true_differences_are_found_with_their_size(conditions):
    adata, table = conditions.adata, conditions.get_differential_noise("c0", "c2").set_index("gene")
    truth = pd.Series(adata.varm["log_noise"] @ [1, 0, -1], adata.var_names)
    assert adata.var["differs"][table.index].mean() >= 0.9
    assert truth.index[truth.abs() > 1].isin(table.index).mean() > 0.6
    assert np.corrcoef(table["log_ratio"], truth[table.index])[0, 1] > 0.9
    assert table["pvalue"].is_monotonic_increasing
    np.testing.assert_allclose(
        table["dispersion_second"], conditions.get_dispersions()["c2"][table.index], 1e-4
    )


def test_swapping_the_topics_flips_the_signs(conditions):
    one, other = (conditions.get_differential_noise(*pair, 1) for pair in (("c0", "c1"), ("c1", "c0")))
    one, other = one.set_index("gene").sort_index(), other.set_index("gene").sort_index()
    np.testing.assert_allclose(one["effect"], -other["effect"], atol=1e-3)
    np.testing.assert_allclose(one["qvalue"], other["qvalue"], atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"first": "nope"}, "`first` must be one of"),
        ({"second": "c0"}, "`second` must be one of"),
        ({"fdr": 0}, "`fdr`"),
        ({"min_fold": 0.5}, "at least 1"),
    ],
)
def test_bad_arguments_are_named(conditions, arguments, message):
    with pytest.raises(ValueError, match=message):
        conditions.get_differential_noise(**{"first": "c0", "second": "c1"} | arguments)

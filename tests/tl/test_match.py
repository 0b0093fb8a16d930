from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deltatopic_scvi as dt


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(0, 1000), st.integers(1, 4), st.integers(4, 5))
def test_no_other_pairing_is_better(seed, n_first, n_second):
    rng = np.random.default_rng(seed)
    first, second = rng.normal(size=(12, n_first)), rng.normal(size=(12, n_second))
    correlations = np.corrcoef(first.T, second.T)[:n_first, n_first:]
    best = max(correlations[range(n_first), pick].sum() for pick in permutations(range(n_second), n_first))
    pairs = dt.tl.match_topics(first, second)
    assert pairs["correlation"].sum() == pytest.approx(best)
    assert (pairs["first"].nunique(), pairs["second"].nunique(), len(pairs)) == (n_first, n_second, n_second)


def test_rows_are_matched_by_name_and_constant_topics_stay_single():
    rng = np.random.default_rng(0)
    first = pd.DataFrame(rng.normal(size=(30, 3)), [f"g{n}" for n in [0, *range(29)]], list("abc"))
    second = first.iloc[:4:-1, ::-1].rename(columns=str.upper).assign(dead=0.1)
    pairs = dt.tl.match_topics(first.assign(flat=0.0), second)
    assert list(pairs["second"][:3]) == list(pairs["first"][:3].str.upper())
    np.testing.assert_allclose(pairs["correlation"], [1, 1, 1, np.nan, np.nan])
    assert (pairs["first"][3], pairs["second"][4]) == ("flat", "dead")


def test_unrelated_rows_are_explained():
    table = pd.DataFrame(np.eye(4), list("abcd"))
    with pytest.raises(ValueError, match="Only 0 row names"):
        dt.tl.match_topics(table, table.rename(index=str.upper))
    with pytest.raises(ValueError, match="4 and 3"):
        dt.tl.match_topics(table, np.eye(3))

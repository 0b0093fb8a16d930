import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltatopic_scvi._genes import is_gene, match_genes

IDS, SYMBOLS = [f"ENSG{i:011}" for i in range(12)], [f"Gene{i}" for i in range(12)]
SPELLINGS = [
    pd.DataFrame(index=IDS),
    pd.DataFrame(index=[f"{name}.{i}" for i, name in enumerate(IDS)]),
    pd.DataFrame(index=[name.upper() for name in SYMBOLS]),
    pd.DataFrame({"feature_name": pd.Categorical(SYMBOLS)}, index=list("abcdefghijkl")),
]


@given(st.sampled_from(SPELLINGS), st.permutations(range(12)), st.integers(1, 12))
def test_genes_match_by_whichever_name_fits(var, order, n_kept):
    known = pd.DataFrame({"symbol": SYMBOLS}, IDS)
    assert match_genes(known, var.iloc[order[:n_kept]]).tolist() == order[:n_kept]


def test_row_numbers_blanks_and_repeats_match_nothing():
    first, second = (pd.DataFrame({"symbol": names}) for names in (["A", "B", None], [None, "B", "A"]))
    assert match_genes(first, second).tolist() == [-1, 1, 0]
    assert match_genes(pd.Index(["A", "A", "B"]), pd.Index(["B", "A"])).tolist() == [2, -1]
    assert match_genes(pd.Index(["A", "A", "B"]), pd.Index(["C", "A", "A"])).tolist() == [-1, 0, 1]


def test_case_tells_genes_apart_where_the_lists_agree_in_it():
    assert match_genes(pd.Index([*SYMBOLS, "Dl"]), pd.Index([*SYMBOLS, "dl"]))[-1] == -1


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        (["Gene Expression", "Antibody Capture", "Custom", None], [1, 0, 0, 1]),
        (["protein_coding", "lncRNA", "ADT"], [1, 1, 0]),
        (["Peaks", "Peaks"], [1, 1]),
    ],
)
def test_other_features_are_told_from_genes(kinds, expected):
    np.testing.assert_array_equal(is_gene(pd.DataFrame({"feature_types": pd.Categorical(kinds)})), expected)

import pandas as pd
import pytest

import deltatopic_scvi as dt


@pytest.fixture
def result():
    rows = [
        ("b", "$up^$", 2, 1e-9),
        ("b", "down", -2, 1e-3),
        ("a", "down", -1.5, 0.01),
        ("a", "$up^$", 1, 0.5),
    ]
    table = pd.DataFrame(rows, columns=["topic", "gene_set", "nes", "pvalue"])
    return table.assign(qvalue=table["pvalue"] * 2)


def test_only_discoveries_get_a_dot_coloured_by_sign(result):
    ax = dt.pl.gsea(result, n_sets=1)
    ax.figure.canvas.draw()
    dots = ax.collections[-1]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["b", "a"]
    assert dots.get_offsets().tolist() == [[0, 0], [0, 1], [1, 1]]
    assert [red > blue for red, _, blue, _ in dots.get_facecolors()] == [True, False, False]
    assert list(dots.get_sizes()) == sorted(dots.get_sizes(), reverse=True)


def test_no_discovery_is_said(result):
    assert dt.pl.gsea(result, topics=["a"], fdr=0.001).texts[0].get_text() == "No gene set at FDR 0.001"

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from hypothesis import given, settings
from hypothesis import strategies as st

from deltatopic_scvi.io import attach_layers, read_counts
from tests.io import layouts
from tests.io.layouts import assert_layers, random_counts

A, B = random_counts(40), random_counts(40, seed=1)
B.barcodes[:3] = A.barcodes[:3]  # as happens by chance
TWIN = replace(B, barcodes=A.barcodes)  # as in unfiltered output, which lists every barcode
BOTH = np.vstack([A.spliced, B.spliced])


def annotated(cells, genes=A.symbols, **obs):
    return AnnData(
        np.ones((len(cells), len(genes))), pd.DataFrame(obs, index=cells), pd.DataFrame(index=genes)
    )


def spelled(pattern, counts):
    return [pattern.format(barcode) for barcode in counts.barcodes]


def two_looms(root, second=B):
    return {"a": layouts.loom(root / "a", A), "b": layouts.loom(root / "b", second)}


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    spellings=st.tuples(*[st.sampled_from(["{}", "{}-1", "run:{}x", "GATA1_{}-1", "{}-1-ko", "{}.1"])] * 2),
    cells=st.lists(st.integers(0, 39), min_size=1, unique=True),
    genes=st.permutations(range(5)),
    names=st.sampled_from([A.symbols, A.ids, [f"{id_}.12" for id_ in A.ids]]),
)
def test_any_spelling_and_order_finds_the_same_counts(spellings, cells, genes, names):
    adata = annotated(np.array(spelled(spellings[0], A))[cells], np.array(names)[genes])
    match = attach_layers(adata, layouts.as_anndata(replace(A, barcodes=spelled(spellings[1], A))))
    assert (match.n_cells_matched, match.n_genes_matched) == (len(cells), 5)
    assert_layers(adata, **{layer: getattr(A, layer)[np.ix_(cells, genes)] for layer in layouts.LAYERS})
    assert (adata.X == 1).all()


def test_what_does_not_match_is_counted_flagged_and_zero(tmp_path):
    source = layouts.loom(tmp_path, replace(A, symbols=["Sym0", "Sym1", "Twice", "Twice", "Sym4"]))
    adata = annotated([B.barcodes[9], *A.barcodes[:4]], ["Sym4", "Twice", "Sym0"])
    with pytest.warns(UserWarning, match="Matched 4 of 5 cells and 2 of 3 genes"):
        attach_layers(adata, source, ambiguous="spliced")
    assert adata.obs["layers_attached"].tolist() == [False, True, True, True, True]
    assert adata.var["layers_attached"].tolist() == [True, False, True]
    expected = np.zeros((5, 3))
    expected[1:, [0, 2]] = (A.spliced + A.ambiguous)[:4, [4, 0]]
    np.testing.assert_array_equal(adata.layers["spliced"].toarray(), expected)


def test_repeated_symbols_match_through_their_ids(tmp_path):
    adata = annotated(A.barcodes, ["T", "T-1"])
    adata.var["gene_ids"] = [A.ids[3], A.ids[1]]
    attach_layers(adata, layouts.loom(tmp_path, replace(A, symbols=list("STUTV"))))
    np.testing.assert_array_equal(adata.layers["spliced"].toarray(), A.spliced[:, [3, 1]])


def test_split_pool_and_plate_names():
    for ours, theirs in [
        ([f"{name[:8]}_{name[8:]}" for name in A.barcodes], A.barcodes),
        ([f"well{number}" for number in range(40)], [f"plate:well{number}.bam" for number in range(40)]),
    ]:
        adata = annotated(ours[::-1])
        attach_layers(adata, layouts.as_anndata(replace(A, barcodes=theirs)))
        np.testing.assert_array_equal(adata.layers["spliced"].toarray(), A.spliced[::-1])


@pytest.mark.parametrize("patterns", [("{}-2", "{}-1"), ("a_{}-1", "b_{}-1"), ("{}-1-0", "{}-1-1")])
def test_samples_pair_by_their_shared_barcodes(tmp_path, patterns):
    adata = annotated(spelled(patterns[0], A) + spelled(patterns[1], B))
    match = attach_layers(adata, list(two_looms(tmp_path).values()))
    np.testing.assert_array_equal(adata.layers["spliced"].toarray(), BOTH)
    assert sorted(match.samples.values()) == ["a", "b"]


def test_a_combined_loom_and_a_backed_source(tmp_path):
    stacked = {layer: np.vstack([getattr(A, layer), getattr(B, layer)]) for layer in layouts.LAYERS}
    path = layouts.loom(
        tmp_path, replace(A, barcodes=A.barcodes + B.barcodes, **stacked), ["x"] * 40 + ["y"] * 40
    )
    read_counts(path).write_h5ad(tmp_path / "both.h5ad")
    for source in (path, read_counts(tmp_path / "both.h5ad", backed=True)):
        adata = annotated(spelled("{}-1", A) + spelled("{}-2", B))
        assert "'1' from 'x', '2' from 'y'" in str(attach_layers(adata, source))
        assert_layers(adata, **stacked)


def test_chance_matches_in_another_sample_get_nothing():
    adata = annotated(spelled("{}-1", A) + spelled("{}-2", B))
    with pytest.warns(UserWarning, match="40 of 80 cells"):
        attach_layers(adata, layouts.as_anndata(replace(B, barcodes=spelled("{}-1", B))))
    np.testing.assert_array_equal(adata.layers["spliced"].toarray(), np.vstack([0 * A.spliced, B.spliced]))


def test_samples_with_the_same_barcodes_need_their_names(tmp_path):
    adata = annotated(spelled("{}-1", A) + spelled("{}-2", A), donor=["a"] * 40 + ["b"] * 40)
    sources = two_looms(tmp_path, TWIN)
    for source in (sources, sources["a"]):
        with pytest.raises(ValueError, match=r"ambiguous.*sample_key"):
            attach_layers(adata, source)
    assert_layers(adata)
    assert attach_layers(adata, sources, sample_key="donor").samples == {"a": "a", "b": "b"}
    np.testing.assert_array_equal(adata.layers["spliced"].toarray(), BOTH)


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
@pytest.mark.parametrize(
    "cells", [A.barcodes + B.barcodes, A.barcodes[3:] + B.barcodes, A.barcodes[3:] + B.barcodes[:5]]
)
def test_samples_mixed_without_a_mark_are_refused(tmp_path, cells):
    with pytest.raises(ValueError, match="ambiguous"):
        attach_layers(annotated(cells), two_looms(tmp_path))


def test_wrong_sources_are_refused(tmp_path):
    sources = two_looms(tmp_path)
    with pytest.raises(ValueError, match="Only 3 of 40 cells"):
        attach_layers(annotated(A.barcodes), sources["b"])
    with pytest.raises(ValueError, match="Only 0 of 40 cells"):
        attach_layers(annotated([str(number) for number in range(40)]), sources["b"])
    with pytest.raises(ValueError, match=r"Only 0 of 2 genes \('Ins1', 'Gcg'\).*'Sym0'"):
        attach_layers(annotated(A.barcodes, ["Ins1", "Gcg"]), sources["a"])
    with pytest.raises(ValueError, match="needs spliced and unspliced"):
        attach_layers(annotated(A.barcodes), annotated(A.barcodes))
    swapped = annotated(spelled("{}-1", A) + spelled("{}-2", B), donor=["b"] * 40 + ["a"] * 40)
    with pytest.raises(ValueError, match="which path belongs to which sample"):
        attach_layers(swapped, sources, sample_key="donor")


def test_existing_layers_are_replaced_only_when_asked():
    adata, source = layouts.as_anndata(TWIN), layouts.as_anndata(A, names=layouts.LAYERS[:2])
    with pytest.raises(ValueError, match="overwrite=True"):
        attach_layers(adata, source)
    attach_layers(adata, source, overwrite=True)
    assert_layers(adata, spliced=A.spliced, unspliced=A.unspliced)

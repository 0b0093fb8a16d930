from dataclasses import replace
from pathlib import PureWindowsPath

import numpy as np
import pytest

from deltatopic_scvi.io import read_counts
from deltatopic_scvi.io._samples import name_samples
from tests.io import layouts
from tests.io.layouts import assert_layers, random_counts

FIRST = random_counts()
SECOND = replace(random_counts(seed=1), barcodes=FIRST.barcodes)


def with_genes(counts, genes):
    names = {key: [getattr(counts, key)[gene] for gene in genes] for key in ("ids", "symbols")}
    return replace(counts, **names, **{layer: getattr(counts, layer)[:, genes] for layer in layouts.LAYERS})


@pytest.mark.parametrize("write", [layouts.starsolo, layouts.loom, layouts.h5ad])
def test_samples_stack_by_gene_name_and_are_named_by_their_paths(tmp_path, write):
    paths = [write(tmp_path / "wt", FIRST), write(tmp_path / "ko", with_genes(SECOND, [4, 2, 0, 1, 3]))]
    adata = read_counts(paths)
    assert adata.obs["sample"].tolist() == ["wt"] * 9 + ["ko"] * 9
    assert adata.obs_names[[0, 9]].tolist() == [f"{FIRST.barcodes[0]}-wt", f"{FIRST.barcodes[0]}-ko"]
    assert (adata.var_names.tolist(), adata.var["gene_id"].tolist()) == (FIRST.symbols, FIRST.ids)
    stacked = {layer: np.vstack([getattr(FIRST, layer), getattr(SECOND, layer)]) for layer in layouts.LAYERS}
    assert_layers(adata, **stacked)


def test_named_samples_from_different_tools(tmp_path):
    paths = {"a": layouts.kb_nac(tmp_path / "1", FIRST), "b": layouts.loom(tmp_path / "2", SECOND)}
    adata = read_counts(paths, sample_key="donor")
    assert adata.obs["donor"].cat.categories.tolist() == ["a", "b"]
    np.testing.assert_array_equal(
        adata.X.toarray(), np.vstack([FIRST.spliced + FIRST.ambiguous, SECOND.spliced])
    )
    adata.write_h5ad(tmp_path / "both.h5ad")
    assert read_counts(tmp_path / "both.h5ad").obs_names.equals(adata.obs_names)


def test_different_genes_need_a_choice(tmp_path):
    paths = [
        layouts.h5ad(tmp_path / "a", with_genes(FIRST, [3, 1, 0]), form=np.asarray),
        layouts.h5ad(tmp_path / "b", with_genes(SECOND, [1, 3, 4]), form=np.asarray),
    ]
    with pytest.raises(ValueError, match=r"2 genes, such as 'Sym0', 'Sym4'.*join='inner'"):
        read_counts(paths)
    both = np.vstack([FIRST.spliced, SECOND.spliced])
    np.testing.assert_array_equal(
        read_counts(paths, join="inner").layers["spliced"].toarray(), both[:, [3, 1]]
    )
    outer = read_counts(paths, join="outer")
    both[:9, 4] = both[9:, 0] = 0
    np.testing.assert_array_equal(outer.layers["spliced"].toarray(), both[:, [3, 1, 0, 4]])
    assert outer.var["gene_id"].tolist() == [FIRST.ids[gene] for gene in (3, 1, 0, 4)]
    assert outer.X[:9, 3].sum() == 0


def test_an_existing_sample_column_is_never_overwritten(tmp_path):
    for name in "ab":
        adata = layouts.as_anndata(FIRST)
        adata.obs["sample"] = f"donor {name}"
        adata.write_h5ad(tmp_path / f"{name}.h5ad")
    paths = sorted(tmp_path.iterdir())
    assert read_counts(paths).obs["sample"].tolist() == ["donor a"] * 9 + ["donor b"] * 9
    with pytest.raises(ValueError, match="another sample_key"):
        read_counts(dict(zip("xy", paths, strict=True)))


def test_samples_that_do_not_belong_together(tmp_path):
    path = layouts.starsolo(tmp_path / "star", FIRST)
    for paths, message in [
        ([path, layouts.h5ad(tmp_path / "plain", FIRST, names=())], r"\['plain_counts'\] lack the spliced"),
        ([path, layouts.alevin_fry(tmp_path / "fry", FIRST)], "share no gene.*var_names='id'"),
        ([path, path], "repeated sample names"),
        ([], "no sample"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_counts(paths)


def test_samples_on_two_drives():
    paths = [PureWindowsPath(r"C:\runs\wt.loom"), PureWindowsPath(r"D:\ko.loom")]
    assert list(name_samples(paths)) == ["C_runs_wt", "D_ko"]
    assert list(name_samples([PureWindowsPath(f"{drive}:/run/Solo.out") for drive in "CD"])) == ["C", "D"]


@pytest.mark.parametrize("layers", [layouts.LAYERS, ("unspliced",)])
def test_an_empty_sample_is_refused_by_name(tmp_path, layers):
    blank = replace(SECOND, **dict.fromkeys(layers, 0 * SECOND.spliced))
    with pytest.raises(ValueError, match=r"Sample 'blank' .*no counts"):
        read_counts([layouts.starsolo(tmp_path / "good", FIRST), layouts.starsolo(tmp_path / "blank", blank)])


def test_a_layer_that_a_sample_lacks_is_never_filled_with_zeros(tmp_path):
    paths = {
        "a": layouts.h5ad(tmp_path / "a", FIRST, names=["umis"]),
        "b": layouts.h5ad(tmp_path, SECOND, names=[]),
    }
    with pytest.raises(ValueError, match=r"\['b'\] lack the umis layer"):
        read_counts(paths)
    layouts.h5ad(tmp_path / "a", replace(FIRST, spliced=FIRST.spliced / 7), names=["scaled"])
    with pytest.warns(UserWarning, match=r"\['b'\] lack the layer 'scaled'"):
        assert_layers(read_counts(paths))

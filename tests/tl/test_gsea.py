from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import deltatopic_scvi as dt
from tests.reference import shared_path


def ranking(values):
    return pd.Series(values, [f"g{gene}" for gene in range(len(values))], dtype=float)


def random_sets(genes, n_sets, rng):
    return {f"set{n}": rng.choice(genes, rng.integers(15, 120), replace=False) for n in range(n_sets)}


def plain_score(values, members):
    """The textbook running sum, read only between runs of tied values."""
    hit = values.index.isin(members)
    steps = np.where(hit, values.abs() / values[hit].abs().sum(), -1 / (~hit).sum())
    walk = pd.Series(steps).groupby(-values.to_numpy()).sum().cumsum()
    return 0 if abs(walk.max() + walk.min()) < 1e-12 else max(walk, key=abs)


def test_equals_fgsea():
    folder = shared_path("data/fgsea")
    ranks = pd.read_csv(folder / "exampleRanks.tsv", sep="\t", header=None, index_col=0)[1]
    theirs = pd.read_csv(folder / "fgsea_res.tsv", sep="\t", index_col=0)
    ours = dt.tl.gsea(ranks, folder / "examplePathways.gmt")
    ours = ours.set_index(ours["gene_set"].str.split("_").str[0].astype(int))
    assert sorted(ours.index) == sorted(theirs.index)
    ours = ours.loc[theirs.index]
    np.testing.assert_allclose(ours[["es", "size"]], theirs[["ES", "size"]], atol=1e-10)
    np.testing.assert_allclose(ours["nes"], theirs["NES"], atol=0.1)
    assert (ours["qvalue"][theirs["padj"] < 0.01] < 0.05).all()
    assert (ours["qvalue"][theirs["padj"] > 0.2] > 0.05).all()
    resolved = theirs["nMoreExtreme"] >= 10
    assert np.abs(np.log2(ours["pvalue"] / theirs["pval"]))[resolved].mean() < 0.25


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 1000), st.integers(1, 39), st.integers(0, 3))
def test_scores_equal_the_plain_running_sum_with_ties(seed, size, decimals):
    rng = np.random.default_rng(seed)
    values = ranking((rng.uniform(1, 4, 40) * rng.choice([-1, 1], 40)).round(decimals))
    members = rng.choice(values.index, size, replace=False)
    score = dt.tl.gsea(values, {"set": members}, min_size=1)["es"].item()
    assert score == pytest.approx(plain_score(values, members), abs=1e-10)


@pytest.mark.parametrize(
    ("n_genes", "n_active", "size", "hits"),
    [
        (20_000, 10, 15, 3),
        (20_000, 10, 100, 8),
        (5000, 100, 30, 15),
        (5000, 200, 300, 60),
        (500, 250, 40, 36),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_on_off_loadings_give_the_hypergeometric_tail(n_genes, n_active, size, hits, sign):
    values = ranking(sign * (np.arange(n_genes) < n_active))
    row = dt.tl.gsea(values, {"set": [*values.index[:hits], *values.index[hits - size :]]}).iloc[0]
    null = stats.hypergeom(n_genes, n_active, size)
    expected = null.sf(hits - 1) / (1 - null.pmf(0) / 2)
    assert np.log10(row["pvalue"]) == pytest.approx(np.log10(expected), abs=1)
    assert np.sign(row["nes"]) == sign
    assert set(row["leading_edge"].split(";")) == set(values.index[:hits])


def test_sizes_that_share_a_run_keep_their_own_tails():
    values, sizes = ranking(np.arange(2000) < 900), np.arange(100, 150, 3)
    hits = (0.75 * sizes).astype(int)
    sets = {n: [*values.index[:k], *values.index[k - n :]] for n, k in zip(sizes, hits, strict=True)}
    pvalues = dt.tl.gsea(values, sets).sort_values("size")["pvalue"]
    np.testing.assert_allclose(
        np.log10(pvalues), np.log10(stats.hypergeom.sf(hits - 1, 2000, 900, sizes)), atol=1
    )


def test_pvalues_of_a_sparse_topic_equal_an_enumeration():
    values = ranking([3, 2, 1.5, 1.2, 1, 0.8, -1, -2.5, *[0] * 992])
    subsets = [subset for count in range(9) for subset in combinations(values.index[:8], count)]
    sets = {n: [*subset, *values.index[len(subset) - 20 :]] for n, subset in enumerate(subsets)}
    result = dt.tl.gsea(values, sets).set_index("gene_set").sort_index()
    counts = np.array([len(subset) for subset in subsets])
    chance = stats.hypergeom.pmf(counts, 1000, 8, 20) / special.comb(8, counts)
    scores = result["es"].to_numpy()
    tail = (scores[None] >= scores[:, None] - 1e-12) @ chance
    expected = tail / (chance[scores > 0].sum() + chance[scores == 0].sum() / 2)
    error = np.log10(result["pvalue"] / expected)[scores > 0]
    assert expected.min() < 1e-9
    assert np.abs(error).max() < 0.7


@pytest.mark.parametrize(("active", "jitter"), [(0.01, 0), (0.05, 0), (0.05, 1e-3), (1, 0)])
def test_is_calibrated_on_random_sets(active, jitter):
    rng = np.random.default_rng(0)
    values = ranking(rng.normal(size=3000) * (rng.random(3000) < active) + jitter * rng.normal(size=3000))
    result = dt.tl.gsea(values, random_sets(values.index, 2000, rng))
    assert 0.03 < (result["pvalue"] < 0.05).mean() < 0.07
    assert result["qvalue"].min() > 0.05


@pytest.mark.parametrize("jitter", [0, 1e-4])
def test_finds_planted_sets_and_nothing_among_the_zeros(jitter):
    rng = np.random.default_rng(0)
    effects = [*rng.uniform(0.5, 3, 60), *rng.uniform(-3, -0.5, 60), *[0] * 2880]
    values = ranking(effects + np.linspace(jitter, -jitter, 3000))
    genes = values.index
    sets = random_sets(genes, 200, rng) | {
        "up": [*genes[:12], genes[60], *genes[500:3000:100]],
        "down": [*genes[60:72], *genes[501:3000:100]],
        "first zeros": genes[120:220],
        "last zeros": genes[-100:],
        "one strong gene": [values.idxmax(), *genes[502:3000:100]],
    }
    loadings = pd.DataFrame({"live": values, "dead": 0.0})
    result = dt.tl.gsea(loadings, sets)
    found = result[result["qvalue"] < 0.01]
    assert dict(zip(found["gene_set"], np.sign(found["nes"]), strict=True)) == {"up": 1, "down": -1}
    assert (result.query("topic == 'dead'")["pvalue"] == 1).all()
    pd.testing.assert_frame_equal(dt.tl.gsea(loadings.sample(frac=1, random_state=0), sets), result)


def test_the_smallest_pvalue_is_the_floor():
    values = ranking(np.arange(3000) < 60)
    assert dt.tl.gsea(values, {"all": values.index[:60]})["pvalue"].item() == 1e-50


def test_every_form_of_gene_sets_agrees(tmp_path):
    values = ranking(np.linspace(2, -2, 50))
    sets = {"a": ["g0", "g1", "g7"], "b": ["g49", "g40", "g20"]}
    expected = dt.tl.gsea(values, sets, min_size=3)
    path = tmp_path / "sets.txt"
    path.write_text(
        '\ufeffMy sets\r\n\t\t\r\na\t\tg0\t"g1"\tg7 \tg7\t\r\nb\turl\tg49\tg40\tg20\tabsent', "utf-8"
    )
    table = pd.Series(sets, name="target").explode().rename_axis("source").reset_index()
    for form in (path, str(path), table, table.set_axis(["geneset", "genesymbol"], axis=1)):
        pd.testing.assert_frame_equal(dt.tl.gsea(values, form, min_size=3), expected)
    signed = dt.tl.gsea(values, table.assign(source="a", weight=[1, 1, 1, -1, -1, -1]), min_size=3)
    assert list(signed["gene_set"]) == list(expected["gene_set"].replace("b", "a (negative)"))


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ("KEGG_2021_Human", "never downloaded"),
        ({"a": ["ENSG01"]}, "same kind of name"),
        ({"a": ["g1"]}, "min_size"),
        (pd.DataFrame({"gene": ["g1"]}), "'source'"),
        (["g1", "g2"], "dict of gene lists"),
        (b"a,,g1,g2\n", "separated by tabs"),
        (b"a\t\tg1\na\t\tg2\n", "two different sets"),
        ("a\t\tg1\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_gene_sets_are_explained(sets, message, tmp_path):
    if isinstance(sets, bytes):
        (tmp_path / "sets.gmt").write_bytes(sets)
        sets = tmp_path / "sets.gmt"
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        dt.tl.gsea(ranking(range(50)), sets)

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, read_h5ad
from scipy import sparse, stats

import deltatopic_scvi as dt
from deltatopic_scvi import _keys

NAMES = ["a", "b", "b again", "rare", "idle"]


@pytest.fixture
def adata():
    """Cells of `a` are deep and from one donor, `b again` copies `b`, and `idle` is never large."""
    rng = np.random.default_rng(0)
    kind = np.repeat([0, 1, 2, 3], [200, 130, 60, 10])
    theta = 0.8 * np.eye(5)[kind] + 0.2 * rng.dirichlet(np.ones(5), len(kind))
    rates = np.where(kind == 0, 6, 2)[:, None] * np.ones(100)
    layers = {"spliced": rng.poisson(rates), "unspliced": rng.poisson(rates * (1 + (kind == 1))[:, None])}
    adata = AnnData(
        layers["spliced"].copy(), layers={name: sparse.csr_matrix(x) for name, x in layers.items()}
    )
    adata.obs["donor"] = np.where(kind == 0, "x", rng.choice(["y", "z"], len(kind)))
    adata.obsm[_keys.PROPORTIONS] = theta
    adata.uns[_keys.TOPICS] = {"names": NAMES, "components": ["rho", "delta"]}
    for component in ("rho", "delta"):
        loadings = rng.normal(size=(100, 5))
        loadings[:, 2] = loadings[:, 1] + rng.normal(0, 0.1, 100)
        adata.varm[_keys.loadings_key(component)] = pd.DataFrame(loadings, adata.var_names, NAMES)
    return adata


def test_flags_unused_and_duplicate_topics_but_not_rare_ones(adata):
    summary = dt.tl.topic_summary(adata)
    assert summary["status"].tolist() == ["used", "used", "duplicate", "used", "unused"]
    assert summary["n_cells"].tolist() == [200, 130, 60, 10, 0]
    assert summary.loc["a", "share"] == 0.5
    assert summary.loc[["b", "b again"], "nearest"].tolist() == ["b again", "b"]
    assert "idle" not in set(summary["nearest"])


def test_topics_that_differ_in_delta_alone_are_not_duplicates(adata):
    adata.varm["loadings_delta"]["b again"] *= -1
    assert "duplicate" not in set(dt.tl.topic_summary(adata)["status"])


def test_associations_equal_scipys(adata):
    theta = adata.obsm[_keys.PROPORTIONS]
    spliced, unspliced = (adata.layers[name].toarray().sum(1) for name in ("spliced", "unspliced"))
    adata.obs["depth"] = np.where(np.arange(400) % 7, theta[:, 3] ** 2, np.nan)
    summary = dt.tl.topic_summary(adata, ["donor", "depth"])
    expected = {
        "depth": np.log(spliced + unspliced),
        "unspliced_fraction": unspliced / (spliced + unspliced),
        "obs_depth": adata.obs["depth"].to_numpy(),
    }
    for name, values in expected.items():
        known = ~np.isnan(values)
        assert np.allclose(summary[name], [stats.pearsonr(t[known], values[known])[0] for t in theta.T])
    f = stats.f_oneway(*(theta[adata.obs["donor"] == donor] for donor in "xyz")).statistic
    assert np.allclose(summary["donor"] ** 2, np.clip(2 * (f - 1) / (2 * f + 397), 0, None))


def test_many_small_groups_explain_nothing_by_chance(adata):
    adata.obs["well"] = np.random.default_rng(1).integers(200, size=400).astype(str)
    adata.obs["constant"] = 1
    summary = dt.tl.topic_summary(adata, ["well", "constant"])
    assert summary["well"].max() < 0.4  # the plain correlation ratio is about 0.65
    assert summary["constant"].isna().all()


def test_normalised_counts_give_no_depth(adata):
    adata.layers["raw"] = adata.layers.pop("spliced")
    adata.X = np.log1p(adata.X / adata.X.sum(1, keepdims=True))
    with pytest.warns(UserWarning, match="`depth` is left out"):
        assert "depth" not in dt.tl.topic_summary(adata)
    assert dt.tl.topic_summary(adata, layers="raw").loc["a", "depth"] > 0.9
    with pytest.raises(ValueError, match="'typo' is missing"):
        dt.tl.topic_summary(adata, layers="typo")
    with pytest.raises(KeyError, match="no column 'Donor'"):
        dt.tl.topic_summary(adata, "Donor", layers="raw")


def test_a_file_gives_the_same_table(adata, tmp_path):
    adata.write_h5ad(tmp_path / "a.h5ad")
    stored = dt.tl.topic_summary(read_h5ad(tmp_path / "a.h5ad", backed="r"), "donor")
    pd.testing.assert_frame_equal(stored, dt.tl.topic_summary(adata, "donor"))


def test_one_topic_without_loadings():
    summary = dt.tl.topic_summary(AnnData(np.eye(9) + 1, obsm={_keys.PROPORTIONS: np.ones((9, 1))}))
    assert summary[["share", "status"]].to_numpy().tolist() == [[1.0, "used"]]
    assert summary["nearest"].isna().all()


@pytest.fixture
def programs():
    """Four types, a program in half of every type that is never the largest, a donor's state, an empty topic."""
    rng = np.random.default_rng(0)
    kind, donor = rng.integers(4, size=800), rng.choice(list("wxyz"), 800, p=[0.05, 0.05, 0.05, 0.85])
    shared = rng.uniform(0.1, 0.25, 800) * (rng.random(800) < 0.5)
    private = 0.3 * (kind == 0) * (donor == "w")
    theta = np.column_stack([np.eye(4)[kind] * (1 - shared - private)[:, None], shared, private, 0 * shared])
    obs = pd.DataFrame({"type": kind.astype(str), "donor": donor}, np.arange(800).astype(str))
    obs["subtype"] = obs["type"] + rng.choice(["a", "b"], 800)
    return AnnData(np.ones((800, 3)), obs=obs, obsm={_keys.PROPORTIONS: theta})


@pytest.mark.parametrize("groupby", [None, "type", "subtype"])
def test_kinds_and_one_donors_topic(programs, groupby):
    summary = dt.tl.topic_summary(programs, groupby=groupby, sample_key="donor")
    assert summary["status"].tolist() == ["used"] * 6 + ["unused"]
    assert summary["kind"].fillna("none").tolist() == ["own"] * 4 + ["shared", "own", "none"]
    assert summary.query("one_sample")["top_sample"].to_dict() == {"topic_5": "w"}


@pytest.mark.parametrize("groupby", [None, "type"])
def test_only_the_programs_that_a_model_names_can_be_shared(programs, groupby):
    names = _keys.topic_names(7)
    for named, kinds in ((names[4:6], ["shared", "own"]), (names[5:6], ["own", "own"])):
        programs.uns[_keys.TOPICS] = {"names": names, "programs": named}
        summary = dt.tl.topic_summary(programs, groupby=groupby)
        assert summary.query("program").index.tolist() == named
        assert summary["kind"].tolist()[:6] == ["own"] * 4 + kinds


def test_cells_without_counts_count_nowhere(adata):
    adata.obs["topic"] = pd.Categorical(np.where(np.arange(400) < 150, None, "a"))
    options = {"obs_keys": "donor", "groupby": "donor", "sample_key": "donor"}
    pd.testing.assert_frame_equal(
        dt.tl.topic_summary(adata, **options), dt.tl.topic_summary(adata[150:].copy(), **options)
    )

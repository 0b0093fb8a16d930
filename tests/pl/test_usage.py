import numpy as np
import pytest

import deltatopic_scvi as dt
from tests.tl.studies import study


@pytest.fixture
def adata():
    adata = study(3, fold=6, n_topics=3, cells=(30, 90))
    adata.obsm["X_topics"] = np.column_stack([adata.obsm["X_topics"], np.zeros(adata.n_obs)])
    return adata


def test_samples_are_points_and_pairs_are_joined(adata):
    axes = dt.pl.usage_by_sample(adata, "condition", sample_key="sample", pair_key="donor")
    assert [ax.get_title() for ax in axes] == ["topic_0", "topic_1", "topic_2"]
    means = dt.tl.topics_by_group(adata, ["donor", "condition"])["topic_0"].unstack()
    np.testing.assert_allclose([line.get_ydata() for line in axes[0].lines], means)
    assert not dt.pl.usage_by_sample(adata, "condition", sample_key="sample", topics="topic_1")[0].lines


def test_a_line_per_group_joins_the_means_over_samples(adata):
    adata.obs["day"] = 7 * adata.obs["donor"].astype(int).clip(upper=1)
    (ax,) = dt.pl.usage_over_time(adata, "day", sample_key="sample", groupby="condition", topics="topic_0")
    means = dt.tl.topics_by_group(adata, "sample")["topic_0"].to_numpy()
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[0, means[3]], [7, means[4:].mean()]])
    assert [text.get_text() for text in ax.get_legend().texts] == ["ctrl", "stim"]


def test_the_map_shows_effects_and_marks_calls(adata):
    result = dt.tl.differential_usage(
        adata, "condition", sample_key="sample", groupby=np.arange(adata.n_obs) % 2
    )
    ax = dt.pl.differential_usage(result)
    np.testing.assert_allclose(ax.images[0].get_array().ravel(), result["effect"].dropna())
    called = result.query("qvalue <= 0.05")
    assert len(called) > 0
    assert ax.collections[1].get_offsets().tolist() == [
        [int(row.topic[-1]), row.group] for row in called.itertuples()
    ]

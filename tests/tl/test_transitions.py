import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from deltatopic_scvi.datasets import simulate_kinetics
from deltatopic_scvi.tl import topic_transitions
from tests.tl.dynamics import along_time, with_intronic_shares

STEPS = {(f"topic_{stage}", f"topic_{stage + 1}") for stage in range(4)}


def lineage(seed=0, **options):
    return along_time(simulate_kinetics(500, 300, n_branches=1, seed=seed, **options))


def edges(table):
    return set(table.loc[table["qvalue"] <= 0.05, ["source", "target"]].itertuples(index=False, name=None))


@pytest.fixture(scope="module")
def adata():
    return lineage()


@pytest.fixture(scope="module")
def table(adata):
    return topic_transitions(adata)


def test_the_edges_are_the_steps_of_the_lineage(table):
    assert list(table.columns[:4]) == ["source", "target", "flow", "qvalue"]
    assert (
        len({frozenset(pair) for pair in zip(table["source"], table["target"], strict=True)})
        == len(table)
        == 10
    )
    assert edges(table) == STEPS


def test_the_flow_is_the_share_of_cells_that_pass_in_a_lifetime(table):
    # Cells are spread evenly over a time of 1, so that share is the lifetime itself.
    assert table["flow"][:4].mean() == pytest.approx(0.05 / np.log(2), rel=0.5)


def test_drivers_truly_rise_and_fall(adata, table):
    right = []
    for row in table.head(4).itertuples():
        between = adata.obsm["X_topics"][:, [int(row.source[-1]), int(row.target[-1])]].prod(1)
        truth = between @ adata.to_df("true_velocity")
        right += [*truth[row.rising.split(";")].gt(0), *truth[row.falling.split(";")].lt(0)]
    assert len(right) > 60
    assert np.mean(right) > 0.8


def test_swapped_layers_reverse_every_edge(adata):
    swapped = topic_transitions(adata, spliced_layer="unspliced", unspliced_layer="spliced")
    assert edges(swapped) == {step[::-1] for step in STEPS}


@pytest.mark.parametrize("layer", [None, "unspliced", "spliced"])
def test_cells_at_rest_have_no_edges_whatever_their_intronic_shares(layer):
    sets = (lineage(seed, half_life=1e-6) for seed in range(10))
    sets = (with_intronic_shares(data, seed, layer) if layer else data for seed, data in enumerate(sets))
    assert sum(bool(edges(topic_transitions(data))) for data in sets) <= 1


def test_programs_empty_topics_and_empty_cells_change_nothing(adata):
    data = adata.copy()
    program = np.random.default_rng(0).uniform(0, 0.1, (500, 1))
    data.obsm["X_topics"] = np.hstack([data.obsm["X_topics"] * (1 - program), program, 0 * program])
    data.uns["topics"] = {"programs": ["topic_5"]}
    data.obsm["X_topics"][0] = np.nan
    data.layers["unspliced"] = sparse.diags((np.arange(500) != 1) * 1.0) @ data.layers["unspliced"]
    result = topic_transitions(data)
    assert edges(result) == STEPS
    assert not result.loc[result["target"].isin(["topic_5", "topic_6"]), "flow"].any()


def test_storage_makes_no_difference(adata, table):
    data = adata.copy()
    data.X, data.layers["u"] = data.X.tocsc(), data.layers["unspliced"].toarray()
    pd.testing.assert_frame_equal(topic_transitions(data, spliced_layer=None, unspliced_layer="u"), table)


@pytest.mark.parametrize("cells", [slice(None), slice(3)])
def test_separate_clusters_and_a_few_cells_have_no_flow(adata, cells):
    data = adata[cells].copy()
    data.obsm["X_topics"] = np.eye(5)[data.obsm["X_topics"].argmax(1)]
    assert (topic_transitions(data)["qvalue"] == 1).all()


def test_unusable_input_is_refused(adata):
    data = adata.copy()
    data.layers["none"], data.layers["logs"] = 0 * data.X, data.X.log1p()
    for layer, message in {"nascent": "missing", "none": "both", "logs": "counts", "spliced": "two"}.items():
        with pytest.raises(ValueError, match=message):
            topic_transitions(data, unspliced_layer=layer)
    del data.obsm["X_topics"]
    with pytest.raises(KeyError, match="annotate"):
        topic_transitions(data)

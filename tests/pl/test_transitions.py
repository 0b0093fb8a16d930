import pandas as pd
import pytest

from deltatopic_scvi import pl


def table(*rows):
    return pd.DataFrame(rows, columns=["source", "target", "flow", "qvalue"])


def columns(ax):
    return {label.get_text(): label.xy[0] for label in ax.texts}


def test_topics_lie_right_of_their_sources_and_only_discoveries_are_drawn():
    flows = table(
        ("b", "c", 0.1, 0),
        ("a", "b", 0.3, 0),
        ("b", "$d$", 0.1, 0.01),
        ("a", "c", 0.1, 0),
        ("c", "e", 1, 0.2),
    )
    ax = pl.topic_transitions(flows)
    assert columns(ax) == {"a": 0, "b": 1, "c": 2, r"\$d\$": 2}
    assert len({tuple(label.xy) for label in ax.texts}) == len(ax.patches) == 4
    assert ax.patches[1].get_linewidth() > ax.patches[0].get_linewidth()
    assert "e" in columns(pl.topic_transitions(flows, fdr=0.2))


def test_a_cycle_is_cut_at_its_weakest_flow():
    ax = pl.topic_transitions(table(("a", "b", 0.1, 0), ("b", "c", 0.3, 0), ("c", "a", 0.2, 0)))
    assert columns(ax) == {"b": 0, "c": 1, "a": 2}
    assert len(ax.patches) == 3


def test_no_discovery_is_said_and_another_table_is_refused():
    assert "No transition" in pl.topic_transitions(table(("a", "b", 0.1, 0.5))).texts[0].get_text()
    with pytest.raises(KeyError, match="source"):
        pl.topic_transitions(pd.DataFrame({"topic": ["a"]}))

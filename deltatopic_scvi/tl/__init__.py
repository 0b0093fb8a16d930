"""Analyses of topics, on AnnData and DataFrames from any topic model."""

from .._gene_sets import GeneSets
from ._consensus import consensus
from ._direction import DirectionResult, direction_test
from ._gsea import gene_set_sizes, gsea
from ._match import match_topics, topic_correlations
from ._names import suggest_names
from ._select import select_n_topics
from ._selection import TopicSelection
from ._summaries import marker_scores, topics_by_group
from ._survival import SurvivalResult, survival
from ._topic_summary import topic_summary
from ._transitions import topic_transitions
from ._usage import differential_usage
from ._vector_field import vector_field

__all__ = [
    "DirectionResult",
    "GeneSets",
    "SurvivalResult",
    "TopicSelection",
    "consensus",
    "differential_usage",
    "direction_test",
    "gene_set_sizes",
    "gsea",
    "marker_scores",
    "match_topics",
    "select_n_topics",
    "suggest_names",
    "survival",
    "topic_correlations",
    "topic_summary",
    "topic_transitions",
    "topics_by_group",
    "vector_field",
]

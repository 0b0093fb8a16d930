"""Analyses of topics, on AnnData and DataFrames from any topic model."""

from ._consensus import consensus
from ._gsea import gsea
from ._match import match_topics
from ._select import TopicSelection, select_n_topics
from ._summaries import marker_scores, topics_by_group
from ._survival import SurvivalResult, survival
from ._topic_summary import topic_summary

__all__ = [
    "SurvivalResult",
    "TopicSelection",
    "consensus",
    "gsea",
    "marker_scores",
    "match_topics",
    "select_n_topics",
    "survival",
    "topic_summary",
    "topics_by_group",
]

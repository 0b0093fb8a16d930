"""Analyses of topics, on AnnData and DataFrames from any topic model."""

from ._gsea import gsea
from ._match import match_topics
from ._summaries import marker_scores, topics_by_group
from ._survival import SurvivalResult, survival
from ._topic_summary import topic_summary

__all__ = [
    "SurvivalResult",
    "gsea",
    "marker_scores",
    "match_topics",
    "survival",
    "topic_summary",
    "topics_by_group",
]

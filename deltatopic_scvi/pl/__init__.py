"""Plots of topics. Each takes `ax` and returns its axes."""

from ._dynamics import spliced_unspliced, vector_field
from ._embedding import embedding
from ._gene_calls import gene_calls
from ._gsea import gsea
from ._heatmaps import marker_scores, match_topics, top_genes, topics_by_group
from ._noise import mean_dispersion
from ._palette import topic_colors
from ._select import select_n_topics
from ._structure import structure
from ._survival import forest, kaplan_meier, volcano
from ._transitions import topic_transitions
from ._usage import differential_usage, usage_by_sample, usage_over_time

__all__ = [
    "differential_usage",
    "embedding",
    "forest",
    "gene_calls",
    "gsea",
    "kaplan_meier",
    "marker_scores",
    "match_topics",
    "mean_dispersion",
    "select_n_topics",
    "spliced_unspliced",
    "structure",
    "top_genes",
    "topic_colors",
    "topic_transitions",
    "topics_by_group",
    "usage_by_sample",
    "usage_over_time",
    "vector_field",
    "volcano",
]

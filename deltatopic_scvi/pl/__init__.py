"""Plots of topics. Each takes `ax` and returns its axes."""

from ._dynamics import spliced_unspliced, vector_field
from ._gsea import gsea
from ._heatmaps import marker_scores, match_topics, top_genes, topics_by_group
from ._noise import mean_dispersion
from ._palette import topic_colors
from ._select import select_n_topics
from ._structure import structure
from ._survival import forest, kaplan_meier, volcano

__all__ = [
    "forest",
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
    "topics_by_group",
    "vector_field",
    "volcano",
]

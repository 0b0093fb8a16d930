"""Turn what users pass as proportions, loadings or cell labels into checked tables."""

from ._cells import (
    MAX_GROUPS,
    Labels,
    Proportions,
    as_groups,
    as_proportions,
    counted_groups,
    embedding_key,
    has_counts,
    holds_topic,
    used_topics,
)
from ._counts import pooled_counts
from ._expression import EXPRESSION, gene_expression, with_expression
from ._loadings import (
    Components,
    Loadings,
    as_loadings,
    gene_symbols_of,
    negligible_loading,
    require_delta,
    stored_components,
    stored_table,
    topics_with_genes,
)
from ._study import Design, DesignError, Study, within_blocks
from ._tables import numeric_table, pick_topics

__all__ = [
    "EXPRESSION",
    "MAX_GROUPS",
    "Components",
    "Design",
    "DesignError",
    "Labels",
    "Loadings",
    "Proportions",
    "Study",
    "as_groups",
    "as_loadings",
    "as_proportions",
    "counted_groups",
    "embedding_key",
    "gene_expression",
    "gene_symbols_of",
    "has_counts",
    "holds_topic",
    "negligible_loading",
    "numeric_table",
    "pick_topics",
    "pooled_counts",
    "require_delta",
    "stored_components",
    "stored_table",
    "topics_with_genes",
    "used_topics",
    "with_expression",
    "within_blocks",
]

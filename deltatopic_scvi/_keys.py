"""The names of everything that we read from or write to an AnnData."""

from anndata import AnnData

RNA = "rna"
"""`mod`: the usual name of the main modality, and ours for that of a plain AnnData."""

SPLICED = "spliced"
UNSPLICED = "unspliced"
AMBIGUOUS = "ambiguous"
MATURE, NASCENT = "mature", "nascent"
"""`layers`: kb-python's names for spliced and unspliced counts."""

GENE_ID, GENE_SYMBOL = "gene_id", "gene_symbol"
"""`var`: what the readers know of each gene's names."""

SAMPLE = "sample"
"""`obs`: the sample that each cell was read from."""

ATTACHED = "layers_attached"
"""`obs` and `var`: whether `attach_layers` found the cell or gene."""

PROPORTIONS = "X_topics"
"""`obsm`: a cells x topics array whose rows sum to 1."""

DOMINANT_TOPIC = "topic"
"""`obs`: each cell's largest topic, as a categorical over all topic names."""

TOPIC_COLORS = f"{DOMINANT_TOPIC}_colors"
"""`uns`: where scanpy looks for that column's colours."""

TOPICS = "topics"
"""`uns`: `names`, the columns of the proportions; `programs`, those that come on top of a cell's type;
`components`, the loadings in `varm`; and what tells a later `annotate` which results are stale:
the `fit`'s digest, and the `obs` columns and `layers` that were written."""

MEANS, DISPERSIONS = "topic_means", "topic_dispersions"
"""`varm`: NoisyTopic's genes x topics DataFrames."""

VELOCITY = "velocity"
"""`layers`: cells x genes. `obsm["velocity_<basis>"]` has its arrows on `obsm["X_<basis>"]`."""

SMOOTH_LAYERS = {SPLICED: "Ms", UNSPLICED: "Mu"}
"""`layers`: expression without its noise, against which scVelo and CellRank hold a velocity."""

FIELD_POSITIONS, FIELD_ARROWS = "X_vector_field", "vector_field_arrows"
"""`obsm`: cells x 2, in the paper's projection."""


def velocity_genes_key(key: str) -> str:
    """`var`: whether a gene's velocity can be trusted."""
    return f"{key}_genes"


def loadings_key(component: str) -> str:
    """`varm`: a genes x topics DataFrame of one component, such as `rho`."""
    return f"loadings_{component}"


def topic_names(n_topics: int) -> list[str]:
    """The names of topics that the user hasn't named."""
    return [f"topic_{topic}" for topic in range(n_topics)]


def layer_names(adata: AnnData) -> list[str]:
    """The named layers; from anndata 0.13, `X` is listed among them as None."""
    return [name for name in adata.layers if name is not None]

"""The names of everything that we read from or write to an AnnData."""

from anndata import AnnData

SPLICED = "spliced"
UNSPLICED = "unspliced"

PROPORTIONS = "X_topics"
"""`obsm`: a cells x topics array whose rows sum to 1."""

DOMINANT_TOPIC = "topic"
"""`obs`: each cell's largest topic, as a categorical over all topic names."""

TOPICS = "topics"
"""`uns`: `names`, the columns of the proportions, and `components`, the loadings in `varm`."""

MEANS, DISPERSIONS = "topic_means", "topic_dispersions"
"""`varm`: NoisyTopic's genes x topics DataFrames."""

VELOCITY = "velocity"
"""`layers`: cells x genes. `obsm["velocity_<basis>"]` has its arrows on `obsm["X_<basis>"]`."""

SMOOTH_LAYERS = {SPLICED: "Ms", UNSPLICED: "Mu"}
"""`layers`: expression without its noise, against which scVelo and CellRank hold a velocity."""

FIELD_POSITIONS, FIELD_ARROWS = "X_vector_field", "vector_field_arrows"
"""`obsm`: cells x 2, in the paper's projection."""


def velocity_genes_key(key: str) -> str:
    """`var`: whether a gene has a velocity."""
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

"""The names under which velocities lie in an AnnData, which follow scVelo's."""

from .._keys import SPLICED, UNSPLICED

VELOCITY = "velocity"
"""`layers`: cells x genes. `obsm["velocity_<basis>"]` has its arrows on `obsm["X_<basis>"]`."""

SMOOTH_LAYERS = {SPLICED: "Ms", UNSPLICED: "Mu"}
"""`layers`: expression without its noise, against which scVelo and CellRank hold a velocity."""

VECTOR_FIELD = "svd"
"""The basis of the paper's projection."""


def velocity_genes_key(key: str) -> str:
    """`var`: whether a gene has a velocity."""
    return f"{key}_genes"

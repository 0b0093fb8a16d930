"""The names under which velocities lie in an AnnData, which follow scVelo's."""

from .._keys import SPLICED, UNSPLICED

VELOCITY = "velocity"
"""`layers`: cells x genes. `obsm["velocity_<basis>"]` has its arrows on `obsm["X_<basis>"]`."""

SMOOTH_LAYERS = {SPLICED: "Ms", UNSPLICED: "Mu"}
"""`layers`: expression without its noise, against which scVelo and CellRank hold a velocity."""

FIELD_POSITIONS, FIELD_ARROWS = "X_vector_field", "vector_field_arrows"
"""`obsm`: cells x 2, in the paper's projection."""


def velocity_genes_key(key: str) -> str:
    """`var`: whether a gene has a velocity."""
    return f"{key}_genes"

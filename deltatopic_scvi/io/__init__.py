"""Reading the counts that quantifiers and other tools write."""

from ._attach import LayerMatch, attach_layers
from ._read import read_counts

__all__ = ["LayerMatch", "attach_layers", "read_counts"]

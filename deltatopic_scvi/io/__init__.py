"""Reading the counts that quantifiers and other tools write, and adding results to their files."""

from ._attach import LayerMatch, attach_layers
from ._metadata import attach_metadata
from ._read import read_counts
from ._write import write_annotations

__all__ = ["LayerMatch", "attach_layers", "attach_metadata", "read_counts", "write_annotations"]

"""The torch module that every model builds from its spec."""

from ._anchors import set_anchors
from ._module import TopicModule
from ._overlap import check_overlap

__all__ = ["TopicModule", "check_overlap", "set_anchors"]

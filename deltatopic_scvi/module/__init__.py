"""The torch module that every model builds from its spec."""

from ._module import TopicModule
from ._overlap import check_overlap

__all__ = ["TopicModule", "check_overlap"]

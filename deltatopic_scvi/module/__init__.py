"""The models as torch modules."""

from ._sparse_topic import BALSAMModule, DeltaTopicModule, SparseTopicModule
from ._topic import ClusterCounts, TopicModule

__all__ = ["BALSAMModule", "ClusterCounts", "DeltaTopicModule", "SparseTopicModule", "TopicModule"]

"""The models as torch modules."""

from ._noise_fit import finish_fit
from ._noisy_clusters import ClusterModule, ConditionModule
from ._noisy_topic import NoisyTopicModule
from ._sparse_topic import BALSAMModule, DeltaTopicModule, SparseTopicModule
from ._topic import ClusterCounts, TopicModule

__all__ = [
    "BALSAMModule",
    "ClusterCounts",
    "ClusterModule",
    "ConditionModule",
    "DeltaTopicModule",
    "NoisyTopicModule",
    "SparseTopicModule",
    "TopicModule",
    "finish_fit",
]

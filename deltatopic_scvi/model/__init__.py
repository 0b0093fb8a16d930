"""The models that users train."""

from ._balsam import BALSAM
from ._base import TopicModel
from ._deltatopic import DeltaTopic
from ._noisy_topic import NoisyTopic

__all__ = ["BALSAM", "DeltaTopic", "NoisyTopic", "TopicModel"]

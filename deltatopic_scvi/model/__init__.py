"""The models that users train."""

from ._balsam import BALSAM
from ._deltatopic import DeltaTopic
from ._noisy_topic import NoisyTopic
from ._topic_model import TopicModel

__all__ = ["BALSAM", "DeltaTopic", "NoisyTopic", "TopicModel"]

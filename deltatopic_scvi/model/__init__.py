"""The models that users train."""

from ._balsam import BALSAM
from ._deltatopic import DeltaTopic
from ._topic_model import TopicModel

__all__ = ["BALSAM", "DeltaTopic", "TopicModel"]

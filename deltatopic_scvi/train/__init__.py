"""Fitting a module: the start from the data, minibatches, the training plan and the run."""

from ._clustering import k_means, nearest
from ._fit import TopicRunner, needs_validation
from ._minibatches import TopicSplitter
from ._plan import TopicTrainingPlan

__all__ = ["TopicRunner", "TopicSplitter", "TopicTrainingPlan", "k_means", "nearest", "needs_validation"]

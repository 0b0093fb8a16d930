"""Fitting a module: the start from the data, minibatches, the training plan and the run."""

from ._clustering import k_means, nearest
from ._fit import TopicRunner, needs_validation
from ._imitate import start_from_proportions
from ._minibatches import TopicSplitter
from ._plan import TopicTrainingPlan
from ._query import start_batches, with_more_batches

__all__ = [
    "TopicRunner",
    "TopicSplitter",
    "TopicTrainingPlan",
    "k_means",
    "nearest",
    "needs_validation",
    "start_batches",
    "start_from_proportions",
    "with_more_batches",
]

"""Fitting a module: the start from the data, minibatches, the training plan and the run."""

from ._clustering import k_means, nearest
from ._fit import keeping_the_model, prepare_run
from ._imitate import start_from_proportions
from ._plan import TopicTrainingPlan
from ._query import ReferenceSizes, adapt_to_query

__all__ = [
    "ReferenceSizes",
    "TopicTrainingPlan",
    "adapt_to_query",
    "k_means",
    "keeping_the_model",
    "nearest",
    "prepare_run",
    "start_from_proportions",
]

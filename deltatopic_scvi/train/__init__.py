"""Fitting a module: minibatches, the training plan and the run."""

from ._fit import keeping_the_model, prepare_run
from ._plan import TopicTrainingPlan
from ._query import ReferenceSizes, adapt_to_query

__all__ = [
    "ReferenceSizes",
    "TopicTrainingPlan",
    "adapt_to_query",
    "keeping_the_model",
    "prepare_run",
]

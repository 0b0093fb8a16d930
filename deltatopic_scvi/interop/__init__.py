"""What a model offers to scvi-tools, scanpy, scVelo and other people, through its public API alone.

A function that takes a model as `self` is one of `TopicModel`'s methods.
"""

from ._annotate import rename_annotations, write_annotations
from ._differential import differential_expression
from ._predictive import (
    for_criticism,
    get_count_distribution,
    get_normalized_expression,
    posterior_predictive_sample,
    with_counts_in_x,
)
from ._scores import get_elbo, get_marginal_ll, get_perplexity, get_reconstruction_error
from ._scvelo import write_velocity
from ._sharing import save_for_hub, write_report

__all__ = [
    "differential_expression",
    "for_criticism",
    "get_count_distribution",
    "get_elbo",
    "get_marginal_ll",
    "get_normalized_expression",
    "get_perplexity",
    "get_reconstruction_error",
    "posterior_predictive_sample",
    "rename_annotations",
    "save_for_hub",
    "with_counts_in_x",
    "write_annotations",
    "write_report",
    "write_velocity",
]

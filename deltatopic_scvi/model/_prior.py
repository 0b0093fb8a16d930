"""Seeding named topics with known genes."""

from numbers import Real
from typing import TypeAlias

import numpy as np
import pandas as pd
import torch

from .._checks import some
from .._gene_sets import GeneSets, membership, read_gene_sets
from .._genes import match_genes
from .._keys import topic_names
from ..nn import DEFAULT_INCLUSION_PRIOR, MAX_TOPICS
from ._arguments import renamed

InclusionPrior: TypeAlias = float | GeneSets
_MEMBER_PRIOR = 0.8
"""For the genes of a set. No published list is right for every tissue."""


def as_kept(prior: InclusionPrior) -> float | pd.DataFrame | dict[str, list[str]]:
    """The prior as a model keeps it: a number, a table of probabilities, or gene sets that need no file."""
    is_table = isinstance(prior, pd.DataFrame) and all(map(pd.api.types.is_numeric_dtype, prior.dtypes))
    if is_table or prior is None or isinstance(prior, Real):
        return prior
    return {str(name): genes for name, genes in read_gene_sets(prior).items()}


def seeds_from(
    prior: pd.DataFrame | dict[str, list[str]], genes: pd.DataFrame, n_topics: int | None
) -> tuple[torch.Tensor, list[str]]:
    """Genes x seeded topics inclusion probabilities in the order of the model's `genes`, and those topics' names."""
    names, limit = [str(name) for name in prior], n_topics or MAX_TOPICS
    if not 0 < len(names) <= limit:
        raise ValueError(
            f"`inclusion_prior` needs at least one and at most `n_topics` ({limit}) seeds, and it has {len(names)}: "
            f"{some(names)}. Leave out `n_topics`, or drop some."
        )
    renamed(
        topic_names(limit), [*names, *topic_names(limit)[len(names) :]]
    )  # refuses unfit or repeated names
    if isinstance(prior, dict):
        is_member = membership(prior, genes)[1].toarray().T > 0
        return torch.tensor(
            np.where(is_member, _MEMBER_PRIOR, DEFAULT_INCLUSION_PRIOR), dtype=torch.float32
        ), names
    values = prior.to_numpy(float, na_value=np.nan)
    if ((values <= 0) | (values > 1)).any():
        raise ValueError(
            "A table as `inclusion_prior` must hold probabilities above 0 and at most 1, or NaN for the default. To "
            "seed topics from memberships, pass a dict of gene lists."
        )
    places = match_genes(genes, prior.index)
    if (places < 0).all() or (prior.index.has_duplicates and (places < 0).any()):
        raise ValueError(
            f"`inclusion_prior` must name the data's genes, each once. It has {some(prior.index, 4)}, and the "
            f"data {some(genes.index, 4)}. Use the same kind of name, and drop repeated rows."
        )
    seeds = np.full((len(genes), len(names)), DEFAULT_INCLUSION_PRIOR, np.float32)
    seeds[places[places >= 0]] = np.nan_to_num(values[places >= 0], nan=DEFAULT_INCLUSION_PRIOR)
    return torch.from_numpy(seeds), names

"""Seeding named topics with known genes."""

import numpy as np
import pandas as pd
import torch

from .._checks import some
from .._genes import match_genes
from .._keys import topic_names
from ..nn import DEFAULT_INCLUSION_PRIOR, MAX_TOPICS


def seeds_from(
    prior: pd.DataFrame, genes: pd.DataFrame, n_topics: int | None
) -> tuple[torch.Tensor, list[str]]:
    """Genes x seeded topics inclusion probabilities in the order of the model's `genes`, and those topics' names."""
    names, limit = [str(name) for name in prior.columns], n_topics or MAX_TOPICS
    if len(names) > limit or len({*names, *topic_names(limit)[len(names) :]}) < limit:
        raise ValueError(
            f"`inclusion_prior` needs at most `n_topics` ({limit}) columns with distinct names, and it has "
            f"{prior.columns.tolist()}. Raise `n_topics`, or rename or drop columns."
        )
    values = prior.to_numpy(float, na_value=np.nan)
    if ((values <= 0) | (values > 1)).any():
        raise ValueError(
            "`inclusion_prior` must hold probabilities above 0 and at most 1, or NaN for the default. To seed topics "
            "from a table of memberships, give members about 0.8 and the other genes NaN."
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

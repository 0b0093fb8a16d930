"""The inclusion prior, from one number or from a table that seeds named topics."""

import numpy as np
import pandas as pd
import torch

from .._checks import require_positive
from .._keys import topic_names

DEFAULT_INCLUSION_PRIOR = 0.1


def inclusion_priors(
    prior: float | pd.DataFrame, genes: pd.Index, n_topics: int, components: tuple[str, ...]
) -> tuple[dict[str, torch.Tensor], list[str]]:
    """Each component's genes x topics prior, and the topics' names.

    A table speaks of the first component, β or ρ: that a gene marks a topic says nothing about its δ.
    """
    names, shape = topic_names(n_topics), (len(genes), n_topics)
    if not isinstance(prior, pd.DataFrame):
        require_positive("inclusion_prior", prior, at_most=1)
        return dict.fromkeys(components, torch.full(shape, float(prior))), names
    names[: prior.shape[1]] = map(str, prior.columns)
    if len(names) > n_topics or len(set(names)) < len(names):
        raise ValueError(
            f"`inclusion_prior` needs at most `n_topics` ({n_topics}) columns with distinct names, and it has "
            f"{prior.columns.tolist()}. Raise `n_topics`, or rename or drop columns."
        )
    values = prior.to_numpy(float, na_value=np.nan)
    if ((values <= 0) | (values > 1)).any():
        raise ValueError(
            "`inclusion_prior` must hold probabilities above 0 and at most 1, or NaN for the default. To seed topics "
            "from a table of memberships, give members about 0.8 and the other genes NaN."
        )
    if not prior.index.equals(genes):
        if prior.index.has_duplicates or not prior.index.isin(genes).any():
            raise ValueError(
                f"`inclusion_prior` must name the data's genes, each once. It has {prior.index[:4].tolist()}, and the "
                f"data {genes[:4].tolist()}. Use the same kind of name, and drop repeated rows."
            )
        values = pd.DataFrame(values, prior.index).reindex(genes).to_numpy()
    priors = {component: torch.full(shape, DEFAULT_INCLUSION_PRIOR) for component in components}
    priors[components[0]][:, : prior.shape[1]] = torch.tensor(
        np.nan_to_num(values, nan=DEFAULT_INCLUSION_PRIOR)
    )
    return priors, names

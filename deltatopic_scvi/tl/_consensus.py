"""A model, and how far fits to parts of the cells agree with it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from anndata import AnnData
from tqdm import tqdm

from .._checks import stopped_by_ctrl_c
from ._refit import as_seeds, check_model_class, training_arguments

_MAX_CELLS = 16_384
_MIN_FITS, _DEFAULT_FITS = 3, 12
_SHARE_OF_CELLS = 0.8
"""The same cells give nearly the same fit whatever the seed, so each fit sees only this share of them."""
_SINGLE_FIT_STEPS = 48
"""The start has found the topics, and later steps hardly change which they are."""
_STEPS_AN_EPOCH, _LEAST_BATCH = 12, 128


def consensus(
    adata: AnnData,
    model_class: type,
    *,
    seeds: int | Iterable[int] | None = None,
    train_kwargs: Mapping[str, Any] | None = None,
    progress: bool = True,
    **model_kwargs: Any,
) -> Any:
    """Fit a model, and measure which of its topics fits to a random 80% of the cells find again.

    Parameters
    ----------
    adata
        Counts registered with `model_class.setup_anndata`. They aren't changed.
    model_class
        `BALSAM`, `DeltaTopic` or `NoisyTopic`.
    seeds
        The number of those fits, by default 12, or the seeds that choose their cells.
    train_kwargs
        For each fit's `train`.
    progress
        Whether to show a progress bar.
    **model_kwargs
        For the model, such as `n_topics`.

    Returns
    -------
    A trained model like any other. Its `get_topic_stability()` says which topics other cells would give
    again, and is saved with it.

    Examples
    --------
    >>> DeltaTopic.setup_anndata(adata)
    >>> model = dt.tl.consensus(adata, DeltaTopic)
    >>> model.get_topic_stability().query("stable")
    """
    check_model_class(adata, model_class)
    listed = as_seeds(_DEFAULT_FITS if seeds is None else seeds, _MIN_FITS)
    arguments = training_arguments(train_kwargs)
    rows = np.sort(np.random.default_rng(0).permutation(adata.n_obs)[:_MAX_CELLS])
    # On real tissue, a model of the partial fits' average fits worse and repeats less than this one.
    model = model_class(adata, **model_kwargs)
    with stopped_by_ctrl_c(model):
        model.train(seed=listed[0], **arguments)
    proportions, n_seen = [], min(math.ceil(_SHARE_OF_CELLS * adata.n_obs), _MAX_CELLS)
    n_epochs = math.ceil(_SINGLE_FIT_STEPS / min(math.ceil(n_seen / _LEAST_BATCH), _STEPS_AN_EPOCH))
    for seed in tqdm(listed, "Consensus", unit=" fits", disable=not progress):
        seen, unseen = map(np.sort, np.split(np.random.default_rng(seed).permutation(adata.n_obs), [n_seen]))
        quick = {
            "max_epochs": n_epochs,
            "datasplitter_kwargs": {"external_indexing": [seen, seen[:0], unseen]},
        }
        part = model_class(adata, **model_kwargs | {"n_topics": model.n_topics})
        with stopped_by_ctrl_c(part):
            part.train(seed=seed, **quick | arguments | {"finish": False})
        proportions.append(part.get_latent_representation(indices=rows))
    model.measure_stability(proportions, rows)
    return model

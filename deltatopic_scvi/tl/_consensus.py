"""One model from many seeds."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from anndata import AnnData
from tqdm import tqdm

from .._checks import stopped_by_ctrl_c
from ..stats import STABLE, Fits
from ._refit import as_seeds, check_model_class, training_arguments

_MAX_CELLS = 16_384
_MIN_FITS, _FITS_TO_CHECK_AT, _MAX_FITS = 3, (10, 20, 40), 80
_ENOUGH_CELLS = 0.99
_MAX_TOPICS_OF_ALL_FITS = 10_240  # their products take 0.4 GB
# Averaging does more for a topic than a single fit's last epochs would.
_SINGLE_FIT_TOLERANCE = 1e-2


def consensus(
    adata: AnnData,
    model_class: type,
    *,
    seeds: int | Iterable[int] | None = None,
    train_kwargs: Mapping[str, Any] | None = None,
    progress: bool = True,
    **model_kwargs: Any,
) -> Any:
    """Fit a model once for each seed, match the topics one to one, and fit one model to their average.

    Parameters
    ----------
    adata
        Counts registered with `model_class.setup_anndata`. They aren't changed.
    model_class
        `BALSAM`, `DeltaTopic` or `NoisyTopic`.
    seeds
        The number of fits, or their seeds. Fewer are quicker, and leave fewer topics stable. By default
        10 fits are doubled, up to 80, until stable topics hold 99% of the cells.
    train_kwargs
        For each fit's `train`.
    progress
        Whether to show a progress bar.
    **model_kwargs
        For the model, such as `n_topics`.

    Returns
    -------
    A trained model like any other. Its `get_topic_stability()` says which topics other seeds would give
    again, and is saved with it.

    Examples
    --------
    >>> DeltaTopic.setup_anndata(adata)
    >>> model = dt.tl.consensus(adata, DeltaTopic, n_topics=16)
    >>> model.get_topic_stability().query("stable")
    """
    check_model_class(adata, model_class)
    listed = as_seeds(_MAX_FITS if seeds is None else seeds, _MIN_FITS)
    arguments = training_arguments(train_kwargs)
    rows = np.sort(np.random.default_rng(0).permutation(adata.n_obs)[:_MAX_CELLS])
    proportions = []
    with tqdm(desc="Consensus", total=len(listed), unit=" fits", disable=not progress) as bar:
        for seed in listed:
            model = model_class(adata, **model_kwargs)
            with stopped_by_ctrl_c(model):
                model.train(seed=seed, **{"tolerance": _SINGLE_FIT_TOLERANCE} | arguments | {"finish": False})
            model_kwargs["n_topics"] = model.n_topics  # the first fit's, if it came from the data
            proportions.append(model.get_latent_representation(indices=rows))
            bar.update()
            if seeds is None and len(proportions) in _FITS_TO_CHECK_AT and _are_enough(proportions):
                bar.total = len(proportions)
                break
    with stopped_by_ctrl_c(model):
        model.train_to_proportions(Fits(np.stack(proportions)).average(), rows, seed=seed, **arguments)
    model.measure_stability(proportions, rows)
    return model


def _are_enough(proportions: list[np.ndarray]) -> bool:
    """Whether nearly every cell already belongs to a stable topic, or twice the fits would be too large."""
    if 2 * len(proportions) * proportions[0].shape[1] > _MAX_TOPICS_OF_ALL_FITS:
        return True
    fits = Fits(np.stack(proportions))
    theta = fits.average()
    return bool((fits.agreement(theta)[1] >= STABLE)[theta.argmax(1)].mean() >= _ENOUGH_CELLS)

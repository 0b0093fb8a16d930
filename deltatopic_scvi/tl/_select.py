"""How many topics the data supports."""

import warnings
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from tqdm import tqdm

from .._checks import stopped_by_ctrl_c
from ._held_out import HeldOut
from ._refit import as_seeds, check_model_class, training_arguments
from ._selection import TopicSelection

_NEGLIGIBLE_SHARE = 0.01
_NEGLIGIBLE_GAIN = 1e-3
_CELL_ERRORS = 2
_FILLED = 0.9
"""A fit that uses this share of its topics, less one, may have been held back by their number."""


def select_n_topics(
    adata: AnnData,
    model_class: type,
    n_topics: Iterable[int] = (4, 8, 16, 32, 64),
    *,
    inclusion_prior: float | Iterable[float] | None = None,
    seeds: int | Iterable[int] = 1,
    train_kwargs: Mapping[str, Any] | None = None,
    progress: bool = True,
    **model_kwargs: Any,
) -> TopicSelection:
    """Fit a grid of topic counts, and recommend the smallest that predicts unseen molecules as well as any.

    A tenth of the cells, at most 2,000, is left out of training. A sixth of their genes at a time is hidden,
    their topics are inferred from the rest, and the hidden molecules are predicted. The `gain` is in nats per
    molecule over the average cell of the same batch. The recommendation is the smallest number whose gain is
    within 1% of the best, or closer to it than other seeds or other test cells could tell apart.

    Parameters
    ----------
    adata
        Counts registered with `model_class.setup_anndata`. They aren't changed.
    model_class
        `BALSAM`, `DeltaTopic` or `NoisyTopic`.
    n_topics
        The numbers to try.
    inclusion_prior
        Values of π to try with each, for BALSAM and DeltaTopic. By default the model's own.
    seeds
        The number of fits of each setting, or their seeds. Fits differ little between seeds. The first
        also decides what is held out.
    train_kwargs
        For each fit's `train`.
    progress
        Whether to show a progress bar.
    **model_kwargs
        For every model.

    Returns
    -------
    The recommended `n_topics`, a `table` of the settings, and every one of the `fits`.

    Examples
    --------
    >>> DeltaTopic.setup_anndata(adata)
    >>> result = dt.tl.select_n_topics(adata, DeltaTopic)
    >>> result.plot()
    >>> model = DeltaTopic(adata, n_topics=result.n_topics)
    """
    check_model_class(adata, model_class)
    seeds = as_seeds(seeds, 1)
    arguments = training_arguments(train_kwargs, "train_size", "validation_size", "datasplitter_kwargs")
    grid = {"n_topics": _sorted(n_topics)}
    if isinstance(inclusion_prior, pd.DataFrame):
        model_kwargs["inclusion_prior"] = inclusion_prior
    elif inclusion_prior is not None:
        grid["inclusion_prior"] = _sorted(inclusion_prior)
    settings = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    if not settings:
        raise ValueError("There is nothing to try: `n_topics` or `inclusion_prior` is empty.")
    # Building every model first finds a bad setting before any time is spent.
    for setting in settings:
        model = model_class(adata, **setting, **model_kwargs)
    held_out = HeldOut(model, seeds[0])
    # The test cells are no validation set, or early stopping would see them.
    split = {"external_indexing": [held_out.train_rows, held_out.train_rows[:0], held_out.test_rows]}
    fits, by_cell = [], []
    largest: dict[tuple[Any, int], tuple[int, np.ndarray]] = {}
    for setting, seed in tqdm(
        list(product(settings, seeds)), "Selecting", unit=" fits", disable=not progress
    ):
        # Once a fit has left topics empty, a larger number gives the same model again.
        if (found := largest.get(others := (setting.get("inclusion_prior"), seed))) is None:
            model = model_class(adata, **setting, **model_kwargs)
            with stopped_by_ctrl_c(model):
                model.train(seed=seed, datasplitter_kwargs=split, **arguments | {"finish": False})
            found = model.module.n_topics, held_out.gains(model)
            if found[0] < _FILLED * setting["n_topics"] - 1:
                largest[others] = found
        by_cell.append(found[1])
        fits.append(setting | {"seed": seed, "gain": found[1].mean(), "n_used": found[0]})
    return _recommend(pd.DataFrame(fits), pd.DataFrame(by_cell), list(grid))


def _sorted(values: Any) -> list[Any]:
    return sorted(set(values)) if isinstance(values, Iterable) else [values]


def _recommend(fits: pd.DataFrame, by_cell: pd.DataFrame, varied: list[str]) -> TopicSelection:
    """`by_cell` is fits x test cells, and its rows' means are the fits' gains."""
    table = fits.groupby(varied)["gain"].agg(gain="mean", se="sem").reset_index()
    best = table.loc[table["gain"].idxmax()]
    # Few test cells can favour any setting by chance, and the best of a grid is the luckiest.
    means = by_cell.groupby([fits[name] for name in varied]).mean().reset_index(drop=True)
    chance = _CELL_ERRORS * (means - means.loc[best.name]).sem(axis=1)
    slack = chance.clip(lower=np.nanmax([_NEGLIGIBLE_SHARE * best["gain"], _NEGLIGIBLE_GAIN, best["se"]]))
    n_topics = int(table.loc[table["gain"] >= best["gain"] - slack, "n_topics"].min())
    table["recommended"] = table.index == table.loc[table["n_topics"] == n_topics, "gain"].idxmax()
    if n_topics == table["n_topics"].max() > table["n_topics"].min():
        warnings.warn(
            f"The gain still rises at {n_topics} topics, the most that were tried. More may fit better.",
            stacklevel=3,
        )
    prior = table.loc[table["recommended"], "inclusion_prior"].item() if "inclusion_prior" in table else None
    return TopicSelection(n_topics, prior, table, fits)

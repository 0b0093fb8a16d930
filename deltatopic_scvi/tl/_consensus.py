"""One model from many seeds."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from tqdm import tqdm

from ._alignment import Fits
from ._refit import as_seeds, check_model_class, training_arguments

_MAX_CELLS = 16_384
_MIN_SEEDS = 3
# The last epochs tune the model to the counts, gently enough that its topics stay the consensus.
_SETTLING_RATE, _SETTLING_SHARE = 0.002, 0.3


def consensus(
    adata: AnnData,
    model_class: type,
    *,
    seeds: int | Iterable[int] = 20,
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
        The number of fits, or their seeds. Fewer are quicker, and leave fewer topics stable.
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
    seeds, arguments = as_seeds(seeds, _MIN_SEEDS), training_arguments(train_kwargs)
    rows = np.sort(np.random.default_rng(0).permutation(adata.n_obs)[:_MAX_CELLS])
    models = []
    for seed in tqdm(seeds, "Consensus", unit=" fits", disable=not progress):
        models.append(model_class(adata, **model_kwargs))
        models[-1].train(seed=seed, **arguments)
    fits = Fits(np.stack([model.get_latent_representation(indices=rows) for model in models]))
    central = fits.central_fit()
    model = models[central]
    # Clusters have no encoder through which to impose proportions, so the central fit stands for them all.
    if model.module.amortised:
        _fit_to(model, rows, fits.average(central), arguments | {"seed": seeds[central]})
    single, stability = fits.agreement(model.get_latent_representation(indices=rows))
    model.stability_ = pd.DataFrame(
        {"stability": stability, "seed_correlation": single}, model.topics, dtype=float
    )
    return model


def _fit_to(model: Any, rows: np.ndarray, theta: np.ndarray, arguments: dict[str, Any]) -> None:
    """Make the encoder give `theta`, fit the loadings to that, and let both settle."""
    import torch  # with scvi it takes seconds to import, which the other tools need not pay

    from ..data import move
    from ..train._imitate import imitate

    n_epochs, encoder = len(model.history["elbo_train"]), model.module.encoder
    imitate(
        model.module, move(model._cells(None).read(rows), model.device), torch.tensor(theta).to(model.device)
    )
    encoder.requires_grad_(False)
    model.train(**arguments | {"max_epochs": -(-n_epochs // 2)})
    encoder.requires_grad_(True)
    plan = (arguments.get("plan_kwargs") or {}) | {"lr": _SETTLING_RATE}
    model.train(**arguments | {"max_epochs": int(np.ceil(_SETTLING_SHARE * n_epochs)), "plan_kwargs": plan})

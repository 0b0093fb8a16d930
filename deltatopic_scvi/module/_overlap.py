"""Whether another study's features are enough to tell a trained module's topics apart."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from .._checks import some
from .._pooling import pool
from ..data import Cells, Rows
from ._module import TopicModule

_LEAST_INFORMATION, _AMPLE_INFORMATION = 0.1, 0.25
"""The share of a topic's information below which the data is refused, and below which the topic is named."""

_SHARE_TO_SPARE = 0.1
"""Of many topics, so few may be lost and only named: studies filter out mitochondrial genes, and their topic."""

_CELLS_TO_SCREEN = 1024
_SURE_MOLECULES = 30
"""A feature that every topic expects this often, in at least as many cells, isn't all zero by chance."""
_PADDED_SHARE, _PADDED_LEAST = 0.02, 3
"""If this many sure features are all zero, the data was padded, and no all-zero feature can be believed."""


@torch.no_grad()
def check_overlap(
    module: TopicModule, cells: Cells, modality: str, features: pd.Index, topics: Sequence[str]
) -> None:
    """Mark a modality's zero padding as missing, and raise if what is left says too little about a topic.

    `features` and `topics` are the model's names.
    """
    layers = [layer for layer in module.decoders[modality].layers if cells.layers[layer].matrix is not None]
    if not layers or not len(cells):
        return
    weights, pure = module.weights()[0], module.typical_mixtures()

    def frequencies(theta: torch.Tensor) -> dict[str, NDArray]:
        return {layer: module.frequencies(layer, None, theta, weights).cpu().numpy() for layer in layers}

    measured = cells.layers[layers[0]].measured.numpy() > 0
    measured &= ~_padding(cells, frequencies(pure), measured)
    if measured.all():
        return
    for layer in layers:
        cells.layers[layer].measured = torch.from_numpy(measured.astype(np.float32))
    # Pure cells would let one extreme gene speak for a topic, so each is compared at half strength.
    average = pure[~module.prior.is_program].mean(0, keepdim=True)
    information, baselines = np.zeros((module.n_topics, len(features))), frequencies(average)
    for layer, halves in frequencies((pure + average) / 2).items():
        information += (halves**0.5 - baselines[layer] ** 0.5) ** 2 if module.n_topics > 1 else halves
    kept = pd.Series(
        (information[:, measured].sum(1) + 1e-30) / (information.sum(1) + 1e-30),
        [topics[column] for column in module.columns.tolist()],
    ).sort_values()
    if kept.iloc[int(_SHARE_TO_SPARE * (len(kept) - 1))] < _LEAST_INFORMATION:
        raise ValueError(
            f"Only {measured.sum()} of the model's {len(features)} genes are in the data, and they carry "
            f"{kept.iloc[0]:.0%} of the information on {kept.index[0]!r}, where {_LEAST_INFORMATION:.0%} is needed. "
            f"Missing genes include {some(features[~measured])}. Give the counts before any filtering of genes, "
            "or train on the genes that both have."
        )
    weak = kept.index[kept < _AMPLE_INFORMATION]
    warnings.warn(
        f"{(~measured).sum()} of the model's {len(features)} genes are missing from the data, repeated in it or "
        f"only zero padding, such as {some(features[~measured], 4)}. They are left out, and the rest carry "
        f"{kept.iloc[0]:.0%} or more of each topic's information."
        + (f" Don't rely on the proportions of {some(weak, 10)}." if len(weak) else ""),
        stacklevel=3,
    )


def _padding(cells: Cells, pure: dict[str, NDArray], measured: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The features that the data lists but didn't measure, given each layer's topics x features frequencies."""

    def sums(rows: Rows) -> dict[str, NDArray]:
        totals = dict.fromkeys(pure, np.zeros(len(measured)))
        for chunk in cells.chunks(rows):
            for layer in pure:
                totals[layer] = (
                    totals[layer] + pool(chunk.counts[layer].to_scipy(), np.ones((len(chunk), 1)))[:, 0]
                )
        return totals

    if len(cells) < _SURE_MOLECULES:
        return np.zeros_like(measured)
    screened = sums(cells.sample(cells.rows(), _CELLS_TO_SCREEN, np.random.default_rng(0)))
    least = np.sum([pure[layer].min(0) * counts.sum() for layer, counts in screened.items()], 0)
    sure = measured & (least >= _SURE_MOLECULES)
    zero = np.sum(list(screened.values()), 0) == 0
    if (sure & zero).any() and len(cells) > _CELLS_TO_SCREEN:
        zero = np.sum(list(sums(cells.rows()).values()), 0) == 0
    return zero if (sure & zero).sum() >= max(_PADDED_SHARE * sure.sum(), _PADDED_LEAST) else zero & sure

"""From a cell's counts to the posterior of its topic logits."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import nn
from torch.nn.functional import embedding, one_hot

from ..data import Minibatch
from ..kernels import SparseCounts, log_normalise, project, project_by_fold, to_device
from ._spec import Spec
from ._typed_dict import TypedModuleDict

_MAX_LOG_SD = 2.0
_WIDTH_STEP = 64
_ANCHORS = 2048
_RIDGE = 0.01
"""As a share of the features' mean variance, in the regression of missing layers on the others."""


class Branch(nn.Module):
    """A linear map of one layer's log-normalised counts, onto their principal components.

    It is not trained: a free map would learn each cell by heart, and costs a third of a step.

    The depth and the centre are stored, so a cell's result never depends on the cells beside it.
    """

    depth: torch.Tensor
    centre: torch.Tensor
    gain: torch.Tensor
    table: torch.Tensor

    def __init__(self, n_genes: int, width: int) -> None:
        super().__init__()
        self.register_buffer("depth", torch.tensor(1000.0))
        self.register_buffer("centre", torch.zeros(n_genes))
        self.register_buffer("gain", torch.full((width,), 1 / n_genes))
        self.register_buffer("table", torch.zeros(n_genes, width))

    def forward(self, counts: SparseCounts, measured: torch.Tensor) -> torch.Tensor:
        """Cells x width. Missing genes and empty cells count as average, not as silent."""
        products = project(counts, log_normalise(counts, self.depth), self.centre * measured, self.table)
        return products * self.gain * (counts.totals > 0)[:, None]

    def without_folds(
        self, counts: SparseCounts, measured: torch.Tensor, folds: torch.Tensor, n_folds: int
    ) -> torch.Tensor:
        """Cells x folds x width: the same without each fold of the genes, scaled up to all of them."""
        centres = one_hot(folds, n_folds).T * (self.centre * measured) @ self.table
        parts = (
            project_by_fold(counts, log_normalise(counts, self.depth), self.table, folds, n_folds) - centres
        )
        gain = self.gain * n_folds / max(n_folds - 1, 1)
        return (parts.sum(1, True) - parts) * gain * (counts.totals > 0)[:, None, None]


class Encoder(nn.Module):
    """One branch per layer, fused into one Gaussian by a linear map plus a small network.

    A layer that a cell lacks gets the features that its other layers predict, so that the network meets
    nothing unfamiliar, and training pays nothing for it.
    """

    topic_axes: ClassVar = dict.fromkeys(("linear.weight", "linear.bias", "output.weight", "anchors"), (0,))

    covariance: torch.Tensor
    """Of the branches' features, among cells that have every layer."""
    anchors: torch.Tensor
    """With several modalities, topics x cells: the mixtures of some training cells, and zeros in the spare columns."""

    def __init__(self, spec: Spec, n_topics: int, width: int | None = None) -> None:
        super().__init__()
        self.width = width or _WIDTH_STEP * -(-n_topics // _WIDTH_STEP)
        self.branches = TypedModuleDict[Branch](
            {layer: Branch(n_features, self.width) for layer, n_features in spec.n_features.items()}
        )
        n_features = self.width * len(self.branches)
        self.register_buffer("covariance", torch.zeros(n_features, n_features))
        if len(spec.modalities) > 1:
            self.register_buffer("anchors", torch.zeros(n_topics, _ANCHORS))
        self.batch_shifts = nn.Parameter(torch.zeros(spec.n_batches, n_features))
        self.covariate_shifts = nn.Parameter(
            torch.zeros(spec.n_covariates, n_features), spec.n_covariates > 0
        )
        self.linear = _zero_linear(n_features, 2 * n_topics)
        self.hidden = _zero_linear(n_features, spec.n_hidden)
        self.output = _zero_linear(spec.n_hidden, 2 * n_topics, bias=False)

    def features(self, cells: Minibatch, given: Mapping[str, torch.Tensor] | None = None) -> torch.Tensor:
        """The branches side by side, before batch and covariates are removed. Some layers' parts may be `given`."""
        if cells.features is not None and not given:
            return cells.features
        parts = [
            given[layer] if given and layer in given else branch(cells.counts[layer], cells.measured[layer])
            for layer, branch in self.branches.items()
        ]
        features, has = torch.cat(parts, 1), cells.has_layers(self.branches)
        partial = has.any(1) & ~has.all(1)
        for pattern in np.unique(has[partial], axis=0) if partial.any() else ():
            seen, rows = (
                to_device(torch.from_numpy(mask), features.device).to(features.dtype)
                for mask in (pattern.repeat(self.width), (has == pattern).all(1))
            )
            ridge = (_RIDGE * self.covariance.diagonal().mean() + 1e-12).expand(len(seen)).diag()
            known = seen[:, None] * self.covariance
            slopes = torch.linalg.solve_ex(known * seen + ridge, known * (1 - seen))[0]
            features = features + (features * rows[:, None]) @ slopes
        return features

    @torch.no_grad()
    def relate_layers(self, cells: Minibatch) -> None:
        """Learn from the cells that have every layer how one predicts another."""
        if len(self.branches) > 1 and (complete := cells.has_layers(self.branches).all(1)).any():
            features = self.features(cells if complete.all() else cells.take(np.flatnonzero(complete)))
            self.covariance.copy_(features.T @ features / len(features))

    def corrected(self, features: torch.Tensor, cells: Minibatch) -> torch.Tensor:
        """The features without what the cells' batches and covariates add."""
        shifts = self.batch_shifts
        features = features - (shifts if len(shifts) == 1 else embedding(cells.batch, shifts))
        return (
            features - cells.covariates.to(features) @ self.covariate_shifts
            if cells.covariates.shape[1]
            else features
        )

    def head(self, corrected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and the standard deviation of the logits."""
        out = self.linear(corrected) + self.output(self.hidden(corrected).relu())
        mean, log_sd = out.to(self.batch_shifts.dtype).chunk(2, dim=1)
        return mean, log_sd.clamp_max(_MAX_LOG_SD).exp()

    def forward(self, cells: Minibatch) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and the standard deviation of each cell's logits."""
        return self.head(self.corrected(self.features(cells), cells))


def _zero_linear(n_in: int, n_out: int, *, bias: bool = True) -> nn.Linear:
    """The start sets the weights from the fit's own seed, so torch's global generator is left alone."""
    linear = nn.utils.skip_init(nn.Linear, n_in, n_out, bias=bias)
    for parameter in linear.parameters():
        nn.init.zeros_(parameter)
    return linear

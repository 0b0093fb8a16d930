"""From a cell's counts to the posterior of its topic logits."""

from collections.abc import Iterable

import torch
from torch import nn

from ..data import Tensors
from ..kernels import SparseCounts, log_normalise, project
from ._named import Named

_MAX_LOG_SD = 2.0


class Branch(nn.Module):
    """A linear map of one layer's log-normalised counts, which starts as their principal components.

    The depth and the centre are stored, so a cell's result never depends on the cells beside it.
    """

    depth: torch.Tensor
    centre: torch.Tensor
    gain: torch.Tensor

    def __init__(self, n_genes: int, width: int) -> None:
        super().__init__()
        self.register_buffer("depth", torch.tensor(1000.0))
        self.register_buffer("centre", torch.zeros(n_genes))
        self.register_buffer("gain", torch.full((width,), 1 / n_genes))
        self.table = nn.Parameter(torch.randn(n_genes, width))

    def forward(self, counts: SparseCounts, measured: torch.Tensor) -> torch.Tensor:
        """Cells x width. Missing genes and empty cells count as average, not as silent."""
        features = log_normalise(counts, self.depth)
        return (
            project(counts, features, self.centre * measured, self.table)
            * self.gain
            * (counts.totals > 0)[:, None]
        )


class Encoder(nn.Module):
    """One branch a layer, fused into one Gaussian by a linear map plus a small network."""

    def __init__(
        self, layers: Iterable[str], n_genes: int, n_topics: int, n_batches: int, n_hidden: int
    ) -> None:
        super().__init__()
        self.width = 64 * -(-n_topics // 64)
        self.branches = Named[Branch]({layer: Branch(n_genes, self.width) for layer in layers})
        n_features = self.width * len(self.branches)
        self.batch_shifts = nn.Parameter(torch.zeros(n_batches, n_features))
        self.linear = nn.Linear(n_features, 2 * n_topics)
        self.hidden = nn.Linear(n_features, n_hidden)
        self.output = nn.Linear(n_hidden, 2 * n_topics, bias=False)

    def features(self, tensors: Tensors) -> torch.Tensor:
        """The branches side by side, before the batch is removed."""
        return torch.cat(
            [
                branch(tensors["counts"][layer], tensors["measured"])
                for layer, branch in self.branches.items()
            ],
            1,
        )

    def head(self, features: torch.Tensor, batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and the standard deviation of the logits."""
        features = features - self.batch_shifts.index_select(0, batch)
        out = self.linear(features) + self.output(self.hidden(features).relu())
        mean, log_sd = out.to(self.batch_shifts.dtype).chunk(2, dim=1)
        return mean, log_sd.clamp_max(_MAX_LOG_SD).exp()

    def forward(self, tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and the standard deviation of each cell's logits."""
        return self.head(self.features(tensors), tensors["batch"])

"""Passes over the training cells, at fixed topics: each gene's slopes, curvatures and variance."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..data import Cells, Minibatch, Rows
from ..module import TopicModule
from ..nn import NoisyDecoder

_VALUES_A_CPU_CHUNK = 2**19


class Evidence(NamedTuple):
    """Genes x topics sums over cells. With one dispersion a gene, the noise has one column."""

    mean_slope: torch.Tensor
    mean_curvature: torch.Tensor
    slope: torch.Tensor
    """Of the log-likelihood, in the log dispersions."""
    curvature: torch.Tensor
    scatter: torch.Tensor
    """The cells' squared slopes, which exceed the information where tails are heavier than a Gamma's."""
    information: torch.Tensor
    """Fisher's, of the log dispersions; genes x topics x topics where cells are mixtures."""


class TopicPasses:
    """Infers the cells' topics once, for any number of passes."""

    def __init__(self, module: TopicModule, decoder: NoisyDecoder, cells: Cells, rows: Rows) -> None:
        self._module, self._decoder, self._cells, self._rows = module, decoder, cells, rows
        self._theta: dict[bool, torch.Tensor] = {}

    def _chunks(self, *, refine: bool) -> Iterator[tuple[Minibatch, torch.Tensor, torch.Tensor]]:
        module, refine, done = self._module, refine and self._module.amortised, 0
        if refine not in self._theta:
            weights, chunks = module.weights()[0], self._cells.chunks(self._rows, module.device)
            self._theta[refine] = torch.cat([module.mixtures(c, weights, refine=refine) for c in chunks])
        # On a CPU, a chunk's many dense temporaries should stay in the cache.
        size = max(_VALUES_A_CPU_CHUNK // self._decoder.n_features, 4 * module.n_topics)
        for chunk in self._cells.chunks(self._rows, module.device, size if module.columns.is_cpu else None):
            start, done = done, done + len(chunk)
            yield self._decoder.cases(chunk, self._theta[refine][start:done])

    def evidence(self) -> Evidence:
        """What the cells say about each gene, at the module's present values."""
        module, decoder, weights = self._module, self._decoder, self._module.weights()[0]
        sums: list[torch.Tensor] = []
        for chunk, theta, shares in self._chunks(refine=True):
            means, dispersions = decoder.count_parameters(decoder.layer, chunk, theta, weights)
            terms = derivatives(chunk.counts[decoder.layer].to_dense(), means, dispersions)
            # Programs add departures from the mean of the topics' log dispersions, and this takes that mean out.
            design = theta + (1 - theta.sum(1, keepdim=True)) / theta.shape[1]
            design = design if decoder.dispersion == "gene-topic" else torch.ones_like(theta[:, :1])
            squares = design.square()
            pairs = design[:, :, None] * design[:, None] if module.amortised else squares
            designs = (theta, theta, design, design, squares, pairs)
            sums = sums or [
                theta.new_zeros(self._decoder.n_features, *columns.shape[1:]) for columns in designs
            ]
            for total, term, columns in zip(sums, terms, designs, strict=True):
                total.flatten(1).addmm_(term.T, columns.flatten(1) * shares[:, None])
        return Evidence(*(total.cpu() for total in sums))

    def variance_components(self) -> torch.Tensor:
        """Genes x 3: the variance of counts over depth from topics, noise and sampling, batches aside."""
        decoder = self._decoder
        weights = decoder.weights()[0][decoder.layer]
        # Moments about a nearby value keep their digits.
        centre = decoder.topic_means().quantile(0.5, 1)
        sums, n_cells = torch.zeros(4, self._decoder.n_features, dtype=torch.float64), 0.0
        # Posterior modes lie closer together than the true proportions; the encoder's means don't.
        for chunk, theta, shares in self._chunks(refine=False):
            totals = chunk.counts[decoder.layer].totals
            shares, scales = shares * (totals > 0), decoder.scales(theta)
            means = weights.frequencies(theta, torch.zeros_like(chunk.batch)) * scales[:, None]
            departures, noise = means - centre, means.square() * weights.dispersions(theta)
            moments = [shares @ term for term in (departures, departures.square(), noise)]
            sums += torch.stack([*moments, shares / totals.clamp_min(1e-6) @ means]).cpu()
            n_cells += float(shares.sum())
        shift, square, noise, sampling = sums / n_cells
        return torch.stack([(square - shift.square()).clamp_min(0), noise, sampling], 1).float()


def derivatives(counts: torch.Tensor, means: torch.Tensor, dispersions: torch.Tensor) -> Evidence:
    """Each count's part of the evidence, cells x genes."""
    excess = means * dispersions
    damping, log_inflation = 1 / (1 + excess), excess.log1p()
    mean_slope, damped_means = (counts - means) * damping, means * damping
    at_zero = log_inflation / dispersions - damped_means
    # These sum 1 / (1 + jφ) and its square over j below the count, so counts of 0 and 1 need no polygamma.
    first, second = counts.clone(), counts.clone()
    places = ((counts != 0) & (counts != 1)).nonzero(as_tuple=True)
    on_host = counts.device.type == "mps"  # which has no float64
    shape, large = (
        (part[places].cpu() if on_host else part[places]).double() for part in (dispersions, counts)
    )
    shape = 1 / shape
    first[places] = (shape * ((shape + large).digamma() - shape.digamma())).to(counts)
    second[places] = (shape.square() * (shape.polygamma(1) - (shape + large).polygamma(1))).to(counts)
    slope = at_zero + counts * damping - first
    curvature = at_zero - first + second + mean_slope * excess * damping
    # The information has no closed form. This meets its limits at low and high means and dispersions.
    ceiling = (3 + 2 * dispersions) / (6 + 2 * dispersions)
    rising = ceiling * (-log_inflation * (2 * ceiling * (1 + dispersions)).rsqrt()).expm1().square()
    information = rising.minimum(at_zero * dispersions / (1 + dispersions)).clamp_min(0)
    mean_curvature = damped_means * damping * (1 + counts * dispersions)
    return Evidence(mean_slope, mean_curvature, slope, curvature, slope.square(), information)

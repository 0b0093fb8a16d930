"""The directions in which cells differ, from several modalities that each have a noise edge of their own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from ..data import Minibatch
from ..nn import PANEL, Modality, PanelDecoder
from ._algebra import least_squares, principal, spread_rows
from ._panel import PanelSpectrum
from ._spectrum import Axes, Basis, Spectrum
from ._standardised import Standardised

_NEW_AXIS = 4.0
"""The variance, in units of the noise, of an axis that may add a topic to those of the richest modality. What two
modalities show of the same axis leaves a difference of variance 1, and more where they are not in proportion."""
_CELLS_PER_FEATURE = (2.0, 5.0)
"""Between these, damping goes from full to none."""
_MOST_DONORS, _LEAST_DONORS = 4096, 10


class JointSpectrum(Spectrum):
    """Each modality's real axes, in units of its own noise, and then the principal axes of them all.

    So a modality's say follows what it tells apart, not how many features or counts it has. What it inherits is of
    the main modality, in which seeds and weak programs are sought.
    """

    def __init__(
        self,
        cells: Minibatch,
        modalities: Mapping[str, Modality],
        nuisance: torch.Tensor,
        limit: int,
        generator: torch.Generator,
    ) -> None:
        parts = list(modalities.values())
        has = torch.from_numpy(np.stack([cells.has_layers(part.design).any(1) for part in parts], 1))
        has = has.to(nuisance.device)
        super().__init__(
            _only(cells, parts[0]),
            nuisance * has[:, :1],
            limit,
            generator,
            damping(parts[0], int(has[:, 0].sum())),
        )
        self._other_bases: dict[str, Basis] = {}
        found, effects, n_tested = [], [], []
        for part, seen in zip(parts, has.T, strict=True):
            if not seen.any():
                raise ValueError(
                    f"None of the {len(cells)} training cells that the fit starts from has counts in "
                    f"{next(iter(part.design))!r}. Leave that modality out, with `layers`."
                )
            spectrum: Spectrum | PanelSpectrum = self
            if part is not parts[0] or not seen.all():
                spectrum = _own_spectrum(cells, part, seen, nuisance, limit, generator)
                self._other_bases |= spectrum.bases()
            axes, effect = _real_axes(spectrum, limit)
            # A panel has no noise edge, so its axes must be strong to count.
            n_tested.append(axes.scores.shape[1] * isinstance(spectrum, Spectrum))
            found.append(axes)
            effects.append(effect)
        self._axes, self._effects = _side_by_side(found, has), torch.cat(effects, 1)
        first = sum(axes.scores.shape[1] for axes in found[: np.argmax(n_tested)])
        self._rotation = _real_directions(self._axes, slice(first, first + max(n_tested)))

    @property
    def n_real(self) -> int:
        """How many axes the data holds."""
        return self._rotation.shape[1]

    def strongest(self, limit: int) -> Axes:
        """At most so many of the real axes."""
        return self._axes.rotated(self._rotation[:, :limit])

    def nuisance_effects(self, axes: Axes) -> torch.Tensor:
        """Nuisance columns x axes: what was regressed out of the scores."""
        return self._effects @ (self._axes.loadings.T @ axes.loadings)

    def bases(self) -> dict[str, Basis]:
        """Each modality's own axes, so that one alone can place a cell."""
        return self._other_bases | super().bases()


def _own_spectrum(
    cells: Minibatch,
    part: Modality,
    seen: torch.Tensor,
    nuisance: torch.Tensor,
    limit: int,
    generator: torch.Generator,
) -> Spectrum | PanelSpectrum:
    """Of one modality, in the cells that have it."""
    own = _only(cells, part)
    own = own if seen.all() else own.take(np.flatnonzero(seen.cpu().numpy()))
    if part.likelihood == PANEL and all(map(PanelDecoder.is_deep, own.counts.values())):
        return PanelSpectrum(own, nuisance[seen], generator)
    return Spectrum(own, nuisance[seen], limit, generator, damping(part, len(own)))


def damping(part: Modality, n_cells: int) -> float:
    """Damping sparse features lowers the noise edge only where they rival the cells in number. It costs rare types."""
    return float(np.interp(n_cells / (part.n_features * len(part.design)), _CELLS_PER_FEATURE, (1, 0)))


def _real_axes(spectrum: Spectrum | PanelSpectrum, limit: int) -> tuple[Axes, torch.Tensor]:
    """One modality's axes in units of their noise, and the nuisance's effects on them."""
    if isinstance(spectrum, PanelSpectrum):
        axes = spectrum.strongest(limit)
        return axes, spectrum.nuisance_effects(axes)
    axes = Spectrum.strongest(spectrum, limit)
    scale = _to_unit_noise(axes, spectrum.matrix)
    scaled = replace(axes, scores=axes.scores * scale, halves=axes.halves * scale)
    return scaled, Spectrum.nuisance_effects(spectrum, axes) * scale


def _real_directions(axes: Axes, richest: slice) -> torch.Tensor:
    """Axes x directions, strongest first: all that the richest modality shows, and what others clearly add.

    Its weakest axes are its rarest types, which a cut by variance would drop for the modalities' differences.
    """
    scores = axes.scores * (axes.weights[:, None] / len(axes.weights)).sqrt()
    slopes = least_squares(scores[:, richest], scores)
    shared, rest = principal(slopes)[1].tensor_split([len(slopes)], 1)
    lengths, added = principal(scores @ rest)
    kept = torch.cat([shared, rest @ added[:, lengths.square() > _NEW_AXIS]], 1)
    return kept @ principal(scores @ kept)[1]


def _only(cells: Minibatch, modality: Modality) -> Minibatch:
    return replace(cells, counts={layer: cells.counts[layer] for layer in modality.design})


def _to_unit_noise(axes: Axes, matrix: Standardised) -> torch.Tensor:
    """Each axis's factor. Near the noise edge an axis is mostly the noise that shaped it, and counts for less.

    From the spiked covariance model (Benaych-Georges and Nadakuditi, 2012).
    """
    variances = matrix.variances
    noise = variances.square().sum() / variances.sum().clamp_min(1e-12)
    ratio = variances.sum() / (noise + 1e-12) / len(axes.weights)
    total = axes.weights @ axes.scores.square() / len(axes.weights)
    middle = (total / noise - 1 - ratio).maximum(2 * ratio.sqrt())
    signal = (middle + (middle.square() - 4 * ratio).relu().sqrt()) / 2
    true_share = (1 - ratio / signal.square()) / (1 + 1 / signal)
    return (total * (1 - true_share)).clamp_min(1e-12).rsqrt()


def _side_by_side(found: Sequence[Axes], has: torch.Tensor) -> Axes:
    """All modalities' axes for all cells. A cell's weight is its modalities' mean, by their numbers of axes."""
    widths = torch.tensor([axes.scores.shape[1] for axes in found], device=has.device)
    # Cells x 3 x axes: the scores and their halves.
    parts = [torch.cat([axes.scores[None], axes.halves]).transpose(0, 1) for axes in found]
    values = torch.cat([spread_rows(part, seen) for part, seen in zip(parts, has.T, strict=True)], 2)
    weights = torch.stack(
        [spread_rows(axes.weights, seen) for axes, seen in zip(found, has.T, strict=True)], 1
    )
    modality_of = torch.repeat_interleave(widths)
    for _ in range(len(found) - 1):  # a later round reaches modalities that meet only through a third
        for pattern in has.unique(dim=0):
            rows, known = (has == pattern).all(1).nonzero()[:, 0], pattern[modality_of]
            for missing in (~pattern).nonzero()[:, 0]:
                related = has[:, missing] & (has & pattern).any(1)
                donors = (related if related.sum() >= _LEAST_DONORS else has[:, missing]).nonzero()[:, 0]
                _borrow(
                    values, rows, donors[:: -(-len(donors) // _MOST_DONORS)], known, modality_of == missing
                )
    votes = has * (widths + 1e-3)
    return Axes(
        torch.block_diag(*(axes.loadings for axes in found)),
        values[:, 0],
        values[:, 1:].transpose(0, 1),
        (weights * votes).sum(1) / votes.sum(1),
    )


def _borrow(
    values: torch.Tensor, rows: torch.Tensor, donors: torch.Tensor, known: torch.Tensor, wanted: torch.Tensor
) -> None:
    """Give `rows` the `wanted` axes of the donors that are nearest on the `known` ones.

    A regression would put cells between the types that only the missing modality tells apart, as a type of their own.
    """
    own, theirs = (values[cells, 0][:, known] for cells in (rows, donors))
    nearest = torch.cat([torch.cdist(part, theirs).argmin(1) for part in own.split(_MOST_DONORS)])
    values[rows] = torch.where(wanted, values[donors[nearest]], values[rows])

"""From the real axes to cell types, which share a cell, and programs, which come on top of its type."""

from dataclasses import dataclass

import torch

from ._algebra import least_squares, principal, sparse_rotation, with_constant
from ._clusters import cluster, k_means, means, members
from ._mixtures import main_parts
from ._shared import are_shared
from ._spectrum import Axes
from ._waypoints import without_waypoints

LEAST_CELLS = 5
"""Fewer cells are outliers, not a topic."""
_NEAR, _GAPLESS = 0.5, 3.6
"""Two clusters are states of one type if they lie within this share of the typical distance between clusters, and
within so many standard deviations of each other. The two halves of one normal cloud lie 2.7 apart."""
_SWITCHED, _SWITCHED_SHARE = 4.0, 0.55
"""Or if a shared program parts them by so many standard deviations, and by this share of their other distance."""
_TURNING_STEPS = 10
_HOST_SHARE = 0.25
"""Of a state's variance in the type where it varies most."""
_OFF_QUANTILE, _OFF_DEVIATIONS = 0.05, 1.64
"""A program is off at its lowest scores, less the part of them that is noise."""


@dataclass
class Topics:
    """Each cell's weight in each topic."""

    types: torch.Tensor
    """Cells x types, with rows that sum to 1."""
    programs: torch.Tensor
    """Cells x programs: about 0 where one is off and 1 where it is fully on, with noise on both sides."""
    hosts: torch.Tensor
    """Types x programs: 1 where the program can be on."""

    @classmethod
    def of_types(cls, types: torch.Tensor) -> "Topics":
        """With no program."""
        return cls(types, types[:, :0], types.new_zeros(types.shape[1], 0))

    def with_shared(self, programs: torch.Tensor) -> "Topics":
        """With further programs, which any type can have."""
        hosts = torch.nn.functional.pad(self.hosts, (0, programs.shape[1]), value=1.0)
        return Topics(self.types, torch.cat([self.programs, programs], 1), hosts)

    def __len__(self) -> int:
        return self.types.shape[1] + self.programs.shape[1]

    def mixtures(self) -> torch.Tensor:
        """Side by side, as the decoders take them."""
        return torch.cat([self.types, self.programs.clamp(0, 1) * (self.types @ self.hosts)], 1)


def fewer_axes(axes: Axes, limit: int) -> Axes:
    """At most so many, turned toward the clusters that all of them show."""
    if not 0 < limit < axes.scores.shape[1]:
        return axes
    centres, labels = cluster(axes.scores[:, :limit], axes.weights)
    centres = k_means(
        axes.scores, means(axes.scores, members(labels, len(centres), centres)), _TURNING_STEPS
    )[0]
    return axes.rotated(principal(centres - centres.mean(0))[1][:, :limit])


def find_topics(axes: Axes) -> Topics:
    """One topic more than there are axes. Clusters without a gap are one type, with its states as programs."""
    if not axes.scores.shape[1]:
        return Topics.of_types(with_constant(axes.scores))
    modules = axes.rotated(sparse_rotation(axes.loadings))
    (is_shared, is_mixture), identity = are_shared(modules), torch.eye(axes.scores.shape[1]).to(axes.scores)
    shared, rest = modules.rotated(identity[:, is_shared]), modules.rotated(identity[:, ~is_shared])
    labels = main_parts(rest) if is_mixture else cluster(rest.scores, rest.weights)[1]
    labels = _joined(rest, shared.scores, labels)
    shares = members(labels, int(labels.max()) + 1, rest.scores)
    enough = shares.sum(0) >= min(LEAST_CELLS, len(labels) / shares.shape[1] / 2)
    centres, labels = k_means(rest.scores, without_waypoints(rest, means(rest.scores, shares[:, enough])), 2)

    middle = centres.mean(0)
    within = principal(centres - middle)[1][:, len(centres) - 1 :]
    states = rest.rotated(within @ sparse_rotation(rest.loadings @ within))
    coordinates = with_constant(rest.scores - middle) @ least_squares(
        with_constant(centres - middle), torch.eye(len(centres)).to(centres)
    )
    # Squaring clears the noise out of pure cells, and leaves mixtures mixed.
    types = coordinates.relu().square() + 1e-4
    hosts = _hosts(states, members(labels, len(centres), centres))
    # A state is measured within its type, and a shared program by its genes alone, whatever the type.
    topics = Topics(types / types.sum(1, keepdim=True), _activity(states, labels, hosts[labels]), hosts)
    return topics.with_shared(_activity(shared, torch.zeros_like(labels), 1))


def find_clusters(axes: Axes) -> Topics:
    """For cells that have one topic each."""
    centres, labels = cluster(axes.scores, axes.weights)
    shares = members(labels, len(centres), axes.scores)
    return Topics.of_types(shares[:, shares.sum(0) > 0])


def _joined(axes: Axes, shared: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The labels, after joining the clusters that are one type, the closest pair first."""
    points = axes.scores
    while True:
        kinds, labels = labels.unique(return_inverse=True)
        if len(kinds) <= 2:
            return labels
        shares = members(labels, len(kinds), points)
        centres, sizes = means(points, shares), shares.sum(0)
        distances, pairs = torch.cdist(centres, centres), sizes.outer(sizes).fill_diagonal_(0)
        nearness = distances / ((pairs * distances.square()).sum() / pairs.sum()).sqrt()
        whole, first, second = (
            _toward_others(part, labels, shares, centres) for part in (points, *axes.halves)
        )
        # Counting noise fills the gap between distinct types, so only what the two halves share counts.
        true_share = 4 * means(first * second, shares) / (means((first + second).square(), shares) + 1e-12)
        spreads = (means(whole.square(), shares) * true_share.clamp(0, 1)).sqrt()
        gaps = 2 * distances.square() / (spreads + spreads.T + 1e-12)

        levels = means(shared, shares)
        scatters, steps = (
            means((shared - levels[labels]).square(), shares).sqrt(),
            (levels[:, None] - levels).abs(),
        )
        switched = (2 * steps > _SWITCHED * (scatters[:, None] + scatters)) & (
            steps > _SWITCHED_SHARE * distances[:, :, None]
        )
        alike = (switched.any(2) | ((nearness < _NEAR) & (gaps < _GAPLESS))).fill_diagonal_(False)
        if not alike.any():
            return labels
        kept, gone = divmod(int(torch.where(alike, nearness * gaps, torch.inf).argmin()), len(kinds))
        labels = torch.where(labels == gone, kept, labels)


def _toward_others(
    points: torch.Tensor, labels: torch.Tensor, shares: torch.Tensor, centres: torch.Tensor
) -> torch.Tensor:
    """Cells x clusters: a cell's departure from its cluster's mean, times the step from its centre to each other."""
    along = (points - means(points, shares)[labels]) @ centres.T
    return along - along.gather(1, labels[:, None])


def _hosts(states: Axes, shares: torch.Tensor) -> torch.Tensor:
    """The types in which each state really varies. Left free, it would spread and take over part of another program."""
    weighted = shares * states.weights[:, None]
    first, second = (half - shares @ means(half, weighted) for half in states.halves)
    true_variances = means(first * second, weighted)
    chance = (
        2
        * (
            means(first.square(), weighted)
            * means(second.square(), weighted)
            / shares.sum(0).clamp_min(1)[:, None]
        ).sqrt()
    )
    sure = true_variances - chance
    most = sure.amax(0)
    return (sure >= torch.where(most > 0, _HOST_SHARE * most, -torch.inf)).to(shares)


def _activity(programs: Axes, groups: torch.Tensor, hosted: torch.Tensor | int) -> torch.Tensor:
    noise = (programs.halves[0] - programs.halves[1]).square().mean(0).sqrt()
    return as_activity(programs.scores * hosted, noise, groups)


def as_activity(scores: torch.Tensor, noise: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """Scores with the standard deviation `noise`, moved so that 0 is off in each group, and scaled so that 1 is on."""
    if not scores.shape[1]:
        return scores
    above = scores.clone()
    for group in groups.unique():
        own = scores[groups == group]
        off = (own.quantile(_OFF_QUANTILE, 0) + _OFF_DEVIATIONS * noise).minimum(own.quantile(0.5, 0))
        above[groups == group] -= off
    return above / full_strength(above)


def full_strength(values: torch.Tensor) -> torch.Tensor:
    """Each column's level in the cells that have most of it, however few they are."""
    emphasis = values.relu().pow(4)
    return ((emphasis * values).sum(0) / (emphasis.sum(0) + 1e-30)).clamp_min(1e-6)

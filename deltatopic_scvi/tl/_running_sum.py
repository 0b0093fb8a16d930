"""GSEA's running sum and its null distribution, for rankings with ties.

A set is its size and the sorted positions of its members in a `Ranking`. The genes tied at zero are
interchangeable, so they are left out of both and only counted.
"""

from typing import NamedTuple

import numpy as np

from .._compiled import compiled

N_PERMUTATIONS = 1000
MIN_PVALUE = 1e-50
_N_PARTICLES = 100


class Ranking(NamedTuple):
    """The genes outside the block at zero, highest first."""

    weight: np.ndarray
    from_top: np.ndarray  # genes down to the end of this one's tie; infinite where no peak may lie
    from_bottom: np.ndarray
    n_genes: int  # with the block at zero
    floor: float  # the weight of each gene in that block


@compiled
def enrichment(ranking: Ranking, members: np.ndarray, size: int) -> tuple[float, int]:
    """The signed enrichment score, and which member it peaks at."""
    listed = 0.0
    for gene in members:
        listed += ranking.weight[np.uintp(gene)]  # unsigned indices skip the check for wrapping around
    total = listed + ranking.floor * (size - len(members))
    if total == 0:
        return 0.0, 0
    miss = total / (ranking.n_genes - size)
    passed, high, low, high_at, low_at = 0.0, 0.0, 0.0, 0, 0
    for index in range(len(members)):
        gene = np.uintp(members[index])
        down = listed - passed - (ranking.from_bottom[gene] - (len(members) - index)) * miss
        passed += ranking.weight[gene]
        up = passed - (ranking.from_top[gene] - (index + 1)) * miss
        if up > high:
            high, high_at = up, index
        if down > low:
            low, low_at = down, index
    if abs(high - low) < 1e-12 * total:
        return 0.0, 0
    return (high / total, high_at) if high > low else (-low / total, low_at)


@compiled
def _insert(members: np.ndarray, count: int, gene: int) -> None:
    while count > 0 and members[np.uintp(count - 1)] > gene:
        members[np.uintp(count)] = members[np.uintp(count - 1)]
        count -= 1
    members[count] = gene


@compiled
def _draw(
    ranking: Ranking,
    deck: np.ndarray,
    start: int,
    stop: int,
    members: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> int:
    """Grow a random set from `start` to `stop` genes, and return how many of them are listed."""
    for drawn in range(start, stop):
        other = drawn + int(rng.random() * (len(deck) - drawn))
        deck[drawn], deck[other] = deck[other], deck[drawn]
        if deck[drawn] < len(ranking.weight):
            _insert(members, count, deck[drawn])
            count += 1
    return count


@compiled
def null_scores(ranking: Ranking, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Ascending sizes x permutations: the scores of random sets."""
    scores = np.empty((len(sizes), N_PERMUTATIONS))
    deck, members = np.arange(ranking.n_genes), np.empty(sizes[-1], np.int64)
    for permutation in range(N_PERMUTATIONS):
        drawn, count = 0, 0
        for row in range(len(sizes)):
            count = _draw(ranking, deck, drawn, sizes[row], members, count, rng)
            drawn = sizes[row]
            scores[row, permutation] = enrichment(ranking, members[:count], drawn)[0]
    return scores


@compiled
def _wander(
    ranking: Ranking,
    members: np.ndarray,
    count: int,
    score: float,
    sign: float,
    level: float,
    share: float,
    n_moves: int,
    rng: np.random.Generator,
) -> tuple[int, float]:
    """Metropolis moves among the sets above `level`, and a `share` of the sets exactly at it."""
    size, n_listed = len(members), len(ranking.weight)
    n_zero = ranking.n_genes - n_listed
    proposal = np.empty(size, np.int64)
    for _ in range(n_moves):
        # Swap two listed genes, or trade one with the block at zero at the odds that keep all sets equal.
        move = int(rng.random() * 3) if n_zero else 0
        adds, drops, odds = move != 2, move != 1, 1.0
        if move == 1:
            odds = (size - count) / (n_zero - size + count + 1) * n_listed / (count + 1)
        elif move == 2:
            odds = (n_zero - size + count) / (size - count + 1) * count / n_listed
        needed = rng.random() * (share if score == level else 1.0)
        if needed >= odds or (drops and count == 0):
            continue
        dropped = int(rng.random() * count) if drops else count
        gene = int(rng.random() * n_listed)
        new_count, repeated = count - drops, False
        for index in range(new_count):
            proposal[index] = members[index + 1] if index >= dropped else members[index]
            repeated |= proposal[index] == gene
        if adds:
            if repeated:
                continue
            _insert(proposal, new_count, gene)
            new_count += 1
        new_score = sign * enrichment(ranking, proposal[:new_count], size)[0]
        if new_score > level or (new_score == level and needed < odds * share):
            for index in range(new_count):
                members[index] = proposal[index]
            count, score = new_count, new_score
    return count, score


@compiled
def tail_probabilities(
    ranking: Ranking, size: int, sign: float, targets: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """P(sign x score >= target) of a random set for ascending targets, by adaptive multilevel splitting.

    Each round keeps the better half of a population of sets and regrows the rest from it, so the
    probability halves. Equal scores are ordered by an exponential draw, so no plateau stalls the climb.
    """
    members, counts = np.empty((_N_PARTICLES, size), np.int64), np.zeros(_N_PARTICLES, np.int64)
    scores, luck = np.empty(_N_PARTICLES), np.empty(_N_PARTICLES)
    deck = np.arange(ranking.n_genes)
    for one in range(_N_PARTICLES):
        counts[one] = _draw(ranking, deck, 0, size, members[one], 0, rng)
        scores[one] = sign * enrichment(ranking, members[one, : counts[one]], size)[0]
        luck[one] = -np.log(1 - rng.random())
    tails, done, probability, half = np.zeros(len(targets)), 0, 1.0, _N_PARTICLES // 2
    order = np.arange(_N_PARTICLES)
    while probability > MIN_PVALUE / 4:
        for end in range(1, _N_PARTICLES):  # an insertion sort: numba has no lexsort
            one = order[end]
            while end > 0 and (scores[order[end - 1]], luck[order[end - 1]]) > (scores[one], luck[one]):
                order[end] = order[end - 1]
                end -= 1
            order[end] = one
        level, bar = scores[order[half - 1]], luck[order[half - 1]]
        while targets[done] <= level + 1e-12:
            tails[done] = probability * np.sum(scores >= targets[done] - 1e-12) / _N_PARTICLES
            done += 1
            if done == len(targets):
                return tails
        probability /= 2
        # The same for every set: a number of moves that depended on the set would bias the chain.
        n_moves = (10 + counts[order[half]] // 5) * (3 if ranking.floor else 1)
        for pair in range(half):
            one, parent = order[pair], order[half + pair]
            for index in range(counts[parent]):
                members[one, index] = members[parent, index]
            counts[one], scores[one] = _wander(
                ranking, members[one], counts[parent], scores[parent], sign, level, np.exp(-bar), n_moves, rng
            )
            luck[one] = (bar if scores[one] == level else 0.0) - np.log(1 - rng.random())
    return tails

"""Pairs of columns in which one never exceeds the other."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from micefleet.grammar import quote
from micefleet.planning.relations.specimen import BEYOND_CHANCE, Specimen
from micefleet.sampler.rules import grid

_SCREEN_ROWS = 96
# So many of the least differences, and at most so many times as many within twice their reach.
_NEAREST, _STEEPEST = 40, 6


def order_labels(
    specimen: Specimen, names: Sequence[str], barred: Callable[[str, str], bool]
) -> Iterator[str]:
    """Near neighbours first. What follows from those is left out."""
    if len(names) < 2:
        return
    head = np.array([specimen.values[name][:: specimen.rows // _SCREEN_ROWS + 1] for name in names])
    ends = np.array([specimen.margins[name].quantiles[[0, -1]] for name in names])
    # Times, durations and numbers are compared only among themselves.
    sorts = np.array([{"M": 1, "m": 2}.get(np.dtype(specimen.schema[name].dtype).kind, 0) for name in names])
    possible = ~(head[:, None] > head).any(axis=2) & (ends[:, 1:] > ends[:, 0]) & (sorts[:, None] == sorts)
    heights = possible.sum(axis=0) - possible.sum(axis=1)
    implied = np.eye(len(names), dtype=bool)
    for low, high in sorted(
        np.argwhere(possible & ~implied).tolist(), key=lambda pair: heights[pair[1]] - heights[pair[0]]
    ):
        pair = names[low], names[high]
        if not (implied[low, high] or implied[high, low] or barred(*pair)) and _ordered(specimen, *pair):
            implied |= implied[:, low, None] & implied[high]
            yield f"{quote(pair[0])} <= {quote(pair[1])}"


def _ordered(specimen: Specimen, lesser: str, greater: str) -> bool:
    """Whether no row breaks the order, though a normal difference and a random pairing both would."""
    differences = specimen.values[greater] - specimen.values[lesser]
    if (differences < 0).any() or len(differences := differences[differences >= 0]) < 2 * BEYOND_CHANCE:
        return False
    spacing = min(grid(specimen.rounded(name)) for name in (lesser, greater))
    # Rounding both columns widens the difference, and hides what falls less than a step below zero.
    variance = differences.var() - spacing**2 / 6
    if variance <= 0 or differences.max() < 1.5 * spacing:
        return False
    chance = math.erfc((differences.mean() + spacing / 2) / math.sqrt(2 * variance)) / 2
    if chance * len(differences) < BEYOND_CHANCE:
        return False
    # The differences must run up against zero. A skewed one may merely thin out before it gets there.
    place = min(_NEAREST, len(differences) // 10)
    edge = np.partition(differences, place)[place]
    if (differences <= 2 * edge).sum() > _STEEPEST * (differences <= edge).sum():
        return False
    low, high = specimen.complete((lesser, greater)).values()
    return bool(np.sort(high).searchsorted(np.sort(low)).mean() >= BEYOND_CHANCE)

"""How many groups there are, and which columns never vary within them, on all rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from micefleet.design.expressions import Values
from micefleet.planning.groups.sample import joint_keys, numbered
from micefleet.planning.rows import ObservedRows
from micefleet.sampler.groups import KEYS

# Values held at once. A table with more groups is read several times, for a range of keys each.
_MOST_HELD = 6_000_000
#: Minus the logarithm of the chance that independent rows would agree as these do.
BEYOND_CHANCE = 10


def constant_in(values: Values, ids: tuple[str, ...], level: int, names: Sequence[str]) -> list[str]:
    """The columns that in these rows never vary within a level's groups, and not by chance."""
    groups = numbered(joint_keys(values, ids[: level + 1]))
    # The rows of one inner group are no evidence about the outer.
    units = numbered(joint_keys(values, ids)) if level + 1 < len(ids) else np.arange(len(groups))
    return [name for name in names if agreement(groups, values[name], units) >= BEYOND_CHANCE]


def agreement(groups: np.ndarray, cells: np.ndarray, units: np.ndarray) -> float:
    """Minus the logarithm of the chance that each group's `units` have one value; -1 if any has two."""
    seen = np.flatnonzero(~np.isnan(cells))
    usual = np.empty(len(groups))
    usual[groups[seen]] = cells[seen]
    if not len(seen) or (usual[groups[seen]] != cells[seen]).any():
        return -1.0
    seen = seen[np.unique(units[seen], return_index=True)[1]]
    _, kinds, counts = np.unique(cells[seen], return_inverse=True, return_counts=True)
    repeats = 1 - 1 / np.bincount(groups[seen])[groups[seen]]
    return float(repeats @ -np.log(counts[kinds] / len(seen)))


@dataclass(frozen=True)
class _Roll:
    #: Sorted and distinct.
    keys: np.ndarray
    #: Of each column that has not varied yet, each group's value.
    values: dict[str, np.ndarray]

    @classmethod
    def of(cls, keys: np.ndarray, values: Values) -> _Roll:
        order = np.argsort(keys, kind="stable")
        firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        kept = {}
        for name, cells in values.items():
            low, high = (each.reduceat(cells[order], firsts) for each in (np.fmin, np.fmax))
            if not (low < high).any():
                kept[name] = low
        return cls(keys[order[firsts]], kept)

    def __add__(self, other: _Roll) -> _Roll:
        places = np.searchsorted(self.keys, other.keys)
        known = np.append(self.keys, -1)[places] == other.keys
        kept = {}
        for name in filter(other.values.__contains__, self.values):
            own, new = self.values[name].copy(), other.values[name]
            old = own[places[known]]
            if not (np.abs(old - new[known]) > 0).any():
                own[places[known]] = np.fmin(old, new[known])
                kept[name] = np.insert(own, places[~known], new[~known])
        return _Roll(np.insert(self.keys, places[~known], other.keys[~known]), kept)


def _rolls(
    levels: Sequence[tuple[tuple[str, ...], Sequence[str]]],
    low: float,
    high: float,
    values: Values,
    start: int,
) -> tuple[_Roll, ...]:
    rolls = []
    for ids, names in levels:
        keys = joint_keys(values, ids)
        rows = np.flatnonzero((low <= keys) & (keys < high))
        rolls.append(_Roll.of(keys[rows], {name: values[name][rows] for name in names}))
    return tuple(rolls)


def census(
    rows: ObservedRows, levels: Sequence[tuple[tuple[str, ...], Sequence[str]]], expected: float
) -> list[tuple[int, list[str]]]:
    """For each level's ids, the number of groups and those of its columns that never vary within one.

    About so many groups are `expected` at the finest level.
    """
    passes = int(expected * max(1 + len(names) for _, names in levels) // _MOST_HELD) + 1
    keyed = tuple(dict.fromkeys(name for ids, _ in levels for name in ids))
    counts = np.zeros(len(levels), np.int64)
    for number in range(passes):
        rolls = rows.total(
            partial(_rolls, levels, number * KEYS / passes, (number + 1) * KEYS / passes), keyed
        )
        counts += [len(roll.keys) for roll in rolls]
        levels = [(ids, list(roll.values)) for (ids, _), roll in zip(levels, rolls, strict=True)]
    return [(int(count), list(names)) for count, (_, names) in zip(counts, levels, strict=True)]

"""Rows that come in groups and in time, and how one block's rows fall into them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from micefleet.design.expressions import Values


@dataclass(frozen=True)
class Grouping:
    #: One column of ids, or two that are nested, the outer first. With none, the table is one series.
    ids: tuple[str, ...]
    #: How many groups each has.
    counts: tuple[int, ...]
    #: Orders the rows of the innermost groups.
    time: str | None = None
    #: A column of ids that cuts across the others.
    crossed: str | None = None
    #: The columns that never vary within a group, each with the place in `ids` of the outermost such.
    constant: dict[str, int] = field(default_factory=dict)
    #: The columns of ids whose gaps are imputed all the same. Their keys are those of the observed cells.
    imputed: tuple[str, ...] = ()
    #: Of the ids and the time, those that were not declared.
    found: tuple[str, ...] = ()

    @property
    def keyed(self) -> tuple[str, ...]:
        return (*self.ids, self.crossed) if self.crossed else self.ids

    @property
    def unfilled(self) -> tuple[str, ...]:
        """The columns of ids whose gaps stay."""
        return tuple(name for name in self.keyed if name not in self.imputed)


def key_of(name: str) -> str:
    """Among values, a column's ids as whole numbers, spread evenly below `KEYS`. NaN in gaps."""
    return f"\0key {name}"


KEYS = 2.0**53


@dataclass(frozen=True)
class Past:
    """For each group of a block of new rows, what the fit knew of it."""

    #: By level. Zero for a new group.
    sizes: dict[int, np.ndarray]
    #: By field, of shape (slots, groups).
    means: dict[int, np.ndarray]
    #: Of the constant columns. NaN for a new group.
    values: dict[str, np.ndarray]


@dataclass(frozen=True)
class Groups:
    """A block holds whole groups. A row with no id is a group of its own."""

    #: The rows by outer group, inner group and time, as int32. Those with no time come last in their group.
    order: np.ndarray
    #: For each level, outer first, the places in `order` at which its groups begin, and then the end.
    starts: tuple[np.ndarray, ...]
    #: In `order`, if there is a time.
    times: np.ndarray | None
    #: The number of each row's innermost group.
    inner: np.ndarray

    @classmethod
    def of(
        cls,
        grouping: Grouping,
        identities: np.ndarray,
        values: Values,
        keep: Callable[[np.ndarray], np.ndarray],
    ) -> Groups:
        keys = [values[key_of(name)] for name in grouping.ids] or [np.zeros(len(identities))]
        if len(keys) == 2:
            # An inner id that is known keeps its rows together, even where the outer is missing.
            keys[0] = np.where(np.isnan(keys[0]), -1 - keys[1], keys[0])
        times = values[grouping.time] if grouping.time else None
        if times is not None and times.dtype.kind != "f":
            times = np.where(times < 0, np.nan, times)
        order = _ordered(np.argsort(identities, kind="stable"), keys if times is None else [*keys, times])
        begins, starts = np.zeros(len(order) + 1, bool), []
        begins[[0, -1]] = True
        for each in keys:
            begins[1:-1] |= np.diff(each[order]) != 0
            starts.append(keep(np.flatnonzero(begins).astype(np.int32)))
        inner = np.empty(len(order), np.int32)
        inner[order] = begins[:-1].cumsum() - 1
        times = None if times is None else keep(times[order])
        return cls(keep(order.astype(np.int32)), tuple(starts), times, keep(inner))

    @property
    def begins(self) -> np.ndarray:
        """In `order`, the outermost level at which each row begins a group, or else the number of levels."""
        begins = np.full(len(self.order), len(self.starts), np.int8)
        for level in reversed(range(len(self.starts))):
            begins[self.starts[level][:-1]] = level
        return begins

    @property
    def waits(self) -> np.ndarray:
        """In `order`, the time since the row before. NaN if either has no time."""
        assert self.times is not None
        return np.abs(np.diff(self.times, prepend=np.nan))

    def places(self, rows: np.ndarray, level: int) -> np.ndarray:
        """For each group, the place in `order` of its first row among `rows`, or else of its first of all."""
        chosen, starts = np.zeros(len(self.order), bool), self.starts[level]
        chosen[rows] = True
        places = np.append(np.flatnonzero(chosen.take(self.order)), len(chosen))
        firsts = places.take(places.searchsorted(starts[:-1]))
        return np.where(firsts < starts[1:], firsts, starts[:-1])

    def leaders(self, rows: np.ndarray, level: int) -> np.ndarray:
        """For every row, the one that `places` gives for its group."""
        return self.order.take(self.places(rows, level)).take(self.members(level))

    def means(self, cells: np.ndarray, level: int, earlier: Any = 0.0, more: Any = 0) -> np.ndarray:
        """Shape (slots, rows), as of `cells`. A group had `more` rows with `earlier` means."""
        sizes = np.diff(self.starts[level])
        members = self.inner if level == len(self.starts) - 1 else self.members(level)
        sums = np.array([np.bincount(members, slot, len(sizes)) for slot in cells]) + earlier * more
        return (sums / (sizes + more)).astype(np.float32).take(members, axis=1)

    def neighbours(self, cells: np.ndarray, previous: bool) -> np.ndarray:
        """For rows in `order`. A row that has no neighbour in its group is its own."""
        ends = self.starts[-1][:-1] if previous else self.starts[-1][1:] - 1
        neighbours = np.roll(cells, 1 if previous else -1, axis=1)
        neighbours[:, ends] = cells[:, ends]
        return neighbours

    def members(self, level: int) -> np.ndarray:
        """The number of each row's group."""
        return (self.starts[level].searchsorted(self.starts[-1][:-1], "right") - 1).take(self.inner)


def _ordered(order: np.ndarray, keys: list[np.ndarray]) -> np.ndarray:
    """By the first key, then the next, with NaN last and ties as in `order`.

    NumPy's stable sorts are several times slower than the others, so ranks are sorted with their places.
    """
    for key in reversed(keys):
        ranks = np.unique(np.fmin(key, np.inf), return_inverse=True)[1]
        order = order.take(np.sort(ranks.take(order) << 32 | np.arange(len(order))).astype(np.uint32))
    return order

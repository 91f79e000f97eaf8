"""A block's design summed by innermost group, through which a group's mean or effect costs one pass."""

from collections.abc import Iterable

import numpy as np

from micefleet.numerics import kernels, writes
from micefleet.numerics.matrix import Matrix, Packed
from micefleet.numerics.vectors import gather

#: With fewer rows to a group, the sums of all blocks take too much memory to keep between steps.
KEPT_SUMS_ROWS = 8


class GroupSums:
    """The sums depend on the design's current cells alone, so keeping them never changes a result."""

    def __init__(self, x: Packed, members: np.ndarray, count: int) -> None:
        self._x, self._members, self._count = x, members, count
        self._sums, self._stale = self.over(np.arange(len(x), dtype=np.int32)), set[int]()
        self._last: tuple[np.ndarray, np.ndarray] | None = None

    def over(self, rows: np.ndarray) -> np.ndarray:
        """Shape (groups, slots)."""
        every = Matrix(self._x, rows, np.arange(self._x.width))
        return every.level_sums(gather(self._members, rows), self._count)

    def without(self, rows: np.ndarray) -> np.ndarray:
        """Of all other rows. A fit asks several times for the same, and its draw once more."""
        if not (self._last and self._last[0] is rows):
            sums = self.over(rows)
            self._last = rows, np.subtract(self.current, sums, out=sums)
        return self._last[1]

    def changed(self, slots: Iterable[int]) -> None:
        self._stale.update(slots)
        self._last = None

    @property
    def current(self) -> np.ndarray:
        """Of all rows. Slot 0 has the groups' sizes."""
        while self._stale:
            slot, sums = self._stale.pop(), np.zeros(self._count)
            if slot < self._x.numbers.shape[1]:
                kernels.slot_sums(self._x.numbers, slot, self._members, sums)
            else:
                sums += np.bincount(self._members, Matrix.whole(self._x, np.array([slot])).dense()[:, 0])
            self._sums[:, slot] = sums
        return self._sums

    def write(self, slot: int, values: np.ndarray, from_zeros: bool = False) -> np.ndarray:
        """Give each group one value in a slot that has one already. Returns `writes.replace`'s change."""
        values, change, self._last = values.astype(np.float32), np.zeros((1, self._x.width)), None
        writes.replace_sums(self.current, slot, values, from_zeros, change[0])
        writes.spread(values, self._members, self._x.numbers, slot)
        return change

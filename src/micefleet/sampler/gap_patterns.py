"""The cross-products of each column's gaps in a narrow table, kept up to date as cells change.

A changed row is at hand when it is written, so that is far cheaper than reading all gaps again. The columns
fall into three sets. A row's change is added to one bin for each set: that of the columns which it misses.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from micefleet.numerics.matrix import Packed, aligned
from micefleet.numerics.writes import replace_by_bin

_SETS, _LARGEST_SET = 3, 8
# A checkpoint holds a square of the width for each column.
_WIDEST = 128


def can_track(columns: int, width: int) -> bool:
    return columns <= _SETS * _LARGEST_SET and width <= _WIDEST


@cache
def _members(columns: int) -> np.ndarray:
    """Shape (1 + columns, bins): the bins that hold each row once, and then each column's gaps."""
    size = -(-columns // _SETS)
    sets, patterns = np.divmod(np.arange(_SETS << size), 1 << size)
    own = [(sets == column // size) & (patterns >> column % size & 1) for column in range(columns)]
    return np.array([sets == 0, *own], float)


@dataclass(frozen=True)
class GapPatterns:
    #: Uint16 of shape (rows, 3).
    bins: np.ndarray
    members: np.ndarray

    @classmethod
    def of(cls, rows: int, gaps: Sequence[np.ndarray], zeros: Callable[..., np.ndarray]) -> GapPatterns:
        size, bins = -(-len(gaps) // _SETS), zeros((rows, _SETS), np.uint16)
        bins[:] = np.arange(_SETS) << size
        for column, own in enumerate(gaps):
            bins[:, column // size][own] |= 1 << column % size
        return cls(bins, _members(len(gaps)))

    def write(self, x: Packed, rows: np.ndarray, slots: Sequence[int], cells: np.ndarray) -> np.ndarray:
        """As `Packed.write`. Returns the change for each slot, to all rows and then to each column's gaps."""
        change = aligned((len(cells), self.members.shape[1], x.width), np.float32)
        for slot, new, own in zip(slots, cells, change, strict=True):
            halves = np.zeros(x.width, np.float32)
            halves[slot] = 0.5
            replace_by_bin(x.numbers, x.flags, rows, slot, new, self.bins, halves, own)
        return self.members @ change

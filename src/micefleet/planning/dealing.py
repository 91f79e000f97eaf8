"""Share a table's groups out among blocks."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from micefleet.design.expressions import Values
from micefleet.planning.rows import ObservedRows
from micefleet.sampler.dealing import Dealing, slots_of
from micefleet.sampler.groups import Grouping

#: A block with fewer would be no fair sample, so a table with few groups has fewer blocks.
FEWEST_GROUPS = 20
_FEWEST_SLOTS, _SLOTS_PER_BLOCK = 1 << 14, 128


def deal_groups(grouping: Grouping, rows: ObservedRows) -> Dealing:
    """Each block gets as many of the slots that hold a group, so none is empty. It takes one pass."""
    geometry, ids = rows.geometry, grouping.ids
    if not ids or geometry.blocks == 1:
        return Dealing(ids, 1, np.zeros(1, np.int64), np.array([geometry.rows]))
    slots = max(_FEWEST_SLOTS, 1 << (_SLOTS_PER_BLOCK * geometry.blocks).bit_length())
    counts = rows.total(partial(_rows_by_slot, ids, slots), ids)
    taken = np.flatnonzero(counts)
    blocks = min(max(len(taken) // FEWEST_GROUPS, 1), geometry.blocks)
    firsts = taken[np.arange(blocks) * len(taken) // blocks]
    firsts[0] = 0
    return Dealing(ids, slots, firsts, np.add.reduceat(counts, firsts))


def _rows_by_slot(ids: Sequence[str], slots: int, values: Values, start: int) -> np.ndarray:
    return np.bincount(slots_of(ids, slots, values, start), minlength=slots)

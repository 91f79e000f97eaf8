"""Which block holds each row, when blocks must hold whole groups."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from micefleet.design.expressions import Values
from micefleet.sampler.groups import KEYS
from micefleet.sampler.identities import outermost_keys


@dataclass(frozen=True)
class Dealing:
    """Keys are hashes, so a range of them is a fair sample of the groups. Each block has one range."""

    #: The columns of ids, the outer first. With none, there is one block.
    ids: tuple[str, ...]
    #: The range of keys is cut into this many equal slots.
    slots: int
    #: The first slot of each block.
    firsts: np.ndarray
    #: The rows in each block.
    sizes: np.ndarray

    def deal(self, values: Values, start: int, rows: int, blocks: range) -> tuple[np.ndarray, np.ndarray]:
        """A stripe's rows in these blocks, by block and then place; and where each block's begin."""
        count = len(self.sizes)
        if count == 1:
            return np.arange(rows), np.array([0, rows])
        numbers = np.arange(count, dtype=np.min_scalar_type(count))
        homes = numbers.repeat(np.diff(self.firsts, append=self.slots))
        homes = homes.take(slots_of(self.ids, self.slots, values, start))
        own = np.flatnonzero((blocks.start <= homes) & (homes < blocks.stop))
        own = own.take(np.argsort(homes.take(own), kind="stable"))
        return own, homes.take(own).searchsorted(np.arange(blocks.start, blocks.stop + 1))


def slots_of(ids: Sequence[str], slots: int, values: Values, start: int) -> np.ndarray:
    """`slots` is a power of two, so that no rounding can take a key past the last."""
    return (outermost_keys(ids, values, start) * (slots / KEYS)).astype(np.intp)

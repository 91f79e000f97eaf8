"""A design's cells, and for chosen rows and columns the three products that every model needs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from micefleet.numerics import grams, kernels, writes
from micefleet.numerics.jit import LANES, WIDE
from micefleet.numerics.rows import RUN

_LINE_BYTES = 64
# In cycles for each cell.
_COPY_COST = 4
_FEWEST_SPARSE = 64
_NO_WEIGHTS = np.empty(0)
_NO_FLAGS = np.empty((0, 0), np.uint8)
UNTRACKED = np.empty((0, 0))


def padded(width: int, lanes: int = LANES) -> int:
    return -(-width // lanes) * lanes


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that begin on a cache line, so that a row touches no more lines than it must."""
    room = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + _LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, room, -room.__array_interface__["data"][0] % _LINE_BYTES)


def submatrix(square: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    return square.take(chosen, axis=0).take(chosen, axis=1)


class Strips(NamedTuple):
    """The runs of `LANES` slots that hold some slots. Kernels read only these."""

    firsts: np.ndarray
    #: How many hold numbers. The others hold flags.
    numbers: int
    #: Of the slots, among the strips' columns.
    places: np.ndarray
    width: int
    #: Whether the slots are just those columns, in order.
    filled: bool

    def chosen(self, sums: np.ndarray) -> np.ndarray:
        return sums if self.filled else sums.take(self.places, axis=1)


@lru_cache(maxsize=1024)
def _strips(slots: bytes, numbers: int) -> Strips:
    strips, lanes = np.divmod(np.frombuffer(slots, np.intp), LANES)
    flags = strips[strips >= numbers // LANES] - numbers // LANES
    wanted = np.union1d(strips, (flags ^ 1) + numbers // LANES)
    places = LANES * wanted.searchsorted(strips) + lanes
    firsts, width = LANES * wanted, LANES * len(wanted)
    return Strips(firsts, int((firsts < numbers).sum()), places, width, np.array_equal(places, range(width)))


def _tiled_cost(numbers: int, width: int, set_flags: float, precise: bool) -> float:
    """Of `grams.gram`, in cycles for each row."""
    of_flags = (width**2 - numbers**2) / 110 + set_flags * width / 22
    return (numbers**2 / 20 + width * 0.7 + of_flags) * (1.6 if precise else 1)


@dataclass(frozen=True, slots=True)
class Packed:
    """Rows of numbers, followed by zeros and ones that take a bit each. Both parts are C-contiguous."""

    #: Float32 or float64, with a width that is a multiple of `LANES`.
    numbers: np.ndarray
    #: Uint8, lowest bit first, with a multiple of `WIDE` bits in a row.
    flags: np.ndarray

    @classmethod
    def of(cls, numbers: np.ndarray) -> Packed:
        return cls(numbers, _NO_FLAGS)

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def width(self) -> int:
        return self.numbers.shape[1] + 8 * self.flags.shape[1]

    @property
    def row_bytes(self) -> int:
        return self.numbers.shape[1] * self.numbers.itemsize + self.flags.shape[1]

    def take(self, rows: np.ndarray) -> Packed:
        return Packed(self.numbers.take(rows, axis=0), self.flags.take(rows, axis=0))

    def write(
        self, rows: np.ndarray, slots: Sequence[int], cells: np.ndarray, change: np.ndarray = UNTRACKED
    ) -> None:
        """See `writes.replace`."""
        work = np.arange(0, self.width, LANES), np.empty(RUN, np.int32), np.empty(RUN)
        writes.replace(self.numbers, self.flags, rows, np.array(slots, np.intp), cells, change, work)


@dataclass(frozen=True, slots=True)
class Matrix:
    """`x[rows][:, slots]` without the copy. `rows` is int32."""

    x: Packed
    rows: np.ndarray
    slots: np.ndarray

    @classmethod
    def whole(cls, x: Packed, slots: np.ndarray) -> Matrix:
        return cls(x, np.arange(len(x), dtype=np.int32), slots)

    @classmethod
    def of(cls, dense: np.ndarray) -> Matrix:
        """A float64 copy of an array of shape (rows, columns)."""
        numbers = np.zeros((len(dense), padded(dense.shape[1])))
        numbers[:, : dense.shape[1]] = dense
        return cls.whole(Packed.of(numbers), np.arange(dense.shape[1]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: slice | np.ndarray) -> Matrix:
        return Matrix(self.x, self.rows[chosen], self.slots)

    def tiles(self, work_bytes: int = 0) -> Iterator[slice]:
        """Runs of rows that stay in cache from one product to the next, with `work_bytes` for each."""
        height = min(max(4096, (1 << 21) // (self.x.row_bytes + work_bytes)), 32768)
        return (slice(first, first + height) for first in range(0, max(len(self), 1), height))

    def dense(self, width: int | None = None) -> np.ndarray:
        """A copy, with columns of zeros up to `width`."""
        out = np.zeros((len(self), width or len(self.slots)), self._dtype)
        kernels.take(self.x.numbers, self.x.flags, self.rows, self.slots, out)
        return out

    @property
    def strips(self) -> Strips:
        return _strips(self.slots.astype(np.intp, copy=False).tobytes(), self.x.numbers.shape[1])

    def compact(self) -> Matrix:
        """For `gram`: a copy, if the columns lie so far apart that their strips would cost more."""
        strips, width = self.strips, padded(len(self.slots))
        own = _tiled_cost(LANES * strips.numbers, strips.width, 0, False)
        if own <= _COPY_COST * len(self.slots) + _tiled_cost(width, width, 0, False):
            return self
        return Matrix.whole(Packed.of(self.dense(width)), np.arange(len(self.slots)))

    def gram(self, weights: np.ndarray | None = None, *, precise: bool = True) -> np.ndarray:
        """X' W X. If not `precise` it is twice as fast on a float32 design, and good to about 7 digits."""
        matrix = self.compact()
        firsts, numbers, places, width, filled = matrix.strips
        total = aligned((width, padded(width, WIDE)), np.float64)
        cells = *matrix._cells, self._cast(_NO_WEIGHTS if weights is None else weights)
        if matrix._has_rare_flags(precise):
            grams.flag_products(*cells, firsts, (np.empty(width, np.uint64), np.empty(width)), total)
            firsts = firsts[:numbers]
        tiles = aligned((2 * grams.TILE_ROWS * total.shape[1],), np.float64 if precise else self._dtype)
        tile_flags = np.empty((len(firsts) - numbers, grams.TILE_ROWS), np.uint8)
        grams.gram(*cells, firsts, tiles, tile_flags, total)
        return total[:, :width] if filled else submatrix(total, places)

    def grams(self, weights: np.ndarray) -> np.ndarray:
        """X' W X for each row of `weights`, in the design's precision. For many, faster than `gram`."""
        x, weights = self.dense(), self._cast(weights)
        total = np.empty((len(weights), x.shape[1], x.shape[1]), x.dtype)
        for place, slot in enumerate(self.slots):
            if slot < self.x.numbers.shape[1]:
                products = weights @ (x[:, : place + 1] * x[:, place, None])
            else:
                rows = np.flatnonzero(x[:, place])
                products = weights.take(rows, axis=1) @ x[rows, : place + 1]
            total[:, place, : place + 1] = total[:, : place + 1, place] = products
        return total

    def _has_rare_flags(self, precise: bool) -> bool:
        """Whether `grams.flag_products` is the faster for them."""
        strips = self.strips
        numbers = LANES * strips.numbers
        if strips.width - numbers < _FEWEST_SPARSE or len(self) < grams.TILE_ROWS:
            return False
        wanted = (strips.firsts[strips.numbers :] - self.x.numbers.shape[1]) // LANES
        some = self.x.flags.take(self.rows[:: len(self) // 16], axis=0).take(wanted, axis=1)
        count = int.from_bytes(some.tobytes()).bit_count() / len(some)
        own = _tiled_cost(numbers, numbers, 0, precise) + 80 + count * (12 + numbers / 2) + count**2
        return own < _tiled_cost(numbers, strips.width, count, precise)

    def scores(self, coefficients: np.ndarray) -> np.ndarray:
        """X b for each row b of `coefficients`: shape (len(coefficients), rows)."""
        strips = self.strips
        spread = np.zeros((len(coefficients), strips.width), self._dtype)
        spread[:, strips.places] = coefficients
        out = np.empty((len(coefficients), len(self) + 3), self._dtype)
        kernels.scores(*self._cells, strips.firsts, spread, out)
        return out[:, :-3]

    def weighted_sums(self, weights: np.ndarray) -> np.ndarray:
        """X' w for each row w of `weights`: shape (len(weights), columns), in float64."""
        strips = self.strips
        total = np.zeros((len(weights), strips.width))
        kernels.weighted_sums(*self._cells, strips.firsts, self._cast(weights), total)
        return strips.chosen(total)

    def level_sums(self, levels: np.ndarray, count: int) -> np.ndarray:
        """The sum of the rows at each of `count` levels: shape (count, columns), in float64."""
        strips = self.strips
        total = np.zeros((count, strips.width))
        kernels.level_sums(*self._cells, strips.firsts, levels.astype(np.intp, copy=False), total)
        return strips.chosen(total)

    @property
    def _cells(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.x.numbers, self.x.flags, self.rows

    @property
    def _dtype(self) -> np.dtype:
        return self.x.numbers.dtype

    def _cast(self, weights: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(weights, self._dtype)

"""A design's cells, and for chosen rows and columns the three products that every model needs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from micefleet.numerics import kernels
from micefleet.numerics.jit import LANES, WIDE

_LINE_BYTES = 64
# In cycles for each cell.
_COPY_COST = 4
_FEWEST_SPARSE = 24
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


def is_narrow(slots: int, width: int) -> bool:
    """Whether so few columns are worth copying out for their cross-products."""
    return 2 * padded(slots) <= width > 48


def _dense_cost(width: int, precise: bool) -> float:
    """Of `kernels.gram`, in cycles for each row."""
    return (width**2 / 20 + width / 2) * (1.7 if precise else 1)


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
        """See `kernels.replace`."""
        work = np.empty(kernels.RUN, np.int32), np.empty(kernels.RUN)
        kernels.replace(self.numbers, self.flags, rows, np.array(slots, np.intp), cells, change, *work)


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

    def compact(self, for_gram: bool = False) -> Matrix:
        """Kernels read whole rows, so a few columns of a very wide design are better copied out."""
        few = 8 * padded(len(self.slots)) < self.x.width
        return self._copied() if few or (for_gram and self._quickest_gram(False) == "copied") else self

    def _copied(self) -> Matrix:
        return Matrix.whole(Packed.of(self.dense(padded(len(self.slots)))), np.arange(len(self.slots)))

    def _quickest_gram(self, precise: bool) -> str:
        width = padded(int(self.slots.max()) + 1)
        costs = {
            "dense": _dense_cost(width, precise),
            "sparse": _dense_cost(min(self.x.numbers.shape[1], width), precise) + self._flags_cost(width),
            "copied": _COPY_COST * len(self.slots) + _dense_cost(padded(len(self.slots)), precise),
        }
        return min(costs, key=costs.__getitem__)

    def gram(self, weights: np.ndarray | None = None, *, precise: bool = True) -> np.ndarray:
        """X' W X. If not `precise` it is twice as fast on a float32 design, and good to about 7 digits."""
        if (way := self._quickest_gram(precise)) == "copied":
            return self._copied().gram(weights, precise=precise)
        x, width = self.x, padded(int(self.slots.max()) + 1)
        numbers = min(x.numbers.shape[1], width)
        total = aligned((width, padded(width, WIDE)), np.float64)
        tiles = aligned((2 * kernels.TILE_ROWS * total.shape[1],), np.float64 if precise else self._dtype)
        cells = x.numbers, x.flags, self.rows, self._cast(_NO_WEIGHTS if weights is None else weights)
        if way == "sparse":
            kernels.flag_products(*cells, (np.empty(width, np.uint64), np.empty(numbers)), total)
        kernels.gram(*cells, numbers if way == "sparse" else width, tiles, total)
        every = len(self.slots) == width and self.slots.tobytes() == np.arange(width).tobytes()
        return total[:, :width] if every else submatrix(total, self.slots)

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

    def _flags_cost(self, width: int) -> float:
        """Of `kernels.flag_products`, as `_dense_cost`."""
        numbers = self.x.numbers.shape[1]
        if width - numbers < _FEWEST_SPARSE or len(self) < kernels.TILE_ROWS:
            return np.inf
        some = self.x.flags[self.rows[:: len(self) // 16], : (width - numbers) // 8]
        count = int(np.bitwise_count(some).sum()) / len(some)
        return 80 + count * (12 + numbers / 2) + count**2

    def scores(self, coefficients: np.ndarray) -> np.ndarray:
        """X b for each row b of `coefficients`: shape (len(coefficients), rows)."""
        matrix = self.compact()
        spread = np.zeros((len(coefficients), matrix.x.width), self._dtype)
        spread[:, matrix.slots] = coefficients
        out = np.empty((len(coefficients), len(self) + 3), self._dtype)
        kernels.scores(matrix.x.numbers, matrix.x.flags, matrix.rows, spread, out)
        return out[:, :-3]

    def weighted_sums(self, weights: np.ndarray) -> np.ndarray:
        """X' w for each row w of `weights`: shape (len(weights), columns), in float64."""
        matrix = self.compact()
        total = np.zeros((len(weights), matrix.x.width))
        kernels.weighted_sums(matrix.x.numbers, matrix.x.flags, matrix.rows, self._cast(weights), total)
        return total[:, matrix.slots]

    def level_sums(self, levels: np.ndarray, count: int) -> np.ndarray:
        """The sum of the rows at each of `count` levels: shape (count, columns), in float64."""
        matrix = self.compact()
        total = np.zeros((count, matrix.x.width))
        kernels.level_sums(matrix.x.numbers, matrix.x.flags, matrix.rows, levels.astype(np.intp), total)
        return total[:, matrix.slots]

    @property
    def _dtype(self) -> np.dtype:
        return self.x.numbers.dtype

    def _cast(self, weights: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(weights, self._dtype)

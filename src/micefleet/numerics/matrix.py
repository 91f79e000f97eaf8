"""Chosen rows and columns of a design, with the three products that every model needs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from micefleet.numerics import kernels
from micefleet.numerics.jit import LANES

_LINE_BYTES = 64
_NO_WEIGHTS = np.empty(0)


def padded(width: int) -> int:
    return -(-width // LANES) * LANES


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that begin on a cache line, so that a row touches no more lines than it must."""
    room = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + _LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, room, -room.__array_interface__["data"][0] % _LINE_BYTES)


def submatrix(square: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    return square.take(chosen, axis=0).take(chosen, axis=1)


def is_narrow(slots: int, width: int) -> bool:
    """Whether so few columns are worth copying out, given that kernels read whole rows."""
    return 2 * padded(slots) <= width


@dataclass(frozen=True, slots=True)
class Matrix:
    """`x[rows][:, slots]` without the copy. See `kernels` for the layout of `x` and `rows`."""

    x: np.ndarray
    rows: np.ndarray
    slots: np.ndarray

    @classmethod
    def select(cls, x: np.ndarray, rows: np.ndarray, slots: np.ndarray) -> "Matrix":
        if not is_narrow(len(slots), x.shape[1]):
            return cls(x, rows, slots)
        narrow = np.zeros((len(rows), padded(len(slots))), x.dtype)
        kernels.take(x, rows, slots, narrow)
        return cls(narrow, np.arange(len(rows), dtype=np.int32), np.arange(len(slots)))

    @classmethod
    def of(cls, dense: np.ndarray) -> "Matrix":
        """A float64 copy of an array of shape (rows, columns)."""
        x = np.zeros((len(dense), padded(dense.shape[1])))
        x[:, : dense.shape[1]] = dense
        return cls(x, np.arange(len(dense), dtype=np.int32), np.arange(dense.shape[1]))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Matrix":
        return Matrix(self.x, self.rows[chosen], self.slots)

    def tiles(self) -> Iterator[slice]:
        """Runs of rows that stay in cache from one product to the next."""
        height = max(1024, (1 << 22) // self.x.strides[0])
        return (slice(first, first + height) for first in range(0, max(len(self), 1), height))

    def dense(self) -> np.ndarray:
        out = np.empty((len(self), len(self.slots)), self.x.dtype)
        kernels.take(self.x, self.rows, self.slots, out)
        return out

    def gram(self, weights: np.ndarray | None = None, *, precise: bool = True) -> np.ndarray:
        """X' W X. If not `precise` it is twice as fast on a float32 design, and good to about 7 digits."""
        width = self.x.shape[1]
        total, tiles = (
            np.zeros((width, width)),
            aligned((2, 64, width), np.float64 if precise else self.x.dtype),
        )
        kernels.gram(self.x, self.rows, self._cast(_NO_WEIGHTS if weights is None else weights), tiles, total)
        return (
            total
            if len(self.slots) == width and (np.diff(self.slots) == 1).all()
            else submatrix(total, self.slots)
        )

    def scores(self, coefficients: np.ndarray) -> np.ndarray:
        """X b for each row b of `coefficients`: shape (len(coefficients), rows)."""
        spread = np.zeros((len(coefficients), self.x.shape[1]), self.x.dtype)
        spread[:, self.slots] = coefficients
        out = np.empty((len(coefficients), len(self.rows)), self.x.dtype)
        kernels.scores(self.x, self.rows, spread, out)
        return out

    def weighted_sums(self, weights: np.ndarray) -> np.ndarray:
        """X' w for each row w of `weights`: shape (len(weights), columns), in float64."""
        return kernels.weighted_sums(self.x, self.rows, self._cast(weights))[:, self.slots]

    def _cast(self, weights: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(weights, self.x.dtype)

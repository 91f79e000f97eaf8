"""Passes over chosen rows of a design, each fusing the gather with its arithmetic.

Throughout, `x` is C-contiguous float32 or float64 with a width that is a multiple of `LANES`, and `rows`
is int32. Nothing here checks bounds: call these through `Matrix`.
"""

import numpy as np

from micefleet.numerics.jit import (
    LANES,
    inlined,
    kernel,
    lane_sum,
    load,
    multiply,
    multiply_add,
    prefetch,
    splat,
    store,
    widen,
)

_AHEAD = 16
_LINE = 16


@inlined
def _prefetch_row(x: np.ndarray, rows: np.ndarray, position: int) -> None:
    width = x.shape[1]
    start = rows[min(position, len(rows) - 1)] * width
    for offset in range(0, width, _LINE):
        prefetch(x, start + offset)


@kernel
def gram(x: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sum of w x x' in float64. No weights at all means 1 each."""
    width = x.shape[1]
    height = 16 if width <= 32 else 64
    total = np.zeros((width, width))
    # A tile is kept in strips of LANES columns, so that the innermost loop reads two short runs.
    tile = np.empty(width * height)
    weighted = np.empty(width * height) if len(weights) else tile
    for first in range(0, len(rows), height):
        count = min(height, len(rows) - first)
        for t in range(count):
            _prefetch_row(x, rows, first + t + _AHEAD)
            start = rows[first + t] * width
            for j in range(0, width, LANES):
                cells = widen(load(x, start + j))
                store(tile, j * height + t * LANES, cells)
                if len(weights):
                    store(weighted, j * height + t * LANES, multiply(cells, widen(splat(weights[first + t]))))
        for j in range(0, width, LANES):
            for i in range(0, j + LANES, 4):
                corner = i * width + j
                a, b = load(total, corner), load(total, corner + width)
                c, d = load(total, corner + 2 * width), load(total, corner + 3 * width)
                left = np.uint64((i & -LANES) * height + (i & 4))
                right = j * height
                for _ in range(count):
                    cells = load(tile, right)
                    a = multiply_add(splat(weighted[left]), cells, a)
                    b = multiply_add(splat(weighted[left + np.uint64(1)]), cells, b)
                    c = multiply_add(splat(weighted[left + np.uint64(2)]), cells, c)
                    d = multiply_add(splat(weighted[left + np.uint64(3)]), cells, d)
                    left += np.uint64(LANES)
                    right += LANES
                store(total, corner, a)
                store(total, corner + width, b)
                store(total, corner + 2 * width, c)
                store(total, corner + 3 * width, d)
    for i in range(width):
        for j in range(i):
            total[i, j] = total[j, i]
    return total


@kernel
def scores(x: np.ndarray, rows: np.ndarray, coefficients: np.ndarray, out: np.ndarray) -> None:
    """out[s, i] = coefficients[s] . x[rows[i]], whatever other rows are asked for."""
    width = x.shape[1]
    for first in range(0, len(rows), 1024):
        for s in range(len(coefficients)):
            for i in range(first, min(first + 1024, len(rows))):
                _prefetch_row(x, rows, i + 2 * _AHEAD)
                start = rows[i] * width
                products = multiply(load(x, start), load(coefficients, s * width))
                for j in range(LANES, width, LANES):
                    products = multiply_add(load(x, start + j), load(coefficients, s * width + j), products)
                out[s, i] = lane_sum(products)


@kernel
def weighted_sums(x: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sum of weights[s, i] x[rows[i]]: runs of 256 rows in the precision of `x`, added in float64."""
    width = x.shape[1]
    total = np.zeros((len(weights), width))
    run = np.zeros(width, x.dtype)
    for first in range(0, len(rows), 256):
        stop = min(first + 256, len(rows))
        for s in range(len(weights)):
            for i in range(first, stop - 1, 2):
                _prefetch_row(x, rows, i + _AHEAD)
                _prefetch_row(x, rows, i + _AHEAD + 1)
                one, two = splat(weights[s, i]), splat(weights[s, i + 1])
                start, next_start = rows[i] * width, rows[i + 1] * width
                for j in range(0, width, LANES):
                    pair = multiply_add(one, load(x, start + j), load(run, j))
                    store(run, j, multiply_add(two, load(x, next_start + j), pair))
            for j in range(width):
                if (stop - first) & 1:
                    run[j] += weights[s, stop - 1] * x[rows[stop - 1], j]
                total[s, j] += run[j]
                run[j] = 0
    return total


@kernel
def replace(x: np.ndarray, rows: np.ndarray, first_slot: int, cells: np.ndarray, change: np.ndarray) -> None:
    """Write cells[s, i] to x[rows[i], first_slot + s].

    Unless `change` is empty, change[s] gains the sum of (new - old) times the mean of the old and new
    rows. Added to both its row and its column of a cross-product matrix, that brings it up to date.
    """
    width = x.shape[1]
    for i in range(len(rows)):
        row = rows[i]
        for s in range(len(cells)):
            step = np.float64(cells[s, i]) - x[row, first_slot + s]
            if len(change) and step != 0:
                steps = splat(step)
                for j in range(0, width, LANES):
                    at = s * width + j
                    store(change, at, multiply_add(steps, widen(load(x, row * width + j)), load(change, at)))
                change[s, first_slot + s] += 0.5 * step * step
            x[row, first_slot + s] = cells[s, i]


@kernel
def take(x: np.ndarray, rows: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rows)):
        for j in range(len(slots)):
            out[i, j] = x[rows[i], slots[j]]


@kernel
def transpose(by_slot: np.ndarray, x: np.ndarray) -> None:
    """x = by_slot.T, in tiles that stay in cache."""
    for first in range(0, len(x), 64):
        for slot in range(len(by_slot)):
            for row in range(first, min(first + 64, len(x))):
                x[np.uint64(row), slot] = by_slot[slot, np.uint64(row)]


@kernel
def _list_true(mask: np.ndarray, rows: np.ndarray) -> int:
    found = 0
    for row in range(len(mask)):
        rows[np.uint64(found)] = row
        found += mask[row]
    return found


def true_rows(mask: np.ndarray) -> np.ndarray:
    rows = np.empty(len(mask), np.int32)
    return rows[: _list_true(mask, rows)]

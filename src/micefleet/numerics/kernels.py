"""Passes over chosen rows of a design, each fusing the gather with its arithmetic.

Throughout, `x` is C-contiguous float32 or float64 with a width that is a multiple of `LANES`, and `rows`
is int32. Nothing here checks bounds: call these through `Matrix`.
"""

import numpy as np

from micefleet.numerics.jit import (
    LANES,
    fits_one_register,
    inlined,
    kernel,
    lane_sum,
    like,
    load,
    multiply,
    multiply_add,
    plus,
    prefetch,
    splat,
    store,
)

_AHEAD = 16
_LINE = 16


@inlined
def _prefetch_row(x: np.ndarray, rows: np.ndarray, position: int) -> None:
    width = x.shape[1]
    start = rows[np.uint64(min(position, len(rows) - 1))] * width
    for offset in range(0, width, _LINE):
        prefetch(x, start + offset)


@kernel
def gram(x: np.ndarray, rows: np.ndarray, weights: np.ndarray, tiles: np.ndarray, total: np.ndarray) -> None:
    """Set `total` to the sum of w x x'. No weights at all means 1 each.

    `tiles` is work space of shape (2, height, width). Each run of `height` rows is summed in its
    precision, and the runs are added in float64.
    """
    height, width = tiles.shape[1:]
    # A tile is kept in strips of LANES columns, so that the innermost loop reads two short runs.
    weighted = height * width if len(weights) else 0
    cells_at, zero = tiles.ravel(), like(tiles, splat(0.0))
    for first in range(0, len(rows), height):
        count, ahead = min(height, len(rows) - first), first + height
        for t in range(count):
            start = rows[first + t] * width
            for j in range(0, width, LANES):
                cells = like(tiles, load(x, start + j))
                store(tiles, j * height + t * LANES, cells)
                if weighted:
                    store(
                        tiles,
                        weighted + j * height + t * LANES,
                        multiply(cells, like(tiles, splat(weights[first + t]))),
                    )
        # Eight sums at once hide the latency of each, but in float64 only four fit the registers.
        together = 8 if fits_one_register(tiles) else 4
        share = -(-2 * height * LANES * together // (width * (width + LANES)))
        for j in range(0, width, LANES):
            for i in range(0, j + LANES, together):
                # The next tile's rows arrive while this one is multiplied.
                for position in range(ahead, min(ahead + share, first + 2 * height)):
                    _prefetch_row(x, rows, position)
                ahead += share
                a = b = c = d = e = f = g = h = zero
                left = cells_at[weighted + (i & -LANES) * height + (i & 4) :]
                for t in range(count):
                    cells, at = load(tiles, j * height + t * LANES), t * LANES
                    a = multiply_add(splat(left[at]), cells, a)
                    b = multiply_add(splat(left[at + 1]), cells, b)
                    c = multiply_add(splat(left[at + 2]), cells, c)
                    d = multiply_add(splat(left[at + 3]), cells, d)
                    if together == 8:
                        e = multiply_add(splat(left[at + 4]), cells, e)
                        f = multiply_add(splat(left[at + 5]), cells, f)
                        g = multiply_add(splat(left[at + 6]), cells, g)
                        h = multiply_add(splat(left[at + 7]), cells, h)
                sums = (a, b, c, d, e, f, g, h)
                for k in range(together):
                    corner = (i + k) * width + j
                    store(total, corner, plus(load(total, corner), like(total, sums[k])))
    for i in range(width):
        for j in range(i):
            total[i, j] = total[j, i]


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
        _prefetch_row(x, rows, i + _AHEAD)
        row = np.int64(np.uint32(rows[i]))
        for s in range(len(cells)):
            step = np.float64(cells[s, i]) - x[row, first_slot + s]
            if len(change) and step != 0:
                steps = splat(step)
                for j in range(0, width, LANES):
                    at = s * width + j
                    store(
                        change,
                        at,
                        multiply_add(steps, like(change, load(x, row * width + j)), load(change, at)),
                    )
                change[s, first_slot + s] += 0.5 * step * step
            x[row, first_slot + s] = cells[s, i]


@kernel
def take(x: np.ndarray, rows: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rows)):
        for j in range(len(slots)):
            out[i, j] = x[rows[i], slots[j]]


@kernel
def standardise(values: np.ndarray, centre: float, scale: float, out: np.ndarray) -> None:
    """out = (values - centre) / scale, 0 for NaN, and small enough that its squares fit in float32."""
    for i in range(len(values)):
        standard = (values[i] - centre) / scale
        out[i] = min(max(standard, -1e17), 1e17) if standard == standard else 0


@kernel
def moments(values: np.ndarray, centre: float) -> tuple[float, float, float, float]:
    """The sums of the deviations from `centre` and of their squares, and the extremes."""
    total, squares, low, high = 0.0, 0.0, np.inf, -np.inf
    for value in values:
        total += value - centre
        squares += (value - centre) ** 2
        low, high = value if value < low else low, value if value > high else high
    return total, squares, low, high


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

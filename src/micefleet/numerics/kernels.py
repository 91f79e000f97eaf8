"""Passes over chosen rows of a design, each fusing the gather with its arithmetic.

Throughout, `x` and `flags` are the two parts of a `Packed`, and `rows` is int32. Nothing here checks bounds:
call these through `Packed` and `Matrix`.
"""

from typing import Any

import numpy as np

from micefleet.numerics.jit import (
    LANES,
    WIDE,
    add_where_bits,
    fold,
    inlined,
    kernel,
    lane_sum,
    like,
    load,
    load_bits,
    load_wide,
    lowest_bit,
    multiply,
    multiply_add,
    plus,
    prefetch,
    registers,
    splat,
    store,
    wide_zeros,
)

TILE_ROWS = 64
_AHEAD = 64
_LINE = 16
RUN = 256


@inlined
def prefetch_row(x: np.ndarray, rows: np.ndarray, position: int) -> None:
    width = x.shape[1]
    start = rows[np.uint64(min(position, len(rows) - 1))] * width
    prefetch(x, start)
    for offset in range(_LINE, width, _LINE):
        prefetch(x, start + offset)


@inlined
def strip_of(x: np.ndarray, flags: np.ndarray, row: int, slot: int) -> Any:
    """`LANES` cells of a row, from a slot that is a multiple of `LANES`."""
    if slot < x.shape[1]:
        return load(x, row * x.shape[1] + slot)
    return like(x, load_bits(flags, row * flags.shape[1] + ((slot - x.shape[1]) >> 3)))


@inlined
def _cell(x: np.ndarray, flags: np.ndarray, row: int, slot: int) -> float:
    if slot < x.shape[1]:
        return x[np.uint64(row), np.uint64(slot)]
    return flags[np.uint64(row), np.uint64((slot - x.shape[1]) >> 3)] >> (slot & 7) & 1


@inlined
def next_slot(word: np.uint64, place: int) -> tuple[np.uint64, np.uint64]:
    """The slot of the lowest bit in a row's word at this place, and the word without that bit."""
    return np.uint64(64 * place) + lowest_bit(word), word & (word - np.uint64(1))


@kernel
def gram(
    x: np.ndarray,
    flags: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    width: int,
    tiles: np.ndarray,
    total: np.ndarray,
) -> None:
    """Add the sum of w x x' over the first `width` slots to the lower half of `total`, and mirror it all.

    No weights at all means 1 each. The columns of `total` are padded to a multiple of `WIDE`. `tiles` is flat
    zeros, with room for two runs of `TILE_ROWS` such rows. Each run is summed in their precision, and the
    runs in float64.
    """
    stride, height = total.shape[1], TILE_ROWS
    # A tile is kept in strips of WIDE columns, so that the innermost loop reads two short runs.
    weighted = height * stride if len(weights) else 0
    zero = wide_zeros(tiles)
    # Eight sums at once hide the latency of each, and fill half the registers.
    together = 8 // registers(zero)
    share = 1 + 2 * height * WIDE * together // (width * (width + (width & LANES)))
    for first in range(0, len(rows), height):
        count, ahead = min(height, len(rows) - first), first + height
        for j in range(0, width, LANES):
            corner = (j & -WIDE) * height + (j & LANES)
            for t in range(count):
                cells = like(tiles, strip_of(x, flags, rows[np.uint64(first + t)], j))
                store(tiles, corner + t * WIDE, cells)
                if weighted:
                    cells = multiply(cells, splat(weights[np.uint64(first + t)], cells))
                    store(tiles, weighted + corner + t * WIDE, cells)
        for j in range(0, width, WIDE):
            for i in range(j, width, together):
                # The next tile's rows arrive while this one is multiplied.
                for position in range(ahead, min(ahead + share, first + 2 * height)):
                    prefetch_row(x, rows, position)
                ahead += share
                a = b = c = d = e = f = g = h = zero
                left = tiles[weighted + (i & -WIDE) * height + (i & WIDE - 1) :]
                for t in range(count):
                    strip, at = load_wide(tiles, j * height + t * WIDE), t * WIDE
                    a = multiply_add(splat(left[at], zero), strip, a)
                    b = multiply_add(splat(left[at + 1], zero), strip, b)
                    if together > 2:
                        c = multiply_add(splat(left[at + 2], zero), strip, c)
                        d = multiply_add(splat(left[at + 3], zero), strip, d)
                    if together > 4:
                        e = multiply_add(splat(left[at + 4], zero), strip, e)
                        f = multiply_add(splat(left[at + 5], zero), strip, f)
                        g = multiply_add(splat(left[at + 6], zero), strip, g)
                        h = multiply_add(splat(left[at + 7], zero), strip, h)
                sums = (a, b, c, d, e, f, g, h)
                for k in range(together):
                    corner = (i + k) * stride + j
                    store(total, corner, plus(load_wide(total, corner), like(total, sums[k])))
    for i in range(len(total)):
        for j in range(i):
            total[j, i] = total[i, j]


@kernel
def flag_products(
    x: np.ndarray,
    flags: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    work: tuple[np.ndarray, np.ndarray],
    total: np.ndarray,
) -> None:
    """The flags' rows of `gram`, in float64, at a cost that follows the flags that are set.

    `work` has room for a row's slots as uint64, and for its numbers.
    """
    (slots, cells), numbers, stride = work, x.shape[1], total.shape[1]
    size = (len(total) - numbers) >> 3
    for i in range(len(rows)):
        prefetch_row(x, rows, i + WIDE)
        row, count, weight = rows[i], 0, np.float64(weights[i]) if len(weights) else 1.0
        for j in range(0, numbers, LANES):
            strip = like(cells, load(x, row * numbers + j))
            store(cells, j, multiply(strip, splat(weight, strip)))
        for first in range(0, size, 8):
            word = np.uint64(0)
            for byte in range(min(8, size - first)):
                word |= np.uint64(flags[np.uint64(row), np.uint64(first + byte)]) << np.uint64(8 * byte)
            while word:
                slot, word = next_slot(word, first >> 3)
                slots[np.uint64(count)] = np.uint64(numbers) + slot
                count += 1
        for k in range(count):
            slot = slots[np.uint64(k)]
            for j in range(0, numbers, LANES):
                at = np.intp(slot) * stride + j
                store(total, at, plus(load(total, at), load(cells, j)))
            for j in range(k + 1):
                total[slot, slots[np.uint64(j)]] += weight


@kernel
def scores(
    x: np.ndarray, flags: np.ndarray, rows: np.ndarray, coefficients: np.ndarray, out: np.ndarray
) -> None:
    """out[s, i] = coefficients[s] . x[rows[i]], whatever other rows are asked for. `out` has 3 to spare."""
    width, numbers, size = coefficients.shape[1], x.shape[1], flags.shape[1]
    zeros = wide_zeros(x)
    for first in range(0, len(rows), RUN):
        stop = min(first + RUN, len(rows))
        for s in range(len(coefficients)):
            for i in range(first, stop, 4):
                for position in range(i + _AHEAD, i + _AHEAD + 4):
                    prefetch_row(x, rows, position)
                # Four rows at once hide the latency of each sum. The last stands in for any past the end.
                one, two = rows[np.uint64(i)], rows[np.uint64(min(i + 1, stop - 1))]
                three, four = rows[np.uint64(min(i + 2, stop - 1))], rows[np.uint64(min(i + 3, stop - 1))]
                e = f = g = h = zeros
                for byte in range(0, size, 2):
                    wide = load_wide(coefficients, s * width + numbers + 8 * byte)
                    e = add_where_bits(flags, one * size + byte, wide, e)
                    f = add_where_bits(flags, two * size + byte, wide, f)
                    g = add_where_bits(flags, three * size + byte, wide, g)
                    h = add_where_bits(flags, four * size + byte, wide, h)
                a, b, c, d = fold(e), fold(f), fold(g), fold(h)
                for j in range(0, numbers, LANES):
                    strip = load(coefficients, s * width + j)
                    a = multiply_add(load(x, one * numbers + j), strip, a)
                    b = multiply_add(load(x, two * numbers + j), strip, b)
                    c = multiply_add(load(x, three * numbers + j), strip, c)
                    d = multiply_add(load(x, four * numbers + j), strip, d)
                for k, products in enumerate((a, b, c, d)):
                    out[s, np.uint64(i + k)] = lane_sum(products)


@inlined
def _add_rows(
    x: np.ndarray, flags: np.ndarray, rows: np.ndarray, weights: np.ndarray, total: np.ndarray
) -> None:
    """Add the sum of weights[i] x[rows[i]] to `total`, working in the precision of the weights."""
    numbers, size, whole, zeros = x.shape[1], flags.shape[1], len(rows) & -2, wide_zeros(weights)
    for j in range(0, numbers, LANES):
        a = b = fold(zeros)
        for i in range(0, whole, 2):
            one, two = np.uint64(i), np.uint64(i + 1)
            a = multiply_add(splat(weights[one], a), like(weights, load(x, rows[one] * numbers + j)), a)
            b = multiply_add(splat(weights[two], a), like(weights, load(x, rows[two] * numbers + j)), b)
        if whole < len(rows):
            a = multiply_add(splat(weights[whole], a), like(weights, load(x, rows[whole] * numbers + j)), a)
        store(total, j, plus(load(total, j), like(total, plus(a, b))))
    for byte in range(0, size, 2):
        c = d = zeros
        for i in range(0, whole, 2):
            one, two = np.uint64(i), np.uint64(i + 1)
            c = add_where_bits(flags, rows[one] * size + byte, splat(weights[one], c), c)
            d = add_where_bits(flags, rows[two] * size + byte, splat(weights[two], c), d)
        if whole < len(rows):
            c = add_where_bits(flags, rows[whole] * size + byte, splat(weights[whole], c), c)
        j = numbers + 8 * byte
        store(total, j, plus(load_wide(total, j), like(total, plus(c, d))))


@kernel
def weighted_sums(
    x: np.ndarray, flags: np.ndarray, rows: np.ndarray, weights: np.ndarray, total: np.ndarray
) -> None:
    """Add the sum of weights[s, i] x[rows[i]] to total[s], in float64 between runs of rows."""
    for first in range(0, len(rows), RUN):
        run = slice(first, first + RUN)
        for s in range(len(weights)):
            _add_rows(x, flags, rows[run], weights[s][run], total[s])


@kernel
def level_sums(
    x: np.ndarray, flags: np.ndarray, rows: np.ndarray, levels: np.ndarray, total: np.ndarray
) -> None:
    """Add x[rows[i]] to total[levels[i]]."""
    width = total.shape[1]
    for i in range(len(rows)):
        prefetch_row(x, rows, i + WIDE)
        for j in range(0, width, LANES):
            at = levels[i] * width + j
            store(total, at, plus(load(total, at), like(total, strip_of(x, flags, rows[i], j))))


@kernel
def slot_sums(x: np.ndarray, slot: int, levels: np.ndarray, total: np.ndarray) -> None:
    """Add x[i, slot] to total[levels[i]]."""
    for i in range(len(x)):
        total[np.uint64(levels[i])] += x[i, np.uint64(slot)]


@kernel
def spread(values: np.ndarray, levels: np.ndarray, x: np.ndarray, slot: int) -> None:
    """Write values[levels[i]] to x[i, slot]."""
    for i in range(len(x)):
        x[i, np.uint64(slot)] = values[np.uint64(levels[i])]


@kernel
def replace(
    x: np.ndarray,
    flags: np.ndarray,
    rows: np.ndarray,
    slots: np.ndarray,
    cells: np.ndarray,
    change: np.ndarray,
    moved: np.ndarray,
    steps: np.ndarray,
) -> None:
    """Write cells[s, i] to x[rows[i], slots[s]].

    Unless `change` is empty, change[s] gains the sum of (new - old) times the mean of the old and new
    rows. Added to both its row and its column of a cross-product matrix, that brings it up to date.
    `moved` and `steps` are work space for `RUN` rows.
    """
    height = min(RUN, 1 + 8192 // x.shape[1])
    for first in range(0, len(rows), height):
        run = rows[first : first + height]
        for s in range(len(cells)):
            slot, new = slots[s], cells[s][first : first + height]
            if len(change):
                count, squares = 0, 0.0
                for i in range(len(run)):
                    prefetch_row(x, rows, first + i + _AHEAD)
                    step = np.float64(new[i]) - _cell(x, flags, run[i], slot)
                    moved[np.uint64(count)], steps[np.uint64(count)] = run[i], step
                    count += step != 0
                    squares += step * step
                _add_rows(x, flags, moved[:count], steps, change[s])
                change[s, slot] += 0.5 * squares
            byte, bit = np.uint64((slot - x.shape[1]) >> 3), slot & 7
            for i in range(len(run)):
                row = np.uint64(run[i])
                if slot < x.shape[1]:
                    x[row, np.uint64(slot)] = new[i]
                else:
                    flags[row, byte] = flags[row, byte] & ~(1 << bit) | (new[i] != 0) << bit


@kernel
def take(x: np.ndarray, flags: np.ndarray, rows: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
    # Of a row that is mostly left out, only the lines that are wanted are asked for.
    scattered = x.shape[1] > _LINE * len(slots)
    for i in range(len(rows)):
        if scattered:
            for slot in slots:
                prefetch(x, rows[min(i + 4, len(rows) - 1)] * x.shape[1] + slot)
        else:
            prefetch_row(x, rows, i + 4)
        row, cells = rows[i], out[i]
        for j in range(len(slots)):
            cells[j] = _cell(x, flags, row, slots[j])


@kernel
def transpose(by_slot: np.ndarray, x: np.ndarray) -> None:
    """x = by_slot.T, in tiles that stay in cache."""
    for first in range(0, len(x), 64):
        for slot in range(len(by_slot)):
            for row in range(first, min(first + 64, len(x))):
                x[np.uint64(row), slot] = by_slot[slot, np.uint64(row)]

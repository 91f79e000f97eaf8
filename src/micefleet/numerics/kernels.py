"""Passes over chosen rows of a design, each fusing the gather with its arithmetic.

Throughout, `x` and `flags` are the two parts of a `Packed`, and `rows` is int32. `strips` has the first slot
of each run of `LANES` that is wanted, rising; those of flags come in pairs. Results have just those columns.
Nothing here checks bounds: call these through `Packed` and `Matrix`.
"""

from typing import Any

import numpy as np

from micefleet.numerics.jit import (
    LANES,
    WIDE,
    add_where_bits,
    fold,
    four_sums,
    have_bit,
    inlined,
    kernel,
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
def prefetch_strips(x: np.ndarray, rows: np.ndarray, position: int, strips: np.ndarray) -> None:
    """`strips` are of numbers."""
    start = rows[np.uint64(min(position, len(rows) - 1))] * x.shape[1]
    for slot in strips:
        prefetch(x, start + slot)


@inlined
def of_numbers(x: np.ndarray, strips: np.ndarray) -> np.ndarray:
    count = len(strips)
    while count and strips[count - 1] >= x.shape[1]:
        count -= 1
    return strips[:count]


@inlined
def strip_of(x: np.ndarray, flags: np.ndarray, row: int, slot: int) -> Any:
    """`LANES` cells of a row, from a slot that is a multiple of `LANES`."""
    if slot < x.shape[1]:
        return load(x, row * x.shape[1] + slot)
    return like(x, load_bits(flags, row * flags.shape[1] + ((slot - x.shape[1]) >> 3)))


@inlined
def _byte(x: np.ndarray, strips: np.ndarray, place: int) -> int:
    """Where a row's flags hold one of the strips."""
    return (strips[np.uint64(place)] - x.shape[1]) >> 3


@inlined
def _cell(x: np.ndarray, flags: np.ndarray, row: int, slot: int) -> float:
    if slot < x.shape[1]:
        return x[np.uint64(row), np.uint64(slot)]
    return flags[np.uint64(row), np.uint64((slot - x.shape[1]) >> 3)] >> (slot & 7) & 1


@inlined
def next_slot(word: np.uint64, place: int) -> tuple[np.uint64, np.uint64]:
    """The slot of the lowest bit in a row's word at this place, and the word without that bit."""
    return np.uint64(64 * place) + lowest_bit(word), word & (word - np.uint64(1))


@inlined
def add_wide(total: np.ndarray, offset: int, sums: Any) -> None:
    store(total, offset, plus(load_wide(total, offset), like(total, sums)))


@inlined
def _add_flagged_rows(
    x: np.ndarray,
    flags: np.ndarray,
    rows: np.ndarray,
    strips: np.ndarray,
    tile: np.ndarray,
    tile_flags: np.ndarray,
    total: np.ndarray,
) -> None:
    """To each flag's row of `total`, up to the diagonal, add the rows of a `gram` tile that have the flag."""
    dense, present = len(strips) - len(tile_flags), ~np.uint64(0) >> np.uint64(TILE_ROWS - len(rows))
    for k in range(len(tile_flags)):
        byte = np.uint64(_byte(x, strips, dense + k))
        for t in range(len(rows)):
            tile_flags[k, t] = flags[np.uint64(rows[t]), byte]
    for i in range(LANES * dense, LANES * len(strips)):
        flagged = have_bit(tile_flags, (i // LANES - dense) * TILE_ROWS, i % LANES) & present
        for j in range(0, i + 1 if flagged else 0, 3 * WIDE):
            # Strips past the diagonal repeat the last, and are thrown away.
            second, third, left = min(j + WIDE, i & -WIDE), min(j + 2 * WIDE, i & -WIDE), flagged
            a = b = c = wide_zeros(tile)
            while left:
                t, left = next_slot(left, 0)
                a = plus(a, load_wide(tile, j * TILE_ROWS + np.intp(t) * WIDE))
                b = plus(b, load_wide(tile, second * TILE_ROWS + np.intp(t) * WIDE))
                c = plus(c, load_wide(tile, third * TILE_ROWS + np.intp(t) * WIDE))
            for part, sums in enumerate((a, b, c)):
                if j + part * WIDE <= i:
                    add_wide(total, i * total.shape[1] + j + part * WIDE, sums)


@kernel
def gram(
    x: np.ndarray,
    flags: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    strips: np.ndarray,
    tiles: np.ndarray,
    tile_flags: np.ndarray,
    total: np.ndarray,
) -> None:
    """Add the sum of w x x' to the lower half of `total`, and mirror it all.

    No weights at all means 1 each. The columns of `total` are padded to a multiple of `WIDE`. `tiles` is flat
    zeros, with room for two runs of `TILE_ROWS` such rows. Each run is summed in their precision, and the
    runs in float64. `tile_flags` has room for `TILE_ROWS` bytes of each strip of flags.
    """
    stride, height, width, numbers = total.shape[1], TILE_ROWS, LANES * len(strips), of_numbers(x, strips)
    # A tile is kept in strips of WIDE columns, so that the innermost loop reads two short runs.
    weighted = height * stride if len(weights) else 0
    zero = wide_zeros(tiles)
    # Eight sums at once hide the latency of each, and fill half the registers.
    together = 8 // registers(zero)
    dense = LANES * len(numbers)
    share = 1 + 2 * height * WIDE * together // max(dense * (dense + (dense & LANES)), 1)
    for first in range(0, len(rows), height):
        count, ahead = min(height, len(rows) - first), first + height
        for j in range(0, width, LANES):
            corner, slot = (j & -WIDE) * height + (j & LANES), strips[j // LANES]
            if not weighted or j < dense:
                for t in range(count):
                    cells = like(tiles, strip_of(x, flags, rows[np.uint64(first + t)], slot))
                    store(tiles, corner + t * WIDE, cells)
            for t in range(count if weighted else 0):
                cells = like(tiles, strip_of(x, flags, rows[np.uint64(first + t)], slot))
                cells = multiply(cells, splat(weights[np.uint64(first + t)], cells))
                store(tiles, weighted + corner + t * WIDE, cells)
        if len(tile_flags):
            _add_flagged_rows(
                x, flags, rows[first : first + count], strips, tiles[weighted:], tile_flags, total
            )
        for j in range(0, dense, WIDE):
            for i in range(j, dense, together):
                # The next tile's rows arrive while this one is multiplied.
                for position in range(ahead, min(ahead + share, first + 2 * height)):
                    prefetch_strips(x, rows, position, numbers)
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
                    add_wide(total, (i + k) * stride + j, sums[k])
    for i in range(len(total)):
        for j in range(i):
            total[j, i] = total[i, j]


@kernel
def flag_products(
    x: np.ndarray,
    flags: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    strips: np.ndarray,
    work: tuple[np.ndarray, np.ndarray],
    total: np.ndarray,
) -> None:
    """The flags' rows of `gram`, in float64, at a cost that follows the flags that are set.

    `work` has room for a row's slots as uint64, and for its numbers.
    """
    (slots, cells), dense, stride = work, of_numbers(x, strips), total.shape[1]
    numbers, size = LANES * len(dense), len(strips) - len(dense)
    for i in range(len(rows)):
        prefetch_strips(x, rows, i + WIDE, dense)
        row, count, weight = rows[i], 0, np.float64(weights[i]) if len(weights) else 1.0
        for j in range(len(dense)):
            strip = like(cells, load(x, row * x.shape[1] + dense[j]))
            store(cells, j * LANES, multiply(strip, splat(weight, strip)))
        for first in range(0, size, 8):
            word = np.uint64(0)
            for byte in range(min(8, size - first)):
                at = np.uint64(_byte(x, strips, len(dense) + first + byte))
                word |= np.uint64(flags[np.uint64(row), at]) << np.uint64(8 * byte)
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
    x: np.ndarray,
    flags: np.ndarray,
    rows: np.ndarray,
    strips: np.ndarray,
    coefficients: np.ndarray,
    out: np.ndarray,
) -> None:
    """out[s, i] = coefficients[s] . x[rows[i]], whatever other rows are asked for. `out` has 3 to spare."""
    width, numbers, size, dense = coefficients.shape[1], x.shape[1], flags.shape[1], of_numbers(x, strips)
    zeros = wide_zeros(x)
    for first in range(0, len(rows), RUN):
        for s in range(len(coefficients)):
            for i in range(first, min(first + RUN, len(rows)), 4):
                # Four rows at once hide the latency of each sum.
                (one, two, three, four), later = _four(rows, i), _four(rows, i + _AHEAD)
                e = f = g = h = zeros
                for j in range(len(dense), len(strips), 2):
                    wide, byte = load_wide(coefficients, s * width + LANES * j), _byte(x, strips, j)
                    e = add_where_bits(flags, one * size + byte, wide, e)
                    f = add_where_bits(flags, two * size + byte, wide, f)
                    g = add_where_bits(flags, three * size + byte, wide, g)
                    h = add_where_bits(flags, four * size + byte, wide, h)
                a, b, c, d = fold(e), fold(f), fold(g), fold(h)
                for j in range(len(dense)):
                    strip, slot = load(coefficients, s * width + LANES * j), dense[j]
                    for row in later:
                        prefetch(x, row * numbers + slot)
                    a = multiply_add(load(x, one * numbers + slot), strip, a)
                    b = multiply_add(load(x, two * numbers + slot), strip, b)
                    c = multiply_add(load(x, three * numbers + slot), strip, c)
                    d = multiply_add(load(x, four * numbers + slot), strip, d)
                store(out, s * out.shape[1] + i, four_sums((a, b, c, d)))


@inlined
def _four(rows: np.ndarray, first: int) -> tuple[int, int, int, int]:
    """The last row stands in for any past the end."""
    at, last = np.uint64(first), len(rows) - 1
    if first + 3 <= last:
        return rows[at], rows[at + np.uint64(1)], rows[at + np.uint64(2)], rows[at + np.uint64(3)]
    return rows[min(first, last)], rows[min(first + 1, last)], rows[min(first + 2, last)], rows[last]


@inlined
def _add_rows(
    x: np.ndarray,
    flags: np.ndarray,
    rows: np.ndarray,
    strips: np.ndarray,
    weights: np.ndarray,
    total: np.ndarray,
) -> None:
    """Add the sum of weights[i] x[rows[i]] to `total`, working in the precision of the weights."""
    numbers, size, whole, zeros = x.shape[1], flags.shape[1], len(rows) & -2, wide_zeros(weights)
    dense = len(of_numbers(x, strips))
    for j in range(dense):
        a = b = fold(zeros)
        slot = strips[j]
        for i in range(0, whole, 2):
            one, two = np.uint64(i), np.uint64(i + 1)
            a = multiply_add(splat(weights[one], a), like(weights, load(x, rows[one] * numbers + slot)), a)
            b = multiply_add(splat(weights[two], a), like(weights, load(x, rows[two] * numbers + slot)), b)
        if whole < len(rows):
            a = multiply_add(
                splat(weights[whole], a), like(weights, load(x, rows[whole] * numbers + slot)), a
            )
        store(total, LANES * j, plus(load(total, LANES * j), like(total, plus(a, b))))
    for j in range(dense, len(strips), 2):
        c = d = zeros
        byte = _byte(x, strips, j)
        for i in range(0, whole, 2):
            one, two = np.uint64(i), np.uint64(i + 1)
            c = add_where_bits(flags, rows[one] * size + byte, splat(weights[one], c), c)
            d = add_where_bits(flags, rows[two] * size + byte, splat(weights[two], c), d)
        if whole < len(rows):
            c = add_where_bits(flags, rows[whole] * size + byte, splat(weights[whole], c), c)
        add_wide(total, LANES * j, plus(c, d))


@kernel
def weighted_sums(
    x: np.ndarray,
    flags: np.ndarray,
    rows: np.ndarray,
    strips: np.ndarray,
    weights: np.ndarray,
    total: np.ndarray,
) -> None:
    """Add the sum of weights[s, i] x[rows[i]] to total[s], in float64 between runs of rows."""
    for first in range(0, len(rows), RUN):
        run = slice(first, first + RUN)
        for s in range(len(weights)):
            _add_rows(x, flags, rows[run], strips, weights[s][run], total[s])


@kernel
def level_sums(
    x: np.ndarray,
    flags: np.ndarray,
    rows: np.ndarray,
    strips: np.ndarray,
    levels: np.ndarray,
    total: np.ndarray,
) -> None:
    """Add x[rows[i]] to total[levels[i]]."""
    dense = of_numbers(x, strips)
    for i in range(len(rows)):
        prefetch_strips(x, rows, i + WIDE, dense)
        for j in range(len(strips)):
            at = levels[i] * total.shape[1] + LANES * j
            store(total, at, plus(load(total, at), like(total, strip_of(x, flags, rows[i], strips[j]))))


@kernel
def slot_sums(x: np.ndarray, slot: int, levels: np.ndarray, total: np.ndarray) -> None:
    """Add x[i, slot] to total[levels[i]]."""
    for i in range(len(x)):
        prefetch(x, (i + _AHEAD) * x.shape[1] + slot)
        total[np.uint64(levels[i])] += x[i, np.uint64(slot)]


@kernel
def spread(values: np.ndarray, levels: np.ndarray, x: np.ndarray, slot: int) -> None:
    """Write values[levels[i]] to x[i, slot]."""
    for i in range(len(x)):
        prefetch(x, (i + _AHEAD) * x.shape[1] + slot)
        x[i, np.uint64(slot)] = values[np.uint64(levels[i])]


@kernel
def replace_sums(
    sums: np.ndarray, slot: int, values: np.ndarray, from_zeros: bool, change: np.ndarray
) -> None:
    """As `replace`, for groups of rows that share one value in this slot, and for their `level_sums`."""
    squares, width = 0.0, sums.shape[1]
    for group in range(len(sums)):
        size, own = sums[group, 0], sums[group]
        if from_zeros:
            own[slot] = 0
        step = values[group] - own[slot] / size
        for j in range(0, width, LANES):
            strip = load(own, j)
            store(change, j, multiply_add(strip, splat(step, strip), load(change, j)))
        squares, own[slot] = squares + size * step * step, size * values[group]
    change[slot] += 0.5 * squares


@inlined
def _set_cell(x: np.ndarray, flags: np.ndarray, row: int, slot: int, value: float) -> None:
    if slot < x.shape[1]:
        x[np.uint64(row), np.uint64(slot)] = value
    else:
        at, bit = (np.uint64(row), np.uint64((slot - x.shape[1]) >> 3)), slot & 7
        flags[at] = flags[at] & ~(1 << bit) | (value != 0) << bit


@kernel
def replace(
    x: np.ndarray,
    flags: np.ndarray,
    rows: np.ndarray,
    slots: np.ndarray,
    cells: np.ndarray,
    change: np.ndarray,
    work: tuple,
) -> None:
    """Write cells[s, i] to x[rows[i], slots[s]].

    Unless `change` is empty, change[s] gains the sum of (new - old) times the mean of the old and new
    rows. Added to both its row and its column of a cross-product matrix, that brings it up to date.
    `work` has all strips, and room for `RUN` rows and for their steps.
    """
    strips, moved, steps = work
    height = min(RUN, 1 + 4096 // x.shape[1])
    for first in range(0, len(rows), height):
        run = rows[first : first + height]
        for s in range(len(cells)):
            slot, new = slots[s], cells[s][first : first + height]
            if len(change):
                count, squares = 0, 0.0
                for i in range(len(run)):
                    if not s:
                        prefetch_row(x, rows, first + i + _AHEAD)
                    step = np.float64(new[i]) - _cell(x, flags, run[i], slot)
                    moved[np.uint64(count)], steps[np.uint64(count)] = run[i], step
                    count += step != 0
                    squares += step * step
                _add_rows(x, flags, moved[:count], strips, steps, change[s])
                change[s, slot] += 0.5 * squares
            for i in range(len(run)):
                _set_cell(x, flags, run[i], slot, new[i])


@kernel
def replace_by_bin(
    x: np.ndarray,
    flags: np.ndarray,
    rows: np.ndarray,
    slot: int,
    new: np.ndarray,
    bins: np.ndarray,
    halves: np.ndarray,
    change: np.ndarray,
) -> None:
    """As `replace` for one slot, in float32. A row's part of the change goes to each of its three `bins`.

    `halves` is a row of zeros, but for 0.5 in that slot.
    """
    width = len(halves)
    for i in range(len(rows)):
        row, later = rows[i], rows[np.uint64(min(i + WIDE, len(rows) - 1))]
        prefetch(bins, 3 * later)
        step, own = splat(new[i] - _cell(x, flags, row, slot), load(halves, 0)), bins[np.uint64(row)]
        one, two, three = own[0] * width, own[1] * width, own[2] * width
        for j in range(0, width, LANES):
            prefetch(x, later * x.shape[1] + j)
            mean = multiply_add(load(halves, j), step, strip_of(x, flags, row, j))
            store(change, one + j, multiply_add(mean, step, load(change, one + j)))
            store(change, two + j, multiply_add(mean, step, load(change, two + j)))
            store(change, three + j, multiply_add(mean, step, load(change, three + j)))
        _set_cell(x, flags, row, slot, new[i])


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

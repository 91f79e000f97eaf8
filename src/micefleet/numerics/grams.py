"""Kernels for the cross-products of chosen rows of a design. Call them through `Matrix`."""

import numpy as np

from micefleet.numerics.jit import (
    LANES,
    WIDE,
    have_bit,
    inlined,
    kernel,
    like,
    load,
    load_wide,
    multiply,
    multiply_add,
    plus,
    registers,
    splat,
    store,
    wide_zeros,
)
from micefleet.numerics.rows import add_wide, byte_of, next_slot, of_numbers, prefetch_strips, strip_of

TILE_ROWS = 64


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
        byte = np.uint64(byte_of(x, strips, dense + k))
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
                at = np.uint64(byte_of(x, strips, len(dense) + first + byte))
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

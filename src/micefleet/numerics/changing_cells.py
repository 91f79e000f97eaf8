"""Kernels for cross-products that are split into the cells that never change and the few that do."""

import numpy as np

from micefleet.numerics.jit import (
    LANES,
    WIDE,
    kernel,
    load_wide,
    multiply_add,
    prefetch,
    splat,
    store,
    wide_zeros,
)
from micefleet.numerics.rows import add_wide, next_slot, prefetch_row, strip_of


@kernel
def fixed_cells(
    x: np.ndarray, flags: np.ndarray, rows: np.ndarray, changing: np.ndarray, out: np.ndarray
) -> None:
    """The rows, with zeros in the slots that have a bit in `changing`."""
    for i in range(len(rows)):
        for j in range(0, out.shape[1], LANES):
            store(out, i * out.shape[1] + j, strip_of(x, flags, rows[i], j))
        for place in range(changing.shape[1]):
            word = changing[rows[i], place]
            while word:
                slot, word = next_slot(word, place)
                out[i, slot] = 0


@kernel
def changing_products(
    x: np.ndarray, flags: np.ndarray, rows: np.ndarray, changing: np.ndarray, work: tuple, total: np.ndarray
) -> None:
    """Add to `total` each changing cell times its row, in which such cells are halved.

    With its transpose, that is what the rows' cross-products have beyond those of `fixed_cells`.
    `work` has zeros for a tile of rows, in strips of `WIDE` columns; and for each slot, room to list the
    tile's rows in which it changes, their cells, and how many they are.
    """
    tile, places, values, counts = work
    width, (strips, height, _) = len(total), tile.shape
    for first in range(0, len(rows), height):
        counts[:] = 0
        for t in range(min(height, len(rows) - first)):
            row = rows[first + t]
            prefetch_row(x, rows, first + t + 4)
            prefetch(changing, rows[min(first + t + 4, len(rows) - 1)] * changing.shape[1])
            for j in range(0, width, LANES):
                store(tile, (j & -WIDE) * height + t * WIDE + (j & LANES), strip_of(x, flags, row, j))
            for place in range(changing.shape[1]):
                word = changing[row, place]
                while word:
                    slot, word = next_slot(word, place)
                    cell, at = (slot // np.uint64(WIDE), np.uint64(t), slot % np.uint64(WIDE)), counts[slot]
                    places[slot, at], values[slot, at], counts[slot] = t * WIDE, tile[cell], at + np.uint64(1)
                    tile[cell] /= 2
        ahead = first + height
        for strip in range(0, strips, 4):
            # Strips past the last repeat it, and are thrown away.
            one, two = tile[strip], tile[min(strip + 1, strips - 1)]
            three, four = tile[min(strip + 2, strips - 1)], tile[min(strip + 3, strips - 1)]
            for slot in range(width):
                if slot & 1 and ahead < first + 2 * height:
                    # The next tile's rows arrive while this one is multiplied.
                    prefetch_row(x, rows, ahead)
                    ahead += 1
                a = b = c = d = wide_zeros(tile)
                for k in range(counts[slot]):
                    at, value = places[slot, k], splat(values[slot, k], a)
                    a, b = (
                        multiply_add(value, load_wide(one, at), a),
                        multiply_add(value, load_wide(two, at), b),
                    )
                    c = multiply_add(value, load_wide(three, at), c)
                    d = multiply_add(value, load_wide(four, at), d)
                for part, sums in enumerate((a, b, c, d)):
                    if strip + part < strips:
                        add_wide(total, slot * total.shape[1] + (strip + part) * WIDE, sums)


@kernel
def add_transpose(total: np.ndarray, symmetric: np.ndarray) -> None:
    """total += total.T + symmetric, in squares that stay in cache."""
    for first in range(0, len(total), LANES):
        for j in range(first + LANES):
            for i in range(max(first, j), first + LANES):
                total[i, j] = total[j, i] = total[i, j] + total[j, i] + symmetric[j, i]

"""Kernels for cross-products that are split into the cells that never change and the few that do."""

import numpy as np

from micefleet.numerics.jit import (
    LANES,
    WIDE,
    kernel,
    like,
    load,
    load_wide,
    minus,
    multiply_add,
    plus,
    prefetch,
    splat,
    store,
)
from micefleet.numerics.kernels import TILE_ROWS, next_slot, prefetch_row, strip_of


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
    `work` has zeros for a tile of rows and for the sums, both in strips of `WIDE` columns; and room for the
    tile's cells as places and as values.
    """
    tile, sums, places, values = work
    width, strips = len(total), len(tile)
    for first in range(0, len(rows), TILE_ROWS):
        count = 0
        for t in range(min(TILE_ROWS, len(rows) - first)):
            row = rows[first + t]
            prefetch_row(x, rows, first + t + 4)
            prefetch(changing, rows[min(first + t + 4, len(rows) - 1)] * changing.shape[1])
            for j in range(0, width, LANES):
                store(tile, (j & -WIDE) * TILE_ROWS + t * WIDE + (j & LANES), strip_of(x, flags, row, j))
            for place in range(changing.shape[1]):
                word = changing[row, place]
                while word:
                    slot, word = next_slot(word, place)
                    at, cell = (
                        np.uint64(count),
                        (slot // np.uint64(WIDE), np.uint64(t), slot % np.uint64(WIDE)),
                    )
                    places[at, 0], places[at, 1], values[at] = t * WIDE, slot * np.uint64(WIDE), tile[cell]
                    tile[cell], count = values[at] / 2, count + 1
        # A strip at a time, so that its sums stay in the nearest cache.
        ahead, line, stop = first + TILE_ROWS, 0, min(first + 2 * TILE_ROWS, len(rows))
        for strip in range(strips):
            own, cells = sums[strip], tile[strip]
            for k in range(count):
                if k & 7 == 0 and ahead < stop:
                    # The next tile's rows arrive while this one is multiplied.
                    prefetch(x, rows[ahead] * x.shape[1] + line)
                    ahead, line = (ahead, line + WIDE) if line + WIDE < x.shape[1] else (ahead + 1, 0)
                wide, to = load_wide(cells, places[k, 0]), places[k, 1]
                store(own, to, multiply_add(splat(values[k], wide), wide, load_wide(own, to)))
        if first + TILE_ROWS >= len(rows) or (first + TILE_ROWS) % (4 * TILE_ROWS) == 0:
            for i in range(width):
                for j in range(0, width, LANES):
                    to = (j & -WIDE) * width + i * WIDE + (j & LANES)
                    some = load(sums, to)
                    store(total, i * width + j, plus(load(total, i * width + j), like(total, some)))
                    store(sums, to, minus(some, some))


@kernel
def add_transpose(total: np.ndarray, symmetric: np.ndarray) -> None:
    """total += total.T + symmetric, in squares that stay in cache."""
    for first in range(0, len(total), LANES):
        for j in range(first + LANES):
            for i in range(max(first, j), first + LANES):
                total[i, j] = total[j, i] = total[i, j] + total[j, i] + symmetric[j, i]

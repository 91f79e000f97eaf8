"""Kernels that write to a design, and find what that does to its cross-products."""

import numpy as np

from micefleet.numerics.jit import (
    LANES,
    WIDE,
    inlined,
    kernel,
    load,
    multiply_add,
    prefetch,
    splat,
    store,
)
from micefleet.numerics.rows import AHEAD, RUN, add_rows, cell_of, prefetch_row, strip_of


@kernel
def spread(values: np.ndarray, levels: np.ndarray, x: np.ndarray, slot: int) -> None:
    """Write values[levels[i]] to x[i, slot]."""
    for i in range(len(x)):
        prefetch(x, (i + AHEAD) * x.shape[1] + slot)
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
                        prefetch_row(x, rows, first + i + AHEAD)
                    step = np.float64(new[i]) - cell_of(x, flags, run[i], slot)
                    moved[np.uint64(count)], steps[np.uint64(count)] = run[i], step
                    count += step != 0
                    squares += step * step
                add_rows(x, flags, moved[:count], strips, steps, change[s])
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
        step, own = splat(new[i] - cell_of(x, flags, row, slot), load(halves, 0)), bins[np.uint64(row)]
        one, two, three = own[0] * width, own[1] * width, own[2] * width
        for j in range(0, width, LANES):
            prefetch(x, later * x.shape[1] + j)
            mean = multiply_add(load(halves, j), step, strip_of(x, flags, row, j))
            store(change, one + j, multiply_add(mean, step, load(change, one + j)))
            store(change, two + j, multiply_add(mean, step, load(change, two + j)))
            store(change, three + j, multiply_add(mean, step, load(change, three + j)))
        _set_cell(x, flags, row, slot, new[i])


@kernel
def transpose(by_slot: np.ndarray, x: np.ndarray) -> None:
    """x = by_slot.T, in tiles that stay in cache."""
    for first in range(0, len(x), 64):
        for slot in range(len(by_slot)):
            for row in range(first, min(first + 64, len(x))):
                x[np.uint64(row), slot] = by_slot[slot, np.uint64(row)]

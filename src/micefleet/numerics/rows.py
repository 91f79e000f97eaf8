"""What the kernels share to reach chosen rows of a design.

Throughout them, `x` and `flags` are the two parts of a `Packed`, and `rows` is int32. `strips` has the first
slot of each run of `LANES` that is wanted, rising; those of flags come in pairs. Results have just those
columns. No kernel checks bounds.
"""

from typing import Any

import numpy as np

from micefleet.numerics.jit import (
    LANES,
    add_where_bits,
    fold,
    inlined,
    like,
    load,
    load_bits,
    load_wide,
    lowest_bit,
    multiply_add,
    plus,
    prefetch,
    splat,
    store,
    wide_zeros,
)

#: Rows that are asked for ahead, cells in a cache line, and rows that stay in cache for several passes.
AHEAD, LINE, RUN = 64, 16, 256


@inlined
def prefetch_row(x: np.ndarray, rows: np.ndarray, position: int) -> None:
    width = x.shape[1]
    start = rows[np.uint64(min(position, len(rows) - 1))] * width
    prefetch(x, start)
    for offset in range(LINE, width, LINE):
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
def byte_of(x: np.ndarray, strips: np.ndarray, place: int) -> int:
    """Where a row's flags hold one of the strips."""
    return (strips[np.uint64(place)] - x.shape[1]) >> 3


@inlined
def cell_of(x: np.ndarray, flags: np.ndarray, row: int, slot: int) -> float:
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
def add_rows(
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
        byte = byte_of(x, strips, j)
        for i in range(0, whole, 2):
            one, two = np.uint64(i), np.uint64(i + 1)
            c = add_where_bits(flags, rows[one] * size + byte, splat(weights[one], c), c)
            d = add_where_bits(flags, rows[two] * size + byte, splat(weights[two], c), d)
        if whole < len(rows):
            c = add_where_bits(flags, rows[whole] * size + byte, splat(weights[whole], c), c)
        add_wide(total, LANES * j, plus(c, d))

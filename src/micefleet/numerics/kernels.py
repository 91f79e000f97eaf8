"""Scores, sums and copies of chosen rows of a design, each fusing the gather with its arithmetic."""

import numpy as np

from micefleet.numerics.jit import (
    LANES,
    WIDE,
    add_where_bits,
    fold,
    four_sums,
    inlined,
    kernel,
    like,
    load,
    load_wide,
    multiply_add,
    plus,
    prefetch,
    store,
    wide_zeros,
)
from micefleet.numerics.rows import (
    AHEAD,
    LINE,
    RUN,
    add_rows,
    byte_of,
    cell_of,
    of_numbers,
    prefetch_row,
    prefetch_strips,
    strip_of,
)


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
                (one, two, three, four), later = _four(rows, i), _four(rows, i + AHEAD)
                e = f = g = h = zeros
                for j in range(len(dense), len(strips), 2):
                    wide, byte = load_wide(coefficients, s * width + LANES * j), byte_of(x, strips, j)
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
            add_rows(x, flags, rows[run], strips, weights[s][run], total[s])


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
        prefetch(x, (i + AHEAD) * x.shape[1] + slot)
        total[np.uint64(levels[i])] += x[i, np.uint64(slot)]


@kernel
def take(x: np.ndarray, flags: np.ndarray, rows: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
    # Of a row that is mostly left out, only the lines that are wanted are asked for.
    scattered = x.shape[1] > LINE * len(slots)
    for i in range(len(rows)):
        if scattered:
            for slot in slots:
                prefetch(x, rows[min(i + 4, len(rows) - 1)] * x.shape[1] + slot)
        else:
            prefetch_row(x, rows, i + 4)
        row, cells = rows[i], out[i]
        for j in range(len(slots)):
            cells[j] = cell_of(x, flags, row, slots[j])

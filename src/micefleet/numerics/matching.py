"""Bootstrap donors, sort them by score and match recipients to them."""

import math

import numpy as np

from micefleet.numerics.jit import WIDE, count_below, inlined, kernel, load_wide, splat
from micefleet.numerics.noise import random_bits
from micefleet.numerics.rows import next_slot

# Poisson(1) counts by inversion of twelve random bits.
_COUNTS = np.searchsorted(
    np.cumsum([math.exp(-1) / math.factorial(count) for count in range(9)]), (np.arange(4096) + 0.5) / 4096
).astype(np.int8)
_MOST_COPIES = 8


@kernel
def _bootstrap(
    key: np.uint64, rows: np.ndarray, table: np.ndarray, kept: np.ndarray, copies: np.ndarray
) -> int:
    found, bits = 0, np.uint64(0)
    for i in range(len(rows)):
        bits = bits >> np.uint64(16) if i & 3 else random_bits(key, np.uint64(i))
        count = table[bits & np.uint64(4095)]
        kept[np.uint64(found)], copies[np.uint64(found)] = rows[i], count
        found += count > 0
    return found


@kernel
def _halve(key: np.uint64, rows: np.ndarray, kept: np.ndarray) -> int:
    found = 0
    for first in range(0, len(rows), 64):
        bits = random_bits(key, np.uint64(first)) >> np.uint64(max(first + 64 - len(rows), 0))
        while bits:
            place, bits = next_slot(bits, first >> 6)
            kept[np.uint64(found)] = rows[place]
            found += 1
    return found


def bootstrap(rows: np.ndarray, key: int, halving: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Which of these rows a resample keeps, and how many times each.

    The counts are Poisson, and independent, so blocks that resample by themselves give one bootstrap of
    the table. With `halving`, a random half is kept once each, which varies just as much for less work.
    """
    kept, copies, bits = np.empty_like(rows), np.ones(len(rows), np.int8), np.uint64(key)
    found = _halve(bits, rows, kept) if halving else _bootstrap(bits, rows, _COUNTS, kept, copies)
    return kept[:found], copies[:found]


@inlined
def _ordered(bits: np.int64) -> np.int64:
    """Turns the bits of a float32 into an integer that sorts the same way, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@kernel
def _sort_keys(bits: np.ndarray, copies: np.ndarray, keys: np.ndarray) -> int:
    total = 0
    for i in range(len(bits)):
        keys[i] = (_ordered(np.int64(bits[i])) << 32) | (i << 4) | copies[i]
        total += copies[i]
    return total


@kernel
def _expand(keys: np.ndarray, bits: np.ndarray, donors: np.ndarray) -> None:
    if len(bits) == len(keys) + _MOST_COPIES:  # One copy of each.
        for i in range(len(keys)):
            bits[i], donors[i] = _ordered(keys[i] >> 32), (keys[i] & 0xFFFFFFFF) >> 4
        return
    at = 0
    for key in keys:
        # Always writing the most copies, to be overwritten, is faster than a branch that cannot be predicted.
        for copy in range(_MOST_COPIES):
            bits[np.uint64(at + copy)] = _ordered(key >> 32)
        for copy in range(_MOST_COPIES):
            donors[np.uint64(at + copy)] = (key & 0xFFFFFFFF) >> 4
        at += key & 15


def rank_donors(scores: np.ndarray, copies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Float32 scores in rising order, each repeated by its one or more copies, and whose they are."""
    keys = np.empty(len(scores), np.int64)
    total = _sort_keys(scores.view(np.int32), copies, keys)
    keys.sort()
    bits, donors = np.empty((2, total + _MOST_COPIES), np.int32)
    _expand(keys, bits, donors)
    return bits[:total].view(np.float32), donors[:total]


@kernel
def _windows(ranked: np.ndarray, scores: np.ndarray, count: int, tree: np.ndarray, out: np.ndarray) -> None:
    """Where the `count` nearest to each score begin. `tree` is infinities, with room for a search tree."""
    # A window moves on where a score passes the middle between its first donor and the next outside it.
    size, level = len(ranked) - count, 0
    for i in range(size):
        tree[i] = ranked[i] + ranked[np.uint64(i + count)]
    # Each level holds the last of every full node of the level below.
    depth, sizes = 0, size
    while sizes >= WIDE:
        above = level + (sizes // WIDE + 1) * WIDE
        for node in range(sizes // WIDE):
            tree[above + node] = tree[level + node * WIDE + WIDE - 1]
        depth, sizes, level = depth + 1, sizes // WIDE, above
    out[:] = 0
    # All scores descend in step, so that their cache misses overlap.
    for height in range(depth, -1, -1):
        for i in range(len(scores)):
            middles = load_wide(tree, level + out[i] * WIDE)
            out[i] = out[i] * WIDE + count_below(middles, splat(2 * scores[i], middles))
        level -= (size // WIDE**height + 1) * WIDE


@kernel
def _choose(ranked: np.ndarray, count: int, uniforms: np.ndarray, out: np.ndarray) -> None:
    size = len(ranked)
    for i in range(len(out)):
        place = uniforms[i] * count
        first = last = out[i] + int(place)
        score = ranked[first]
        stride = 1
        while stride:
            tied = first >= stride and ranked[first - stride] == score
            first, stride = (first - stride, 2 * stride) if tied else (first, stride >> 1)
        stride = 1
        while stride:
            tied = last + stride < size and ranked[last + stride] == score
            last, stride = (last + stride, 2 * stride) if tied else (last, stride >> 1)
        out[i] = first + int((place - int(place)) * (last - first + 1))


def nearest(ranked: np.ndarray, scores: np.ndarray, count: int, uniforms: np.ndarray) -> np.ndarray:
    """For each score, the place in `ranked` of one of its `count` nearest, chosen afresh among ties."""
    out, count = np.empty(len(scores), np.intp), min(count, len(ranked))
    _windows(ranked, scores, count, np.full(len(ranked) * 16 // 15 + 8 * WIDE, np.inf, np.float32), out)
    _choose(ranked, count, uniforms, out)
    return out


@kernel
def _cells(scores: np.ndarray, low: np.float32, width: np.float32, out: np.ndarray) -> None:
    for i in range(len(scores)):
        out[i] = np.int32((scores[i] - low) / width)


def cells_of(scores: np.ndarray, low: np.float32, width: np.float32) -> np.ndarray:
    cells = np.empty(len(scores), np.int32)
    _cells(scores, low, width, cells)
    return cells


@kernel
def _deal(
    cells: np.ndarray, copies: np.ndarray, values: np.ndarray, ends: np.ndarray, out: np.ndarray
) -> None:
    """`ends` are zeros, two more than there are cells, and become where each cell's values begin."""
    # Brought into the cache in order, which is far faster than by the scattered writes.
    out[:] = 0
    for i in range(len(cells)):
        ends[np.uint64(cells[i] + 2)] += copies[i]
    for cell in range(2, len(ends)):
        ends[cell] += ends[cell - 1]
    for i in range(len(cells)):
        following = np.uint64(cells[i] + 1)
        at = ends[following]
        ends[following] = at + copies[i]
        out[np.uint64(at)] = values[i]
        if copies[i] > 1:
            out[at : at + copies[i]] = values[i]


def deal_donors(
    cells: np.ndarray, copies: np.ndarray, values: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The values in the order of their `count` cells, each with its copies, and where each cell begins."""
    ends, dealt = np.zeros(count + 2, np.int32), np.empty(copies.sum(dtype=np.int32), values.dtype)
    _deal(cells, copies, values, ends, dealt)
    return dealt, ends[:-1]


@kernel
def _pick_in_cells(
    starts: np.ndarray,
    places: np.ndarray,
    count: int,
    uniforms: np.ndarray,
    out: np.ndarray,
    gaps: np.ndarray,
) -> None:
    last = len(starts) - 2
    for i in range(len(places)):
        cell = below = above = int(min(max(places[i], 0), last))
        rank = int(uniforms[i] * count)
        share, size = uniforms[i] * count - rank, starts[np.uint64(cell + 1)] - starts[np.uint64(cell)]
        while size <= rank:
            if above == last or (below and places[i] - below < above + 1 - places[i]):
                cell = below = below - 1
            else:
                cell = above = above + 1
            rank, size = rank - size, starts[cell + 1] - starts[cell]
        out[i], gaps[i] = starts[np.uint64(cell)] + int(share * size), places[i] - (cell + 0.5)


def nearest_in_cells(
    starts: np.ndarray, places: np.ndarray, count: int, uniforms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `nearest`, with the donors of a cell as ties. Also the gaps, in cells as `places` are."""
    out, gaps = np.empty(len(places), np.intp), np.empty_like(places)
    _pick_in_cells(starts, places, min(count, int(starts[-1])), uniforms, out, gaps)
    return out, gaps


def snap(values: np.ndarray, support: np.ndarray) -> np.ndarray:
    """The nearest member of the sorted `support`."""
    above = np.searchsorted(support, values).clip(0, len(support) - 1)
    lower, upper = support[np.maximum(above - 1, 0)], support[above]
    return np.where(values - lower < upper - values, lower, upper)

"""Donors that are near a recipient on several scores at once.

A tree cuts the donors at the mean of their widest score, again and again, and a recipient looks among those
of its own branch. That misses a neighbour across a cut, which costs a draw little and saves most of the work.
"""

from typing import Any

import numpy as np

from micefleet.numerics.jit import (
    LANES,
    WIDE,
    count_below,
    first_lane,
    four_sums,
    inlined,
    kernel,
    least_above,
    least_lane,
    load,
    load_wide,
    minus,
    multiply,
    multiply_add,
    plus,
    splat,
    store,
)

#: The last lane holds the stratum.
MOST_SCORES = LANES - 1
# Further than any two scores lie apart, and a power of two, so that codes stay exact.
_STRATUM = 2.0**20
_LEAF = 2 * WIDE
_FEWEST = 8
# A choice among more donors than this is as good from a whole branch.
_MOST_RANKED = 24
_START, _STOP, _LANE, _CHILD = range(4)

Tree = dict[str, np.ndarray]


def points(scores: np.ndarray, strata: np.ndarray | None = None) -> np.ndarray:
    """From scores of shape (rows, scores), the form that `grow` and `pick` take."""
    cells = np.zeros((len(scores), LANES), np.float32)
    cells[:, : scores.shape[1]] = scores.clip(-_STRATUM / 8, _STRATUM / 8)
    if strata is not None:
        cells[:, -1] = strata * _STRATUM
    return cells


def grow(cells: np.ndarray) -> Tree:
    """Takes over `cells`, and sorts them by branch. `order` has the donor behind each."""
    order, nodes = np.arange(len(cells), dtype=np.int32), np.empty((2 * len(cells) + 1, 4), np.int32)
    cuts = np.zeros(len(nodes), np.float32)
    count = _grow(cells, order, nodes, cuts, np.zeros(2 * LANES, np.float32))
    return {"points": cells, "order": order, "nodes": nodes[:count].copy(), "cuts": cuts[:count].copy()}


def pick(tree: Tree, cells: np.ndarray, counts: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """For each recipient, one of its `counts` nearest donors, chosen afresh among ties."""
    out, work = np.empty(len(cells), np.intp), np.empty(len(tree["order"]) + WIDE, np.float32)
    _pick(tree["points"], tree["nodes"], tree["cuts"], cells, counts, uniforms, work, out)
    return tree["order"].take(out)


@kernel
def _grow(cells: np.ndarray, order: np.ndarray, nodes: np.ndarray, cuts: np.ndarray, sums: np.ndarray) -> int:
    nodes[0, _START], nodes[0, _STOP], count, node = 0, len(cells), 1, -1
    while (node := node + 1) < count:
        start, stop = nodes[node, _START], nodes[node, _STOP]
        nodes[node, _LANE] = nodes[node, _CHILD] = 0
        if stop - start <= _LEAF:
            continue
        # About the first donor, so that a narrow branch far from zero keeps its digits.
        first = load(cells, start * LANES)
        total = squares = splat(0.0, first)
        for i in range(start, stop):
            away = minus(load(cells, i * LANES), first)
            total, squares = plus(total, away), multiply_add(away, away, squares)
        store(sums, 0, total)
        store(sums, LANES, squares)
        lane, widest = 0, 0.0
        for each in range(LANES):
            spread = sums[LANES + each] - sums[each] / (stop - start) * sums[each]
            if spread > widest:
                lane, widest = each, spread
        cut, middle = np.float32(cells[start, lane] + sums[lane] / (stop - start)), start
        for i in range(start, stop):
            below, own = cells[i, lane] <= cut, load(cells, i * LANES)
            store(cells, i * LANES, load(cells, middle * LANES))
            store(cells, middle * LANES, own)
            order[i], order[middle] = order[middle], order[i]
            middle += below
        if start < middle < stop:
            nodes[node, _LANE], nodes[node, _CHILD], cuts[node] = lane, count, cut
            nodes[count, _START], nodes[count, _STOP] = start, middle
            nodes[count + 1, _START], nodes[count + 1, _STOP] = middle, stop
            count += 2
    return count


@inlined
def _distance(donors: np.ndarray, row: int, own: Any) -> Any:
    """Squared, in each lane. The last donor stands in for any past the end."""
    away = minus(load(donors, min(row, len(donors) - 1) * LANES), own)
    return multiply(away, away)


@inlined
def _smallest(distances: np.ndarray, size: int, rank: int) -> tuple[np.float32, int]:
    """The distance that has `rank` others before it, and how many tie with it. Infinities follow `size`."""
    far = splat(np.inf, load_wide(distances, 0))
    floor, within, before = splat(-1.0, far), 0, -1
    while within <= rank and within > before:
        least, before, within = far, within, 0
        for j in range(0, size, WIDE):
            least = least_above(load_wide(distances, j), floor, least)
        floor = least_lane(least)
        for j in range(0, size, WIDE):
            within += WIDE - count_below(floor, load_wide(distances, j))
    return first_lane(floor), within - before


@kernel
def _pick(
    donors: np.ndarray,
    nodes: np.ndarray,
    cuts: np.ndarray,
    cells: np.ndarray,
    counts: np.ndarray,
    uniforms: np.ndarray,
    distances: np.ndarray,
    out: np.ndarray,
) -> None:
    # All recipients descend in step, so that none waits for its last comparison. `out` holds their branches.
    out[:], descending = 0, True
    while descending:
        descending = False
        for i in range(len(cells)):
            node, count = np.uint64(out[i]), min(counts[i], len(donors))
            first, lane = nodes[node, _CHILD], np.uint64(nodes[node, _LANE])
            child = np.uint64(first + (cells[i, lane] > cuts[node]) * (first > 0))
            size = nodes[child, _STOP] - nodes[child, _START]
            onward = (first > 0) & (size >= count) & ((size >= _FEWEST) | (lane == MOST_SCORES))
            out[i], descending = child if onward else node, descending | onward
    for i in range(len(cells)):
        node, count = out[i], min(counts[i], len(donors))
        start, size = nodes[node, _START], nodes[node, _STOP] - nodes[node, _START]
        # A large leaf holds only ties.
        if (count > _MOST_RANKED and size < 8 * count) or (size > _LEAF and not nodes[node, _CHILD]):
            out[i] = start + int(uniforms[i] * size)
            continue
        own, far = load(cells, i * LANES), splat(np.inf, load_wide(distances, 0))
        for j in range(start, start + size, 4):
            a, b = _distance(donors, j, own), _distance(donors, j + 1, own)
            c, d = _distance(donors, j + 2, own), _distance(donors, j + 3, own)
            store(distances, j - start, four_sums((a, b, c, d)))
        store(distances, size, far)
        place = uniforms[i] * count
        distance, ties = _smallest(distances, size, int(place))
        chosen = int((place - int(place)) * ties)
        for j in range(size):
            out[i], chosen = start + j, chosen - (distances[j] == distance)
            if chosen < 0:
                break

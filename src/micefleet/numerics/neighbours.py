"""Donors that are near a recipient on several scores at once.

A tree cuts the donors at the mean of their widest score, again and again, and a recipient looks among those
of its own branch. That misses a neighbour across a cut, which costs a draw little and saves most of the work.
"""

import numpy as np

from micefleet.numerics.jit import (
    LANES,
    WIDE,
    count_below,
    inlined,
    kernel,
    lane_sum,
    load,
    load_wide,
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
    out, work = np.empty(len(cells), np.intp), np.empty((2, len(tree["order"]) + _LEAF), np.float32)
    _pick(tree["points"], tree["nodes"], tree["cuts"], cells, counts, uniforms, work[0], work[1], out)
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
        origin, total = multiply(first, splat(-1.0, first)), splat(0.0, first)
        squares = total
        for i in range(start, stop):
            away = plus(load(cells, i * LANES), origin)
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
def _smallest(distances: np.ndarray, size: int, rank: int, best: np.ndarray) -> np.float32:
    """The distance that has `rank` others before it."""
    if size <= _LEAF:
        distances[size:_LEAF] = np.inf
        first, second, found = load_wide(distances, 0), load_wide(distances, WIDE), np.float32(0)
        for i in range(size):
            own = splat(distances[i], first)
            before = count_below(first, own) + count_below(second, own)
            found = max(found, distances[i] * np.float32(before <= rank))
        return found
    for j in range(rank + 1):
        best[j] = np.inf
    for i in range(size):
        distance = distances[i]
        if distance < best[rank]:
            for j in range(rank + 1):
                best[j], distance = min(best[j], distance), max(best[j], distance)
    return best[rank]


@kernel
def _pick(
    donors: np.ndarray,
    nodes: np.ndarray,
    cuts: np.ndarray,
    cells: np.ndarray,
    counts: np.ndarray,
    uniforms: np.ndarray,
    distances: np.ndarray,
    best: np.ndarray,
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
        own = load(cells, i * LANES)
        own = multiply(own, splat(-1.0, own))
        for j in range(size):
            away = plus(load(donors, (start + j) * LANES), own)
            distances[j] = lane_sum(multiply(away, away))
        place = uniforms[i] * count
        distance, ties = _smallest(distances, size, int(place), best), 0
        for j in range(size):
            ties += distances[j] == distance
        chosen, out[i] = int((place - int(place)) * ties), start
        for j in range(size - 1):
            chosen -= distances[j] == distance
            out[i] += chosen >= 0

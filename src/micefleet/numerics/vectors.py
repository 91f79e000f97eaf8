"""Kernels for one vector at a time, where NumPy would take several passes or slow ones."""

import numpy as np

from micefleet.numerics.jit import LANES, inlined, kernel, load, plus, splat, store

# Fewer are not worth compiling a kernel for.
_MANY_ROWS = 4096


@kernel
def _gather(values: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rows)):
        out[i] = values[np.uint64(rows[i])]


def gather(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`values[rows]`, several times faster than NumPy for many rows."""
    if len(rows) < _MANY_ROWS:
        return values.take(rows)
    out = np.empty(len(rows), values.dtype)
    _gather(values, rows, out)
    return out


@kernel
def _scatter(values: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rows)):
        out[np.uint64(rows[i])] = values[i]


def scattered(values: np.ndarray, rows: np.ndarray, size: int, others: float = 0.0) -> np.ndarray:
    """So many cells, with `values` in these rows."""
    _scatter(values, rows, out := np.full(size, others))
    return out


@inlined
def _standardise(values: np.ndarray, centre: float, scale: float, reach: float, out: np.ndarray) -> None:
    for i in range(len(values)):
        standard = (values[i] - centre) / scale
        out[i] = min(max(standard, -reach), reach) if standard == standard else 0


@kernel
def standardise(values: np.ndarray, centre: float, scale: float, out: np.ndarray) -> None:
    """out = (values - centre) / scale, 0 for NaN, and small enough that its squares fit in float32."""
    _standardise(values, centre, scale, 1e17, out)


@kernel
def hinged(
    values: np.ndarray, centre: float, scale: float, reach: float, knots: np.ndarray, out: np.ndarray
) -> None:
    """A hinge at each knot, and last the values themselves: standardised, and no further than `reach`.

    Each hinge opens outwards, so that those in opposite tails do not overlap.
    """
    standard = out[len(knots)]
    _standardise(values, centre, scale, reach, standard)
    for place, knot in enumerate(knots):
        sign, hinge = np.copysign(np.float32(1), knot), out[place]
        for i in range(len(values)):
            hinge[i] = max((standard[i] - knot) * sign, np.float32(0))


@inlined
def _exp(z: np.float32) -> np.float32:
    """To a unit or two in the last place, in operations that the compiler can vectorise."""
    single = np.float32
    z = min(max(z, single(-87)), single(87))
    # Adding this rounds to a whole number, and leaves it in the lowest bits.
    rounded = single(z * single(1.442695041) + single(1.5 * 2**23))
    twos = rounded - single(1.5 * 2**23)
    # The logarithm of 2 in two parts, of which the first multiplies exactly.
    rest, series = z - twos * single(0.693359375) + twos * single(2.12194440e-4), single(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = series * rest + single(1 / factorial)
    return series * np.int32((rounded.view(np.int32) + 127) << 23).view(np.float32)


@kernel
def _logistic(z: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(z)):
        out[i] = np.float32(1) / (np.float32(1) + _exp(-z[i]))


def logistic(z: np.ndarray) -> np.ndarray:
    if z.dtype != np.float32:
        return 1 / (1 + np.exp(np.minimum(-z, 700)))
    out = np.empty(z.shape, np.float32)
    _logistic(z.ravel(), out.ravel())
    return out


@kernel
def find(points: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """Each value's place among the rising `points`, or the place after the last if it is none of them."""
    out[:], size = 0, len(points)
    # All values descend in step, so that none waits for its last comparison.
    while size > 1:
        half = size >> 1
        for i in range(len(values)):
            out[i] += half * (points[np.uint64(out[i] + half)] <= values[i])
        size -= half
    for i in range(len(values)):
        out[i] = out[i] if points[np.uint64(out[i])] == values[i] else len(points)


@kernel
def moments(values: np.ndarray, centre: float) -> tuple[float, float, float, float]:
    """The sums of the deviations from `centre` and of their squares, and the extremes."""
    total, squares, low, high = 0.0, 0.0, np.inf, -np.inf
    for value in values:
        total += value - centre
        squares += (value - centre) ** 2
        low, high = value if value < low else low, value if value > high else high
    return total, squares, low, high


#: For each byte, the places of its bits that are set, and then the others.
_SET_FIRST = np.argsort(~np.arange(256)[:, None] >> np.arange(8) & 1, kind="stable").astype(np.int32)


@kernel
def _list_true(words: np.ndarray, mask: np.ndarray, places: np.ndarray, rows: np.ndarray) -> int:
    """`words` is `mask`, eight cells to each. One product packs those into a byte, and another adds them."""
    found = 0
    for i in range(len(words)):
        own = load(places, (words[i] * np.uint64(0x0102040810204080) >> np.uint64(56)) * np.uint64(LANES))
        store(rows, found, plus(own, splat(8 * i, own)))
        found += int(np.intp(words[i] * np.uint64(0x0101010101010101) >> np.uint64(56)))
    for row in range(8 * len(words), len(mask)):
        rows[found] = row
        found += mask[row]
    return found


def true_rows(mask: np.ndarray) -> np.ndarray:
    rows = np.empty(len(mask), np.int32)
    return rows[: _list_true(mask[: len(mask) & -8].view("<u8"), mask, _SET_FIRST, rows)]

"""Random numbers that are a function of a key and a row, and of nothing else."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xxhash

from micefleet.numerics.jit import inlined, kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def derive_key(*parts: int | str) -> int:
    """A 64-bit key for one use of randomness, such as (seed, chain, sweep, column)."""
    return xxhash.xxh3_64_intdigest(" ".join(map(str, parts)).encode())


def generator(*parts: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_key(*parts))


@inlined
def random_bits(key: np.uint64, counter: np.uint64) -> np.uint64:
    """SplitMix64, which can jump to any place in its sequence."""
    bits = key + counter * _GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inlined
def _uniform(bits: np.uint64) -> float:
    return (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52


@kernel
def _uniforms(key: np.uint64, counters: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(counters)):
        out[i] = _uniform(random_bits(key, np.uint64(counters[i])))


def _ziggurat() -> np.ndarray:
    """Right edges of 256 layers of equal area under the normal density (Marsaglia and Tsang 2000)."""
    tail = 3.6541528853610088
    area = tail * math.exp(-(tail**2) / 2) + math.sqrt(math.pi / 2) * math.erfc(tail / math.sqrt(2))
    edges = [area / math.exp(-(tail**2) / 2), tail]
    while len(edges) < 256:
        edges.append(math.sqrt(-2 * math.log(area / edges[-1] + math.exp(-(edges[-1] ** 2) / 2))))
    return np.array([*edges, 0.0])


_EDGES = _ziggurat()


@kernel
def _normals(key: np.uint64, counters: np.ndarray, edges: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(counters)):
        bits = random_bits(key, np.uint64(counters[i]))
        while True:
            layer = bits & np.uint64(255)
            value = (2 * _uniform(bits) - 1) * edges[layer]
            inner = edges[layer + np.uint64(1)]
            if abs(value) < inner:
                break
            bits = random_bits(bits, np.uint64(1))
            if layer:
                floor, ceiling = np.exp(-0.5 * edges[layer] ** 2), np.exp(-0.5 * inner**2)
                if floor + _uniform(bits) * (ceiling - floor) < np.exp(-0.5 * value**2):
                    break
                bits = random_bits(bits, np.uint64(1))
                continue
            while True:
                far = np.sqrt(inner**2 - 2 * np.log(_uniform(bits)))
                if _uniform(random_bits(bits, np.uint64(1))) * far < inner:
                    break
                bits = random_bits(bits, np.uint64(2))
            value = far if value > 0 else -far
            break
        out[i] = value


@dataclass(slots=True)
class Noise:
    """Each call gives a fresh number for every row. A row's numbers do not depend on the other rows."""

    key: int
    #: An integer that identifies each row.
    identities: np.ndarray
    calls: int = 0

    def uniform(self) -> np.ndarray:
        """Strictly between 0 and 1."""
        return self._next(_uniforms)

    def normal(self) -> np.ndarray:
        return self._next(_normals, _EDGES)

    def _next(self, fill: Callable[..., None], *tables: np.ndarray) -> np.ndarray:
        self.calls += 1
        out = np.empty(len(self.identities))
        fill(np.uint64(derive_key(self.key, self.calls)), self.identities, *tables, out)
        return out

    def branch(self, name: int | str, chosen: np.ndarray | slice = slice(None)) -> Noise:
        """An independent stream for some of the rows."""
        return Noise(derive_key(self.key, "branch", name), self.identities[chosen])


@kernel
def _pick(weights: np.ndarray, uniforms: np.ndarray, work: np.ndarray, levels: np.ndarray) -> None:
    """`work` has two rows of zeros, and `levels` is zeros."""
    totals, boundaries = work[0], work[1]
    for level in range(len(weights)):
        for i in range(len(levels)):
            totals[i] += weights[level, i]
    for level in range(len(weights) - 1):
        for i in range(len(levels)):
            boundaries[i] += weights[level, i]
            levels[i] += boundaries[i] <= uniforms[i] * totals[i]


def pick_levels(weights: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """For each column of `weights`, shape (levels, rows), the level whose interval holds the uniform."""
    levels = np.zeros(len(uniforms), np.intp)
    _pick(np.ascontiguousarray(weights), uniforms, np.zeros((2, len(levels))), levels)
    return levels

"""Random numbers that are a function of a key and a row, and of nothing else."""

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


@kernel
def _uniforms(key: np.uint64, counters: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(counters)):
        out[i] = (np.int64(random_bits(key, np.uint64(counters[i])) >> np.uint64(12)) + 0.5) * 2.0**-52


@dataclass(slots=True)
class Noise:
    """Each call gives a fresh number for every row. A row's numbers do not depend on the other rows."""

    key: int
    #: An int64 that identifies each row.
    identities: np.ndarray
    calls: int = 0

    def uniform(self) -> np.ndarray:
        """Strictly between 0 and 1."""
        self.calls += 1
        out = np.empty(len(self.identities))
        _uniforms(np.uint64(derive_key(self.key, self.calls)), self.identities, out)
        return out

    def normal(self) -> np.ndarray:
        """By Box and Muller's transform, in float32, where NumPy's logarithm and cosine are vectorised."""
        radius = np.sqrt(-2 * np.log(self.uniform().astype(np.float32)))
        return radius * np.cos(self.uniform().astype(np.float32) * np.float32(2 * np.pi))

    def branch(self, name: int | str, chosen: np.ndarray | slice = slice(None)) -> "Noise":
        """An independent stream for some of the rows."""
        return Noise(derive_key(self.key, "branch", name), self.identities[chosen])


def pick_levels(weights: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """For each column of `weights`, shape (levels, rows), the level whose interval holds the uniform."""
    boundaries = np.array(weights, np.float64)
    for level in range(1, len(boundaries)):
        boundaries[level] += boundaries[level - 1]
    return (boundaries[:-1] <= uniforms * boundaries[-1]).sum(axis=0)

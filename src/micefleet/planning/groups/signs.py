"""What a sample of whole groups shows of a column's residuals: slopes that differ, and serial correlation."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from micefleet.numerics.linalg import Cholesky

# An idle effect gets no variance and does no harm, while a missed one biases. So the tests are lenient.
_IDLE_SLOPES, _IDLE_SERIES = 0.1, 0.01
# As shares of the variance within groups.
_LEAST_SLOPES, _LEAST_CORRELATION = 0.005, 0.02


def centred(cells: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Less their group's mean. `members` rises from 0 without a skip, and `cells` has an entry for each."""
    firsts = np.flatnonzero(np.diff(members, prepend=-1))
    sizes = np.diff(firsts, append=len(members))
    return cells - (np.add.reduceat(cells, firsts, dtype=np.float64).T / sizes).T.repeat(sizes, axis=0)


def renumbered(members: np.ndarray) -> np.ndarray:
    return np.cumsum(np.diff(members, prepend=members[:1]) != 0)


def _residuals(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    gram = x.T @ x
    return y - x @ Cholesky.of(gram, gram.diagonal() > 1e-9 * len(x), 1e-8).solve(y @ x)


@dataclass(frozen=True)
class Residuals:
    """Of rows in order of group and time."""

    x: np.ndarray
    y: np.ndarray
    #: For each level, each row's group, from 0.
    members: list[np.ndarray]

    @property
    def variance(self) -> float:
        free = max(len(self.y) - self.x.shape[1], 0)
        return float(np.square(_residuals(self.x, self.y)).sum() / free) if free > 5 else 1.0

    @cached_property
    def _x(self) -> np.ndarray:
        return centred(self.x, self.members[-1])

    @cached_property
    def within(self) -> np.ndarray:
        residuals = _residuals(self._x, centred(self.y, self.members[-1]))
        return residuals.clip(*np.array([-5, 5]) * residuals.std())

    def slope(self, known: Mapping[int, np.ndarray], levels: int) -> tuple[int, int] | None:
        """The place and level of the clearest slope that differs. `known` has the observed rows of each."""
        inner, best, most = (
            self.members[-1],
            None,
            -NormalDist().inv_cdf(_IDLE_SLOPES / max(len(known) * levels, 1)),
        )
        sizes = np.bincount(inner).take(inner)
        for place, seen in known.items():
            x = self._x[:, place].clip(-4, 4) * seen
            pulls = x * self.within
            # What each pull's square would be expected to add to the square of its group's sum.
            alone, earlier = pulls**2 * sizes / np.maximum(sizes - 1, 1), None
            for level in reversed(range(levels)):
                members = self.members[level]
                squares, expected = np.bincount(members, pulls) ** 2, np.bincount(members, alone)
                chance = 2 * (expected @ expected - (alone @ alone if earlier is None else 0) * 2 / 3)
                excess, spreads = squares.sum() - expected.sum(), np.bincount(members, x * x)
                large = excess * spreads.sum() > _LEAST_SLOPES * (spreads @ spreads) * (
                    self.within @ self.within
                )
                if large and excess > most * chance**0.5 > 0:
                    best, most = (place, level), excess / chance**0.5
                # At the outer level, an inner group's own slope is chance.
                alone = earlier = (squares / np.bincount(members)).take(members)
        return best

    def correlation(self) -> float | None:
        """Between neighbours, if clearly above that between any two rows of a group (Durbin and Watson)."""
        inner = self.members[-1]
        sizes, residuals = np.bincount(inner), self.within
        residuals = residuals * (sizes.take(inner) > 2)
        if not (squares := residuals @ residuals):
            return None
        correlation = float(1 - np.square(np.diff(residuals))[np.diff(inner) == 0].sum() / (2 * squares))
        pairs = (sizes - 2).clip(0).sum()
        return (
            correlation
            if correlation > max(-NormalDist().inv_cdf(_IDLE_SERIES) / pairs**0.5, _LEAST_CORRELATION)
            else None
        )

"""A linear mixed model by restricted maximum likelihood, from cross-products (Bates et al. 2015).

The effects of each factor have the covariance sigma^2 L L', where the parameters fill L. The factor with the
most effects is eliminated a group at a time. What it leaves of the others is one sparse matrix.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.linalg import splu

from micefleet.numerics.jit import kernel

_MOST_STEPS = 60
_NUDGE, _LEAST_SIZE = 1e-3, 0.03
# In deviance: what a Newton step may still promise when it is taken as the last.
_SETTLED = 1e-5


class Profile(NamedTuple):
    """The best fit at some parameters."""

    deviance: float
    coefficients: np.ndarray
    covariance: np.ndarray
    residual_variance: float
    #: Of each factor's effects.
    components: list[np.ndarray]


@dataclass(frozen=True)
class Optimum:
    parameters: np.ndarray
    profile: Profile
    #: With each parameter nudged up and down, and the inverse of their information in those nudges.
    nudged: list[tuple[Profile, Profile]]
    uncertainty: np.ndarray
    df: int
    converged: bool

    def variance_of(self, statistic: Any) -> np.ndarray:
        """By the delta method, of a function of a `Profile` that is proportional to the residual variance."""
        slopes = np.array([statistic(up) - statistic(down) for up, down in self.nudged]) / 2
        return ((self.uncertainty @ slopes) * slopes).sum(axis=0) + 2 * statistic(self.profile) ** 2 / self.df


class MixedSums:
    def __init__(
        self,
        free: Sequence[np.ndarray],
        counts: Sequence[int],
        zz: Any,
        zx: np.ndarray,
        xx: np.ndarray,
        rows: int,
    ) -> None:
        """Z has each factor's groups in turn, with their effects side by side. X ends in the outcome.

        For each factor, the first being the largest, `free` marks the entries of L and `counts` the groups.
        """
        self._free, self._counts, self._xx, self.rows = free, counts, xx, rows
        ends = np.cumsum([0, *(len(each) * count for each, count in zip(free, counts, strict=True))])
        #: Each factor's cross-products within each group: shape (groups, effects, effects).
        self.own = [
            _diagonal_blocks(zz[a:b, a:b], len(each))
            for each, a, b in zip(free, ends, ends[1:], strict=False)
        ]
        cut = ends[1]
        self._first, self._rest = zx[:cut].reshape(counts[0], len(free[0]), -1), zx[cut:]
        self._links, self._others = zz[:cut, cut:], zz[cut:, cut:]
        self._whitening, self._whitened = np.empty_like(self.own[0]), np.empty_like(self._first)
        # So that the parameters are about one, whatever the units and origins of the slopes.
        self._units = [
            np.linalg.inv(np.linalg.cholesky(own.sum(axis=0) / rows * (each | each.T))).T
            for own, each in zip(self.own, free, strict=True)
        ]
        self._on_diagonal = np.concatenate([np.eye(len(each), dtype=bool)[each] for each in free])

    def profile(self, parameters: np.ndarray) -> Profile:
        roots, used = [], 0
        for free, units in zip(self._free, self._units, strict=True):
            root = np.zeros(free.shape)
            root[free] = parameters[used : (used := used + int(free.sum()))]
            roots.append(units @ root)
        logs = _eliminate(
            self.own[0], self._first, roots[0], self._whitening, self._whitened, np.empty_like(roots[0])
        )
        whitened = self._whitened.reshape(-1, len(self._xx))
        cross = self._xx - whitened.T @ whitened
        if len(roots) > 1:
            groups = np.arange(self._counts[0] + 1)
            links = sparse.bsr_array((self._whitening, groups[:-1], groups)).tocsr() @ self._links
            pairs = zip(self._counts[1:], roots[1:], strict=True)
            scale = sparse.block_diag([sparse.kron(sparse.eye_array(n), root) for n, root in pairs], "csr")
            left = scale.T @ (self._others - links.T @ links) @ scale + sparse.eye_array(scale.shape[0])
            factor = splu(left.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
            right = scale.T @ (self._rest - links.T @ whitened)
            cross, logs = cross - right.T @ factor.solve(right), logs + np.log(factor.U.diagonal()).sum()
        inverse, df = np.linalg.inv(cross[:-1, :-1]), self.rows - len(cross) + 1
        coefficients = inverse @ cross[-1, :-1]
        variance = max(cross[-1, -1] - coefficients @ cross[-1, :-1], np.finfo(float).tiny) / df
        deviance = logs - np.linalg.slogdet(inverse)[1] + df * math.log(variance)
        return Profile(
            deviance, coefficients, variance * inverse, variance, [variance * r @ r.T for r in roots]
        )

    def fit(self, start: np.ndarray | None = None) -> Optimum:
        """Newton's method on differences. The deviance is even in a column of L, so zero is no boundary."""
        at = 0.7 * self._on_diagonal if start is None else start + _LEAST_SIZE * (np.abs(start) < _LEAST_SIZE)
        here = self.profile(at)
        for _ in range(_MOST_STEPS):
            nudges = np.diag(sizes := _NUDGE * np.maximum(np.abs(at), _LEAST_SIZE))
            nudged = [(self.profile(at + each), self.profile(at - each)) for each in nudges]
            up, down = np.array([[each.deviance - here.deviance for each in pair] for pair in nudged]).T
            gradient, hessian = (up - down) / 2, np.diag(up + down)
            for i, j in combinations(range(len(at)), 2):
                both = self.profile(at + nudges[i] + nudges[j]).deviance - here.deviance
                hessian[i, j] = hessian[j, i] = both - up[i] - up[j]
            spectrum, axes = np.linalg.eigh(hessian)
            inverse = axes / np.abs(spectrum).clip(1e-4 * _NUDGE**2) @ axes.T
            step = -inverse @ gradient
            settled = -step @ gradient < _SETTLED
            step *= sizes / max(1, np.abs(step * sizes / np.maximum(np.abs(at), 0.3)).max() / 0.8)
            while (there := self.profile(at + step)).deviance > here.deviance + _SETTLED:
                step /= 2
            at, here = at + step, there
            if settled:
                break
        return Optimum(at, here, nudged, 2 * inverse, self.rows - len(self._xx) + 1, bool(settled))


def _diagonal_blocks(matrix: Any, size: int) -> np.ndarray:
    blocks = np.empty((matrix.shape[0] // size, size, size))
    for apart in range(size):
        diagonal = matrix.diagonal(apart)
        for i in range(size - apart):
            blocks[:, i, i + apart] = blocks[:, i + apart, i] = diagonal[i::size]
    return blocks


@kernel
def _eliminate(
    own: np.ndarray,
    links: np.ndarray,
    root: np.ndarray,
    whitening: np.ndarray,
    whitened: np.ndarray,
    lower: np.ndarray,
) -> float:
    """For each group, with C C' = I + L' own L, write W = inv(C) L' and W links. Sums log |C C'|."""
    size, logs = len(root), 0.0
    for group in range(len(own)):
        determinant = 1.0
        for i in range(size):
            for j in range(i + 1):
                entry = 1.0 if i == j else 0.0
                for a in range(size):
                    for b in range(size):
                        entry += root[a, i] * own[group, a, b] * root[b, j]
                for k in range(j):
                    entry -= lower[i, k] * lower[j, k]
                lower[i, j] = math.sqrt(entry) if i == j else entry / lower[j, j]
            determinant *= lower[i, i]
            for a in range(size):
                entry = root[a, i]
                for k in range(i):
                    entry -= lower[i, k] * whitening[group, k, a]
                whitening[group, i, a] = entry / lower[i, i]
            for column in range(links.shape[2]):
                entry = 0.0
                for a in range(size):
                    entry += whitening[group, i, a] * links[group, a, column]
                whitened[group, i, column] = entry
        logs += 2 * math.log(determinant)
    return logs

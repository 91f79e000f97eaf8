"""Curved bases that are fixed once, and then give the same columns for any rows."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Spline:
    """Piecewise polynomials between two bounds, and their tangents beyond, where a cubic would shoot off."""

    #: Rising, with the bounds at the ends.
    knots: np.ndarray
    #: Shape (degree + 1, pieces, curves), highest power first, about each piece's first knot.
    coefficients: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        from scipy.interpolate import PPoly

        curve, inside = PPoly.construct_fast(self.coefficients, self.knots), np.clip(x, *self.knots[[0, -1]])
        basis = np.ascontiguousarray(curve(inside).T)
        beyond = np.flatnonzero(x != inside)
        basis[:, beyond] += curve(inside[beyond], 1).T * (x - inside)[beyond]
        return basis


def b_spline(knots: np.ndarray, degree: int) -> Spline:
    """B-splines on rising `knots`, bounds included, less the first, which an intercept supplies."""
    from scipy.interpolate import BSpline

    curve = BSpline(np.pad(knots, degree, mode="edge"), np.eye(len(knots) + degree - 1)[:, 1:], degree)
    powers = range(degree, -1, -1)
    return Spline(knots, np.array([curve(knots[:-1], power) / math.factorial(power) for power in powers]))


def natural_spline(knots: np.ndarray, centre_on: np.ndarray | None) -> Spline:
    """Natural cubic splines that are each 1 at one knot and 0 at the others.

    With `centre_on`, the combinations of them that average zero over those values, which are one fewer.
    """
    from scipy.interpolate import CubicSpline

    def through(heights: np.ndarray) -> Spline:
        return Spline(knots, CubicSpline(knots, heights, bc_type="natural").c)

    cardinal = through(np.eye(len(knots)))
    if centre_on is None:
        return cardinal
    means = cardinal(centre_on).mean(axis=1, keepdims=True)
    return through(np.linalg.qr(means, mode="complete")[0][:, 1:])


@dataclass(frozen=True)
class Powers:
    degree: int

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.stack([x**power for power in range(1, self.degree + 1)])


@dataclass(frozen=True)
class OrthogonalPolynomials:
    """Polynomials of degree 1 and up, by the three-term recurrence for orthonormal ones."""

    shifts: tuple[float, ...]
    norms: tuple[float, ...]
    rows: int

    @classmethod
    def over(cls, sample: np.ndarray, degree: int, rows: int) -> OrthogonalPolynomials:
        """With sums of squares of 1 over `rows` values that are distributed as `sample` is."""
        shifts, norms = [], [0.0]
        previous, current = np.zeros_like(sample), np.ones_like(sample)
        for _ in range(degree):
            shifts.append(float(np.mean(sample * current**2)))
            following = (sample - shifts[-1]) * current - norms[-1] * previous
            norms.append(float(np.sqrt(np.mean(following**2))))
            previous, current = current, following / norms[-1]
        return cls(tuple(shifts), tuple(norms), rows)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        basis = [np.zeros_like(x), np.full_like(x, self.rows**-0.5)]
        for shift, before, norm in zip(self.shifts, self.norms, self.norms[1:], strict=False):
            basis.append(((x - shift) * basis[-1] - before * basis[-2]) / norm)
        return np.stack(basis[2:])

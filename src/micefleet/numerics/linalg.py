"""Cholesky factors that hold unidentified parameters at zero."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

#: A column whose unexplained share of its sum of squares is below this repeats the others.
DEPENDENT = 1e-10


@dataclass(frozen=True)
class Cholesky:
    """Factor of an information matrix, over the parameters that it identifies."""

    size: int
    #: The identified parameters, in the factor's order.
    active: np.ndarray
    #: Lower factor of the matrix after scaling to a unit diagonal.
    lower: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(
        cls, matrix: np.ndarray, allowed: np.ndarray | None = None, dependent: float = DEPENDENT
    ) -> Cholesky:
        """Among dependent parameters the first, usually the intercept, is always kept."""
        diagonal = matrix.diagonal()
        active = np.flatnonzero(diagonal > 0 if allowed is None else allowed & (diagonal > 0))
        scale = diagonal[active] ** -0.5
        part = matrix if len(active) == len(matrix) else matrix[np.ix_(active, active)]
        unit = part * scale * scale[:, None]
        if not len(active):
            return cls(len(matrix), active, unit, scale)
        lower, failed = lapack.dpotrf(unit.T, lower=True)
        if failed or lower.diagonal().min() ** 2 < dependent:
            np.fill_diagonal(unit, 1.0)
            lower, pivots, rank, _ = lapack.dpstrf(unit.T, tol=dependent, lower=True)
            kept = pivots[:rank] - 1
            active, scale, lower = active[kept], scale[kept], np.asfortranarray(np.tril(lower[:rank, :rank]))
        return cls(len(matrix), active, lower, scale)

    @property
    def identified(self) -> np.ndarray:
        return np.bincount(self.active, minlength=self.size) > 0

    def solve(self, right: np.ndarray) -> np.ndarray:
        solution = np.zeros(self.size)
        if len(self.active):
            solution[self.active] = (
                self.scale * lapack.dpotrs(self.lower, self.scale * right[self.active], lower=True)[0]
            )
        return solution

    def whitened(self, moments: np.ndarray) -> np.ndarray:
        """Columns of moments with the parameters' predictors, as those with orthonormal ones."""
        return lapack.dtrtrs(self.lower, self.scale[:, None] * moments[self.active], lower=True)[0]

    def coefficients(self, orthonormal: np.ndarray) -> np.ndarray:
        """Columns of coefficients of those orthonormal predictors, as the parameters' own."""
        own = np.zeros((self.size, orthonormal.shape[1]))
        own[self.active] = (
            self.scale[:, None] * lapack.dtrtrs(self.lower, orthonormal, lower=True, trans=1)[0]
        )
        return own

    def deviate(self, rng: np.random.Generator) -> np.ndarray:
        """A normal draw with mean zero and the inverse of the matrix as its covariance."""
        return self.coefficients(rng.standard_normal((len(self.active), 1)))[:, 0]

    def inverse(self) -> np.ndarray:
        covariance = np.zeros((self.size, self.size))
        if not len(self.active):
            return covariance
        unit = lapack.dpotrs(self.lower, np.eye(len(self.active)), lower=True)[0]
        covariance[np.ix_(self.active, self.active)] = unit * self.scale * self.scale[:, None]
        return covariance


def varying(gram: np.ndarray, dependent: float = DEPENDENT) -> np.ndarray:
    """Which columns are not constant, given cross-products whose first column is the intercept."""
    return gram.diagonal() - gram[0] ** 2 / gram[0, 0] > dependent * gram.diagonal()

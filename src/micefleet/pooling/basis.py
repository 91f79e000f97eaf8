"""Coordinates in which a model's design is orthonormal.

They come from a QR decomposition over the first completed table, and serve for all. Cross-products taken
in them lose no digits to offsets, units or correlated terms.
"""

import dataclasses
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from micefleet.design.factors import Levels
from micefleet.errors import InputError
from micefleet.grammar import quote
from micefleet.pooling.poolable import PoolableTables
from micefleet.pooling.regression import Regression
from micefleet.tasks import Mapper

# A column repeats others if they leave less of it than this share of the numbers that cancel.
_ROUNDING = 1e-13


class Decomposition(NamedTuple):
    #: R of the QR decomposition of the constant, the design and the outcome.
    triangle: np.ndarray
    rows: int
    #: The rows at each level of the outcome, or else its sum.
    totals: np.ndarray


@dataclass(frozen=True)
class Basis:
    #: Subtracted from the constant, the design columns and, for least squares, the outcome.
    centre: np.ndarray
    #: Shape (1 + design columns, coordinates). With an intercept, the first coordinate is the constant.
    loadings: np.ndarray
    #: The least squares fit to the first table.
    guess: np.ndarray
    #: Root mean square of each centred design column.
    spreads: np.ndarray
    #: What `Family.null_model` takes.
    margin: np.ndarray

    @property
    def width(self) -> int:
        return self.loadings.shape[1]

    @property
    def to_terms(self) -> np.ndarray:
        """The map from coefficients of the coordinates to those of the constant and the design columns."""
        return np.vstack([self.loadings[0] - self.centre[:-1] @ self.loadings, self.loadings[1:]])

    def within(self, directions: np.ndarray) -> Basis:
        """The basis of a smaller model, spanned by orthonormal `directions`."""
        return dataclasses.replace(self, loadings=self.loadings @ directions, guess=self.guess @ directions)


def survey(tables: PoolableTables, model: Regression, imputation: int, mapper: Mapper) -> Decomposition:
    return reduce(
        _merge, mapper(partial(_survey_stripe, tables, model, imputation), range(tables.stripe_count))
    )


def _survey_stripe(tables: PoolableTables, model: Regression, imputation: int, stripe: int) -> Decomposition:
    return reduce(_merge, (_survey_tile(model, tile) for tile in model.tiles(tables, imputation, stripe)))


def _survey_tile(model: Regression, tile: np.ndarray) -> Decomposition:
    y = tile[-1]
    if isinstance(model.response, Levels):
        totals = np.bincount(y.astype(np.intp), minlength=len(model.response.levels))
    else:
        totals = y.sum(keepdims=True)
    return Decomposition(_triangle(tile.T), len(y), totals)


def _merge(left: Decomposition, right: Decomposition) -> Decomposition:
    triangle = _triangle(np.vstack([left.triangle, right.triangle]))
    return Decomposition(triangle, left.rows + right.rows, left.totals + right.totals)


def _triangle(matrix: np.ndarray) -> np.ndarray:
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def find_basis(tables: PoolableTables, model: Regression, imputation: int, mapper: Mapper) -> Basis:
    """Raises InputError if this table cannot identify the model."""
    triangle, rows, totals = survey(tables, model, imputation, mapper)
    if rows <= model.size:
        raise InputError(f"The model has {model.size:,} parameters but only {rows:,} rows; use fewer terms.")
    _check_outcome(model, totals)
    means, norms = triangle[0] / triangle[0, 0], np.linalg.norm(triangle, axis=0)
    _check_levels(model, rows * means[1:-1], norms[1:-1], rows)
    own = triangle if model.intercept else _triangle(triangle[:, 1:])
    width = len(model.design_names) + model.intercept
    inverse = _invert(model, own[:width, :width], norms[-1 - width : -1])
    loadings, guess = np.zeros((len(means) - 1, width)), own[:width, -1] / rows**0.5
    loadings[-width:] = inverse * rows**0.5
    centre = np.zeros_like(means)
    if model.intercept:
        centre[1:], loadings[0], guess[0] = means[1:], np.arange(width) == 0, 0
    if model.likelihood is not None:
        centre[-1] = 0
    spreads = np.linalg.norm(triangle[int(model.intercept) :, 1:-1], axis=0) / rows**0.5
    return Basis(
        centre, loadings, guess, spreads, totals if isinstance(model.response, Levels) else totals / rows
    )


def _invert(model: Regression, triangle: np.ndarray, norms: np.ndarray) -> np.ndarray:
    floor = np.maximum(norms * _ROUNDING / 10, np.finfo(float).tiny)
    regular = triangle.copy()
    np.fill_diagonal(regular, np.where(np.abs(triangle.diagonal()) > floor, triangle.diagonal(), floor))
    with np.errstate(all="ignore"):
        inverse = lapack.dtrtri(regular)[0]
        cancelling = np.abs(inverse) * norms[:, None]
        repeats = np.flatnonzero(~(cancelling.sum(axis=0) < 1 / _ROUNDING))
    if not len(repeats):
        return inverse
    at, names = repeats[0], ["Intercept"] * model.intercept + model.design_names
    spreads = np.linalg.norm(triangle[int(model.intercept) :], axis=0)
    shares = np.abs(inverse[:, at]) * spreads
    partners = [names[other] for other in range(at) if shares[other] > 1e-6 * shares[at]]
    if names[at].startswith("cr(") and "constraints" not in names[at]:
        raise InputError(f"The spline {names[at]} is collinear with the intercept; add constraints='center'.")
    if not partners or spreads[at] < 4 * _ROUNDING * norms[at]:
        raise InputError(f"The term {names[at]!r} is constant in the rows analysed; remove it.")
    raise InputError(
        f"The term {names[at]!r} is collinear with {', '.join(map(repr, partners[-8:]))}; "
        "remove one of them, or centre a column that is far from zero."
    )


def _check_outcome(model: Regression, totals: np.ndarray) -> None:
    response = model.response
    if isinstance(response, Levels) and not totals.all():
        raise _empty_level(response, totals)
    if model.family in ("poisson", "cox") and not totals.all():
        raise InputError(f"The outcome {response.label!r} has no event in the rows analysed; choose another.")


def _check_levels(model: Regression, sums: np.ndarray, norms: np.ndarray, rows: int) -> None:
    first = 0
    for term in model.terms:
        factor, counts = term.factors[0], np.rint(sums[first : first + len(term.names)])
        first += len(term.names)
        if len(term.factors) == 1 and isinstance(factor, Levels) and len(counts):
            if len(counts) < len(factor.levels):
                counts = np.insert(counts, factor.reference, rows - counts.sum())
            if not counts.all():
                raise _empty_level(factor, counts)
    for at in np.flatnonzero(norms == 0)[:1]:
        raise InputError(
            f"The term {model.design_names[at]!r} is zero in every row analysed, as when a level or "
            "a combination of levels never occurs; remove the term, or merge levels."
        )


def _empty_level(factor: Levels, counts: np.ndarray) -> InputError:
    present = [level for level, count in zip(factor.levels, counts, strict=True) if count]
    remedy = "take it out of the model"
    if len(present) > 1:
        listed = present if len(present) <= 8 else "[...]"
        remedy = f"name the levels that do, as in C({quote(factor.source.columns[0])}, levels={listed})"
    absent = factor.levels[counts.argmin()]
    return InputError(f"Level {absent!r} of {factor.label!r} does not occur in the rows analysed; {remedy}.")

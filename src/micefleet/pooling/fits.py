"""Fit an analysis model to each completed table, by least squares or maximum likelihood with no prior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from micefleet.errors import InputError
from micefleet.numerics.families import Family
from micefleet.numerics.least_squares import least_squares
from micefleet.numerics.linalg import Cholesky
from micefleet.numerics.newton import Sums, maximise, tile_sums
from micefleet.pooling.basis import find_basis
from micefleet.pooling.clusters import Clusters
from micefleet.pooling.passes import AnalysisDesign, TableRows, Tile
from micefleet.pooling.sandwich import Meat, clustered_meats
from micefleet.tasks import Mapper

# The solver limits its steps, but where outliers make up a column's spread its coefficient can be thousands.
_STRIDE = 128.0


@dataclass(frozen=True)
class Fit:
    """In the coordinates of the design's basis; for least squares, as a departure from its guess."""

    parameters: np.ndarray
    covariance: np.ndarray
    #: Up to a constant that depends on the outcome alone.
    loglik: float
    rows: int
    #: The inverse of the information, or for least squares of the cross-products.
    bread: np.ndarray
    #: The degrees of freedom had no value been missing: one number, or one for each term.
    df: float | np.ndarray
    #: How many the rows fall into, if the covariance rests on them.
    groups: int | None = None


def fit_rows(
    design: AnalysisDesign, imputations: range, mapper: Mapper, clusters: Clusters | None
) -> list[Fit]:
    """Of a model whose likelihood is a sum over rows."""
    family = design.model.likelihood
    if family is None:
        fits = design.each(_fit_linear, imputations, mapper)
    else:
        fits = design.each(partial(_fit_likelihood, family, None), imputations[:1], mapper)
        fits += design.each(partial(_fit_likelihood, family, fits[0].parameters), imputations[1:], mapper)
    if not clusters:
        return fits
    gradients = {at: partial(_gradients, family, fit.parameters) for at, fit in enumerate(fits)}
    meats = clustered_meats(design, gradients, clusters, mapper)
    return [sandwiched(design, fit, meat) for fit, meat in zip(fits, meats, strict=True)]


def sandwiched(design: AnalysisDesign, fit: Fit, meat: Meat) -> Fit:
    """With the small-sample factor of statsmodels. R's survey and survival have none."""
    factor = 1.0
    if not (meat.of_survey or design.model.survival):
        factor = meat.groups / (meat.groups - 1) * (fit.rows - 1) / (fit.rows - design.model.size)
    return replace(
        fit, covariance=fit.bread @ meat.products @ fit.bread * factor, df=meat.df, groups=meat.groups
    )


def by_term(design: AnalysisDesign, fits: list[Fit]) -> tuple[np.ndarray, np.ndarray]:
    """Estimates and variances of shape (m, parameters), in the order of `Regression.parameter_names`."""
    model, basis, family = design.model, design.basis, design.model.likelihood
    to_terms = basis.to_terms[int(not model.intercept) :]
    if family is None:
        mapping = to_terms
    elif family.has_intercept:
        mapping = np.kron(np.eye(family.scores), to_terms)
    else:
        # Centring the design moved the thresholds, as it would have moved an intercept.
        slopes = np.pad(to_terms[1:], [(0, 0), (0, family.extras)])
        thresholds = np.hstack([np.tile(-to_terms[0], (family.extras, 1)), np.eye(family.extras)])
        mapping = np.vstack([slopes, thresholds])
    estimates = np.array([mapping @ fit.parameters for fit in fits])
    if family is None:
        estimates += mapping @ basis.guess
        estimates[:, 0] += basis.centre[-1]
    return estimates, np.array([((mapping @ fit.covariance) * mapping).sum(axis=1) for fit in fits])


def loglik_at_slopes(parameters: np.ndarray, rows: TableRows) -> float:
    """The highest log likelihood with these slopes, over intercepts, thresholds and residual variance."""
    family, width = rows.design.model.likelihood, rows.design.basis.width
    if family is None:
        cross, count = rows.total(_cross_products)
        residual = np.append(-parameters, 1)
        return _linear_loglik(residual @ cross @ residual - (cross[0] @ residual) ** 2 / count, count)
    free = np.concatenate(
        [np.arange(family.scores) * width, family.scores * width + np.arange(family.extras)]
    )

    def evaluate(baseline: np.ndarray) -> Sums:
        moved = parameters.copy()
        moved[free] = baseline
        (gradient, loglik, hessian), _ = rows.total(partial(_sums, family, moved))
        return Sums(gradient[free], loglik, hessian[np.ix_(free, free)])

    return float(evaluate(_maximise(family, evaluate, parameters[free], rows)[0]).loglik or 0)


def _cross_products(block: Tile) -> tuple[np.ndarray, int]:
    matrix, y = block.matrix, block.y
    cross = np.empty((len(matrix.slots) + 1,) * 2)
    cross[:-1, :-1], cross[-1, -1] = matrix.gram(block.weights), y @ block.weighted(y)
    cross[-1, :-1] = cross[:-1, -1] = matrix.weighted_sums(block.weighted(y)[None])[0]
    return cross, len(y)


def _linear_loglik(residual_squares: float, rows: int) -> float:
    return float(-rows / 2 * np.log(max(residual_squares, np.finfo(float).tiny) / rows))


def _fit_linear(rows: TableRows) -> Fit:
    cross, count = rows.total(_cross_products)
    fit, width = least_squares(cross), rows.design.basis.width
    if len(fit.factor.active) < width or count <= width:
        raise _unidentified(rows, cross[:-1, :-1])
    bread = fit.factor.inverse()
    covariance = bread * (fit.residual_squares / (count - width))
    if rows.design.model.robust:
        covariance = _sandwich(rows, fit.coefficients, bread, count)
    return Fit(
        fit.coefficients, covariance, _linear_loglik(fit.residual_squares, count), count, bread, count - width
    )


def _sums(family: Family, parameters: np.ndarray, block: Tile) -> tuple[Sums, int]:
    return tile_sums(family, block.matrix, block.y, parameters, True, block.weights, block.offset), len(
        block.y
    )


def _maximise(
    family: Family, evaluate: Callable[[np.ndarray], Sums], start: np.ndarray, rows: TableRows
) -> tuple[np.ndarray, bool]:
    """The parameters, and whether they converged."""

    def stretched(at: np.ndarray, curvature: bool) -> Sums:
        gradient, loglik, hessian = evaluate(at * _STRIDE)
        assert hessian is not None
        return Sums(gradient * _STRIDE, loglik, hessian * _STRIDE**2)

    # A coordinate that rests on one row moves that row's score by the root of the number of rows.
    tolerance = 1e-6 / rows.design.tables.schema.rows**0.5
    optimum = maximise(family, stretched, start / _STRIDE, tolerance=tolerance / _STRIDE)
    return optimum.parameters * _STRIDE, optimum.converged


def _fit_likelihood(family: Family, start: np.ndarray | None, rows: TableRows) -> Fit:
    model, basis = rows.design.model, rows.design.basis
    if start is None:
        start = family.start(basis.width, basis.margin) * model.intercept
        if model.offset and model.intercept:
            total, count = rows.total(_offsets)
            start[family.baseline(basis.width)] += total / count * (-1 if family.has_intercept else 1)
    fit = maximum_likelihood(family, lambda at: rows.total(partial(_sums, family, at)), start, rows)
    return (
        replace(fit, covariance=_sandwich(rows, fit.parameters, fit.bread, fit.rows)) if model.robust else fit
    )


def _offsets(block: Tile) -> tuple[float, int]:
    assert block.offset is not None
    return float(block.offset.sum()), len(block.y)


def maximum_likelihood(
    family: Family, sums_at: Callable[[np.ndarray], tuple[Sums, int]], start: np.ndarray, rows: TableRows
) -> Fit:
    """`sums_at` also counts the rows."""
    latest: list[Any] = []

    def evaluate(at: np.ndarray) -> Sums:
        latest[:] = at, *sums_at(at)
        return latest[1]

    optimum, converged = _maximise(family, evaluate, start, rows)
    # The covariance needs the Hessian at the optimum, unless the last step was too short to change it.
    if np.linalg.norm(optimum - latest[0]) > 1e-8:
        evaluate(optimum)
    optimum, (gradient, loglik, hessian), count = latest
    free = np.arange(len(start)) >= (not family.has_intercept)
    factor = Cholesky.of(hessian, free)
    step = factor.solve(gradient)
    # Under separation the likelihood flattens out, but each step still moves some scores by about 1.
    finite = converged and count * step @ step < 1e-3 and count > free.sum()
    if not finite or len(factor.active) < free.sum():
        raise _unidentified(rows, hessian + np.diag(~free * hessian.trace()))
    bread = factor.inverse()
    return Fit(optimum + step, bread, loglik, count, bread, count - rows.design.model.size)


def _sandwich(rows: TableRows, parameters: np.ndarray, bread: np.ndarray, count: int) -> np.ndarray:
    """The HC1 covariance."""
    model = rows.design.model
    meat = rows.total(partial(_score_products, model.likelihood, parameters))
    return bread @ meat @ bread * (count / (count - model.size))


def _score_products(family: Family | None, parameters: np.ndarray, block: Tile) -> np.ndarray:
    """The sum over rows of each row's gradient times itself."""
    if family is None:
        return block.matrix.gram(_residuals(parameters, block) ** 2)
    gradients = _gradients(family, parameters, block)
    return gradients.T @ gradients


def _residuals(parameters: np.ndarray, block: Tile) -> np.ndarray:
    return block.y - block.matrix.scores(parameters[None])[0]


def _gradients(family: Family | None, parameters: np.ndarray, block: Tile) -> np.ndarray:
    """Shape (rows, parameters)."""
    matrix, dense = block.matrix, block.matrix.dense()
    if family is None:
        return dense * block.weighted(_residuals(parameters, block))[:, None]
    coefficients, thresholds = family.split(parameters)
    eta = matrix.scores(coefficients) + (0 if block.offset is None else block.offset)
    derivatives = family.derivatives(eta, block.y, thresholds)
    parts = [dense * score[:, None] for score in block.weighted(derivatives.scores)]
    if derivatives.extras_by_row:
        parts.append(block.weighted(derivatives.extras_by_row()).T)
    return np.hstack(parts)


def _unidentified(rows: TableRows, information: np.ndarray) -> InputError:
    """Why a fit failed, from the direction in which the rows say least."""
    model, basis, family = rows.design.model, rows.design.basis, rows.design.model.likelihood
    try:
        find_basis(rows.design.tables, model, rows.imputation, rows.mapper)
    except InputError as error:
        return InputError(f"In imputation {rows.imputation}: {error.marked}")
    direction = np.linalg.eigh(np.nan_to_num(information))[1][:, 0]
    coefficients = family.split(direction)[0] if family else direction[None]
    weights = np.abs(coefficients @ basis.loadings[1:].T).max(axis=0) * basis.spreads
    leading = [at for at in np.argsort(-weights)[:3] if weights[at] >= 0.3 * weights.max()]
    named = ", ".join(repr(model.design_names[at]) for at in leading)
    if family is None:
        return InputError(
            f"In imputation {rows.imputation}, {named} is nearly collinear with other terms; remove it."
        )
    return InputError(
        f"In imputation {rows.imputation}, {named} predicts {model.response.label!r} perfectly in some rows "
        "(separation), so its estimate is infinite; remove the term, or merge rare levels."
    )

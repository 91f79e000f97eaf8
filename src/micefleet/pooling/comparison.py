"""Tests of a model against a smaller one: D1 from estimates, D3 from likelihoods."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from micefleet.errors import InputError
from micefleet.pooling.basis import survey
from micefleet.pooling.fits import Fit
from micefleet.pooling.fitters import complete_df, fit_all, logliks_at
from micefleet.pooling.passes import AnalysisDesign
from micefleet.pooling.regression import Regression
from micefleet.pooling.rubin import adjusted_df
from micefleet.tasks import Mapper


class Comparison(NamedTuple):
    statistic: float
    df1: float
    df2: float
    p_value: float
    riv: float


def wald_test(estimates: np.ndarray, covariances: np.ndarray, df_complete: float = math.inf) -> Comparison:
    """D1 (Li, Raghunathan and Rubin 1991): whether all of `estimates`, of shape (m, k), are zero."""
    m, k = estimates.shape
    shifts = estimates - estimates[0]
    mean, deviations, within = estimates.mean(axis=0), shifts - shifts.mean(axis=0), covariances.mean(axis=0)
    if np.linalg.matrix_rank(within, hermitian=True) < k:
        raise InputError("The terms under test have no variance, as in a perfect fit; use a simpler model.")
    riv = (1 + 1 / m) * np.trace(np.linalg.solve(within, deviations.T @ deviations)) / ((m - 1) * k)
    return _f_test(float(mean @ np.linalg.solve(within, mean)), k, m, riv, df_complete)


def _f_test(chi_square: float, k: int, m: int, riv: float, df_complete: float) -> Comparison:
    from scipy.special import chdtrc, fdtrc

    statistic, df2 = max(chi_square, 0) / (k * (1 + riv)), _denominator_df(k, m, float(riv), df_complete)
    p_value = fdtrc(k, df2, statistic) if df2 < 1e12 else chdtrc(k, k * statistic)
    return Comparison(statistic, k, df2, p_value, riv)


def _denominator_df(k: int, m: int, riv: float, df_complete: float) -> float:
    t = k * (m - 1)
    if riv < 1e-100:
        large = math.inf
    else:
        large = (
            4 + (t - 4) * (1 + (1 - 2 / t) / riv) ** 2 if t > 4 else t * (1 + 1 / k) * (1 + 1 / riv) ** 2 / 2
        )
    if math.isinf(df_complete):
        return large
    complete, a = float(adjusted_df(df_complete)), riv * t / max(t - 2, 1)
    c1, c2 = complete - 2 * (1 + a), complete - 4 * (1 + a)
    if t <= 4 or c2 <= 0:
        # Outside the range of Reiter's (2007) formula, join the two limits as Barnard and Rubin do.
        return 1 / (1 / large + (1 + riv) / complete)
    correction = (
        c1 / ((1 + a) ** 2 * c2)
        + (8 * c1 / c2**2 + 4 / c2) / (1 + a)
        + 4 / (c1 * c2)
        + 16 * c1 / c2**3
        + 8 / c2**2
    )
    return 4 + 1 / (1 / c2 + a**2 * correction / (t - 4))


def split_coordinates(
    design: AnalysisDesign, null: Regression, mapper: Mapper
) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal directions that span the smaller model, and those that the larger one adds.

    Nesting is judged by what the columns span and not by their names, so a line is nested in a spline.
    """
    model, width = design.model, design.basis.width
    if not (model.intercept and null.intercept) or model.response.label != null.response.label:
        raise InputError(
            "Models under comparison need an intercept and the same outcome; change the formulas."
        )
    if _frame(model) != _frame(null):
        raise InputError(
            "Only fixed terms can be tested; give both models the same offset, strata and random terms."
        )
    refusal = InputError("The second model is not a smaller case of the first; give the larger model first.")
    if not set(null.columns) <= set(model.columns) or len(null.design_names) >= len(model.design_names):
        raise refusal
    # The first rows of this triangle are in the basis's coordinates, up to sign.
    joint = dataclasses.replace(model, terms=model.terms + null.terms)
    triangle = survey(design.tables, joint, 0, mapper).triangle
    smaller = triangle[:, width:-1]
    tolerance = 1e-6 * np.linalg.norm(smaller[1:], axis=0) + 1e-13 * np.abs(smaller[0])
    if (np.linalg.norm(smaller[width:], axis=0) > tolerance).any():
        raise refusal
    signs = np.sign(triangle.diagonal()[1:width] * design.basis.loadings.diagonal()[1:])
    directions = np.eye(width)
    directions[1:, 1:] = np.linalg.qr(smaller[1:width] * signs[:, None], mode="complete")[0]
    kept = 1 + smaller.shape[1]
    return directions[:, :kept], directions[:, kept:]


def _frame(model: Regression) -> tuple[object, ...]:
    strata = {each.label for each in model.survival.strata} if model.survival else None
    return repr(model.offset), strata, {(each.ids, *each.names, *each.free.flat) for each in model.random}


def d1(design: AnalysisDesign, null: Regression, fits: list[Fit], added: np.ndarray) -> Comparison:
    if (dfs := complete_df(fits)).ndim:
        dfs = dfs[~np.isin(design.model.parameter_names, null.parameter_names)]
    df = float(dfs.min())
    family = design.model.likelihood
    contrasts = added.T
    if family is not None:
        contrasts = np.pad(np.kron(np.eye(family.scores), contrasts), [(0, 0), (0, family.extras)])
    if fits[0].groups and len(contrasts) > df:
        raise InputError(
            f"A cluster-robust test of {len(contrasts):,} parameters needs more than "
            f"{fits[0].groups:,} groups; test fewer terms."
        )
    estimates = np.array([fit.parameters for fit in fits]) + (0 if family else design.basis.guess)
    covariances = np.array([contrasts @ fit.covariance @ contrasts.T for fit in fits])
    return wald_test(estimates @ contrasts.T, covariances, df)


def d3(design: AnalysisDesign, fits: list[Fit], kept: np.ndarray, mapper: Mapper) -> Comparison:
    """Meng and Rubin (1992). As in R mice, only the slopes are fixed at their pooled values."""
    null = dataclasses.replace(design, basis=design.basis.within(kept))
    null_fits, m = fit_all(null, mapper), len(fits)
    k = len(fits[0].parameters) - len(null_fits[0].parameters)
    own, pooled = 2 * (_mean_logliks(design, fits, mapper) - _mean_logliks(null, null_fits, mapper))
    return _f_test(pooled, k, m, max((m + 1) / (k * (m - 1)) * (own - pooled), 0), math.inf)


def _mean_logliks(design: AnalysisDesign, fits: list[Fit], mapper: Mapper) -> np.ndarray:
    """At each table's own estimates, and at the pooled ones."""
    own = [fit.loglik for fit in fits]
    if fits[0] is fits[-1]:
        return np.mean([own, own], axis=1)
    return np.mean(
        [own, logliks_at(design, np.mean([fit.parameters for fit in fits], axis=0), mapper)], axis=1
    )

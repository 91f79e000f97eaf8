"""Estimates and variances from other libraries' fitted models, named and scaled as their terms say."""

import math
from typing import Any

import numpy as np
import pandas as pd

from micefleet.errors import InputError


def estimates_of(fit: Any) -> tuple[Any, Any, float]:
    """Estimates, their variances, and the complete-data degrees of freedom."""
    if isinstance(fit, tuple) and len(fit) == 2:
        return *fit, math.inf
    if hasattr(fit, "params") and hasattr(fit, "bse"):
        return *_of_statsmodels(fit), getattr(fit, "df_resid", None) or math.inf
    table = getattr(fit, "summary", None)
    if isinstance(table, pd.DataFrame) and {"coef", "se(coef)"} <= set(table):
        return table["coef"], table["se(coef)"] ** 2, math.inf
    raise InputError(
        f"The function returned {type(fit).__name__}; return a fitted model with params and bse, "
        "a fitted lifelines model with coefficients, or a pair (estimates, variances)."
    )


def _of_statsmodels(fit: Any) -> tuple[Any, Any]:
    model, estimates = getattr(fit, "model", None), fit.params
    if isinstance(estimates, pd.DataFrame):
        # A model with several equations numbers its columns. Its covariance has their names.
        labels = fit.cov_params().index if hasattr(fit, "cov_params") else estimates.unstack().index
        return tuple(pd.Series(np.ravel(each, order="F"), labels) for each in (estimates, fit.bse**2))
    if hasattr(fit, "cov_re_unscaled"):
        values, variances = _with_variance_components(fit)
    elif hasattr(model, "transform_threshold_params"):
        values, variances = _with_thresholds(fit)
    elif isinstance(estimates, np.ndarray):
        values, variances = estimates, fit.bse**2
    else:
        return estimates, fit.bse**2
    if isinstance(estimates, pd.Series):
        labels = estimates.index
    else:
        named = hasattr(getattr(getattr(model, "data", None), "orig_exog", None), "columns")
        if not named or np.shape(labels := fit.model.exog_names) != values.shape:
            return values, variances
    return pd.Series(values, labels), pd.Series(variances, labels)


def _with_variance_components(fit: Any) -> tuple[np.ndarray, np.ndarray]:
    """A mixed model's `params` hold each variance as a ratio to the residual variance, which is profiled out.

    So the residual variance moves with the ratios, and has a chi-squared error of its own besides.
    """
    model, fixed, packed = fit.model, fit.model.k_fe, np.array(fit.params, float)
    ratios, lower = packed[fixed:], np.tril_indices(model.k_re)

    def residual_variance(at: np.ndarray) -> float:
        matrix = np.zeros((model.k_re, model.k_re))
        matrix[lower] = matrix.T[lower] = at[: model.k_re2]
        return model.get_scale(packed[:fixed], matrix, at[model.k_re2 :])

    steps, scale = 1e-6 * np.maximum(np.abs(ratios), 1e-3), residual_variance(ratios)
    slopes = (np.array([residual_variance(ratios + step) for step in np.diag(steps)]) - scale) / steps
    mapping = np.eye(len(packed))
    mapping[fixed:, fixed:] = fit.scale * np.eye(len(ratios)) + np.outer(ratios, slopes)
    variances = _mapped_variances(fit, mapping)
    packed[fixed:] *= fit.scale
    variances[fixed:] += 2 * packed[fixed:] ** 2 / (model.nobs - fixed * model.reml)
    return packed, variances


def _with_thresholds(fit: Any) -> tuple[np.ndarray, np.ndarray]:
    """An ordered model's `params` hold the first threshold, and then the logs of the steps to the others."""
    packed, count = np.array(fit.params, float), fit.model.k_levels - 1
    packed[-count:] = fit.model.transform_threshold_params(packed)[1:-1]
    mapping = np.eye(len(packed))
    mapping[-count:, -count:] = np.tri(count) * np.append(1, np.diff(packed[-count:]))
    return packed, _mapped_variances(fit, mapping)


def _mapped_variances(fit: Any, mapping: np.ndarray) -> np.ndarray:
    """The delta method."""
    return ((mapping @ np.asarray(fit.cov_params())) * mapping).sum(axis=1)

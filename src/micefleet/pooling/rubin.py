"""Rubin's rules: one estimate and its uncertainty from those of m completed tables."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
lazy import pandas as pd

from micefleet.errors import InputError

# Von Hippel's rule, for a standard error that changes by about this share when the table is imputed again.
_STD_ERROR_VARIATION = 0.05


class PoolingWarning(UserWarning):
    """A pooled result needs care in reading."""


def pool_estimates(
    estimates: Any,
    variances: Any,
    df_complete: Any = math.inf,
    *,
    terms: Sequence[Any] | None = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """Combine estimates from m completed tables by Rubin's rules.

    Parameters
    ----------
    estimates : array of shape (m, terms) or (m,), DataFrame, or list of Series
        A row for each completed table.
    variances : the same, or array of shape (m, terms, terms)
        Squared standard errors, or covariance matrices. Labelled ones are matched to `estimates` by label.
    df_complete : float, or one for each term
        The degrees of freedom had no value been missing, for Barnard and Rubin's (1999) correction.
    terms : sequence, optional
        Names for the rows of the result. By default the labels of `estimates`, or else numbers.
    level : float
        The coverage of the intervals.

    Returns
    -------
    DataFrame
        A row for each term, with `estimate`, `std_error`, `df`, `ci_low`, `ci_high`, `p_value`, `riv`
        (relative increase in variance), `fmi` (fraction of missing information), `mc_error` (Monte Carlo
        error of the estimate) and `imputations_needed` (von Hippel 2020). With one table, all but
        `estimate` are NaN.

    Examples
    --------
    >>> float(pool_estimates([1.2, 0.9, 1.5], [0.25, 0.22, 0.31])["std_error"].round(3)[0])
    0.616
    """
    check_level(level)
    (points, labels), (spreads, spread_labels) = (
        _table(estimates, "estimates"),
        _table(variances, "variances"),
    )
    if spreads.ndim == 3 and spreads.shape[1] == spreads.shape[2]:
        spreads = spreads.diagonal(axis1=1, axis2=2)
    if points.ndim != 2 or points.shape != spreads.shape or not points.size:
        raise InputError(
            f"The estimates have shape {points.shape} and the variances {spreads.shape}; "
            "give both as (imputations, terms)."
        )
    if labels and spread_labels and labels != spread_labels:
        if set(labels) != set(spread_labels):
            raise InputError("The estimates and variances name different terms; give both the same labels.")
        spreads = spreads[:, [spread_labels.index(label) for label in labels]]
    names = list(terms) if terms is not None else labels or list(range(points.shape[1]))
    if len(names) != points.shape[1] or np.shape(df_complete) not in ((), (len(names),)):
        raise InputError(f"There are {points.shape[1]} estimates; give as many terms and degrees of freedom.")
    if not np.all(np.asarray(df_complete) > 0):
        raise InputError(
            f"df_complete must be above zero, not {df_complete}; leave it out for large samples."
        )
    for imputation, term in np.argwhere(~(np.isfinite(points) & np.isfinite(spreads) & (spreads >= 0)))[:1]:
        raise InputError(
            f"Term {names[term]!r} has the estimate {points[imputation, term]:g} and the variance "
            f"{spreads[imputation, term]:g} in imputation {imputation}; check that the model fits that table."
        )
    if len(points) == 1:
        warnings.warn("One imputation gives no standard errors; use 2 or more.", PoolingWarning, stacklevel=2)
    return as_frame(
        combine(points, spreads, df_complete, level), pd.Index(names, name="term", tupleize_cols=False)
    )


def check_level(level: float) -> None:
    if not (isinstance(level, float | np.floating) and 0 < level < 1):
        raise InputError(f"level must lie between 0 and 1, not {level!r}; for 95% intervals give 0.95.")


def as_frame(columns: dict[str, np.ndarray], index: pd.Index) -> pd.DataFrame:
    return pd.DataFrame(np.column_stack(list(columns.values())), index, list(columns))


def combine(
    estimates: np.ndarray, variances: np.ndarray, df_complete: Any, level: float
) -> dict[str, np.ndarray]:
    """The columns of a pooled result, from arrays of shape (m, terms)."""
    from scipy.special import expit, logit, stdtr

    m = len(estimates)
    # Measured from the first, equal estimates have no variance at all, and a large offset costs no digits.
    shifts = estimates - estimates[0]
    estimate, within = estimates[0] + shifts.mean(axis=0), variances.mean(axis=0)
    with np.errstate(all="ignore"):
        between = ((shifts - shifts.mean(axis=0)) ** 2).sum(axis=0) / (m - 1)
        added = (1 + 1 / m) * between
        riv, missing_share = (np.where(added == 0, 0, added / whole) for whole in (within, within + added))
        df_observed = np.where(np.isinf(df_complete), np.inf, adjusted_df(df_complete) * (1 - missing_share))
        df = 1 / (missing_share**2 / (m - 1) + 1 / df_observed)
        std_error = np.sqrt(within + added)
        margin = t_quantile(df, level) * std_error
        highest_share = expit(logit(missing_share) + 1.96 * math.sqrt(2 / m))
        return {
            "estimate": estimate,
            "std_error": std_error,
            "df": df,
            "ci_low": estimate - margin,
            "ci_high": estimate + margin,
            "p_value": np.where(df == 0, 1, 2 * stdtr(df, -np.abs(estimate) / std_error)),
            "riv": riv,
            "fmi": (riv + 2 / (df + 3)) / (riv + 1),
            "mc_error": np.sqrt(between / m),
            "imputations_needed": np.maximum(np.ceil(1 + (highest_share / _STD_ERROR_VARIATION) ** 2 / 2), 2),
        }


def adjusted_df(df_complete: Any) -> Any:
    """What Barnard and Rubin's degrees of freedom come to when no information is missing."""
    return df_complete * (1 - 2 / (np.asarray(df_complete) + 3))


def t_quantile(df: np.ndarray, level: float) -> np.ndarray:
    """Half the width of a central interval, in standard errors."""
    from scipy.special import stdtrit

    # Below this the quantile is past any use, and SciPy's search for it gives up.
    return np.where(df < 0.01, np.inf, stdtrit(df, (1 + level) / 2))


def _table(given: Any, what: str) -> tuple[np.ndarray, list[Any] | None]:
    """As an array with a row for each imputation, and the terms' labels if it has any."""
    try:
        if isinstance(given, list | tuple) and given:
            if isinstance(given[0], pd.DataFrame):
                given = [pd.Series(np.diagonal(matrix), matrix.columns) for matrix in given]
            if isinstance(given[0], pd.Series | dict):
                given = pd.DataFrame(list(given))
        array = np.asarray(given, np.float64)
    except TypeError, ValueError:
        raise InputError(
            f"The {what} are not a table of numbers; give them as (imputations, terms)."
        ) from None
    return array[:, None] if array.ndim == 1 else array, list(given) if isinstance(
        given, pd.DataFrame
    ) else None

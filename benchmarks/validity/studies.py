"""Laws of the studies that statisticians publish. Each gives a table with its gaps."""

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri


def _lose(rng, values, log_odds):
    return pd.Series(values).mask(rng.random(len(values)) < expit(log_odds))


def cohort(rng, rows):
    """A Weibull hazard with log ratios of 0.8 for x and -0.5 for z. About 40% are censored."""
    z = rng.standard_normal(rows)
    x = 0.5 * z + rng.standard_normal(rows)
    death = (rng.exponential(size=rows) / np.exp(0.8 * x - 0.5 * z)) ** (1 / 1.5)
    end = rng.uniform(0, 2.6, rows)
    dead = (death < end).astype(int)
    x = _lose(rng, x, 0.7 * z + 0.6 * dead - 0.8)
    return pd.DataFrame({"time": np.minimum(death, end), "dead": dead, "x": x, "z": z})


def schools(rng, rows):
    """Groups of ten, whose slopes on x have a mean of 0.7 and a variance of 0.25."""
    g = np.arange(rows) // 10
    level, intercept, slope = rng.standard_normal((3, g[-1] + 1))[:, g]
    z = rng.standard_normal(rows)
    x = 0.5 * level + 0.3 * z + rng.standard_normal(rows)
    y = 0.8 * intercept + (0.7 + 0.5 * slope) * x + 0.5 * z + rng.standard_normal(rows)
    return pd.DataFrame({"g": g, "y": y, "x": _lose(rng, x, 0.4 * y - 0.9), "z": z})


def survey(rng, rows):
    """The mean and the slope of y rise with the log of the weight, whose own weighted mean is 0.25."""
    x, size = rng.standard_normal(rows), 0.5 * rng.standard_normal(rows)
    y = 1 + 0.8 * size + (0.5 + 0.6 * size) * x + rng.standard_normal(rows)
    return pd.DataFrame({"w": 100 * np.exp(size), "x": x, "y": _lose(rng, y, 0.7 * x + size - 0.5)})


def arms(rng, rows):
    """The slope is 0.2 in one arm and 1 in the other, which also has twice the spread."""
    arm, x, z = np.arange(rows) % 2, *rng.standard_normal((2, rows))
    y = 0.5 * arm + (0.2 + 0.8 * arm) * x + 0.5 * z + 0.6 * (1 + arm) * rng.standard_normal(rows)
    return pd.DataFrame({"arm": arm, "x": _lose(rng, x, z - 1.3), "y": _lose(rng, y, z - 1.3), "z": z})


def assay(rng, rows):
    """A log-normal dose, of which the lowest 30% lie below the limit of detection."""
    z = rng.standard_normal(rows)
    dose = np.exp(0.6 * z + 0.8 * rng.standard_normal(rows))
    y, limit = 0.5 * np.log(dose) + 0.3 * z + rng.standard_normal(rows), np.exp(ndtri(0.3))
    return pd.DataFrame({"dose": np.where(dose < limit, np.nan, dose), "limit": limit, "y": y, "z": z})

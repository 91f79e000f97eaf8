"""One analysis for every imputer, so that only the imputations differ."""

import functools

import numpy as np
import pandas as pd
from scipy.special import expit

import micefleet
from benchmarks.validity import two_levels
from benchmarks.validity.cells import COMPONENT_LIMITS, M, as_arrays
from micefleet.numerics.families import AdjacentCategory, ContinuationRatio, ProportionalOdds
from micefleet.numerics.matrix import Matrix
from micefleet.numerics.newton import likelihood_sums, maximise

ORDINAL = {"polr(y)": ProportionalOdds, "acat(y)": AdjacentCategory, "cratio(y)": ContinuationRatio}
POPULATION_TABLES = 2000
"""The truth is the fit to this many tables at once, so it is off by about 0.02 standard errors."""
_ROWS_AT_ONCE = 4_000_000
_INTERVAL = ["estimate", "ci_low", "ci_high"]


def _term(text, columns):
    if ":" in text:
        return np.prod([_term(part, columns) for part in text.split(":")], axis=0)
    if "(" in text:
        return two_levels.part(text, columns)
    name, _, level = text.partition("=")
    return (columns[name] == "abcd".index(level)).astype(float) if level else columns[name]


def _ordinal(likelihood, y, x):
    _, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
    family, matrix = likelihood(len(counts)), Matrix.of(np.column_stack([np.ones(len(x)), x]))
    sums = functools.partial(likelihood_sums, family, matrix, codes)
    optimum = maximise(family, sums, family.start(len(matrix.slots), counts), tolerance=1e-6)
    return optimum.parameters[1], optimum.factor.inverse()[1, 1]


def fit(estimand, columns):
    """The first term's estimate and variance in each table, from columns of shape (tables, rows).

    The indicator of a level gets a logistic fit, `polr(y)` and its like that model, and a number least
    squares with HC2 standard errors. Rows in groups get jackknife errors instead.
    """
    g = columns["g"][0].astype(int) if "g" in columns else None
    if estimand in (two_levels.ICC, two_levels.SLOPES):
        tables = zip(columns["y"], columns["x"], strict=True)
        found = [two_levels.component(estimand, y, x, g) for y, x in tables]
        return np.array(found), np.ones(len(found))
    outcome, terms = estimand.split(" ~ ")
    slopes = [_term(term, columns) for term in terms.split(" + ") if term != "1"]
    if outcome in ORDINAL:
        tables = zip(columns["y"], np.stack(slopes, axis=-1), strict=True)
        return np.transpose([_ordinal(ORDINAL[outcome], *table) for table in tables])
    y = _term(outcome, columns)[..., None]
    x = np.stack([*slopes, np.ones(y.shape[:2])], axis=-1)
    if "=" in outcome:
        beta, step = np.zeros((len(x), x.shape[2], 1)), np.inf
        while np.abs(step).max() > 1e-6:
            chance = expit(x @ beta)
            covariance = np.linalg.inv(x.mT @ (x * chance * (1 - chance)))
            step = covariance @ (x.mT @ (y - chance))
            beta += step
        if g is not None:
            return beta[:, 0, 0], two_levels.jackknife(x, chance * (1 - chance), y - chance, g)
        return beta[:, 0, 0], covariance[:, 0, 0]
    influence = x @ np.linalg.inv(x.mT @ x)
    beta = influence.mT @ y
    if g is not None:
        return beta[:, 0, 0], two_levels.jackknife(x, 1, y - x @ beta, g)
    squares = (y - x @ beta)[..., 0] ** 2 / (1 - (influence * x).sum(axis=2))
    return beta[:, 0, 0], (influence[..., 0] ** 2 * squares).sum(axis=1)


@functools.cache
def _truth(law, rows, estimands):
    rng, parts = np.random.default_rng(0), -(-rows * POPULATION_TABLES // _ROWS_AT_ONCE)
    estimates = []
    for _ in range(parts):
        population = as_arrays(law(rng, rows * POPULATION_TABLES // parts))
        columns = {name: values[None] for name, values in population.items()}
        estimates.append([fit(estimand, columns)[0][0] for estimand in estimands])
    return np.mean(estimates, axis=0)


def fit_all(cell, completed):
    """Shape (replicates, estimands, 2, m), from each replicate's columns of shape (m, rows)."""
    return np.array([[fit(estimand, columns) for estimand in cell.estimands] for columns in completed])


def pool_studies(cell, replicates):
    """Shape (replicates, estimands, 3): the estimate and its interval, as a user would get them."""
    results = []
    for seed in replicates:
        run = micefleet.impute(cell.draw(seed), m=M, sweeps=cell.sweeps, seed=seed, **cell.settings)
        family, asked = cell.settings.get("analysis", {}).get("family", "gaussian"), cell.estimands
        # Arms with different spreads need sandwich errors, with or without gaps.
        pool = functools.cache(functools.partial(run.pool, family=family, robust="by" in cell.settings))
        results.append(
            [pool(formula).loc[term, _INTERVAL] for term, formula in (each.split(" in ") for each in asked)]
        )
    return np.array(results)


def summarise(cell, fits):
    """A row for each estimand."""
    rows, table = [], cell.draw(0)
    units = table.g.nunique() if "g" in table else cell.rows
    for i, truth in enumerate(cell.truths or _truth(cell.law, cell.rows, cell.estimands)):
        pooled = (
            pd.DataFrame(fits[:, i], columns=_INTERVAL)
            if cell.truths
            else micefleet.pool_estimates(fits[:, i, 0].T, fits[:, i, 1].T, df_complete=units - 1)
        )
        bias = pooled.estimate.mean() - truth
        rows.append(
            {
                "estimand": cell.estimands[i],
                "replicates": len(fits),
                "bias": bias,
                "bias_in_se": bias / pooled.estimate.std(),
                "width": (pooled.ci_high - pooled.ci_low).mean(),
                "coverage": ((pooled.ci_low <= truth) & (truth <= pooled.ci_high)).mean(),
            }
        )
        if cell.estimands[i] in COMPONENT_LIMITS:
            relative = cell.estimands[i] == two_levels.SLOPES
            rows[-1] |= {"bias": bias / truth if relative else bias, "width": np.nan, "coverage": np.nan}
    return pd.DataFrame(rows)

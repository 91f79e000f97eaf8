"""Laws for rows in groups `g`, the ways that they lose values, and an analysis that knows of the groups."""

import numpy as np
import pandas as pd
from scipy.special import expit

SIZES, VISITS = np.arange(2, 19), 5
ROWS = 6 * int(SIZES.sum())
"""102 groups of 2 to 18."""
ICC, SLOPES = "icc(y)", "slope_variance(y)"


def _rows(rng, rows):
    """Each row's group, an x that differs between groups, and a z that does not."""
    sizes = np.tile(SIZES, rows // SIZES.sum())
    g = np.arange(len(sizes)).repeat(sizes)
    x = 0.6 * rng.standard_normal(len(sizes))[g] + 0.8 * rng.standard_normal(len(g))
    return g, x, rng.standard_normal(len(g))


def _mean(values, g):
    return (np.bincount(g, values) / np.bincount(g))[g]


def _law(outcome, slopes=0.0):
    def law(rng, rows):
        g, x, z = _rows(rng, rows)
        level, tilt = rng.standard_normal((2, g[-1] + 1))[:, g]
        mean = (0.5 + slopes * tilt) * x + 0.5 * _mean(x, g) + 0.3 * z + 0.8 * level
        return pd.DataFrame({"g": g, "x": x, "z": z, "y": outcome(rng, mean)})

    return law


def _levels(*cuts):
    def outcome(rng, mean):
        codes = np.searchsorted(cuts, 1.3 * mean + rng.logistic(size=len(mean)))
        return pd.Categorical.from_codes(codes, list("abcd"[: len(cuts) + 1]), ordered=len(cuts) > 1)

    return outcome


def _number(rng, mean):
    return mean + rng.standard_normal(len(mean))


number, sloped = _law(_number), _law(_number, slopes=0.4)
binary, ordinal = _law(_levels(0.5)), _law(_levels(-1.5, 0, 1.5))


def with_group_column(rng, rows):
    """`z` belongs to the group."""
    g, x, _ = _rows(rng, rows)
    z, level = rng.standard_normal((2, g[-1] + 1))[:, g]
    z = z + 0.4 * _mean(x, g)
    return pd.DataFrame({"g": g, "x": x, "z": z, "y": _number(rng, 0.5 * x + 0.5 * z + 0.6 * level)})


def trial(rng, rows):
    """`x` is the visit and `z` the arm, whose effect grows."""
    people = rows // VISITS
    noise, x, z = rng.standard_normal((people, VISITS)), np.arange(VISITS), np.arange(people) % 2
    for visit in range(1, VISITS):
        noise[:, visit] = 0.6 * noise[:, visit - 1] + 0.8 * noise[:, visit]
    y = rng.standard_normal((people, 1)) + noise - 0.25 * np.outer(z, x)
    g = np.arange(people).repeat(VISITS)
    return pd.DataFrame({"g": g, "x": np.tile(x, people), "z": z[g].astype(float), "y": y.ravel()})


def lose_groups(rng, complete, missing):
    """More often where the group's x is high."""
    g = complete.g.to_numpy()
    return rng.random(g[-1] + 1)[g] < expit(_mean(complete.x, g) + np.log(missing / (1 - missing)))


def drop_out(rng, complete, missing):
    """For good, and more often after a high value. About 30% of the cells."""
    y = complete.y.to_numpy().reshape(-1, VISITS)
    leaves = rng.random(y.shape) < expit(0.7 * np.roll(y, 1, axis=1) - 1.55)
    leaves[:, 0] = False
    return leaves.cumsum(axis=1).ravel() > 0


def part(text, columns):
    """`within(x)` and `between(x)`, in each table."""
    kind, name = text.rstrip(")").split("(")
    means = np.array([_mean(values, columns["g"][0].astype(int)) for values in columns[name]])
    return means if kind == "between" else columns[name] - means


def jackknife(x, weights, residuals, g):
    """The variance of the first coefficient in each table, from leaving out one group at a time."""
    firsts = np.flatnonzero(np.diff(g, prepend=-1))
    information = np.add.reduceat((x * weights)[..., None] * x[..., None, :], firsts, axis=1)
    scores = np.add.reduceat(x * residuals, firsts, axis=1)[..., None]
    moves = np.linalg.solve(information.sum(axis=1, keepdims=True) - information, scores)[..., 0, 0]
    return (moves**2).sum(axis=1) * (len(firsts) - 1) / len(firsts)


def component(estimand, y, x, g):
    """By moments: of one table, the intraclass correlation of y, or the variance of its slope on x."""
    sizes, spread = np.bincount(g), y - _mean(y, g)
    if estimand == ICC:
        return 1 - spread @ spread / (len(y) - len(sizes)) / y.var(ddof=1)
    x = x - _mean(x, g)
    squares, products = np.bincount(g, x * x), np.bincount(g, x * spread)
    noise = (spread @ spread - (products**2 / squares).sum()) / (len(y) - 2 * len(sizes))
    excess = (products**2 / squares).sum() - products.sum() ** 2 / squares.sum() - (len(sizes) - 1) * noise
    return excess / (squares.sum() - squares @ squares / squares.sum())

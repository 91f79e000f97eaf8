"""Complete tables drawn from known laws. `x` and `z` are standard normal unless a law says otherwise."""

import numpy as np
import pandas as pd
from scipy.special import expit


def _covariates(rng, rows):
    x = rng.standard_normal(rows)
    return x, 0.3 * x + np.sqrt(0.91) * rng.standard_normal(rows)


def _category(codes, levels, ordered=False):
    return pd.Categorical.from_codes(np.asarray(codes, dtype=int), list("abcd"[:levels]), ordered=ordered)


def _choice(rng, logits):
    """A level for each row from multinomial logits of shape (rows, levels)."""
    return np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)


def _outcome(draw):
    """The law in which `draw(rng, x, z)` gives the column y."""

    def law(rng, rows):
        x, z = _covariates(rng, rows)
        return pd.DataFrame({"x": x, "z": z, "y": draw(rng, x, z)})

    return law


@_outcome
def linear(rng, x, z):
    return 0.7 * x + 0.4 * z + rng.standard_normal(len(x))


@_outcome
def skewed(rng, x, z):
    return 0.7 * x + 0.4 * z + rng.gamma(2, 0.7, len(x))


@_outcome
def lognormal(rng, x, z):
    return np.exp(0.4 * x + 0.2 * z + 0.6 * rng.standard_normal(len(x)))


@_outcome
def spiked(rng, x, z):
    """Whether anything is spent depends on x, and how much on z."""
    amounts = np.exp(0.5 * z + 0.4 * rng.standard_normal(len(x)))
    return np.where(rng.random(len(x)) < expit(x - 0.3), amounts, 0)


@_outcome
def bent(rng, x, z):
    return 1.5 * np.sin(1.2 * x) + 0.4 * z + rng.standard_normal(len(x))


@_outcome
def fanning(rng, x, z):
    """The mean is a straight line, and the spread is in proportion to it."""
    return np.maximum(5 + x + 0.5 * z, 0.1) * rng.gamma(8, 1 / 8, len(x))


@_outcome
def curved(rng, x, z):
    return 0.5 * x + np.abs(z) + 0.5 * x * z + rng.standard_normal(len(x))


@_outcome
def poisson(rng, x, z):
    return rng.poisson(np.exp(0.7 + 0.3 * x + 0.2 * z)).astype(float)


@_outcome
def overdispersed(rng, x, z):
    return rng.poisson(np.exp(0.7 + 0.3 * x + 0.2 * z) * rng.gamma(3, 1 / 3, len(x))).astype(float)


@_outcome
def logistic(rng, x, z):
    return _category(rng.random(len(x)) < expit(-0.3 + 0.8 * x + 0.5 * z), 2)


def _cumulative(thresholds):
    def draw(rng, x, z):
        latent = 0.8 * x + 0.5 * z + rng.logistic(size=len(x))
        return _category(np.searchsorted(thresholds, latent), 4, ordered=True)

    return _outcome(draw)


proportional = _cumulative([-1.2, 0.3, 1.4])
rare_first_level = _cumulative([-4.4, -0.5, 1.0])


@_outcome
def adjacent(rng, x, z):
    logits = np.outer(0.5 * x + 0.3 * z, np.arange(4)) + np.array([0, 0.4, 0.2, -0.5])
    return _category(_choice(rng, logits), 4, ordered=True)


@_outcome
def sequential(rng, x, z):
    goes_on = rng.random((len(x), 3)) < expit((0.7 * x + 0.4 * z)[:, None] + np.array([1.2, 0.3, -0.3]))
    return _category(goes_on.cumprod(axis=1).sum(axis=1), 4, ordered=True)


def _multinomial(intercepts):
    def draw(rng, x, z):
        logits = np.outer(x, [0, -0.5, 0.7]) + np.outer(z, [0, 0.5, 0.3]) + intercepts
        return _category(_choice(rng, logits), 3)

    return _outcome(draw)


multinomial = _multinomial([0, -0.2, -0.3])
rare_last_level = _multinomial([0, -0.2, -3.4])


def tied(rng, rows):
    """The only predictor is binary, so all scores fall on two values."""
    x = rng.integers(2, size=rows).astype(float)
    return pd.DataFrame({"x": x, "y": 0.8 * x + rng.standard_normal(rows)})


def separated(rng, rows):
    """The event always happens where the binary z is 1."""
    x, z = rng.standard_normal(rows), (rng.random(rows) < 0.15).astype(float)
    event = (rng.random(rows) < expit(-0.5 + 0.8 * x)) | (z == 1)
    return pd.DataFrame({"x": x, "z": z, "y": _category(event, 2)})


def rare_event(rng, rows):
    """An event in 2% of rows, with eight idle predictors beside x and z."""
    x, z = _covariates(rng, rows)
    idle = {f"w{i}": rng.standard_normal(rows) for i in range(8)}
    return pd.DataFrame({"x": x, "z": z, **idle, "y": _category(rng.random(rows) < expit(-4 + 0.5 * x), 2)})


def crowded(rng, rows):
    """A hundred columns, of which x and z matter."""
    x, z = _covariates(rng, rows)
    idle = {f"w{i}": rng.standard_normal(rows) for i in range(97)}
    return pd.DataFrame({"x": x, "z": z, **idle, "y": x + 0.7 * z + rng.standard_normal(rows)})


def interacting(rng, rows):
    x, z = _covariates(rng, rows)
    return pd.DataFrame({"x": x, "z": z, "y": 0.5 * (x + z + x * z) + rng.standard_normal(rows)})


def tightly_interacting(rng, rows):
    """So little noise that a compatible draw rejects most of its candidates."""
    x, z = _covariates(rng, rows)
    return pd.DataFrame({"x": x, "z": z, "y": x + 0.5 * z + 0.3 * x * z + 0.15 * rng.standard_normal(rows)})


def mixed(rng, rows):
    """Continuous y, binary b, ordinal o and nominal n, which all depend on x and on each other."""
    x = rng.standard_normal(rows)
    n = _choice(rng, np.outer(x, [0, -0.4, 0.5]))
    b = rng.random(rows) < expit(0.5 * x + 0.6 * (n == 2) - 0.3)
    o = np.searchsorted([-0.6, 1.0], 0.5 * x + 0.6 * b + rng.logistic(size=rows))
    y = 0.5 * x + 0.5 * b + 0.3 * o + 0.4 * (n == 1) + rng.standard_normal(rows)
    return pd.DataFrame(
        {"x": x, "y": y, "b": _category(b, 2), "o": _category(o, 3, True), "n": _category(n, 3)}
    )

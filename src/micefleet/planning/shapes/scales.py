"""Whether a skewed number is better modelled by its logarithm."""

from collections.abc import Mapping
from itertools import product

import numpy as np

from micefleet.design.curves import LogScale
from micefleet.planning.shapes.labels import Shape
from micefleet.planning.shapes.selection import residuals_on

# Of a rank correlation: in standard errors, and outright.
_RISING_SPREAD, _LEAST_RISE = 2.5, 0.1
_CLOSE = 1.15
# The share of the residual variance, beyond chance, that shows a mean to be bent.
_BENT = 0.02


def better_scale(
    y: np.ndarray, scales: Mapping[Shape, LogScale], straight: np.ndarray, bent: np.ndarray
) -> Shape | None:
    """A logarithm, if the spread grows towards the long tail and the mean is no straighter without it.

    The designs have shape (columns, rows). The `bent` one keeps a missed curve from passing for spread.
    """
    means, closer = (_fitted(design, y) for design in (straight, bent))
    # Where neither scale is straight, both are judged with their curves.
    designs, chance = [(straight, means)], 5 * (len(bent) - len(straight) + 2) / len(y)
    if np.var(y - means) > np.var(y - closer) * (1 + _BENT + chance):
        designs.append((bent, closer))
    sizes, best, least = _ranks(np.abs(y - closer)), None, np.inf
    for (shape, scale), (design, means) in product(scales.items(), designs):
        logs = scale(y)
        fitted = _fitted(design, logs)
        if not np.ptp(fitted) or not np.ptp(closer):
            continue
        rising = scale.sign * np.corrcoef(_ranks(closer), sizes)[0, 1]
        left = float(np.var(logs - fitted))
        # Minus the normal likelihood on the column's own scale, so that two logarithms compare.
        loss = np.log(left + 1e-300) / 2 + scale.sign * logs.mean()
        # On the plain scale a few large values decide, so there the logarithm need only come close.
        straighter = left < np.var(logs - scale(means)) and (
            np.var(y - scale.inverse(np.minimum(fitted + scale.sign * left / 2, logs.max())))
            < _CLOSE * np.var(y - means)
        )
        if rising > max(_RISING_SPREAD / len(y) ** 0.5, _LEAST_RISE) and straighter and loss < least:
            best, least = shape, loss
    return best


def _fitted(design: np.ndarray, y: np.ndarray) -> np.ndarray:
    spread = y.std() or 1.0
    return y - spread * residuals_on(design, (y[None] - y.mean()) / spread)[0]


def _ranks(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    return ordered.searchsorted(values) + ordered.searchsorted(values, "right")

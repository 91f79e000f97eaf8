"""The variances of group effects: their states for the filter, a step of Fisher scoring, and a draw.

The parameters are the noise, an intercept for each level, a slope and its covariance with the intercept of
its level, and what a serial state gains in one usual wait with the log of the rate at which it fades.
A serial state may also open each group with a variance of its own, as where all start from a baseline.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from micefleet.numerics.jit import LANES
from micefleet.numerics.kalman import States
from micefleet.numerics.matrix import submatrix

_NUDGE = 1e-6
# Shares of the residual variance. A latent's noise is kept up, so that its effect never decides a level.
_LEAST_VARIANCE, _LEAST_NOISE, _LEAST_LATENT_NOISE = 1e-5, 1e-6, 0.01
_CLOSEST = 0.97
# In one step: how far a variance may shrink, and grow.
_SHRINK, _GROW = 0.05, 4.0
# What fades faster than this in a usual wait is noise.
_FASTEST = 1.2
_STRAIGHT = 0.3


@dataclass(frozen=True)
class Variances:
    #: How many levels have an intercept, and for each the factor that makes up for the fitted coefficients.
    inflation: tuple[float, ...]
    #: The level that has a slope, if any.
    sloped: int | None = None
    #: If there is a serial state: the rate to start from, and the slowest that the series could show.
    rates: tuple[float, float] | None = None
    opening: bool = False

    @property
    def depth(self) -> int:
        """One series is a group with no intercept."""
        return max(len(self.inflation), 1)

    @cached_property
    def names(self) -> list[str]:
        intercepts = [f"level {level}" for level in range(len(self.inflation))]
        slope = ["slope", "covariance"] * (self.sloped is not None)
        return [
            "noise",
            *intercepts,
            *slope,
            *["opening"] * self.opening,
            *["gain", "rate"] * bool(self.rates),
        ]

    @cached_property
    def _are_variances(self) -> np.ndarray:
        return ~np.isin(self.names, ["covariance", "rate"])

    def start(self, total: float) -> np.ndarray:
        shares = np.array([{"slope": 0.2, "covariance": 0.0}.get(name, 1.0) for name in self.names])
        parameters = total * shares / shares[self._are_variances].sum()
        if self.rates:
            rate = min(max(self.rates), _FASTEST)
            parameters[-2:] = -parameters[-2] * np.expm1(-2 * rate), np.log(rate)
        return parameters

    def nudges(self, parameters: np.ndarray) -> np.ndarray:
        nudges = _NUDGE * (np.abs(parameters) + parameters[0])
        nudges[-1] = _NUDGE if self.rates else nudges[-1]
        return nudges

    def distance(self, one: np.ndarray, other: np.ndarray) -> float:
        """The greatest change in a variance, as a share of it. One next to zero is measured by the noise."""
        return float((np.abs(other - one) / (np.abs(one) + 0.1 * one[0]))[self._are_variances].max())

    def states(self, parameters: np.ndarray) -> States:
        lanes = parameters[:, None] + np.eye(len(parameters), LANES, 1) * self.nudges(parameters)[:, None]
        levels, rate = list(range(len(self.inflation))), np.zeros(LANES)
        variances = list(lanes[1 : 1 + len(levels)])
        if self.sloped is not None:
            levels, variances = [*levels, self.sloped], [*variances, lanes[1 + len(levels)]]
        if self.rates:
            rate = np.exp(lanes[-1])
            levels, variances = [*levels, self.depth - 1], [*variances, -lanes[-2] / np.expm1(-2 * rate)]
        covariance = np.eye(len(levels))[..., None] * np.array(variances)
        if self.sloped is not None:
            slope = len(self.inflation)
            covariance[slope, self.sloped] = covariance[self.sloped, slope] = lanes[2 + slope]
        settled = covariance[-1, -1] - lanes[-3] if self.opening else np.zeros(LANES)
        return States(np.array(levels), covariance, lanes[0].copy(), rate, settled)

    def _sizes(self, parameters: np.ndarray, total: float) -> np.ndarray:
        """How far each parameter could plausibly move."""
        sizes = np.abs(parameters) + total
        if self.rates:
            sizes[-2:] = parameters[-2] - total * np.expm1(-2 * np.exp(parameters[-1])), 1.0
        return sizes

    def _limits(self, total: float, latent: bool) -> tuple[np.ndarray, np.ndarray]:
        low = np.where(self._are_variances, _LEAST_VARIANCE * total, -np.inf)
        high = np.full(len(low), np.inf)
        low[0] = total * (_LEAST_LATENT_NOISE if latent else _LEAST_NOISE)
        if self.rates:
            slowest = min(self.rates[1], _FASTEST)
            low[-2:], high[-1] = (low[-2] * slowest, np.log(slowest)), np.log(_FASTEST)
        return low, high

    def _admitted(self, parameters: np.ndarray, total: float, latent: bool) -> np.ndarray:
        parameters = parameters.clip(*self._limits(total, latent))
        if self.sloped is not None:
            at = self.names.index("covariance")
            # The variance gives way too, or a slope that starts at zero would stay there.
            least = parameters[at] ** 2 / parameters[1 + self.sloped]
            parameters[at - 1] = max(
                parameters[at - 1], min(least, (parameters[at - 1] + abs(parameters[at])) / 2)
            )
            most = _CLOSEST * np.sqrt(parameters[at - 1] * parameters[1 + self.sloped])
            parameters[at] = np.clip(parameters[at], -most, most)
        return parameters

    def improved(
        self, parameters: np.ndarray, sums: np.ndarray, total: float, latent: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """One step on from `Filtered.information`, and the information about the parameters.

        `total` is the residual variance. A `latent` has no scale, so there the variances must sum to it.
        """
        nudges, count = self.nudges(parameters), len(parameters)
        score = sums[0, 1 : count + 1] / nudges
        information = sums[1 : count + 1, 1 : count + 1] / np.outer(nudges, nudges)
        # Enough to keep a parameter in place that the rows say nothing about.
        sizes = self._sizes(parameters, total)
        information += np.diag(sizes**-2.0)
        if latent:
            states = self.states(parameters)
            summed = states.noise + np.trace(states.covariance)
            slopes = (summed[1 : count + 1] - summed[0]) / nudges
            weight = 1e3 * (information.diagonal() * parameters**2)[self._are_variances].sum() + 1e4
            information += weight * np.outer(slopes, slopes)
            score += weight * slopes * (total - summed[0])
        low, high = self._limits(total, latent)
        low = np.maximum(low, np.where(self._are_variances, _SHRINK * parameters, parameters - sizes))
        high = np.minimum(high, np.where(self._are_variances, _GROW * parameters + sizes, parameters + sizes))
        step = _within(information, _inverse(information) @ score, low - parameters, high - parameters)
        return self._admitted(parameters + step, total, latent), information

    def drawn(
        self,
        parameters: np.ndarray,
        information: np.ndarray,
        total: float,
        latent: bool,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Normal about the estimates, but for a variance skewed as an inverse chi-square is."""
        if self.rates:
            # Where the parts of a series stand in for each other, the ridge of equal fits is bent.
            information = information + np.diag((_STRAIGHT * self._sizes(parameters, total)) ** -2.0)
        covariance = _inverse(information)
        errors = np.sqrt(covariance.diagonal())
        spectrum, axes, _ = lapack.dsyev(covariance / (errors * errors[:, None]))
        deviation = errors * (axes @ (np.sqrt(np.maximum(spectrum, 0)) * rng.standard_normal(len(errors))))
        # A parameter that stops at a limit must not leave the others making up for where it would have gone.
        low, high = self._limits(total, latent)
        deviation = _within(information, deviation, low - parameters, high - parameters)
        sizes = np.maximum(np.abs(parameters), errors)
        skewed = sizes * np.expm1(deviation / sizes + (errors / sizes) ** 2 / 2)
        # Next to zero a variance is no chi-square, and nor is one that trades off against a serial state.
        alone = self._are_variances & (parameters > errors) & (not self.rates)
        drawn = parameters + np.where(alone, skewed, deviation)
        drawn[1 : 1 + len(self.inflation)] *= self.inflation
        return self._admitted(drawn, total, latent)


def _inverse(information: np.ndarray) -> np.ndarray:
    scales = information.diagonal() ** -0.5
    scales = scales * scales[:, None]
    unit = information * scales
    unit.flat[:: len(unit) + 1] += 1e-12
    return lapack.dgesv(unit, np.eye(len(unit)))[2] * scales


def _within(information: np.ndarray, step: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Newton's `step` again, with one parameter after another held at a limit that it would pass."""
    score, free = information @ step, np.ones(len(step), bool)
    while (passed := np.abs((limited := np.minimum(np.maximum(step, low), high)) - step) * free).any():
        worst = (passed / (np.abs(step) + 1e-300)).argmax()
        step[worst], free[worst] = limited[worst], False
        if free.any():
            step[free] = (
                _inverse(submatrix(information, np.flatnonzero(free)))
                @ (score - information @ (step * ~free))[free]
            )
    return step

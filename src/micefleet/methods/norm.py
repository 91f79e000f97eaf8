"""Bayesian linear regression."""

import numpy as np

from micefleet.design.fields import Design
from micefleet.methods.base import (
    Draw,
    Method,
    Recipients,
    Record,
    Target,
    Training,
    held_event,
    note_determinants,
)
from micefleet.methods.response import Response
from micefleet.methods.sample import fall_back
from micefleet.numerics.least_squares import LinearFit, rounding_gain, shrinking_least_squares
from micefleet.numerics.matrix import Matrix

# In standard errors.
_NEGLIGIBLE = 0.02
_FAR_TAIL = -30


class LinearMethod(Method):
    """Parameters are the coefficients, then the residual standard deviation."""

    linear = True
    has_sigma = True
    takes_terms = True

    def fit(self, training: Training) -> Draw:
        for precise in (False, True):
            cross, error = training.cross_products(precise)
            rows = round(cross[0, 0])
            if rows < 3:
                return fall_back(training, f"{rows} rows are too few to fit")
            fit = shrinking_least_squares(cross, training.target.spares(training.slots))
            if not error or error * rounding_gain(cross, fit) < _NEGLIGIBLE:
                break
        draw = self.drawn_from(fit, training, rows)
        if training.starting and not fit.penalty and (spread := cross[-1, -1] - cross[0, -1] ** 2 / rows) > 0:
            note_determinants(draw, fit.coefficients[None], fit.residual_squares / spread)
        return draw

    def drawn_from(self, fit: LinearFit, training: Training, rows: int) -> Draw:
        coefficients, sigma = fit.draw(training.rng)
        events = held_event(training, fit.factor.identified)
        if fit.penalty:
            events["shrunk"] = (
                f"ridge penalty {fit.penalty:.3g}, for {len(coefficients) - 1} predictors in {rows} rows"
            )
        fitted, drawn = np.append(fit.coefficients, fit.sigma), np.append(coefficients, sigma)
        return Draw(self.name, training.slots, rows, fitted, drawn, events=events)

    def coefficients(self, draw: Draw) -> np.ndarray:
        return draw.fitted[None, :-1]

    def fitted_means(self, matrix: Matrix, target: Target, draw: Draw) -> np.ndarray | None:
        if target.response and (target.response.scale or target.response.spikes):
            return None
        response = response_of(target)
        return response.centre + response.spread * matrix.scores(self.coefficients(draw))[0].astype(
            np.float64
        )

    def parameter_names(self, target: Target, design: Design, draw: Draw) -> list[str]:
        return [*(design.names[slot] for slot in draw.slots), "sigma"]

    def in_own_units(self, parameters: np.ndarray, target: Target, design: Design, draw: Draw) -> np.ndarray:
        response = response_of(target)
        own = parameters * response.spread
        own[:-1] = design.in_own_units(own[:-1], draw.slots)
        own[0] += response.centre
        return own


def response_of(target: Target) -> Response:
    return target.response or Response(None, target.centre, target.scale)


def predicted(matrix: Matrix, draw: Draw) -> np.ndarray:
    return matrix.scores(draw.drawn[None, :-1])[0]


class Norm(LinearMethod):
    """Draw the residual variance, the coefficients, then a normal value (Rubin 1987, section 5.3)."""

    name = "norm"
    kinds = ("continuous", "count", "datetime")
    extrapolates = True

    def fill(self, recipients: Recipients, draw: Draw, pool: Record) -> np.ndarray:
        target = recipients.target
        mean = np.multiply(predicted(recipients.matrix, draw), target.scale, dtype=np.float64)
        mean += target.centre
        sd = draw.drawn[-1] * target.scale
        if recipients.bounds is None or sd == 0:
            # In place, since a new array of this size costs more than the arithmetic.
            noise = recipients.noise.normal()
            return np.add(mean, np.multiply(noise, sd, out=noise), out=mean)
        low, high = ((bound - mean) / sd for bound in recipients.bounds)
        return mean + sd * truncated_normal(low, high, recipients.noise.uniform())

    def log_likelihood(self, matrix: Matrix, y: np.ndarray, target: Target, draw: Draw) -> np.ndarray:
        residuals = (y - target.centre) / target.scale - predicted(matrix, draw)
        return -0.5 * (residuals / max(draw.drawn[-1], 1e-6)) ** 2


def truncated_normal(low: np.ndarray, high: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """By inversion in the left tail, and in logs for far-off bounds, so that it stays accurate."""
    from scipy.special import log_ndtr, ndtr, ndtri, ndtri_exp

    signs = np.where(low > -high, -1.0, 1.0)
    low, high = np.minimum(signs * low, signs * high), np.maximum(signs * low, signs * high)
    values = ndtri(uniforms * ndtr(high) + (1 - uniforms) * ndtr(low))
    if len(far := np.flatnonzero(high < _FAR_TAIL)):
        left, right, own = log_ndtr(low[far]), log_ndtr(high[far]), uniforms[far]
        values[far] = ndtri_exp(right + np.log(own + (1 - own) * np.exp(np.minimum(left - right, 0))))
    return signs * values

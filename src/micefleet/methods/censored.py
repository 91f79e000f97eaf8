"""Regression for a number whose gaps lie between known limits, as below a limit of detection."""

from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np

from micefleet.design.fields import Design, robust_spread
from micefleet.methods.base import Cases, Draw, Method, Recipients, Record, Target, Training
from micefleet.methods.likelihood import TOLERANCE
from micefleet.methods.norm import truncated_normal
from micefleet.numerics.families import IntervalNormal
from micefleet.numerics.linalg import Cholesky
from micefleet.numerics.newton import Optimum, Sums, likelihood_sums, maximise

_FAMILY = IntervalNormal()
#: Zero stands for the logarithm.
_POWERS = (1.0, 0.75, 0.5, 0.25, 0.0)
# In log likelihood. A power that falls so far behind the best is not tried again.
_HOPELESS = 25.0


@dataclass(frozen=True)
class _Scale:
    """A power of the column, standardised."""

    power: float
    centre: float = 0.0
    spread: float = 1.0

    @classmethod
    def of(cls, power: float, target: Target) -> _Scale:
        quantiles = cls(power)(target.margin.quantiles)
        return cls(power, float(np.median(quantiles)), robust_spread(quantiles) or 1.0)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if self.power < 1:
            values = np.maximum(values, 1e-300)
            values = values**self.power if self.power else np.log(values)
        return (values - self.centre) / self.spread

    def inverse(self, scaled: np.ndarray) -> np.ndarray:
        values = scaled * self.spread + self.centre
        if not self.power:
            return np.exp(np.minimum(values, 700))
        return values if self.power == 1 else values.clip(0) ** (1 / self.power)

    def limits(self, cases: Cases) -> np.ndarray:
        assert cases.limits is not None
        scaled = self(own := cases.limits.take(cases.rows, axis=0))
        scaled[(own[:, 0] <= 0) & (self.power < 1), 0] = -np.inf
        return scaled

    def log_slopes(self, rows: float, logs: float) -> float:
        """Its log derivative, summed over observed values whose logarithms have this sum."""
        return rows * np.log((self.power or 1) / self.spread) + (self.power - 1) * logs


def _observed(cases: Cases) -> tuple[np.ndarray, float, int]:
    assert cases.limits is not None
    seen = cases.subset(np.equal(*cases.limits.take(cases.rows, axis=0).T))
    return seen.matrix.gram(), float(np.log(seen.y.clip(1e-300)).sum()), len(cases.matrix)


def _sums(scale: _Scale, slots: np.ndarray, parameters: np.ndarray, curvature: bool, cases: Cases) -> Sums:
    return likelihood_sums(_FAMILY, cases.on(slots).matrix, scale.limits(cases), parameters, curvature)


def _plain(parameters: np.ndarray, power: float) -> np.ndarray:
    return np.append(np.append(parameters[:-1], 1) / parameters[-1], power)


class Censored(Method):
    """Maximum likelihood on all rows, for each of some powers of the column. One is drawn by its likelihood.

    Parameters are the coefficients, the residual standard deviation and the power.
    """

    name = "censored"
    kinds = ()
    extrapolates = True
    takes_terms = True

    def fit(self, training: Training) -> Draw:
        target, memory, rng = training.target, training.memory, training.rng
        gram, logs, rows = training.total(_observed)
        # A predictor that varies only among the gaps, such as their flag, would push them away without end.
        slots = training.slots[Cholesky.of(gram, dependent=1e-6).identified | (training.slots == 0)]
        positive = (
            target.margin.support[0] > 0 and target.column.kind != "datetime" and not target.column.origin
        )
        powers = memory.get("powers", _POWERS if positive else _POWERS[:1])
        scales = [_Scale.of(power, target) for power in powers]
        optima = [self._optimum(training, scale, slots, gram[0, 0]) for scale in scales]
        merits = np.array(
            [each.loglik + s.log_slopes(gram[0, 0], logs) for each, s in zip(optima, scales, strict=True)]
        )
        if not training.starting:
            memory["powers"] = list(compress(powers, merits > merits.max() - _HOPELESS))
        optimum = optima[chosen := int((merits + rng.gumbel(size=len(merits))).argmax())]
        # The deviation of the sharpness acts on its logarithm, and on all scores with it.
        deviation, fitted = optimum.factor.deviate(rng), optimum.parameters
        stretch = deviation[-1] / fitted[-1]
        drawn = fitted * (np.exp(stretch) - stretch) + deviation
        draw = Draw(self.name, slots, rows, _plain(fitted, powers[chosen]), _plain(drawn, powers[chosen]))
        draw.details = vars(scales[chosen])
        if not optimum.converged:
            draw.events["failed_fit"] = (
                f"no convergence in {optimum.passes} passes; the best parameters were used"
            )
        return draw

    def _optimum(self, training: Training, scale: _Scale, slots: np.ndarray, observed: float) -> Optimum:
        key = f"power {scale.power} on {len(slots)}"
        optimum = maximise(
            _FAMILY,
            lambda at, curvature: training.total(partial(_sums, scale, slots, at, curvature)),
            training.memory.get(key, _FAMILY.start(len(slots), np.array([0.0, 1.0]))),
            tolerance=TOLERANCE,
            # Nearly flat, unless the predictors all but outnumber the observed values.
            slope_precision=1e-6 if observed > 2 * len(slots) else len(slots),
            dependent=1e-6,
        )
        training.memory[key] = optimum.parameters
        return optimum

    def fill(self, recipients: Recipients, draw: Draw, pool: Record) -> np.ndarray:
        assert recipients.bounds is not None
        scale, sd = _Scale(**draw.details), draw.drawn[-2]
        mean = recipients.matrix.scores(draw.drawn[None, :-2])[0].astype(np.float64)
        low, high = ((scale(bound) - mean) / sd for bound in recipients.bounds)
        return scale.inverse(mean + sd * truncated_normal(low, high, recipients.noise.uniform()))

    def residuals(self, cases: Cases, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        eta = cases.on(draw.slots).matrix.scores(self.coefficients(draw) / draw.fitted[-2])
        first = _FAMILY.derivatives(eta, _Scale(**draw.details).limits(cases), 1 / draw.fitted[-2:-1])
        return first.scores, first.curvature().weights(0, 0)

    def coefficients(self, draw: Draw) -> np.ndarray:
        return draw.fitted[None, :-2]

    def parameter_names(self, target: Target, design: Design, draw: Draw) -> list[str]:
        return [*(design.names[slot] for slot in draw.slots), "sigma", "power"]

    def in_own_units(self, parameters: np.ndarray, target: Target, design: Design, draw: Draw) -> np.ndarray:
        own = np.append(parameters[:-1] * draw.details["spread"], parameters[-1])
        own[:-2] = design.in_own_units(own[:-2], draw.slots)
        own[0] += draw.details["centre"]
        return own

"""Likelihoods of the models that impute and the models that are pooled.

A family sees rows only through `eta`, their linear predictors, of shape (scores, rows). Its parameters
are a coefficient vector for each score, intercept first, followed by its `extras`. Ordinal families have
thresholds as extras, and keep the intercept at zero.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from micefleet.numerics.jit import kernel
from micefleet.numerics.vectors import logistic

_NONE = np.empty(0)
# Sums of odds below this fit in float32.
_SAFE_LOGIT = 80


class Curvature(NamedTuple):
    """The log likelihood and its negative second derivatives."""

    loglik: float
    #: By scores s and t, for each row. In place of t, a slice of scores other than s.
    weights: Callable[[int, int | slice], np.ndarray]
    #: By each extra and the one score, for each row: shape (extras, rows). None where zero.
    mixed: np.ndarray | None = None
    #: By pairs of extras, summed over rows.
    extras: np.ndarray = np.empty((0, 0))


class Derivatives(NamedTuple):
    #: By each score, for each row.
    scores: np.ndarray
    #: By each extra, summed over rows.
    extras: np.ndarray
    #: Computed on demand, since most passes need only the gradient. Families that are pooled take the rows'
    #: weights, for what they sum over rows.
    curvature: Callable[..., Curvature]
    #: By each extra, for each row: shape (extras, rows). Only families that are pooled need it.
    extras_by_row: Callable[[], np.ndarray] | None = None


def log_logistic(z: np.ndarray) -> np.ndarray:
    return np.minimum(z, 0) + np.log(logistic(np.abs(z)))


def total(values: np.ndarray, weights: np.ndarray | None = None) -> float:
    return float((values if weights is None else values * weights).sum(dtype=np.float64))


@dataclass(frozen=True)
class Family:
    has_intercept: ClassVar[bool] = True
    #: Precision of a normal prior on each extra, for families whose extras can run away.
    extra_precision: ClassVar[float] = 0.0

    @property
    def scores(self) -> int:
        return 1

    @property
    def extras(self) -> int:
        return 0

    def derivatives(self, eta: np.ndarray, y: np.ndarray, extras: np.ndarray) -> Derivatives:
        raise NotImplementedError

    def null_model(self, margin: np.ndarray) -> np.ndarray:
        """Intercepts, then extras, with no slopes. `margin` has level counts, or the mean and variance."""
        raise NotImplementedError

    def admits(self, extras: np.ndarray) -> bool:
        return True

    def displace(self, extras: np.ndarray, deviation: np.ndarray, margin: np.ndarray) -> np.ndarray:
        """The extras after a normal deviation, kept admissible."""
        return extras + deviation

    def absorb(self, extras: np.ndarray, intercept: float) -> np.ndarray:
        """The thresholds that stand in for an intercept."""
        return extras - intercept

    def split(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Coefficients of shape (scores, columns), and extras."""
        cut = len(parameters) - self.extras
        return parameters[:cut].reshape(self.scores, -1), parameters[cut:]

    def baseline(self, width: int) -> np.ndarray:
        """Where the parameters of the null model stand among all of them."""
        intercepts = np.arange(self.scores if self.has_intercept else 0) * width
        return np.concatenate([intercepts, self.scores * width + np.arange(self.extras)])

    def start(self, width: int, margin: np.ndarray) -> np.ndarray:
        parameters = np.zeros(self.scores * width + self.extras)
        parameters[self.baseline(width)] = self.null_model(margin)
        return parameters


@dataclass(frozen=True)
class LevelFamily(Family):
    """A model for level codes 0 to `levels` - 1, each of which must occur."""

    levels: int = 2

    def probabilities(self, eta: np.ndarray, extras: np.ndarray) -> np.ndarray:
        """Shape (levels, rows)."""
        raise NotImplementedError

    def null_model(self, margin: np.ndarray) -> np.ndarray:
        return np.log(margin[1:] / margin[0])

    def _indicators(self, y: np.ndarray) -> np.ndarray:
        return y == np.arange(self.levels, dtype=y.dtype)[:, None]


@dataclass(frozen=True)
class Binomial(LevelFamily):
    def probabilities(self, eta: np.ndarray, extras: np.ndarray) -> np.ndarray:
        return logistic(np.concatenate([-eta, eta]))

    def derivatives(self, eta: np.ndarray, y: np.ndarray, extras: np.ndarray) -> Derivatives:
        events, chance = y.astype(eta.dtype), logistic(eta)

        def curvature(weights: np.ndarray | None = None) -> Curvature:
            return Curvature(
                total(log_logistic((2 * events - 1) * eta), weights),
                lambda s, t: (chance * logistic(-eta))[0],
            )

        return Derivatives(events - chance, _NONE, curvature)


def _softmax(logits: np.ndarray) -> tuple[np.ndarray, Callable[[], np.ndarray]]:
    """From the log odds of the other levels against the first: all chances, and their log normaliser."""
    odds, peak = np.empty((len(logits) + 1, logits.shape[1]), logits.dtype), np.zeros(1, logits.dtype)
    if not logits.max(initial=0) < _SAFE_LOGIT:
        # Only in the rows that need it, since no row's chances may depend on the others.
        peak = np.where((peak := logits.max(axis=0)) < _SAFE_LOGIT, 0, peak)
        logits = logits - peak
    odds[0] = np.exp(-peak)
    np.exp(logits, out=odds[1:])
    # Level by level, because NumPy would add a single row in another order.
    normaliser = sum(odds[1:], odds[0])
    odds /= normaliser
    return odds, lambda: peak + np.log(normaliser)


@dataclass(frozen=True)
class Multinomial(LevelFamily):
    """log P(Y = k) / P(Y = 0) = x'beta_k."""

    @property
    def scores(self) -> int:
        return self.levels - 1

    def probabilities(self, eta: np.ndarray, extras: np.ndarray) -> np.ndarray:
        return _softmax(eta)[0]

    def derivatives(self, eta: np.ndarray, y: np.ndarray, extras: np.ndarray) -> Derivatives:
        every, log_normaliser = _softmax(eta)
        chances = every[1:]
        seen = self._indicators(y)[1:]

        def curvature(weights: np.ndarray | None = None) -> Curvature:
            return Curvature(
                total(eta * seen, weights) - total(log_normaliser(), weights),
                lambda s, t: chances[s] * ((s == t) - chances[t]),
            )

        return Derivatives(seen - chances, _NONE, curvature)


@dataclass(frozen=True)
class OrdinalFamily(LevelFamily):
    has_intercept: ClassVar[bool] = False

    @property
    def extras(self) -> int:
        return self.levels - 1


@dataclass(frozen=True)
class ProportionalOdds(OrdinalFamily):
    """logit P(Y <= k) = theta_k - x'beta.

    A level's probability factors as F(upper) (1 - F(lower)) (1 - exp(-gap)), with no cancellation.
    """

    def null_model(self, margin: np.ndarray) -> np.ndarray:
        return np.log(margin.cumsum()[:-1] / margin[::-1].cumsum()[-2::-1])

    def admits(self, extras: np.ndarray) -> bool:
        return bool((extras[1:] > extras[:-1]).all())

    def displace(self, extras: np.ndarray, deviation: np.ndarray, margin: np.ndarray) -> np.ndarray:
        """Move the log gaps, outward from the best-estimated threshold: the one nearest the median."""
        gaps = np.diff(extras)
        offsets = np.concatenate(
            [[0.0], np.cumsum(gaps * np.exp(np.clip(np.diff(deviation) / gaps, -20, 20)))]
        )
        centre = np.abs(self.null_model(margin)).argmin()
        return offsets + (extras + deviation - offsets)[centre]

    def probabilities(self, eta: np.ndarray, extras: np.ndarray) -> np.ndarray:
        below = logistic(np.append(extras, np.inf).astype(eta.dtype)[:, None] - eta)
        for level in range(self.levels - 1, 0, -1):
            below[level] -= below[level - 1]
        return below

    def derivatives(self, eta: np.ndarray, y: np.ndarray, extras: np.ndarray) -> Derivatives:
        cuts = np.concatenate([[-np.inf], extras, [np.inf]])
        squeeze = 1 / np.expm1(np.minimum(cuts[1:] - cuts[:-1], 700))
        logits, sums = np.empty((2, len(y)), eta.dtype), np.zeros((3, self.levels))
        _beyond_cuts(eta[0], y, cuts.astype(eta.dtype), logits)
        above, below = sides = logistic(logits)
        _sum_by_level(y, sides, sums)
        counts, as_upper, as_lower = sums[0], sums[1] + sums[0] * squeeze, sums[2] + sums[0] * squeeze

        def curvature(weights: np.ndarray | None = None) -> Curvature:
            upper, lower = sides * (1 - sides)
            sizes = counts if weights is None else np.bincount(y.astype(np.intp), weights, self.levels)
            seen, coupling = self._indicators(y), sizes * squeeze * (1 + squeeze)
            mixed = -(seen[:-1] * upper + seen[1:] * lower)
            own = coupling[:-1] + coupling[1:] - [total(each, weights) for each in mixed]
            return Curvature(
                total(log_logistic(-logits), weights) - sizes @ np.log1p(squeeze),
                lambda s, t: upper + lower,
                mixed,
                np.diag(own) - np.diag(coupling[1:-1], 1) - np.diag(coupling[1:-1], -1),
            )

        def by_row() -> np.ndarray:
            seen, (upper, lower) = self._indicators(y), sides + squeeze.take(y.astype(np.intp))
            return seen[:-1] * upper - seen[1:] * lower

        return Derivatives((below - above)[None], as_upper[:-1] - as_lower[1:], curvature, by_row)


@kernel
def _beyond_cuts(eta: np.ndarray, codes: np.ndarray, cuts: np.ndarray, logits: np.ndarray) -> None:
    """Each row's log odds of a level above its own, and of one below."""
    for i in range(len(eta)):
        level = np.uint64(codes[i])
        logits[0, i], logits[1, i] = eta[i] - cuts[level + np.uint64(1)], cuts[level] - eta[i]


@kernel
def _sum_by_level(codes: np.ndarray, sides: np.ndarray, sums: np.ndarray) -> None:
    """The rows, and each of the two `sides`."""
    for i in range(len(codes)):
        level = np.uint64(codes[i])
        sums[0, level] += 1
        sums[1, level] += sides[0, i]
        sums[2, level] += sides[1, i]


@dataclass(frozen=True)
class AdjacentCategory(OrdinalFamily):
    """log P(Y = k) / P(Y = 0) = alpha_k + k x'beta."""

    def absorb(self, extras: np.ndarray, intercept: float) -> np.ndarray:
        return extras + intercept * np.arange(1, self.levels)

    def _logits(self, eta: np.ndarray, extras: np.ndarray) -> np.ndarray:
        return extras[:, None] + np.arange(1, self.levels)[:, None] * eta

    def probabilities(self, eta: np.ndarray, extras: np.ndarray) -> np.ndarray:
        return _softmax(self._logits(eta, extras))[0]

    def derivatives(self, eta: np.ndarray, y: np.ndarray, extras: np.ndarray) -> Derivatives:
        logits, seen = self._logits(eta, extras), self._indicators(y)
        chances, log_normaliser = _softmax(logits)
        ranks = np.arange(self.levels, dtype=float)
        expected = ranks @ chances

        def curvature() -> Curvature:
            mixed = chances * (ranks[:, None] - expected)
            information = np.diag(chances[1:].sum(axis=1)) - chances[1:] @ chances[1:].T
            return Curvature(
                total(logits * seen[1:]) - total(log_normaliser()),
                lambda s, t: ranks @ mixed,
                mixed[1:],
                information,
            )

        return Derivatives((y - expected)[None], (seen - chances)[1:].sum(axis=1), curvature)


@dataclass(frozen=True)
class ContinuationRatio(OrdinalFamily):
    """logit P(Y = k | Y >= k) = theta_k - x'beta."""

    def null_model(self, margin: np.ndarray) -> np.ndarray:
        return np.log(margin[:-1] / margin[::-1].cumsum()[-2::-1])

    def probabilities(self, eta: np.ndarray, extras: np.ndarray) -> np.ndarray:
        reached = np.concatenate([np.ones_like(eta), np.cumprod(logistic(eta - extras[:, None]), axis=0)])
        reached[:-1] *= logistic(extras[:, None] - eta)
        return reached

    def derivatives(self, eta: np.ndarray, y: np.ndarray, extras: np.ndarray) -> Derivatives:
        logits, stopped = extras[:, None] - eta, self._indicators(y)[:-1]
        at_risk, hazard = y >= np.arange(self.extras)[:, None], logistic(logits)
        residuals = stopped - at_risk * hazard

        def curvature() -> Curvature:
            weights = at_risk * hazard * (1 - hazard)
            loglik = total(at_risk * log_logistic(np.where(stopped, logits, -logits)))
            return Curvature(loglik, lambda s, t: weights.sum(axis=0), -weights, np.diag(weights.sum(axis=1)))

        return Derivatives(-residuals.sum(axis=0)[None], residuals.sum(axis=1), curvature)


def expected_count(eta: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(eta[0], 36), dtype=np.float64)


@dataclass(frozen=True)
class Poisson(Family):
    """log E(Y) = x'beta. The log likelihood leaves out log(y!)."""

    def null_model(self, margin: np.ndarray) -> np.ndarray:
        return np.log(margin[:1])

    def derivatives(self, eta: np.ndarray, y: np.ndarray, extras: np.ndarray) -> Derivatives:
        mean = expected_count(eta)
        return Derivatives(
            (y - mean)[None],
            _NONE,
            lambda weights=None: Curvature(total(y * eta[0] - mean, weights), lambda s, t: mean),
        )


@dataclass(frozen=True)
class NegativeBinomial(Family):
    """As Poisson, with variance mean + mean**2 / size. The extra is log(size)."""

    # Counts with no excess variance would send the size to infinity.
    extra_precision: ClassVar[float] = 1 / 25

    @property
    def extras(self) -> int:
        return 1

    def null_model(self, margin: np.ndarray) -> np.ndarray:
        mean, variance = margin
        return np.log([mean, mean**2 / max(variance - mean, mean**2 / 50)])

    def admits(self, extras: np.ndarray) -> bool:
        return bool(abs(extras[0]) < 20)

    def displace(self, extras: np.ndarray, deviation: np.ndarray, margin: np.ndarray) -> np.ndarray:
        """Excess variance may shrink in proportion, but grows only linearly, as its likelihood allows."""
        return extras + np.where(deviation > 0, np.minimum(deviation, 10), -np.log1p(np.abs(deviation)))

    def derivatives(self, eta: np.ndarray, y: np.ndarray, extras: np.ndarray) -> Derivatives:
        from scipy.special import digamma, gammaln, zeta

        mean, size = expected_count(eta), np.exp(extras[0])
        share = size / (size + mean)
        by_size = size * (digamma(y + size) - digamma(size) + np.log(share)) + (mean - y) * share

        def curvature() -> Curvature:
            loglik = total(
                gammaln(y + size) - gammaln(size) + (size + y) * np.log(share) + y * (eta[0] - extras[0])
            )
            weights = mean * share * (y + size) / (mean + size)
            bend = size**2 * (zeta(2, size) - zeta(2, y + size)) - size * (1 - share) ** 2 - y * share**2
            # Away from the optimum the second derivative can have the wrong sign, but a squared score cannot.
            information = max(total(bend - by_size), 0.1 * by_size @ by_size)
            return Curvature(loglik, lambda s, t: weights, None, np.array([[information]]))

        return Derivatives(((y - mean) * share)[None], np.array([by_size.sum()]), curvature)


@dataclass(frozen=True)
class IntervalNormal(Family):
    """A normal number that lies between the two columns of y, which are equal where it was observed.

    The extra is one over its standard deviation, and the score is its mean times that. The likelihood is
    then concave (Olsen 1978).
    """

    @property
    def extras(self) -> int:
        return 1

    def null_model(self, margin: np.ndarray) -> np.ndarray:
        return np.array([margin[0], 1]) / margin[1] ** 0.5

    def admits(self, extras: np.ndarray) -> bool:
        return bool(extras[0] > 0)

    def derivatives(self, eta: np.ndarray, y: np.ndarray, extras: np.ndarray) -> Derivatives:
        from scipy.special import log_ndtr

        sharpness, loose = extras[0], np.flatnonzero(y[:, 0] < y[:, 1])
        values = np.where(y[:, 0] < y[:, 1], 0, y[:, 0])
        by_score = sharpness * values - eta[0]
        logs, by_extra = np.log(sharpness) - by_score**2 / 2, 1 / sharpness - by_score * values
        limits = y[loose].T
        ends = sharpness * limits - eta[0, loose]
        # In the left tail, where logs of chances keep their digits.
        left, right = log_ndtr(np.where(ends[0] > -ends[1], -ends[::-1], ends))
        logs[loose] = right + np.log(-np.expm1(np.minimum(left - right, -1e-300)))
        pulls = np.exp(-(ends**2) / 2 - logs[loose]) / np.sqrt(2 * np.pi) * [[1], [-1]]
        limits, ends = np.nan_to_num([limits, ends], posinf=0, neginf=0)
        by_score[loose], by_extra[loose] = pulls.sum(axis=0), -(limits * pulls).sum(axis=0)

        def curvature() -> Curvature:
            weights, mixed, own = np.ones(len(values)), -values, sharpness**-2 + values**2
            weights[loose] = (by_score[loose] ** 2 - (ends * pulls).sum(axis=0)).clip(0, 1)
            mixed[loose] = (by_score * by_extra)[loose] + (ends * limits * pulls).sum(axis=0)
            own[loose] = by_extra[loose] ** 2 - (ends * limits**2 * pulls).sum(axis=0)
            return Curvature(total(logs), lambda s, t: weights, mixed[None], np.array([[own.sum()]]))

        return Derivatives(by_score[None], np.array([by_extra.sum()]), curvature)

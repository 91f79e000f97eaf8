"""Poisson and negative binomial regression."""

import numpy as np

from micefleet.methods.base import Cases, Draw, Recipients, Record, Target, Training
from micefleet.methods.likelihood import LikelihoodMethod
from micefleet.methods.sample import fall_back
from micefleet.numerics import families
from micefleet.numerics.jit import kernel
from micefleet.numerics.matrix import Matrix
from micefleet.schema import Column

# Past this mean, a search from zero is slow and a corrected normal quantile is as good.
_LARGE_MEAN = 500.0
# Times the largest count observed. In a row that also misses a predictor which is modelled as a straight
# line of the count, the two would otherwise drive each other up without end.
_HIGHEST_RATE = 1.5


class Poisson(LikelihoodMethod):
    name = "poisson"
    kinds = ("count",)
    extrapolates = True

    def family(self, draw: Draw) -> families.Family:
        return families.Poisson()

    def objection(self, column: Column, levels: int, width: int) -> tuple[str, str] | None:
        return (f"counts too large for {self.name}", "pmm") if column.origin else None

    def fitted_means(self, matrix: Matrix, target: Target, draw: Draw) -> np.ndarray:
        return families.expected_count(matrix.scores(self.coefficients(draw)))

    def fit(self, training: Training) -> Draw:
        rows, positive, total, squares = training.total(_moments)
        if not positive:
            return fall_back(training, "the rows to fit hold no count above zero")
        draw = Draw(self.name, training.slots, int(rows))
        margin = np.array([total / rows, squares / rows - (total / rows) ** 2])
        self.fit_and_draw(training, draw, margin, positive, positive)
        return draw

    def rates(self, recipients: Recipients, draw: Draw) -> np.ndarray:
        target, (eta, _) = recipients.target, self.linear_predictors(recipients.matrix, draw.drawn, draw)
        ceiling = np.log(_HIGHEST_RATE * max(target.margin.support[-1], 1))
        return families.expected_count(np.minimum(eta, ceiling) + recipients.delta)

    def fill(self, recipients: Recipients, draw: Draw, pool: Record) -> np.ndarray:
        rates = self.rates(recipients, draw)
        _poisson_quantiles(rates, recipients.noise.uniform(), counts := np.zeros(len(rates)))
        large = np.flatnonzero(rates > _LARGE_MEAN)
        normal = recipients.noise.branch("large", large).normal()
        counts[large] = np.rint(rates[large] + np.sqrt(rates[large]) * normal + (normal**2 - 1) / 6)
        return counts


class NegativeBinomial(Poisson):
    """A Poisson count whose rate has a gamma factor."""

    name = "negbin"

    def family(self, draw: Draw) -> families.Family:
        return families.NegativeBinomial()

    def extra_names(self, target: Target, draw: Draw) -> list[str]:
        return ["log(size)"]

    def rates(self, recipients: Recipients, draw: Draw) -> np.ndarray:
        from scipy.special import gammaincinv

        size = np.exp(draw.drawn[-1])
        return super().rates(recipients, draw) * gammaincinv(size, recipients.noise.uniform()) / size


def _moments(cases: Cases) -> np.ndarray:
    y = cases.y
    return np.array([len(y), np.count_nonzero(y), y.sum(), (y**2).sum()])


@kernel
def _poisson_quantiles(rates: np.ndarray, uniforms: np.ndarray, counts: np.ndarray) -> None:
    for i in range(len(rates)):
        chance = np.exp(-rates[i])
        left = uniforms[i] - chance
        while left > 0 and chance > 0 and rates[i] <= _LARGE_MEAN:
            counts[i] += 1
            chance *= rates[i] / counts[i]
            left -= chance

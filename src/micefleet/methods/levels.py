"""Logistic, multinomial and ordinal regression."""

from functools import partial
from itertools import pairwise
from typing import ClassVar

import numpy as np

from micefleet.methods.base import Cases, Draw, Recipients, Record, Target, Training, note_determinants
from micefleet.methods.likelihood import LikelihoodMethod, response
from micefleet.methods.sample import fall_back
from micefleet.numerics import families
from micefleet.numerics.linalg import Cholesky
from micefleet.numerics.matrix import Matrix
from micefleet.schema import Column

#: Past this many parameters a multinomial model costs too much.
MOST_PARAMETERS = 2_000
MOST_LEVELS = 64
# A multinomial model this small is the default however few rows there are. A larger one with few for each
# parameter is all but separated: it takes many steps to fit, and then predicts no better than donors do.
_CHEAP_PARAMETERS, _ROWS_PER_PARAMETER = 300, 100
_NUDGE = 0.01
# A sample with so many rows at the rarest level shows how far noise in the slopes inflates it.
_COUNTED_EVENTS = 500
# In standard errors of a count.
_FARTHEST = 4
# In log odds: about what a level seen once leaves unknown.
_LEAST_ERROR = 2.5
#: The root mean square error in a level's probability at which proportional odds counts as wrong.
MISFIT = 0.03
_MISFIT_ROWS = 30_000


class LevelMethod(LikelihoodMethod):
    """Models the levels that occur in the rows fitted. The others are never drawn."""

    likelihood: ClassVar[type[families.LevelFamily]]

    def family(self, draw: Draw) -> families.LevelFamily:
        return self.likelihood(len(draw.codes))

    def objection(self, column: Column, levels: int, width: int) -> tuple[str, str] | None:
        scores = self.likelihood(max(levels, 2)).scores
        if levels <= MOST_LEVELS and (scores == 1 or scores * width <= MOST_PARAMETERS):
            return None
        limits = f"{MOST_LEVELS} levels and {MOST_PARAMETERS:,} parameters"
        other = "pmm" if column.kind == "ordinal" else "nearest"
        return f"{levels:,} levels, but {self.name} is limited to {limits}", other

    def fit(self, training: Training) -> Draw:
        counts = training.level_counts()
        codes = np.flatnonzero(counts)
        if len(codes) < 2:
            return fall_back(training, "the rows to fit hold fewer than two levels")
        draw = Draw(self.name, training.slots, int(counts.sum()), codes=codes)
        if len(codes) < len(counts):
            draw.details["recoding"] = (np.cumsum(counts > 0) - 1).astype(training.target.column.dtype)
        margin = counts[codes].astype(np.float64)
        deviation = self.fit_and_draw(training, draw, margin, draw.rows - margin.max(), margin.min())
        if training.starting:
            unexplained = draw.details["loglik"] / (margin @ np.log(margin / draw.rows))
            note_determinants(draw, self.family(draw).split(draw.fitted)[0], unexplained)
        if margin.min() < 4 * (len(draw.slots) - 1) ** 2:
            self._keep_rare_levels_rare(training, draw, deviation, margin)
        return draw

    def _keep_rare_levels_rare(
        self, training: Training, draw: Draw, deviation: np.ndarray, margin: np.ndarray
    ) -> None:
        """Noise in the slopes inflates a rare level's share, by about exp(predictors / (2 count)).

        Keep the drawn slopes, and solve the intercepts again so that the log of each level's expected
        count moves by its first-order term alone.
        """
        family = self.family(draw)
        baseline, share = family.baseline(len(draw.slots)), min(_COUNTED_EVENTS / margin.min(), 1)

        def expected(*candidates: np.ndarray) -> np.ndarray:
            return training.total(partial(_expected_counts, self, draw, candidates), share) / share + 1e-12

        fitted, nudged, reached = expected(
            draw.fitted, self.displaced(draw, _NUDGE * deviation, margin), draw.drawn
        )
        reach = _FARTHEST / np.sqrt(margin)
        wanted = fitted * np.exp(np.clip(np.log(nudged / fitted) / _NUDGE, -reach, reach))
        wanted *= fitted.sum() / wanted.sum()
        best, least = draw.drawn, np.inf
        for _ in range(30):
            misses = np.abs(reached - wanted)
            if misses.sum() < least:
                best, least = draw.drawn, misses.sum()
            if (misses < 0.1 * np.sqrt(np.minimum(wanted, wanted**2))).all():
                return
            step = np.zeros(len(draw.drawn))
            step[baseline] = family.null_model(wanted) - family.null_model(reached)
            while not family.admits(family.split(draw.drawn + step)[1]) and step.any():
                step /= 2
            draw.drawn = draw.drawn + step
            (reached,) = expected(draw.drawn)
        draw.drawn = best

    def chances(
        self, matrix: Matrix, parameters: np.ndarray, draw: Draw, delta: float | np.ndarray = 0.0
    ) -> np.ndarray:
        """Of the levels that occur: shape (levels, rows)."""
        return self.family(draw).probabilities(*self.linear_predictors(matrix, parameters, draw, delta))

    def fitted_chances(self, matrix: Matrix, draw: Draw) -> np.ndarray:
        return self.chances(matrix, draw.fitted, draw)

    def probabilities(self, recipients: Recipients, draw: Draw, pool: Record) -> np.ndarray:
        return self._by_code(recipients.matrix, recipients.target, draw, recipients.delta)

    def log_likelihood(self, matrix: Matrix, y: np.ndarray, target: Target, draw: Draw) -> np.ndarray:
        chances = self._by_code(matrix, target, draw, 0.0)
        return np.log(chances[np.nan_to_num(y).astype(np.intp), np.arange(len(y))] + 1e-30)

    def _by_code(self, matrix: Matrix, target: Target, draw: Draw, delta: float | np.ndarray) -> np.ndarray:
        own = self.chances(matrix, draw.drawn, draw, delta)
        if len(own) == len(target.column.levels):
            return own
        chances = np.zeros((len(target.column.levels), len(matrix)), own.dtype)
        chances[draw.codes] = own
        return chances


def _expected_counts(
    method: LevelMethod, draw: Draw, candidates: tuple[np.ndarray, ...], cases: Cases
) -> np.ndarray:
    return np.array(
        [
            method.chances(cases.matrix, parameters, draw).sum(axis=1, dtype=np.float64)
            for parameters in candidates
        ]
    )


class Logistic(LevelMethod):
    name = "logreg"
    kinds = ("binary",)
    likelihood = families.Binomial


class Multinomial(LevelMethod):
    """Unlike R mice, this draws its parameters."""

    name = "polyreg"
    kinds = ("binary", "ordinal", "nominal")
    likelihood = families.Multinomial

    def better_default(self, levels: int, width: int, rows: int) -> tuple[str, str] | None:
        if (parameters := (levels - 1) * width) <= max(rows / _ROWS_PER_PARAMETER, _CHEAP_PARAMETERS):
            return None
        return f"{rows:,} observed rows, too few for the {parameters:,} parameters of {self.name}", "nearest"

    def linear_predictors(
        self, matrix: Matrix, parameters: np.ndarray, draw: Draw, delta: float | np.ndarray = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        eta, extras = super().linear_predictors(matrix, parameters, draw)
        # Only ordered levels take a delta: it shifts the log odds of each against the one below.
        return (eta + delta * np.arange(1, len(eta) + 1)[:, None] if np.any(delta) else eta), extras


class OrdinalMethod(LevelMethod):
    kinds = ("binary", "ordinal")
    ordered = True

    def width_errors(self, fitted: np.ndarray, drawn: np.ndarray, levels: int) -> np.ndarray:
        return np.diff((drawn - fitted)[:, 1 - levels :])

    def extra_names(self, target: Target, draw: Draw) -> list[str]:
        labels = [target.column.levels[code] for code in draw.codes]
        return [f"{lower}|{upper}" for lower, upper in pairwise(labels)]

    def boundaries(self, extras: np.ndarray) -> np.ndarray:
        """Where each level gives way to the next, on the scale of x'beta. Linear along the first axis."""
        return extras

    def deviate(self, draw: Draw, factor: Cholesky, rng: np.random.Generator) -> np.ndarray:
        """Between separated levels the likelihood is flat, so the doubt about a level's width is capped."""
        deviation, extras = factor.deviate(rng), self.family(draw).extras
        contrasts = np.diff(self.boundaries(np.eye(extras, factor.size, factor.size - extras)), axis=0)
        covariances = np.array([factor.solve(each) for each in contrasts]).reshape(contrasts.shape)
        errors = np.maximum(np.abs(contrasts @ draw.fitted) / 2, _LEAST_ERROR)
        if not (loose := (contrasts * covariances).sum(axis=1) > errors**2).any():
            return deviation
        # Condition on an observation of each such width.
        contrasts, covariances, errors = contrasts[loose], covariances[loose], errors[loose]
        surprise = contrasts @ deviation + errors * rng.standard_normal(len(errors))
        spread = contrasts @ covariances.T + np.diag(errors**2)
        return deviation - np.linalg.solve(spread, surprise) @ covariances


class AdjacentCategory(OrdinalMethod):
    name = "acat"
    likelihood = families.AdjacentCategory

    def boundaries(self, extras: np.ndarray) -> np.ndarray:
        return -np.diff(extras, axis=0, prepend=0)


class ContinuationRatio(OrdinalMethod):
    name = "cratio"
    likelihood = families.ContinuationRatio


class ProportionalOdds(OrdinalMethod):
    """Unlike R mice, this draws its parameters, and gives way to `polyreg` where it is clearly wrong."""

    name = "polr"
    likelihood = families.ProportionalOdds

    def width_errors(self, fitted: np.ndarray, drawn: np.ndarray, levels: int) -> np.ndarray:
        """It draws the logs of the widths."""
        return np.log(np.diff(drawn[:, 1 - levels :]) / np.diff(fitted[:, 1 - levels :]))

    def fit(self, training: Training) -> Draw:
        memory = training.memory
        if not memory.get("replaced"):
            draw = super().fit(training)
            if training.starting or draw.method != self.name or len(draw.codes) < 3:
                return draw
            if "misfit" not in memory:
                memory["misfit"] = self._misfit(training, draw)
            if memory["misfit"] < MISFIT:
                return draw
            affordable = (len(draw.codes) - 1) * len(draw.slots) <= MOST_PARAMETERS
            memory["replaced"] = affordable and not training.target.named
        if memory["replaced"]:
            draw = Multinomial().fit(training)
        outcome = "polyreg was used" if memory["replaced"] else "polr was kept"
        draw.events["proportional_odds"] = (
            f"level probabilities were off by {memory['misfit']:.2f}; {outcome}"
        )
        return draw

    def _misfit(self, training: Training, draw: Draw) -> float:
        """How much of the worst level's residual the predictors still explain, beyond what chance would."""
        gram, moments, noise = training.total(
            partial(_residual_sums, self, draw), min(1, _MISFIT_ROWS / draw.rows)
        )
        factor = Cholesky.of(gram)
        explained = np.array([moment @ factor.solve(moment) for moment in moments])
        freedom = len(factor.active)
        by_chance = noise / gram[0, 0] * (freedom + 4 * (2 * freedom) ** 0.5)
        return float(np.sqrt(max((explained - by_chance).max(), 0) / gram[0, 0]))


def _residual_sums(
    method: LevelMethod, draw: Draw, cases: Cases
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    chances = method.chances(cases.matrix, draw.fitted, draw)
    residuals = (response(cases, draw) == np.arange(len(chances))[:, None]) - chances
    return (
        cases.matrix.gram(),
        cases.matrix.weighted_sums(residuals),
        (residuals**2).sum(axis=1, dtype=np.float64),
    )

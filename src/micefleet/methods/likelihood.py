"""What the methods fitted by Newton's method share."""

from functools import cache, partial
from typing import ClassVar

import numpy as np

from micefleet.design.fields import Design
from micefleet.methods.base import Cases, Draw, Method, Record, Target, Training, held_event
from micefleet.numerics.families import Family
from micefleet.numerics.linalg import Cholesky
from micefleet.numerics.matrix import Matrix
from micefleet.numerics.newton import Optimum, Sums, likelihood_sums, maximise

#: The error that a fit may leave, in standard errors, as a root mean square over its parameters.
TOLERANCE = 0.025
# As many times that where predictors are imputed, which moves the optimum by more at each sweep. And where
# they hold starting values that were fitted on a sample, which alone leave about so much.
_WHILE_MOVING, _WHILE_UNSETTLED = 4, 20
# Rows in the sample that starts a fit, and the fewest of them at any level.
_SAMPLE_ROWS = 16_000
_SAMPLE_EVENTS = 100
# Rows times parameters above which a pass costs more than the calls around it.
_COSTLY_PASS = 200_000
#: With fewer, a Hessian is soon out of date, and would outweigh the rows in a checkpoint.
ROWS_PER_KEPT_PARAMETER = 20
# The Hessian of a float32 design has seven digits.
_DEPENDENT = 1e-6
# A slope's prior sd is at least this share of the slope, found in at most so many fits.
_TAIL = 0.4
_MOST_PRIORS = 3
# In log odds for a unit of spread. Within this, a likelihood is as good as normal.
_SHORT_DEVIATION = 1.0
# A draw adds about 1 to the deviance for each parameter. It may add twice that, and this much more.
_SPARE_DEVIANCE, _MOST_DRAWS = 20, 8


def response(cases: Cases, draw: Draw) -> np.ndarray:
    """The target as the family sees it: levels that do not occur have no code."""
    recoding = draw.details.get("recoding")
    return cases.y if recoding is None else recoding.take(cases.y)


def _block_sums(family: Family, draw: Draw, parameters: np.ndarray, curvature: bool, cases: Cases) -> Sums:
    return likelihood_sums(family, cases.matrix, response(cases, draw), parameters, curvature)


def _deviance(family: Family, draw: Draw, parameters: np.ndarray, cases: Cases) -> float:
    coefficients, extras = family.split(parameters)
    with np.errstate(all="ignore"):
        first = family.derivatives(cases.matrix.scores(coefficients), response(cases, draw), extras)
        return -2 * first.curvature().loglik


class LikelihoodMethod(Method):
    """Maximise a penalised likelihood over all rows, and draw from its normal approximation."""

    applies_delta = True
    takes_terms = True
    #: Of the normal prior on slopes, which keeps a fit finite under separation.
    prior_sd: ClassVar[float] = 2.5

    def family(self, draw: Draw) -> Family:
        raise NotImplementedError

    def extra_names(self, target: Target, draw: Draw) -> list[str]:
        return []

    def fit_and_draw(
        self, training: Training, draw: Draw, margin: np.ndarray, events: float, rarest: float
    ) -> np.ndarray:
        """Complete `draw`, and return the normal deviation behind its drawn parameters.

        `events` counts the rows that inform the slopes, and `rarest` those at the rarest level.
        """
        optimum = self._optimum(training, draw, margin, events, rarest)
        draw.events |= held_event(training, optimum.factor.identified[: len(draw.slots)])
        if not optimum.converged:
            draw.events["failed_fit"] = (
                f"no convergence in {optimum.passes} passes; the best parameters were used"
            )
        draw.fitted = optimum.parameters
        deviation = self._credible_deviation(training, draw, optimum.factor, margin)
        draw.details |= {"passes": optimum.passes, "loglik": optimum.loglik}
        draw.drawn = self.displaced(draw, deviation, margin)
        return deviation

    def _credible_deviation(
        self, training: Training, draw: Draw, factor: Cholesky, margin: np.ndarray
    ) -> np.ndarray:
        """Where a level never occurs, the likelihood is flat on one side and a wall on the other.

        A normal draw knows of no wall, so one that the rows refute is made again.
        """
        tried, bearable = [], 2 * len(factor.active) + _SPARE_DEVIANCE

        def deviance(parameters: np.ndarray) -> float:
            return training.total(partial(_deviance, self.family(draw), draw, parameters))

        least = cache(partial(deviance, draw.fitted))
        for _ in range(_MOST_DRAWS):
            deviation = self.deviate(draw, factor, training.rng)
            if np.abs(deviation).max() < _SHORT_DEVIATION:
                return deviation
            if (lost := deviance(self.displaced(draw, deviation, margin)) - least()) < bearable:
                return deviation
            tried.append((np.nan_to_num(lost, nan=np.inf), deviation))
        return min(tried, key=lambda each: each[0])[1]

    def deviate(self, draw: Draw, factor: Cholesky, rng: np.random.Generator) -> np.ndarray:
        return factor.deviate(rng)

    def displaced(self, draw: Draw, deviation: np.ndarray, margin: np.ndarray) -> np.ndarray:
        family, parameters = self.family(draw), draw.fitted + deviation
        family.split(parameters)[1][:] = family.displace(
            family.split(draw.fitted)[1], family.split(deviation)[1], margin
        )
        return parameters

    def _optimum(
        self, training: Training, draw: Draw, margin: np.ndarray, events: float, rarest: float
    ) -> Optimum:
        family, slopes = self.family(draw), len(draw.slots) - 1
        shape, memory = f"{self.name} {draw.codes}", training.memory
        afresh = family.start(len(draw.slots), margin)
        size, earlier = len(afresh), memory.get("shape") == shape
        start = _resumed(family, memory, draw.slots, afresh) if earlier else afresh
        # As predictors near the events in number, the prior moves from each slope to their joint effect.
        crowding = min(max((slopes / events - 0.2) / 0.8, 0), 1)
        shrunk = np.ones(size, bool)
        family.split(shrunk)[0][:, training.target.spares(draw.slots)] = False

        def evaluate(parameters: np.ndarray, curvature: bool, share: float = 1.0) -> Sums:
            return training.total(partial(_block_sums, family, draw, parameters, curvature), share)

        def precisions(at: np.ndarray | Optimum) -> np.ndarray:
            """The prior gives way to a slope that the rows drive far into its tail."""
            parameters = at.parameters if isinstance(at, Optimum) else at
            sds = np.maximum(self.prior_sd, np.abs(parameters) * (0 if crowding else _TAIL))
            return (1 + slopes * crowding**2 * shrunk) / sds**2

        reusing = draw.rows * size > _COSTLY_PASS and draw.rows > ROWS_PER_KEPT_PARAMETER * size
        tolerance = TOLERANCE * max(size, 4) ** 0.5
        solve = partial(
            maximise,
            family,
            tolerance=tolerance * (_WHILE_MOVING if training.moving else 1),
            reuse_hessian=reusing,
            hold_dependent=draw.rows > 2 * slopes,
            dependent=_DEPENDENT,
        )
        share = max(max(_SAMPLE_ROWS, 40 * size) / draw.rows, _SAMPLE_EVENTS / rarest)
        if share < 0.4 and not (earlier and np.array_equal(memory["slots"], draw.slots)):
            rough = solve(partial(evaluate, share=share), start, slope_precision=precisions(start))
            start = rough.scaled_up(share) if rough.converged else start
        if training.starting and isinstance(start, Optimum) and start.sampled:
            optimum = start
        else:
            # A Hessian of all rows would be out of date by the next sweep. But a sample may lack a predictor.
            sampled = training.unsettled and isinstance(start, Optimum) and _is_full_rank(family, start)
            if sampled:
                solve = partial(solve, tolerance=tolerance * _WHILE_UNSETTLED, accept_sampled=True)
            for _ in range(_MOST_PRIORS):
                used = precisions(start)
                start = optimum = solve(evaluate, start, slope_precision=used)
                if not optimum.converged or (2 * precisions(optimum) >= used).all():
                    break
        if not (training.starting and earlier):
            memory.update(shape=shape * optimum.converged, slots=draw.slots, optimum=_kept(optimum, reusing))
        return optimum

    def linear_predictors(
        self, matrix: Matrix, parameters: np.ndarray, draw: Draw, delta: float | np.ndarray = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """With the family's extras."""
        coefficients, extras = self.family(draw).split(parameters)
        return matrix.scores(coefficients) + delta, extras

    def residuals(self, cases: Cases, draw: Draw) -> tuple[np.ndarray, np.ndarray]:
        family = self.family(draw)
        eta, extras = self.linear_predictors(cases.matrix, draw.fitted, draw)
        first = family.derivatives(eta, response(cases, draw), extras)
        weights = first.curvature().weights
        return first.scores, np.mean([weights(score, score) for score in range(family.scores)], axis=0)

    def coefficients(self, draw: Draw) -> np.ndarray:
        return self.family(draw).split(draw.fitted)[0]

    def parameter_names(self, target: Target, design: Design, draw: Draw) -> list[str]:
        family = self.family(draw)
        names = [design.names[slot] for slot in draw.slots[not family.has_intercept :]]
        if family.scores > 1:
            names = [f"{target.column.levels[code]}:{name}" for code in draw.codes[1:] for name in names]
        return names + self.extra_names(target, draw)

    def in_own_units(self, parameters: np.ndarray, target: Target, design: Design, draw: Draw) -> np.ndarray:
        family = self.family(draw)
        coefficients, extras = family.split(parameters)
        own = design.in_own_units(coefficients, draw.slots)
        if family.has_intercept:
            return np.concatenate([own.ravel(), extras])
        return np.concatenate([own[0, 1:], family.absorb(extras, own[0, 0])])


def _is_full_rank(family: Family, optimum: Optimum) -> bool:
    return len(optimum.factor.active) == optimum.factor.size - (not family.has_intercept)


def _resumed(family: Family, memory: Record, slots: np.ndarray, afresh: np.ndarray) -> Optimum | np.ndarray:
    """The last fit as a start, unless it leant on a predictor that is now left out."""
    saved = memory["optimum"]
    if np.array_equal(memory["slots"], slots):
        return _restored(saved)
    (coefficients, extras), same = family.split(saved["parameters"]), memory["slots"][:, None] == slots
    leant = np.abs(coefficients[:, ~same.any(axis=1)]).max(initial=0) >= 1
    return afresh if leant else np.append(coefficients @ same, extras)


def _kept(optimum: Optimum, with_hessian: bool) -> Record:
    if not with_hessian:
        return {"parameters": optimum.parameters}
    return vars(optimum) | {"factor": vars(optimum.factor)}


def _restored(saved: Record) -> Optimum | np.ndarray:
    if "factor" not in saved:
        return saved["parameters"]
    return Optimum(**{**saved, "factor": Cholesky(**saved["factor"])})

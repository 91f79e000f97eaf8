"""A declared Cox model, by whose likelihood the draws of its covariates are accepted."""

from dataclasses import replace
from functools import partial

import numpy as np

from micefleet.design.survival import RiskPlaces
from micefleet.methods.base import Cases, Draw, Method, Target, Training
from micefleet.methods.likelihood import TOLERANCE, LikelihoodMethod
from micefleet.methods.sample import fall_back
from micefleet.numerics.cox import Cox, Hazard, RiskSets, Spells, sums_shape
from micefleet.numerics.matrix import Matrix
from micefleet.numerics.newton import Sums, maximise


def _spells(matrix: Matrix, slot: int) -> Spells:
    places = replace(matrix, slots=slot + np.arange(3)).dense()
    return Spells(matrix, np.ascontiguousarray(places.T, np.intp))


def _risks(slot: int, places: int, coefficients: np.ndarray, cases: Cases) -> np.ndarray:
    return _spells(cases.matrix, slot).add_to(np.zeros(sums_shape(places, len(coefficients))), coefficients)


def _sums(slot: int, hazard: Hazard, cases: Cases) -> Sums:
    return hazard.sums(_spells(cases.matrix, slot))


def _events(slot: int, cases: Cases) -> np.ndarray:
    return np.array([len(cases.matrix), _spells(cases.matrix, slot).places[2].sum()])


class CoxModel(Method):
    """The baseline hazard is estimated afresh at the drawn coefficients (Bartlett et al. 2015)."""

    name = "cox"
    kinds = ()
    takes_terms = True

    def fit(self, training: Training) -> Draw:
        slot, memory, size = training.target.survival, training.memory, len(training.slots)
        (field,) = training.design.fields_in(np.array([slot]))
        assert isinstance(field, RiskPlaces)
        rows, events = training.total(partial(_events, slot))
        if events < 2:
            return fall_back(training, "the rows to fit hold fewer than two events")

        def risk_sets(at: np.ndarray) -> RiskSets:
            return RiskSets(training.total(partial(_risks, slot, len(field.firsts), at)), field.firsts, at)

        def evaluate(at: np.ndarray, curvature: bool) -> Sums:
            sets = risk_sets(at)
            return sets.completed(training.total(partial(_sums, slot, sets.hazard)))

        start = memory["fitted"] if len(memory.get("fitted", ())) == size else np.zeros(size)
        precision = LikelihoodMethod.prior_sd**-2
        optimum = maximise(
            Cox(),
            evaluate,
            start,
            tolerance=TOLERANCE * size**0.5,
            slope_precision=precision,
            hold_dependent=True,
            dependent=1e-6,
        )
        memory["fitted"], drawn = (
            optimum.parameters,
            optimum.parameters + optimum.factor.deviate(training.rng),
        )
        hazard = risk_sets(drawn).hazard
        details = {"cumulative": hazard.cumulative, "escaped": hazard.escaped.copy()}
        return Draw(self.name, training.slots, int(rows), optimum.parameters, drawn, details)

    def log_likelihood(self, matrix: Matrix, y: np.ndarray, target: Target, draw: Draw) -> np.ndarray:
        spells, hazard = _spells(matrix, target.survival), Hazard(draw.drawn, **draw.details)
        expected = hazard.expected(spells, spells.scores(draw.drawn))
        # An event's likelihood is highest where one was expected. A new row's time may have no hazard yet.
        ended = (spells.places[2] == 1) & (expected > 0)
        return np.where(ended, 1 + np.log(np.where(ended, expected, 1)), 0) - expected

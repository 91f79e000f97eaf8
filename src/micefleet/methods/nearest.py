"""Donor matching for categories that a multinomial model does not suit."""

from functools import partial

import numpy as np

from micefleet.methods.base import Cases, Draw, Method, Recipients, Record, Target, Training
from micefleet.methods.pmm import DONORS
from micefleet.methods.sample import any_value, fall_back
from micefleet.methods.scores import discriminants, gram_in, neighbour, neighbour_donations, neighbour_pool
from micefleet.numerics.neighbours import MOST_SCORES


class Nearest(Method):
    """Take the level of a bootstrapped donor that is near on the scores that best tell levels apart."""

    name = "nearest"
    kinds = ("binary", "ordinal", "nominal")
    linear = True
    uses_donors = True
    takes_terms = True

    def fit(self, training: Training) -> Draw:
        target = training.target
        gram, sums = gram_in(training), training.total(partial(_level_sums, len(target.column.levels)))
        if not len(scores := discriminants(gram, sums, MOST_SCORES)) and not target.strata:
            return fall_back(training, "no predictor can tell the levels apart")
        details = {"scores": scores if len(scores) else np.zeros((1, len(gram))), "strata": target.strata}
        return Draw(self.name, training.slots, round(gram[0, 0]), details=details)

    def donate(self, cases: Cases, draw: Draw, key: int) -> tuple[np.ndarray, ...]:
        return neighbour_donations(cases, draw, key)

    def pool(self, donations: tuple[np.ndarray, ...], target: Target, draw: Draw, key: int) -> Record:
        return neighbour_pool(donations, target)

    def fill(self, recipients: Recipients, draw: Draw, pool: Record) -> np.ndarray:
        if not len(pool["values"]):
            return any_value(recipients, pool["values"])
        scores, count = recipients.matrix.scores(draw.details["scores"]).T, max(DONORS, recipients.reach)
        donors = neighbour(recipients, scores, pool, count, recipients.noise.uniform())
        return pool["values"][donors].astype(np.float64)


def _level_sums(levels: int, cases: Cases) -> np.ndarray:
    return cases.matrix.level_sums(cases.y, levels)

"""Draws from the observed values, ignoring every predictor."""

import numpy as np

from micefleet.methods.base import Cases, Draw, Method, Recipients, Record, Target, Training


class Sample(Method):
    """Bootstrap the observed values, then draw from the resample: the approximate Bayesian bootstrap."""

    name = "sample"
    kinds = ("continuous", "count", "datetime", "binary", "ordinal", "nominal")
    uses_donors = True
    uses_predictors = False

    def fit(self, training: Training) -> Draw:
        return Draw(self.name, training.slots[:1], training.total(count_rows))

    def donate(self, cases: Cases, draw: Draw, key: int) -> tuple[np.ndarray, ...]:
        donors, copies = cases.resampled(key)
        return (donors.y.repeat(copies),)

    def pool(self, donations: tuple[np.ndarray, ...], target: Target, draw: Draw, key: int) -> Record:
        return {"values": donations[0]}

    def fill(self, recipients: Recipients, draw: Draw, pool: Record) -> np.ndarray:
        return any_value(recipients, pool["values"])


def count_rows(cases: Cases) -> int:
    return len(cases.matrix)


def any_value(recipients: Recipients, values: np.ndarray) -> np.ndarray:
    """Uniform draws from `values`, or from the whole column if a tiny resample came out empty."""
    choices = values if len(values) else recipients.target.margin.support
    return choices[(recipients.noise.uniform() * len(choices)).astype(np.intp)].astype(np.float64)


def fall_back(training: Training, reason: str) -> Draw:
    draw = Sample().fit(training)
    draw.events["fallback"] = f"{reason}, so observed values were sampled"
    return draw

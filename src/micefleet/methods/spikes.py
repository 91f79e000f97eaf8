"""The first part of a two-part model: whether a number is at one of its spikes, such as zero or a cap."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from micefleet.design.fields import Design
from micefleet.methods.base import Cases, Draw, Recipients, Record, Target, Training, count_levels
from micefleet.methods.levels import LevelMethod, Logistic, Multinomial
from micefleet.numerics.noise import pick_levels
from micefleet.schema import Column


def _model(spikes: Sequence[float]) -> LevelMethod:
    return Logistic() if len(spikes) == 1 else Multinomial()


def _as_levels(spikes: tuple[float, ...], cases: Cases) -> Cases:
    """Each spike is a level from 1, and 0 is any other value."""
    codes = sum((cases.column == value) * np.int8(place + 1) for place, value in enumerate(spikes))
    return Cases(cases.matrix, np.asarray(codes, np.int8))


def _of_levels[Summary](
    spikes: tuple[float, ...], summarise: Callable[[Cases], Summary], cases: Cases
) -> Summary:
    return summarise(_as_levels(spikes, cases))


@dataclass(frozen=True)
class _SpikeTraining:
    whole: Training
    spikes: tuple[float, ...]
    target: Target
    design: Design
    slots: np.ndarray
    rng: np.random.Generator
    memory: Record
    starting: bool

    def total[Summary](self, summarise: Callable[[Cases], Summary], share: float = 1.0) -> Summary:
        return self.whole.total(partial(_of_levels, self.spikes, summarise), share)

    def cross_products(self, precise: bool) -> tuple[np.ndarray, float]:
        return self.whole.cross_products(precise)

    def level_counts(self) -> np.ndarray:
        return self.total(partial(count_levels, len(self.spikes) + 1))


def fit_spikes(training: Training, spikes: tuple[float, ...]) -> Record:
    """A drawn logistic model of the spikes, to keep among a draw's details."""
    column = Column(training.target.column.name, "nominal", "int8", levels=tuple(range(len(spikes) + 1)))
    shared = training.design, training.slots, training.rng, training.memory, training.starting
    part = _model(spikes).fit(
        _SpikeTraining(training, spikes, replace(training.target, column=column), *shared)
    )
    return {"spikes": spikes, "draw": vars(part)} if len(part.codes) else {}


def at_spikes(recipients: Recipients, part: Record) -> np.ndarray:
    """Each recipient's spike, or NaN if it has none."""
    draw = Draw(**part["draw"])
    chances = _model(part["spikes"]).chances(recipients.matrix, draw.drawn, draw)
    codes = draw.codes[pick_levels(chances, recipients.noise.branch("spikes").uniform())]
    return np.array([np.nan, *part["spikes"]])[codes]


def spike_residuals(cases: Cases, part: Record) -> tuple[np.ndarray, np.ndarray]:
    return _model(part["spikes"]).residuals(_as_levels(part["spikes"], cases), Draw(**part["draw"]))

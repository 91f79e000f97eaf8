"""The first part of a two-part model: whether a number is at one of its spikes, such as zero or a cap."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from micefleet.methods.base import Cases, Draw, Recipients, Record, Training
from micefleet.methods.levels import LevelMethod, Logistic, Multinomial
from micefleet.numerics.noise import pick_levels
from micefleet.schema import Column


def _model(spikes: Sequence[float]) -> LevelMethod:
    return Logistic() if len(spikes) == 1 else Multinomial()


def _as_levels(spikes: tuple[float, ...], cases: Cases) -> Cases:
    """Each spike is a level from 1, and 0 is any other value."""
    codes = sum((cases.column == value) * np.int8(place + 1) for place, value in enumerate(spikes))
    return Cases(cases.matrix, np.asarray(codes, np.int8))


def fit_spikes(training: Training, spikes: tuple[float, ...]) -> Record:
    """A drawn logistic model of the spikes, to keep among a draw's details."""
    column = Column(training.target.column.name, "nominal", "int8", levels=tuple(range(len(spikes) + 1)))
    target = replace(training.target, column=column)
    part = _model(spikes).fit(training.through(partial(_as_levels, spikes), target=target))
    return {"spikes": spikes, "draw": vars(part)} if len(part.codes) else {}


def at_spikes(recipients: Recipients, part: Record) -> np.ndarray:
    """Each recipient's spike, or NaN if it has none."""
    draw = Draw(**part["draw"])
    chances = _model(part["spikes"]).chances(recipients.matrix, draw.drawn, draw)
    codes = draw.codes[pick_levels(chances, recipients.noise.branch("spikes").uniform())]
    return np.array([np.nan, *part["spikes"]])[codes]


def spike_residuals(cases: Cases, part: Record) -> tuple[np.ndarray, np.ndarray]:
    return _model(part["spikes"]).residuals(_as_levels(part["spikes"], cases), Draw(**part["draw"]))

"""The first part of a two-part model: whether a number is at one of its spikes, such as zero or a cap."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from micefleet.methods.base import Cases, Draw, Recipients, Record, Training
from micefleet.methods.levels import LevelMethod, Logistic, Multinomial
from micefleet.methods.scores import strata_of
from micefleet.numerics.noise import pick_levels
from micefleet.schema import Column

_NO_CHANCE = 1e-30


def _model(spikes: Sequence[float]) -> LevelMethod:
    return Logistic() if len(spikes) == 1 else Multinomial()


def _as_levels(spikes: tuple[float, ...], cases: Cases) -> Cases:
    """Each spike is a level from 1, and 0 is any other value."""
    codes = sum((cases.column == value) * np.int8(place + 1) for place, value in enumerate(spikes))
    return Cases(cases.matrix, np.asarray(codes, np.int8))


def _in_strata(slot: int, levels: int, cases: Cases) -> list[np.ndarray]:
    """The pairs of a stratum and a level that occur, each as one number."""
    return [np.unique(strata_of(cases.matrix, slot) * levels + cases.y)]


def fit_spikes(training: Training, spikes: tuple[float, ...]) -> Record:
    """A drawn logistic model of the spikes, to keep among a draw's details."""
    column = Column(training.target.column.name, "nominal", "int8", levels=tuple(range(len(spikes) + 1)))
    target = replace(training.target, column=column)
    training = training.through(partial(_as_levels, spikes), target=target)
    if not len((draw := _model(spikes).fit(training)).codes):
        return {}
    pairs = training.total(partial(_in_strata, target.strata, len(column.levels))) if target.strata else []
    return {"spikes": spikes, "draw": vars(draw), "seen": np.concatenate([np.empty(0, np.int32), *pairs])}


def at_spikes(recipients: Recipients, part: Record) -> np.ndarray:
    """Each recipient's spike, or NaN if it has none."""
    draw = Draw(**part["draw"])
    chances = _model(part["spikes"]).chances(recipients.matrix, draw.drawn, draw)
    if slot := recipients.target.strata:
        # Far from a spike's rows its model may say anything, so a stratum gives only what it has.
        strata = strata_of(recipients.matrix, slot)
        seen = np.isin(strata * (len(part["spikes"]) + 1) + draw.codes[:, None], part["seen"])
        chances = (chances + _NO_CHANCE) * (seen | ~seen.any(axis=0) | (strata == 0))
    codes = draw.codes[pick_levels(chances, recipients.noise.branch("spikes").uniform())]
    return np.array([np.nan, *part["spikes"]])[codes]


def spike_residuals(cases: Cases, part: Record) -> tuple[np.ndarray, np.ndarray]:
    return _model(part["spikes"]).residuals(_as_levels(part["spikes"], cases), Draw(**part["draw"]))

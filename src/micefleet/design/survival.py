"""The outcome of a Cox model, bound to a table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from micefleet.design.expressions import Expression, Values, modelled_column
from micefleet.design.factors import Levels, bind_levels
from micefleet.design.fields import Field
from micefleet.errors import InputError
from micefleet.grammar import Factor, Formula, Node, quote
from micefleet.schema import Margin, Schema

_EVENTS = {"true", "yes", "y", "dead", "died", "event"}
_SURVIVALS = {"false", "no", "n", "alive", "censored"}


@dataclass(frozen=True)
class Survival:
    label: str
    event: Expression
    exit: Expression
    entry: Expression | None
    strata: tuple[Levels, ...]

    @classmethod
    def bind(cls, formula: Formula, schema: Schema, margins: Mapping[str, Margin]) -> Survival:
        *entry, exit = (Expression.of(node, formula.outcome, schema) for node in formula.times)
        strata = tuple(bind_levels(Factor(", ".join(n.columns), n), schema, margins) for n in formula.strata)
        event = _event(formula.response, schema, margins)
        return cls(formula.outcome, event, exit, entry[0] if entry else None, strata)

    @property
    def columns(self) -> tuple[str, ...]:
        sources = (self.event, self.exit, self.entry, *(each.source for each in self.strata))
        return tuple(dict.fromkeys(name for each in sources if each for name in each.columns))

    @property
    def stratum_count(self) -> int:
        return math.prod(len(each.levels) for each in self.strata)

    def evaluate(self, values: Values) -> np.ndarray:
        """Shape (4, rows): the exit, the entry, the stratum's number and the event."""
        exit = self.exit.evaluate(values)
        entry = self.entry.evaluate(values) if self.entry else np.full(len(exit), -np.finfo(float).max)
        stratum = np.zeros(len(exit))
        for each in self.strata:
            stratum = stratum * len(each.levels) + each.codes(values)
        return np.array([exit, entry, stratum, self.event.evaluate(values)])

    def check(self, spells: np.ndarray) -> None:
        if (spells[0] <= spells[1]).any():
            raise InputError(
                f"In {self.label}, some rows end no later than they enter; correct the times, or leave "
                "those rows out."
            )


def _event(factor: Factor, schema: Schema, margins: Mapping[str, Margin]) -> Expression:
    """A condition, zeros and ones, R's ones and twos, or two labels that leave no doubt."""
    label, node = factor
    if node.operation != "column":
        if (event := Expression.of(node, label, schema)).condition:
            return event
        raise InputError(f"In a Cox model, {label} must be true or false; add a comparison.")
    column = modelled_column(label, schema)
    values = list(column.levels or (margins[label].support[:3] + column.origin).tolist())
    words = [str(each).lower() for each in values]
    if set(words) <= _EVENTS | _SURVIVALS:
        events = [each for each, word in zip(values, words, strict=True) if word in _EVENTS]
    else:
        events = [2] if set(values) == {1, 2} else [1] if set(values) <= {0, 1} and 1 in values else []
    if not events:
        raise InputError(
            f"Column {label!r} does not say plainly which rows had the event; write a condition in its "
            f"place, such as {quote(label)} == VALUE."
        )
    return Expression.of(Node("in", (node, Node("list", value=tuple(events)))), label, schema)


@dataclass(frozen=True)
class RiskPlaces(Field):
    """Three slots that predict nothing: each row's `Spells.places`, or zeros while a cell is empty."""

    survival: Survival
    #: The times of events, rising. In a large table each stands for those since the one before.
    times: np.ndarray

    @classmethod
    def of(cls, survival: Survival, times: np.ndarray) -> RiskPlaces:
        names = tuple(f"{part} of {survival.label}" for part in ("exit", "entry", "event"))
        return cls(survival.label, names, survival.columns, np.zeros(3), np.ones(3), survival, times)

    @cached_property
    def firsts(self) -> np.ndarray:
        return np.arange(self.survival.stratum_count * (stride := len(self.times) + 1)) % stride == 0

    def raw(self, values: Values) -> np.ndarray:
        exits, entries, strata, events = spells = self.survival.evaluate(values)
        last = np.where(
            events == 1, self.times[:-1].searchsorted(exits) + 1, self.times.searchsorted(exits, "right")
        )
        before = np.minimum(self.times.searchsorted(entries, "right"), last - events)
        first = strata * (len(self.times) + 1)
        return np.where(np.isnan(spells).any(axis=0), 0, [first + last, first + before, events])


@dataclass(frozen=True)
class CumulativeHazard(Field):
    """With the event, it says more of a covariate than the time does (White and Royston 2009)."""

    exit: Expression
    times: np.ndarray
    hazards: np.ndarray

    @classmethod
    def of(cls, survival: Survival, times: np.ndarray, sample: Values) -> CumulativeHazard:
        """Nelson and Aalen's estimate, over all strata."""
        spells = survival.evaluate(sample)
        exits, entries, _, events = spells[:, ~np.isnan(spells).any(axis=0)]
        at_risk = np.sort(entries).searchsorted(exits) - np.sort(exits).searchsorted(exits)
        places = times[:-1].searchsorted(exits)
        hazards = np.bincount(places, events / at_risk.clip(1), len(times)).cumsum()
        label, scale = f"hazard({survival.label})", hazards[-1:] / 3 if hazards[-1] else np.ones(1)
        return cls(label, (label,), survival.exit.columns, scale, scale, survival.exit, times, hazards)

    def raw(self, values: Values) -> np.ndarray:
        return np.interp(self.exit.evaluate(values), self.times, self.hazards)[None]

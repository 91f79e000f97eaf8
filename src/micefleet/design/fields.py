"""The design: one matrix that serves every column's model.

Slot 0 is the intercept. Each field owns a run of slots, computed from the current values of its source
columns. Numbers come first, as float32, and then indicators, as bits. A cell with no value is 0.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from micefleet.design.terms import Term
from micefleet.numerics.jit import WIDE
from micefleet.numerics.matrix import padded
from micefleet.numerics.vectors import standardise
from micefleet.schema import Margin

Values = Mapping[str, np.ndarray]
#: Among values, the key of an int64 that identifies each row.
IDENTITIES = "\0identities"
# A value this many times the usual range away from the rest would decide any fit by itself.
_WILD = 1e6


@dataclass(frozen=True)
class Field:
    label: str
    #: One for each slot.
    names: tuple[str, ...]
    sources: tuple[str, ...]
    #: A slot holds (value - centre) / scale, so that no model depends on a column's units.
    centres: np.ndarray
    scales: np.ndarray

    @property
    def binary(self) -> bool:
        """Whether its slots hold only zeros and ones, and so take a bit each."""
        return False

    def raw(self, values: Values) -> np.ndarray:
        return values[self.sources[0]][None]

    def encode(self, values: Values) -> np.ndarray:
        """Shape (slots, rows)."""
        raw = self.raw(values)
        cells = np.empty(raw.shape, np.float32)
        for slot, row in enumerate(raw):
            standardise(
                np.require(row, float, ["C", "W"]), self.centres[slot], self.scales[slot], cells[slot]
            )
        return cells


@dataclass(frozen=True)
class Fenced(Field):
    """A wild value predicts as the nearest ordinary one would, since no model has seen its like."""

    fence: tuple[float, float]
    ordinary: tuple[float, float]

    def raw(self, values: Values) -> np.ndarray:
        cells = super().raw(values)
        return np.select([cells < self.fence[0], cells > self.fence[1]], self.ordinary, cells)


@dataclass(frozen=True)
class Indicators(Field):
    codes: np.ndarray

    @property
    def binary(self) -> bool:
        return True

    def encode(self, values: Values) -> np.ndarray:
        return (values[self.sources[0]] == self.codes[:, None]).astype(np.float32)


@dataclass(frozen=True)
class TermField(Field):
    term: Term

    def raw(self, values: Values) -> np.ndarray:
        cells = self.term.evaluate(values)
        return np.where(np.isfinite(cells), cells, np.nan)


@dataclass(frozen=True)
class LevelMeans(Field):
    """Stands in for a category with too many levels for indicators, in one target's model.

    Each row gets the target's shrunken mean at its level, from the rows of other folds.
    """

    #: Shape (slots, levels + 1, folds). The last level is for gaps and unknown levels.
    means: np.ndarray

    def raw(self, values: Values) -> np.ndarray:
        levels = np.fmin(values[self.sources[0]], self.means.shape[1] - 1).astype(np.intp)
        return self.means[:, levels, fold_of(values[IDENTITIES], self.means.shape[2])].astype(np.float64)


@dataclass(frozen=True)
class ByLevel(Field):
    """The number of each row's level of the `by` column. It predicts nothing."""

    levels: tuple[str, ...]
    #: Where each level's working value gives way to the next.
    cuts: np.ndarray

    def raw(self, values: Values) -> np.ndarray:
        return self.cuts.searchsorted(values[self.sources[0]])[None]


@dataclass(frozen=True)
class GroupField(Field):
    """Its slots rest on other rows of the same group, so the sampler writes them and not `encode`."""

    def encode(self, values: Values) -> np.ndarray:
        return np.zeros((len(self.names), len(values[IDENTITIES])), np.float32)


@dataclass(frozen=True)
class GroupSummary(GroupField):
    """Another field's mean in the row's group, or its value in the row before or after."""

    field: int
    #: "mean", "previous" or "next".
    kind: str
    level: int


def fold_of(identities: np.ndarray, folds: int) -> np.ndarray:
    # Multiplying by the golden ratio keeps a period in the rows from lining up with the folds.
    mixed = identities.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    high = (mixed >> np.uint64(40)).view(np.intp)
    # NumPy divides several times faster than it takes remainders.
    return high - high // folds * folds


def robust_spread(quantiles: np.ndarray) -> float:
    """Like a standard deviation, but blind to outliers. If most values tie, the rest's usual distance."""
    low, median, high = np.quantile(quantiles, [0.16, 0.5, 0.84])
    if high > low:
        return float(high - low) / 2
    distances = np.abs(quantiles[quantiles != median] - median)
    return float(np.median(distances)) if len(distances) else 0.0


def fence(margin: Margin) -> tuple[float, float] | None:
    """Limits that shut out a few wild values. A column that simply spans many magnitudes has none."""
    support = margin.support
    if len(support) < 5:
        return None
    low, high = support[[len(support) // 5, -1 - len(support) // 5]].tolist()
    low, high = low - _WILD * (high - low), high + _WILD * (high - low)
    wild = int((support < low).sum() + (support > high).sum())
    rare = wild <= 3 or low <= margin.quantile(0.005) <= margin.quantile(0.995) <= high
    return (low, high) if wild and rare else None


def number_field(name: str, margin: Margin) -> Field:
    centres, scales = np.array([margin.quantile(0.5)]), np.array([robust_spread(margin.quantiles) or 1.0])
    if not (limits := fence(margin)):
        return Field(name, (name,), (name,), centres, scales)
    ordinary = margin.support[(limits[0] <= margin.support) & (margin.support <= limits[1])]
    return Fenced(name, (name,), (name,), centres, scales, limits, (ordinary[0], ordinary[-1]))


def code_field(name: str) -> Field:
    """A category's level codes from 1, and 0 in gaps. It sorts donors into strata, and predicts nothing."""
    return Field(f"level of {name}", (f"level of {name}",), (name,), np.array([-1.0]), np.ones(1))


@dataclass(frozen=True)
class Design:
    fields: tuple[Field, ...]

    @cached_property
    def size(self) -> int:
        """The slots in use."""
        return 1 + sum(len(field.names) for field in self.fields)

    @cached_property
    def numbers(self) -> int:
        """The slots that hold float32, padding included."""
        return padded(self.size - self._bits)

    @property
    def _bits(self) -> int:
        return sum(len(field.names) for field in self.fields if field.binary)

    @cached_property
    def width(self) -> int:
        """All slots, padding included."""
        return self.numbers + padded(self._bits, WIDE)

    @property
    def row_bytes(self) -> int:
        return 4 * self.numbers + (self.width - self.numbers) // 8

    @cached_property
    def spans(self) -> list[range]:
        """The slots of each field."""
        spans, free = [], {False: 1, True: self.numbers}
        for field in self.fields:
            bits = field.binary
            spans.append(range(free[bits], free[bits] + len(field.names)))
            free[bits] = spans[-1].stop
        return spans

    def by_slot(self, intercept: Any, entries: Callable[[Field], Sequence[Any] | np.ndarray]) -> list[Any]:
        """Each field's entries at its slots. Padding repeats the intercept's."""
        listed = [intercept] * self.width
        for field, span in zip(self.fields, self.spans, strict=True):
            listed[span.start : span.stop] = entries(field)
        return listed

    @cached_property
    def names(self) -> list[str]:
        return self.by_slot("Intercept", lambda field: field.names)

    @cached_property
    def centres(self) -> np.ndarray:
        return np.array(self.by_slot(0.0, lambda field: field.centres))

    @cached_property
    def scales(self) -> np.ndarray:
        return np.array(self.by_slot(1.0, lambda field: field.scales))

    def slots(self, fields: Iterable[int]) -> np.ndarray:
        """The intercept, then the slots of these fields."""
        spans = self.spans
        return np.array([0, *(slot for field in fields for slot in spans[field])])

    def fields_in(self, slots: np.ndarray) -> list[Field]:
        chosen = set(slots.tolist())
        return [
            field for field, span in zip(self.fields, self.spans, strict=True) if span and span[0] in chosen
        ]

    def in_own_units(self, coefficients: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Coefficients, intercept first along the last axis, for the fields before standardising."""
        own = coefficients / self.scales[slots]
        own[..., 0] -= own @ self.centres[slots]
        return own

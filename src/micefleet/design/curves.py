"""Functions of one column, and the design fields that are one of them or a product of two."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from micefleet.design.fields import IDENTITIES, Field, Values, fold_of
from micefleet.design.terms import products
from micefleet.numerics.vectors import find, hinged

#: In units of spread. Curves and products go no further, so that no outlier decides them.
REACH = 5.0
_DAY = 86_400
_YEAR = 365.2425 * _DAY


@dataclass(frozen=True)
class LogScale:
    """The logarithm of a value's distance from an origin that lies beyond one end of the column."""

    origin: float
    #: The observed value nearest the origin. Any nearer counts as this one.
    edge: float

    @property
    def sign(self) -> float:
        return 1.0 if self.edge > self.origin else -1.0

    def __call__(self, values: np.ndarray) -> np.ndarray:
        distances = np.maximum(self.sign * (values - self.origin), abs(self.edge - self.origin))
        return self.sign * np.log(distances)

    def inverse(self, logs: np.ndarray) -> np.ndarray:
        return self.origin + self.sign * np.exp(np.minimum(self.sign * logs, 700))


@dataclass(frozen=True)
class Curve:
    label: str
    #: One for each function.
    names: tuple[str, ...]
    column: str

    @property
    def binary(self) -> bool:
        """Whether every function is an indicator."""
        return False

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Float32 of shape (functions, rows), finite in gaps too."""
        raise NotImplementedError


@dataclass(frozen=True)
class Smooth(Curve):
    """A power of the standardised column or of its logarithm, or else a hinge at each knot.

    Hinges bend a line. The model has the column's own, so only a logarithm brings its line along.
    """

    scale: LogScale | None
    centre: float
    spread: float
    power: int = 1
    knots: tuple[float, ...] = ()
    #: If given, it stays level beyond these values of the column.
    span: tuple[float, ...] = ()

    def __call__(self, values: np.ndarray) -> np.ndarray:
        values = values.clip(self.span[0], self.span[1]) if self.span else values
        values = self.scale(values) if self.scale else np.require(values, float, ["C", "W"])
        cells = np.empty((len(self.knots) + 1, len(values)), np.float32)
        hinged(values, self.centre, self.spread, REACH, np.array(self.knots, np.float32), cells)
        if not self.knots:
            return cells if self.power == 1 else cells**self.power
        return cells if self.scale else cells[:-1]


@dataclass(frozen=True)
class Points(Curve):
    """An indicator for each of some values of the column or, of a time, of one `part` of the calendar."""

    points: tuple[float, ...]
    part: str = ""

    @property
    def binary(self) -> bool:
        return True

    def __call__(self, values: np.ndarray) -> np.ndarray:
        values = calendar_part(values, self.part) if self.part else values
        return (values == np.array(self.points)[:, None]).astype(np.float32)


@dataclass(frozen=True)
class Waves(Curve):
    """The first two harmonics of a period in seconds."""

    period: float

    def __call__(self, values: np.ndarray) -> np.ndarray:
        turns = np.nan_to_num(values) / self.period
        angles = ((turns - np.floor(turns)) * 2 * np.pi).astype(np.float32) * np.array([[1], [2]], np.float32)
        return np.concatenate([np.sin(angles), np.cos(angles)])


PERIODS = {"season": _YEAR, "daily_cycle": float(_DAY)}
CALENDAR_PARTS = ("month", "day", "weekday", "weekend", "hour")


def calendar_part(seconds: np.ndarray, part: str) -> np.ndarray:
    """In UTC, and -1 in gaps. Monday is 0, and months and days count from 1."""
    known = np.isfinite(seconds)
    hours = np.floor(np.where(known, seconds, 0) / 3600).astype(np.int64)
    days = hours // 24
    if part in ("month", "day"):
        months = days.view("M8[D]").astype("M8[M]")
        found = 1 + (
            months.view(np.int64) % 12 if part == "month" else days - months.astype("M8[D]").view("i8")
        )
    else:
        found = hours % 24 if part == "hour" else (days + 3) % 7
    return np.where(known, found >= 5 if part == "weekend" else found, -1)


@dataclass(frozen=True)
class CurveField(Field):
    curves: tuple[Curve, ...]

    @classmethod
    def of(cls, *curves: Curve) -> CurveField:
        names = reduce(
            lambda left, right: tuple(f"{a}:{b}" for b in right for a in left), (c.names for c in curves)
        )
        label, sources = ":".join(curve.label for curve in curves), tuple(curve.column for curve in curves)
        return cls(label, names, sources, np.zeros(len(names)), np.ones(len(names)), curves)

    @property
    def binary(self) -> bool:
        return all(curve.binary for curve in self.curves)

    def encode(self, values: Values) -> np.ndarray:
        return products([curve(values[curve.column]) for curve in self.curves])


@dataclass(frozen=True)
class Cells:
    """The values that a column repeats, or the days of a time."""

    column: str
    #: Rising.
    points: np.ndarray
    by_day: bool = False

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Each row's place in `points`, or the place after the last."""
        values = np.floor(values / _DAY) if self.by_day else np.require(values, float, ["C", "W"])
        find(self.points, values, places := np.empty(len(values), np.intp))
        return places


def cell_numbers(cells: Sequence[Cells], values: Values) -> np.ndarray:
    numbers = cells[0](values[cells[0].column])
    for each in cells[1:]:
        numbers = numbers * (len(each.points) + 1) + each(values[each.column])
    return numbers


@dataclass(frozen=True)
class CellMeans(Field):
    """What a straight line leaves of one target in a cell, from the rows of other folds.

    It stands in for indicators where one column, or two crossed, have too many values for them.
    """

    cells: tuple[Cells, ...]
    #: Float32 of shape (cells, folds).
    means: np.ndarray

    def encode(self, values: Values) -> np.ndarray:
        folds, numbers = self.means.shape[1], cell_numbers(self.cells, values)
        return self.means.take(numbers * folds + fold_of(values[IDENTITIES], folds))[None]

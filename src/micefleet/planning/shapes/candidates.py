"""The curves and scales that a column's observed values allow. Whether they help is decided elsewhere."""

from functools import cache, cached_property

import numpy as np

from micefleet.design.curves import (
    CALENDAR_PARTS,
    PERIODS,
    Cells,
    Curve,
    LogScale,
    Points,
    Smooth,
    Waves,
    calendar_part,
)
from micefleet.methods.response import Response
from micefleet.planning.shapes import labels
from micefleet.planning.shapes.labels import Part, Shape
from micefleet.schema import Column, Margin

_KNOTS = {"curve": (0.12, 0.5, 0.88), "fine_curve": (0.02, 0.08, 0.2, 0.35, 0.5, 0.65, 0.8, 0.92, 0.98)}
#: A number with no more values than this may be a category that was numbered.
MOST_VALUES = 31
ROWS_PER_CELL = 4
_SPIKE_SHARE, _MOST_SPIKES = 0.03, 3
_FEWEST_FOR_SPIKES = 7
_MODE_BINS, _ROWS_PER_BIN = 8, 20
# The longer tail against the shorter, between the 5th and 95th percentiles.
_SKEWED = 1.35
_TAIL_REACH = 3
_DAY = 86_400
# The least span, in days, over which a part of the calendar repeats and so is no mere trend.
_REPEATS = {"hour": 2, "daily_cycle": 2, "weekday": 14, "weekend": 14, "day": 90, "month": 180, "season": 400}


class Candidates:
    def __init__(self, column: Column, margin: Margin, observed: np.ndarray) -> None:
        """`observed` has the sample's working values, without gaps."""
        self.column, self.margin, self.ordered = column, margin, np.sort(observed)
        firsts = np.flatnonzero(np.diff(self.ordered, prepend=-np.inf))
        self.values, self.counts = self.ordered[firsts], np.diff(firsts, append=len(observed))
        self.is_time = np.dtype(column.dtype).kind == "M"
        self._standard = cache(self._centre_and_spread)

    @cached_property
    def spikes(self) -> tuple[float, ...]:
        """Values that hold a notable share of the rows, and far more than their neighbours do."""
        if len(self.values) < _FEWEST_FOR_SPIKES or self.column.categorical:
            return ()
        around = np.pad(self.counts, 2)
        others = np.max([around[:-4], around[1:-3], around[3:-1], around[4:]], axis=0)
        tall = np.flatnonzero(
            self.counts >= np.maximum(max(_SPIKE_SHARE * len(self.ordered), 10), 3 * others)
        )
        return tuple(np.sort(self.values[tall[np.argsort(-self.counts[tall])][:_MOST_SPIKES]]).tolist())

    @cached_property
    def ends(self) -> tuple[float, ...]:
        """The spikes that call for a two-part model. Matching copes with a small heap between others."""
        shares = self.counts[self.values.searchsorted(self.spikes)] / len(self.ordered)
        outer = self.values[[0, -1]] if self.spikes else ()
        return tuple(
            value for value, share in zip(self.spikes, shares, strict=True) if value in outer or share > 0.2
        )

    @cached_property
    def _smooth(self) -> np.ndarray:
        return self.ordered[~np.isin(self.ordered, self.ends)] if self.ends else self.ordered

    @cached_property
    def scales(self) -> dict[Shape, LogScale]:
        """Of a skewed number: its plain logarithm, and the shifted one that makes it symmetric."""
        values = self._smooth
        if len(self.values) < 5 or self.is_time or len(values) < 20:
            return {}
        low, middle, high = _at(values, (0.05, 0.5, 0.95))
        below, above = middle - low, high - middle
        scales: dict[Shape, LogScale] = {}
        if max(below, above) <= _SKEWED * min(below, above) or low == high:
            return {}
        sign, edge = (1, values[0]) if above > below else (-1, values[-1])
        if sign > 0 and edge > 0:
            scales[labels.LOG] = LogScale(0.0, float(edge))
        # The origin from which the three percentiles are in equal ratios, kept clear of the nearest value.
        distance = below * above / abs(above - below) - sign * (middle - edge)
        least = 0.1 * min(below, above) or abs(self.values[::sign][1] - self.values[::sign][0])
        origin = edge - sign * max(distance, least)
        if origin != edge and not (scales and abs(origin) < 0.25 * middle):
            scales[labels.SHIFTED_LOG] = LogScale(float(origin), float(edge))
        return scales

    @property
    def is_bell_shaped(self) -> bool:
        """Whether normal draws would look like the observed values, and keep their sign if they have one."""
        if len(self.values) <= MOST_VALUES or self.scales or self.spikes or not self.margin.sd:
            return False
        standard = (self.ordered - self.margin.mean) / self.margin.sd
        signed = self.values[0] < 0 or self.margin.mean > 5 * self.margin.sd
        return bool(signed and 2.4 < np.mean(standard**4) < 4)

    @cached_property
    def curves(self) -> dict[str, Curve]:
        """By kind."""
        column, name = self.column, self.column.name
        if len(self.values) < 2:
            return {}
        if column.categorical and len(self.values) <= MOST_VALUES:
            others = np.delete(self.values, self.counts.argmax()).astype(int)
            names = tuple(f"{name}[{column.levels[code]}]" for code in others)
            return {"": Points(str(Part("", name)), names, name, tuple(others.tolist()))}
        if column.kind == "nominal":
            return {}
        curves: dict[str, Curve] = {"": self._power("", None, 1)}
        if len(self.values) > 2:
            scale = next(iter(self.scales.values()), None)
            curves |= {"log": self._power("log", scale, 1)} if scale else {}
            curves |= {"square": self._power("square", None, 2)}
            curves |= {kind: curve for kind in _KNOTS if (curve := self._hinges(kind, scale))}
        if self.spikes:
            curves["spikes"] = self._points("spikes", self.spikes)
        if 3 < len(self.values) <= min(MOST_VALUES, len(self.ordered) // 10):
            # The column itself and the intercept stand for two of the values.
            common = np.sort(np.argsort(-self.counts, kind="stable")[:2])
            curves["values"] = self._points("values", tuple(np.delete(self.values, common).tolist()))
        return curves | (self._calendar() if self.is_time else {})

    @cached_property
    def cells(self) -> Cells | None:
        """If its values repeat enough for each to have a mean of its own."""
        points = np.unique(np.floor(self.values / _DAY)) if self.is_time else self.values
        repeated = 2 < len(points) <= len(self.ordered) / ROWS_PER_CELL
        return Cells(self.column.name, points, self.is_time) if repeated else None

    def _centre_and_spread(self, scale: LogScale | None) -> tuple[float, float]:
        """A centre and spread. Tails count for the spread, but no single outlier does."""
        step = len(self._smooth) // 2000 + 1
        values = scale(self._smooth[::step]) if scale else self._smooth[::step]
        values = values.clip(*_at(values, (0.005, 0.995)))
        return float(values.mean()), float(values.std() or np.ptp(self.values) or 1)

    def _power(self, kind: str, scale: LogScale | None, power: int) -> Curve:
        text = str(Part(kind, self.column.name))
        return Smooth(text, (text,), self.column.name, scale, *self._standard(scale), power)

    def _hinges(self, kind: str, scale: LogScale | None) -> Curve | None:
        if len(self.values) <= 2 * len(_KNOTS[kind]):
            return None
        knots, (centre, spread) = np.unique(_at(self._smooth, _KNOTS[kind])), self._standard(scale)
        knots = knots[(self._smooth[0] < knots) & (knots < self._smooth[-1])]
        knots = ((scale(knots) if scale else knots) - centre) / spread
        text = str(Part(kind, self.column.name))
        names = tuple(f"{text}[{place + 1}]" for place in range(len(knots) + bool(scale)))
        return (
            Smooth(text, names, self.column.name, scale, centre, spread, 1, tuple(knots.tolist()))
            if len(knots)
            else None
        )

    def _points(self, kind: str, points: tuple[float, ...], part: str = "") -> Curve:
        # A value that few rows hold may point to one of them, so only the calendar's are named.
        text = str(Part(kind, self.column.name))
        names = tuple(f"{text}[{point if part else place + 1}]" for place, point in enumerate(points))
        return Points(text, names, self.column.name, points, part)

    def _calendar(self) -> dict[str, Curve]:
        span, curves = np.ptp(self.values) / _DAY, {}
        for part in CALENDAR_PARTS:
            points = np.flatnonzero(np.bincount(calendar_part(self.values, part)))[1:]
            if len(points) and span >= _REPEATS[part]:
                curves[part] = self._points(part, tuple(points.tolist()), part)
        for kind, part in zip(PERIODS, ("month", "hour"), strict=True):
            if part in curves and len(curves[part].names) > 4 and span >= _REPEATS[kind]:
                text = str(Part(kind, self.column.name))
                names = tuple(f"{text}[{place + 1}]" for place in range(4))
                curves[kind] = Waves(text, names, self.column.name, PERIODS[kind])
        return curves

    @property
    def may_be_numbered(self) -> bool:
        """Whether its values are few, and each common enough to be a level."""
        return len(self.values) <= min(MOST_VALUES, len(self.ordered) / _ROWS_PER_BIN)

    @property
    def cuts(self) -> tuple[float, ...]:
        """Between the values if they may be levels, or else between bins of equal shares."""
        if self.may_be_numbered:
            return tuple((self.values[:-1] + np.diff(self.values) / 2).tolist())
        bins = min(max(len(self._smooth) // (2 * _ROWS_PER_BIN), 3), _MODE_BINS)
        return tuple(np.unique(_at(self._smooth, np.arange(1, bins) / bins)).tolist())

    def response(self, shapes: set[Shape], observed_only: bool) -> Response:
        scale = next((scale for shape, scale in self.scales.items() if shape in shapes), None)
        spikes, modes = self.ends * (labels.SPIKES in shapes), labels.MODES in shapes
        low, high = self.margin.support[[0, -1]].tolist()
        snapped, limits = (-np.inf, np.inf), (low, high)
        if not observed_only and (scale or labels.CLOSE_FIT in shapes):
            # An end that many rows share is a floor or a cap. Any other is only the furthest yet seen.
            soft = self.counts[[0, -1]] <= max(2, 0.002 * len(self.ordered))
            if scale:
                soft[int(scale.sign < 0)] = False
            # A long tail may go on for a few times the length of its last hundredth.
            last = max(len(self.ordered) // 100, min(3, len(self.ordered) - 1))
            tails = np.array([self.ordered[last] - low, high - self.ordered[-1 - last]])
            reach = soft * np.minimum(_TAIL_REACH * tails if scale else np.inf, 0.99 * (high - low))
            least, most = self._legal_range(low)
            limits = max(low - reach[0], least), min(high + reach[1], most)
            snapped = (low if soft[0] else -np.inf, high if soft[1] else np.inf)
            snapped = (0.0, -1.0) if labels.CLOSE_FIT in shapes else snapped
        return Response(
            scale,
            *self._standard(scale),
            spikes,
            labels.UNEVEN in shapes,
            self.cuts if modes else (),
            modes and self.may_be_numbered,
            snapped,
            limits,
            self._grain() if snapped != (-np.inf, np.inf) else 0.0,
        )

    def _legal_range(self, lowest: float) -> tuple[float, float]:
        """What the column's type can hold. One that was never negative stays so."""
        dtype, origin = np.dtype(self.column.dtype), self.column.origin
        if dtype.kind in "iu":
            least, most = max(np.iinfo(dtype).min, -(2**53)), min(np.iinfo(dtype).max, 2**53)
            return (-(2**53), 2**53) if origin else (0 if lowest >= 0 else least, most)
        if self.is_time:
            reach = 2**63 * self.column.unit * 0.999
            return max(-reach, -62_135_510_400), min(reach, 253_402_128_000)
        return 0.0 if lowest >= 0 else -np.inf, np.inf

    def _grain(self) -> float:
        support, step = self.margin.support, self.column.step * self.column.unit
        tolerance = 1e-6 if self.column.dtype == "float32" else 1e-13
        for grain in (1000.0, 100.0, 10.0, 1.0, 0.1, 0.01, 0.001, 0.0001):
            steps = support / grain
            if grain > step and (np.abs(steps - np.rint(steps)) <= tolerance * np.abs(steps)).all():
                return grain if not step or (grain / step).is_integer() else step
        return step


def _at(ordered: np.ndarray, shares: tuple[float, ...] | np.ndarray) -> np.ndarray:
    return ordered[np.rint(np.multiply(shares, len(ordered) - 1)).astype(np.intp)]

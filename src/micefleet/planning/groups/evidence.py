"""Whether a candidate's values are groups, in one sample, beyond the groups that are already known."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from micefleet.design.expressions import Values
from micefleet.planning.groups.candidates import FEWEST_GROUPS, Candidate
from micefleet.planning.groups.census import BEYOND_CHANCE, agreement
from micefleet.planning.groups.likeness import PERIODS, bar, likeness, roughness, smoothness, without_periods
from micefleet.planning.groups.measures import Measures, centred, means
from micefleet.planning.groups.sample import numbered
from micefleet.sampler.groups import key_of
from micefleet.schema import Schema
from micefleet.settings import Settings

# Shares of a measure's variance: worth a group effect; enough to make an id of a doubtful number;
# and following a number smoothly, which shows that to be a measurement.
_WEAK, _STRONG, _FOLLOWS = 0.01, 0.1, 0.25
# The least share of rows that repeat a value: of labels, of serial numbers, and of other numbers.
_REPEATS, _NUMBER_REPEATS, _DOUBTFUL_REPEATS = 0.05, 0.2, 0.5
# A value with this many times the mean number of rows marks a measurement.
_HEAP = 12
# So does a variance of the rows' ranks below this share of that of even groups.
_CROWDED = 0.8
# Shapes give a number with so few values, each with so many rows, an indicator for each.
_FEW_VALUES, _COMMON = 24, 50
# A category needs so many levels that have a column, or at which it is constant, to learn their spread.
_OBSERVED_LEVELS, _CONSTANT_LEVELS = 3, 10
# A level's rows must be so many, and all gaps beyond this chance.
_UNOBSERVED_ROWS, _UNOBSERVED_CHANCE = 10, 1e-7
_GLANCE = 512
# Between columns that group the rows alike, the one that looks most like an id wins.
_TRUST = {"carried": 1.0, "labels": 0.95, "serial": 0.9, "number": 0.7}


class Evidence:
    def __init__(
        self, schema: Schema, settings: Settings, values: Values, tests: int, without: Sequence[str] = ()
    ) -> None:
        """`tests` is the number of candidates. The columns `without` explain nothing."""
        self.schema, self.values, self._tests, self._without = schema, values, tests, without
        self.rows = len(next(iter(values.values())))
        # Gaps outside a gate or in held-out rows are no sign of anything.
        self._gappy = [
            each.name
            for each in schema.modelled
            if each.missing and not ((given := settings.column(each.name)).only_where or given.derive)
        ]

    @cached_property
    def measures(self) -> Measures:
        return Measures.of(self.schema, self.values, self._without)

    def keys(self, name: str) -> np.ndarray:
        return self.values[key_of(name) if key_of(name) in self.values else name]

    def groups(self, *names: str) -> np.ndarray:
        return numbered(*map(self.keys, names))

    def share_within(self, name: str, other: str) -> float:
        """Of one column's groups with several rows, the share that lie in one group of another."""
        both = np.flatnonzero(~np.isnan(self.keys(name) + self.keys(other)))
        groups, cells = numbered(self.keys(name)[both]), self.groups(name, other)[both]
        several = np.bincount(groups) > 1
        parts = np.bincount(groups[np.unique(cells, return_index=True)[1]])
        return float((parts[several] == 1).mean()) if several.any() else 1.0

    def strength(self, candidate: Candidate, known: Mapping[str, bool]) -> float:
        """0 if it is no group. `known` tells of each known id whether the candidate holds its groups."""
        name, form = candidate.name, candidate.form
        if form == "category":
            return 1e-3 * self._needs_effects(name, list(known))
        groups, rows = self.groups(name), np.flatnonzero(~np.isnan(self.keys(name)))
        sizes, is_number = np.bincount(groups[rows]), form in ("serial", "number")
        repeats = 1 - np.count_nonzero(sizes) / max(len(rows), 1)
        if (sizes > 1).sum() < FEWEST_GROUPS or repeats < (_NUMBER_REPEATS if is_number else _REPEATS):
            return 0.0
        if form == "number" and (repeats < _DOUBTFUL_REPEATS or sizes.max() * (1 - repeats) > _HEAP):
            return 0.0
        rows = rows[sizes[groups[rows]] > 1] if is_number else rows
        units, constant, varying, cells = self._beyond(name, groups, known)
        units, firsts = np.unique(units[rows], return_index=True)
        rows, cells = rows[firsts], cells[:, units]
        points, groups = np.unique((self.values[name] if is_number else groups)[rows], return_inverse=True)
        if len(points) == len(groups) or len(points) < FEWEST_GROUPS:
            return 0.0
        shares, z = likeness(groups, cells)
        alike = (shares > _WEAK) & (z > bar(self._tests * len(cells)))
        if is_number:
            if not len(cells) or not (alike.any() or constant):
                return 0.0
            found = self._is_numbering(candidate, rows, points, groups, constant, cells[alike], varying)
        else:
            # Rules keep the labels that another label fixes.
            found = bool(alike.any()) or bool(
                constant if form == "carried" else self._gappy_numbers(constant)
            )
        return found * _TRUST[form] * repeats * (shares[alike].sum() + len(constant))

    def has_effect(self, name: str, other: str) -> bool:
        """Whether rows with one id are alike even in different groups of the other."""
        groups = self.groups(name)
        units, constant, _, cells = self._beyond(name, groups, {other: False})
        z = likeness(groups[np.unique(units, return_index=True)[1]], cells)[1]
        return bool(constant or (z > bar(len(cells))).any())

    def _beyond(
        self, name: str, groups: np.ndarray, known: Mapping[str, bool]
    ) -> tuple[np.ndarray, list[str], np.ndarray, np.ndarray]:
        """Each row's unit; the constant columns; which measures vary; and their residuals in each unit.

        Rows that share a known group too are one unit, and known groups' own means are taken out.
        """
        around = [self.groups(other) for other, inside in known.items() if not inside]
        # A known group that holds the candidate's whole would leave each of them one unit.
        cutting = [other for other, inside in known.items() if inside or self.share_within(name, other) < 1]
        units = self.groups(name, *cutting) if cutting else np.arange(self.rows)
        fixed = self._unvarying(groups, [each.name for each in self.schema.modelled if each.name != name])
        constant = [
            each
            for each in fixed
            if each not in known
            and agreement(groups, self.values[each], units) >= BEYOND_CHANCE + np.log(self._tests)
            and not any(self._unvarying(other, [each]) for other in around)
        ]
        varying = ~self.measures.among({name, *fixed, *known})
        cells = self.measures.residuals[varying]
        for other in around:
            cells = centred(other, cells)
        return units, constant, varying, means(units, cells)[0] if cutting else cells

    def _unvarying(self, groups: np.ndarray, names: Sequence[str]) -> list[str]:
        usual = np.empty(self.rows, np.intp)
        usual[groups] = np.arange(self.rows)
        rows = np.flatnonzero(usual[groups] != np.arange(self.rows))
        rows = rows[:: len(rows) // 64 + 1]
        partners, everyone = usual[groups[rows]], np.arange(self.rows)
        return [
            name
            for name in names
            if not (np.abs(self.values[name][rows] - self.values[name][partners]) > 0).any()
            and agreement(groups, self.values[name], everyone) >= 0
        ]

    def _gappy_numbers(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self._gappy and not self.schema[name].categorical]

    def _is_numbering(
        self,
        candidate: Candidate,
        rows: np.ndarray,
        points: np.ndarray,
        groups: np.ndarray,
        constant: list[str],
        alike: np.ndarray,
        varying: np.ndarray,
    ) -> bool:
        """Whether neighbouring values differ as distant ones do, which no curve would make them."""
        variances, z = roughness(groups, points, without_periods(points, groups, alike))
        rough = z > bar(self._tests * int(varying.sum()))
        constant = [name for name in constant if self._is_erratic(name, rows, points, groups)]
        if candidate.form == "serial":
            return bool(rough.any() or constant)
        if len(points) <= _FEW_VALUES:
            constant = self._gappy_numbers(constant) * (len(points) >= _CONSTANT_LEVELS)
            if self.schema.rows >= _COMMON * len(points):
                rough &= self._is_unobserved_somewhere(groups, rows)
        if not (constant or (variances[rough] > _STRONG).any()):
            return False
        return not self._is_measurement(candidate.name, rows, groups, varying)

    def _is_measurement(self, name: str, rows: np.ndarray, groups: np.ndarray, varying: np.ndarray) -> bool:
        """Whether the rows crowd at some of a number's values, or another number follows it smoothly."""
        if groups.var() < min(_CROWDED, 1 - groups.max() ** -0.5) * groups.max() ** 2 / 12:
            return True
        followers = self.measures.names[varying][
            smoothness(groups, self.measures.scores[varying][:, rows]) > _FOLLOWS
        ]
        # Inner ids are often numbered group by group.
        return any(
            not self.schema[each].levels
            and not (self.schema[each].step == 1 and self.share_within(each, name) == 1)
            for each in followers
        )

    def _is_erratic(self, name: str, rows: np.ndarray, points: np.ndarray, groups: np.ndarray) -> bool:
        """Whether a constant column is no band, power or phase of the number."""
        cells = np.full(len(points), np.nan)
        np.fmax.at(cells, groups, self.values[name][rows])
        points, cells = points[~np.isnan(cells)], cells[~np.isnan(cells)]
        if len(cells) < FEWEST_GROUPS:
            return False
        phases = (numbered(points % period) for period in PERIODS if len(points) > 2 * period)
        if any(agreement(each, cells, np.arange(len(cells))) >= 0 for each in phases):
            return False
        _, ranks, counts = np.unique(cells, return_inverse=True, return_counts=True)
        if self.schema[name].kind == "nominal":
            apart, usual = np.count_nonzero(np.diff(ranks)), len(cells) - float(counts @ counts) / len(cells)
        else:
            apart, usual = np.square(np.diff(ranks)).sum(), 2 * len(cells) * ranks.var()
        return bool(apart > 0.5 * usual and np.count_nonzero(np.diff(ranks)) >= FEWEST_GROUPS)

    def _needs_effects(self, name: str, known: list[str]) -> bool:
        """Indicators cannot fill a level that never shows a column, nor give its rows one new value."""
        codes = self.values[name]
        glance = np.flatnonzero(~np.isnan(codes[:: (step := self.rows // _GLANCE + 1)])) * step
        own = codes[glance].astype(np.intp)
        levels, cells = len(self.schema[name].levels), self._glance[:, glance // step]
        if not len(own) or levels <= _OBSERVED_LEVELS:
            return False
        members = (own[:, None] == np.arange(levels)).astype(np.float32)
        seen = ~np.isnan(cells)
        # A level that the glance missed is looked at in full, unless it is too rare to matter.
        counts = np.bincount(np.nan_to_num(codes, nan=levels).astype(np.intp), minlength=levels + 1)[:-1]
        doubts = ((seen @ members == 0) & (counts >= _UNOBSERVED_ROWS)).any(axis=1)
        doubtful = [each for each, doubt in zip(self._gappy, doubts, strict=True) if doubt and each != name]
        numbers = self._gappy_numbers(self._gappy) if np.count_nonzero(counts) >= _CONSTANT_LEVELS else []
        if not (doubtful or numbers):
            return False
        rows = np.flatnonzero(~np.isnan(codes))
        groups = np.where(np.isnan(codes), levels + np.arange(self.rows), codes).astype(np.intp)
        units = self.groups(name, *known) if known else np.arange(self.rows)
        if self._is_unobserved_somewhere(groups[rows], rows, doubtful, units[rows] if known else None):
            return True
        groups = numbered(groups) if groups.max() >= self.rows else groups
        return any(
            agreement(groups, self.values[each], units) >= BEYOND_CHANCE
            for each in self._unvarying(groups, numbers)
        )

    @cached_property
    def _glance(self) -> np.ndarray:
        step = self.rows // _GLANCE + 1
        return np.reshape([self.values[name][::step] for name in self._gappy], (-1, -(-self.rows // step)))

    def _is_unobserved_somewhere(
        self,
        groups: np.ndarray,
        rows: np.ndarray,
        names: Sequence[str] | None = None,
        units: np.ndarray | None = None,
    ) -> bool:
        """Whether some groups lack a column wholly, though even the worst of the others would show it."""
        sizes = np.bincount(groups if units is None else groups[np.unique(units, return_index=True)[1]])
        lengths, large = np.bincount(groups), sizes >= _UNOBSERVED_ROWS
        for name in self._gappy if names is None else names:
            gaps = np.bincount(groups, np.isnan(self.values[name][rows]))
            if (showing := large & (gaps < lengths)).sum() >= _OBSERVED_LEVELS:
                worst = ((gaps + 1) / (lengths + 2))[showing].max()
                if worst ** sizes[large & ~showing].sum() < _UNOBSERVED_CHANCE:
                    return True
        return False

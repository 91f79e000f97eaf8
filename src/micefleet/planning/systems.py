"""The equations that share columns, and what they ask of those columns."""

import math
from collections.abc import Iterable

import numpy as np

from micefleet.planning.dependencies import Dependencies
from micefleet.planning.relations.adoption import Ruled
from micefleet.planning.relations.labels import is_solvable
from micefleet.planning.relations.specimen import BEYOND_CHANCE
from micefleet.sampler.plan import System
from micefleet.sampler.rules import grid
from micefleet.settings import Settings

# Where slopes are taken, as shares of each column's observed values.
_PROBES = np.array([0.7, 0.9])


class Systems:
    def __init__(self, ruled: Ruled) -> None:
        self._ruled, self._dependencies = ruled, Dependencies(ruled.rules)
        #: By equation, the columns that it can be solved for.
        self.unknowns: dict[str, list[str]] = {}
        for name, rule in ruled.rules.items():
            if rule.derive and rule.equation:
                self.unknowns[name] = self._solvable(rule.derive.columns)
        #: By unknown and equation, the slope at each probe.
        self.slopes = self._slopes()
        groups: list[set[str]] = []
        for members in map(set, filter(None, self.unknowns.values())):
            joined = members.union(*(group for group in groups if group & members))
            groups = [*(group for group in groups if not group & members), joined]
        self.all = tuple(self._system(group) for group in groups)

    def _solvable(self, names: Iterable[str]) -> list[str]:
        found: list[str] = []
        for name in names:
            rule = self._ruled.rules[name]
            if rule.derive and not rule.lookup and rule.derive.smooth:
                found += self._solvable(rule.derive.columns)
            if (not rule.derive or (rule.partial and rule.lookup)) and is_solvable(self._ruled.schema[name]):
                found.append(name)
        return list(dict.fromkeys(found))

    def equations_of(self, name: str) -> tuple[str, ...]:
        return tuple(equation for equation, unknowns in self.unknowns.items() if name in unknowns)

    def _slopes(self) -> dict[str, dict[str, np.ndarray]]:
        if not self.unknowns:
            return {}
        rules, margins = self._ruled.rules, self._ruled.margins
        derives = {name: rule.derive for name, rule in rules.items() if rule.derive and not rule.lookup}
        probes = {name: margins[name].quantile(_PROBES) for each in derives.values() for name in each.columns}

        def results(values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            for name, derive in derives.items():
                values[name] = derive.evaluate(values)
            return values

        base, slopes = results(dict(probes)), {}
        for name in {name for unknowns in self.unknowns.values() for name in unknowns}:
            nudge = 1e-4 * (margins[name].sd or 1)
            moved = results(probes | {name: probes[name] + nudge})
            slopes[name] = {each: (moved[each] - base[each]) / nudge for each in self.equations_of(name)}
        return slopes

    def coarseness(self, name: str, equation: str) -> tuple[float, float]:
        """Sorts first the unknown whose steps move an equation most, then the one that varies least."""
        schema = self._ruled.schema
        slopes = {each: float(np.nan_to_num(np.abs(own).max())) for each, own in self.slopes[name].items()}
        # A rounded column between the two moves in steps, however fine the unknown is.
        between = (
            each for each in slopes if slopes[each] and equation in self._dependencies.downstream(each)
        )
        step = max([grid(schema[name]), *(grid(schema[each]) / slopes[each] for each in between)])
        return -float(f"{slopes[equation] * step:.2g}"), slopes[equation] * self._ruled.margins[name].sd

    def _system(self, group: set[str]) -> System:
        rules = self._ruled.rules
        following = {other for name in group for other in self._dependencies.downstream(name)}
        derived = tuple(
            name for name in rules if name in following and (name not in group or rules[name].gate)
        )
        unknowns = sorted(
            (name for name in rules if name in group),
            key=lambda name: self.coarseness(name, self.equations_of(name)[-1]),
        )
        linear = all(
            derive.linear for name in derived if (derive := rules[name].derive) and rules[name].equation
        )
        return System(tuple(unknowns), derived, linear)

    def keep_signs(self, settings: Settings) -> None:
        found = [each.columns[0] for each in self._ruled.relations if each.kind == "equation"]
        keep_signs(self._ruled, [*self.slopes, *found], settings)
        # A sign that was only observed gives way to an equation that was declared.
        for name, equations in self.slopes.items():
            column = self._ruled.schema[name]
            unsigned = column.kind == "count" or column.dtype[0] == "u"
            if not unsigned and any(settings.column(each).derive for each in equations):
                self._ruled.amend(name, firm=False)


def keep_signs(ruled: Ruled, names: Iterable[str], settings: Settings) -> None:
    """Columns that were never negative stay so, and those that were never zero either stay positive."""
    for name in names:
        column, margin = ruled.schema[name], ruled.margins[name]
        plain = not (column.categorical or column.origin or column.dtype.startswith("date"))
        if (
            plain
            and len(margin.support)
            and (least := margin.support[0]) >= 0
            and not settings.column(name).delta
        ):
            negatives = margin.observed * math.erfc(margin.mean / (margin.sd or 1e-300) / 2**0.5) / 2
            firm = bool(negatives >= BEYOND_CHANCE or least == 0 or column.dtype[0] == "u")
            ruled.amend(name, floor=float(least and (grid(column) or 1e-9 * least)), firm=firm)

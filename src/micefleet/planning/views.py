"""The moves that rules call for, each with the view that its model learns."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from micefleet.design.expressions import Expression, label_spacing
from micefleet.grammar import Node
from micefleet.planning.dependencies import Dependencies
from micefleet.planning.margins import merge_sketches, sketch
from micefleet.planning.relations.adoption import Ruled
from micefleet.planning.shares import share_misleads
from micefleet.planning.systems import Systems
from micefleet.sampler.plan import Move
from micefleet.sampler.rules import grid
from micefleet.schema import Column, Margin

_FEWEST_ROWS = 5
_PAIRS_PER_PART = 3
# The lesser of two amounts is drawn as a share of the greater, unless they are close and seldom equal.
_OFTEN_EQUAL, _CLOSE = 0.1, 0.25
# Whole parts whose sum is at most this take donors with the same sum.
_SMALL_SUM = 8
_ROWS_PER_BAND, _MOST_BANDS = 75, 6


@dataclass(frozen=True)
class View:
    column: Column
    margin: Margin
    formula: Expression
    move: Move
    #: The columns that the move changes, sources first.
    changes: tuple[str, ...]
    yields: tuple[str, ...] = ()
    #: Codes that donors must share with the recipient.
    strata: Expression | None = None
    #: Columns that tell the view much and that the move leaves alone.
    holds: tuple[str, ...] = ()


def _column(name: str) -> Node:
    return Node("column", value=name)


class Views:
    def __init__(
        self, ruled: Ruled, systems: Systems, dependencies: Dependencies, every_column: bool
    ) -> None:
        self._ruled, self._systems, self._dependencies = ruled, systems, dependencies
        self._every_column = every_column

    def _number(
        self, text: str, formula: Node, inverse: Callable[[Node], Node], move: tuple[str, ...], gaps: int
    ) -> View | None:
        """A view that is a number, unless too few rows show it. `gaps` counts its rows in the sample."""
        specimen, expression = self._ruled.specimen(), Expression.working(text, formula)
        values = expression.evaluate(specimen.complete({*move, *expression.columns}))
        if len(values := values[np.isfinite(values)]) < _FEWEST_ROWS:
            return None
        name, scale = self._ruled.claim(text), self._ruled.schema.rows / specimen.rows
        column = Column(name, "continuous", "float64", round(max(gaps, 1) * scale))
        margin = merge_sketches([{name: sketch(column, values, None, 4096)}])[name]
        margin = replace(margin, observed=round(len(values) * scale), missing=column.missing)
        changes = {*move, *(other for each in move for other in self._dependencies.downstream(each))}
        ordered = tuple(each for each in self._ruled.rules if each in changes)
        return View(
            column, margin, expression, Move(move, Expression.working(text, inverse(_column(name)))), ordered
        )

    def pairs(self, targets: set[str]) -> Iterator[View]:
        """Where an equation was observed and misses several sources, two of them change at a time."""
        done, unknowns = set(), self._systems.unknowns
        equations = sorted(unknowns, key=lambda name: len(unknowns[name]))
        for place, anchor in enumerate(equations):
            if len(names := [name for name in unknowns[anchor] if name in targets]) < 2:
                continue
            for pair, gaps in self._neighbours(names, anchor, equations[:place]).items():
                first = next(each for each in equations if set(pair) <= set(unknowns[each]))
                if frozenset(pair) not in done and (view := self._pair(pair, first, gaps)):
                    done.add(frozenset(pair))
                    yield view

    def _neighbours(self, names: list[str], anchor: str, smaller: list[str]) -> dict[tuple[str, str], int]:
        """Pairs that follow each other among a row's gaps, with their rows in the sample."""
        values, counts = self._ruled.specimen().values, Counter[tuple[str, str]]()
        last = np.full(len(values[anchor]), -1)
        for place, name in enumerate(names):
            gap = np.isnan(values[name]) & ~np.isnan(values[anchor])
            for equation in set(smaller).intersection(self._systems.equations_of(name)):
                if set(self._systems.unknowns[equation]) < set(self._systems.unknowns[anchor]):
                    gap &= np.isnan(values[equation])
            for other, count in enumerate(np.bincount(last[gap] + 1)[1:].tolist()):
                counts[names[other], name] = count
            last[gap] = place
        chosen = dict((+counts).most_common(_PAIRS_PER_PART * len(names)))
        if self._every_column or self._ruled.specimen().rows < self._ruled.schema.rows:
            # Other rows may miss any parts.
            reach = _PAIRS_PER_PART if self._every_column else 1
            near = (
                pair
                for first in range(len(names))
                for pair in combinations(names[first : first + reach + 1], 2)
            )
            chosen = dict.fromkeys(near, 0) | chosen
        return chosen

    def _pair(self, pair: tuple[str, str], anchor: str, gaps: int) -> View | None:
        ruled, slopes = self._ruled, self._systems.slopes
        first, second = sorted(pair, key=lambda name: self._systems.coarseness(name, anchor))
        own, other, strata = _column(first), _column(second), None
        both = Node("+", (own, other))
        alike = np.allclose(slopes[first][anchor], slopes[second][anchor], rtol=1e-4)
        if alike and all(ruled.rules[name].floor >= 0 or self._counts_from_zero(name) for name in pair):
            text = f"{first} / ({first} + {second})"
            view = self._number(
                text, Node("/", (own, both)), lambda share: Node("*", (share, both)), (first, second), gaps
            )
            whole = all(grid(ruled.schema[name]) == 1 for name in pair)
            if whole and sum(ruled.margins[name].quantile(0.1) for name in pair) <= _SMALL_SUM:
                strata = Expression.working(
                    ruled.claim(f"stratum of {text}"), Node("rank", (both,), np.arange(_SMALL_SUM + 1.0))
                )
        else:
            text = f"{first} given {anchor}"
            view = self._number(text, own, lambda value: value, (first, second), gaps)
        if not view:
            return None
        # An equation stays as it is if the pair acts on it only as it does on the anchor.
        shared = slopes[first].keys() & slopes[second].keys()
        held = [
            name
            for name in view.changes
            if (
                name in shared
                and np.allclose(
                    slopes[first][name] * slopes[second][anchor],
                    slopes[second][name] * slopes[first][anchor],
                    rtol=1e-3,
                    atol=0,
                )
            )
            or name == anchor
        ]
        changed = tuple(name for name in view.changes if ruled.rules[name].equation and name not in held)
        move = replace(view.move, given=tuple(held), anchor=anchor)
        return replace(view, move=move, yields=changed, strata=strata, holds=tuple(held))

    def _counts_from_zero(self, name: str) -> bool:
        column = self._ruled.schema[name]
        return column.categorical and label_spacing(column) == 1 and not column.levels[0]

    def distances(self, pair: tuple[str, ...], drawable: set[str]) -> Iterator[View]:
        """Each of two ordered columns is drawn by its distance from the other, which keeps ties too."""
        (lesser, greater), specimen = pair, self._ruled.specimen()
        low, high = specimen.complete((lesser, greater)).values()
        if len(low) < 4 * _FEWEST_ROWS:
            return
        tied = np.mean(low == high) >= _OFTEN_EQUAL
        close = np.std(high - low) < _CLOSE * min(low.std(), high.std())
        amounts = (tied or not close) and low.min() >= 0 and self._ruled.schema[lesser].kind != "datetime"
        for name, other in ((greater, lesser), (lesser, greater)):
            if name in drawable and other not in self._dependencies.downstream(name):
                there, back = ("/", "*") if amounts and name == lesser else ("-", "+")
                if there == "/" and self._is_better_without_share(lesser, greater, low, high):
                    continue
                view = self._number(
                    f"{name} {there} {other}",
                    Node(there, (_column(name), _column(other))),
                    lambda distance, back=back, other=other: Node(back, (distance, _column(other))),  # type: ignore[misc]
                    (name,),
                    int(np.isnan(specimen.values[name]).sum()),
                )
                if view:
                    bands = self._bands(view, other, high) if there == "/" else None
                    yield replace(view, holds=(other,), strata=bands)

    def _bands(self, share: View, greater: str, sizes: np.ndarray) -> Expression | None:
        """All of 2 is a usual share, and all of 600 is not. So donors come from the same band of sizes."""
        if (count := min(len(sizes) // _ROWS_PER_BAND, _MOST_BANDS)) < 2:
            return None
        edges = np.unique(np.quantile(sizes, np.arange(1, count) / count))
        name = self._ruled.claim(f"stratum of {share.column.name}")
        return Expression.working(name, Node("rank", (_column(greater),), edges))

    def _is_better_without_share(self, lesser: str, greater: str, low: np.ndarray, high: np.ndarray) -> bool:
        """Only a share keeps ties above zero."""
        ruled, barred = self._ruled, {lesser, greater, *self._dependencies.downstream(lesser)}
        others = [each.name for each in ruled.schema.modelled if each.kind != "nominal"]
        return np.mean((low == high) & (high > 0)) < _OFTEN_EQUAL and share_misleads(
            ruled.specimen(), lesser, greater, [name for name in others if name not in barred]
        )

    def within_strata(self, name: str) -> Iterator[View]:
        """A category that takes donors, where a column that it fixes was observed: the finest that was."""
        ruled, fixed = self._ruled, [name]
        for other in self._dependencies.downstream(name):
            if ruled.rules[other].lookup and ruled.rules[other].sources[0] in fixed:
                fixed.append(other)
        finer: tuple[str, ...] = ()
        for other in sorted(fixed[1:], key=lambda each: -len(ruled.margins[each].support)):
            derive, own = ruled.rules[other].derive, self._ruled.claim(f"{name} given {other}")
            assert derive
            codes = Node("rank", (_column(other),), np.unique(derive.entries[~np.isnan(derive.entries)]))
            yield View(
                replace(ruled.schema[name], name=own),
                ruled.margins[name],
                Expression.working(own, _column(name)),
                Move((name,), Expression.working(own, _column(own)), (other,)),
                (name, *self._dependencies.downstream(name)),
                finer,
                Expression.working(ruled.claim(f"stratum of {own}"), codes),
            )
            finer += (other,)

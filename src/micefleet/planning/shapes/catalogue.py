"""The design field behind each term. It follows from the sample's observed values alone, so a term that is
pinned is the very one that was found."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from micefleet.design.curves import CellMeans, Cells, CurveField, Smooth, cell_numbers
from micefleet.design.fields import Field, fold_of
from micefleet.grammar import quote
from micefleet.numerics.linalg import Cholesky
from micefleet.planning.shapes import labels
from micefleet.planning.shapes.candidates import Candidates
from micefleet.planning.shapes.labels import Shape
from micefleet.planning.survey import FOLDS, shrunken_means
from micefleet.sampler.block import Block, Current, Memory, Observed, as_working, is_gap
from micefleet.sampler.plan import Plan

_MOST_CELLS = 100_000
# As shares of a predictor's range and of a target's gaps, and in rows.
_WELL_BEYOND, _MANY_GAPS, _FEWEST_BEYOND = 0.05, 0.08, 30
_SMOOTH, _GROUPS_FOR_CURVES = ("", "log", "square", "curve"), 100


class Catalogue:
    def __init__(self, plan: Plan, observed: Observed, constant: Mapping[str, int]) -> None:
        """`plan` is that of straight lines. Each `constant` column has one value in so many groups."""
        self.plan, self.observed, self.constant = plan, observed, constant
        self.column, self._cell_means = cache(self._candidates), cache(self._make_cell_means)
        self._span = cache(self._known_span)

    def _candidates(self, name: str) -> Candidates:
        values, rule = as_working(self.observed.values[name]), self.plan.rules[name]
        usable = ~np.isnan(values) & (values != rule.otherwise if name in self.plan.steps else True)
        own = Candidates(self.plan.schema[name], self.plan.margins[name], values[usable])
        if groups := self.constant.get(name):
            # A free function of such a column would fit the groups' own effects.
            kinds = _SMOOTH if groups >= _GROUPS_FOR_CURVES else _SMOOTH[:1]
            own.curves, own.cells = {kind: own.curves[kind] for kind in kinds if kind in own.curves}, None
        return own

    def offers(self, target: str, term: Shape) -> bool:
        if term[0].kind != labels.CELLS:
            return all(part.kind in self.column(str(part.column)).curves for part in term)
        cells = self.cells(term)
        few = np.prod([len(each.points) + 1 for each in cells]) <= _MOST_CELLS
        ordered = self.plan.schema[target].kind != "nominal" and len(self.column(target).values) > 1
        return bool(ordered and few and len(cells) == len(term))

    def cells(self, term: Shape) -> tuple[Cells, ...]:
        return tuple(each for part in term if (each := self.column(str(part.column)).cells))

    def field(self, target: str, term: Shape, shapes: set[Shape]) -> Field:
        """`shapes` are the target's others, of which its scale matters."""
        if term[0].kind == labels.CELLS:
            return self._cell_means(target, term, frozenset(shapes & {labels.LOG, labels.SHIFTED_LOG}))
        curves = (self.column(str(part.column)).curves[part.kind] for part in term)
        return CurveField.of(
            *(
                replace(each, span=self._span(target, each.column)) if isinstance(each, Smooth) else each
                for each in curves
            )
        )

    def _known_span(self, target: str, name: str) -> tuple[float, ...]:
        """A predictor's range where the target is observed, if many gaps lie well beyond it.

        A square or a last slope from the few rows at that edge would decide all those gaps.
        """
        values, gaps = as_working(self.observed.values[name]), is_gap(self.observed.values[target])
        seen, wanted = values[~gaps & ~np.isnan(values)], values[gaps]
        if not len(seen):
            return ()
        low, high = float(seen.min()), float(seen.max())
        beyond = np.count_nonzero(np.abs(wanted - wanted.clip(low, high)) > _WELL_BEYOND * (high - low))
        return (low, high) if beyond >= max(_MANY_GAPS * len(wanted), _FEWEST_BEYOND) else ()

    @cached_property
    def _unfilled(self) -> Block:
        block = Block(self.plan, self.observed, Memory())
        block.encode()
        return block

    def _make_cell_means(self, target: str, term: Shape, scale: frozenset[Shape]) -> Field:
        cases, cells = self._unfilled.cases(target, self.plan.steps[target].slots), self.cells(term)
        y = self.column(target).response(set(scale), True).modelled(cases.y).clip(-5, 5)
        matrix, current = cases.matrix, Current(self._unfilled, cases.rows)
        coefficients = Cholesky.of(matrix.gram()).solve(matrix.weighted_sums(y[None])[0])
        residuals = y - matrix.scores(coefficients[None])[0]
        # A gap or a rare value lies in no cell, and gets a mean of zero.
        known = np.all([each(current[each.column]) < len(each.points) for each in cells], axis=0)
        bins = cell_numbers(cells, current) * FOLDS + fold_of(self.observed.identities[cases.rows], FOLDS)
        size = int(np.prod([len(each.points) + 1 for each in cells]))
        sums = [np.bincount(bins[known], residuals[known] ** power, size * FOLDS) for power in range(3)]
        means = shrunken_means(np.reshape(sums, (3, 1, size, FOLDS)))[0, :-1]
        text, sources = (
            f"mean({quote(target)} | {labels.spelled(term)})",
            tuple(each.column for each in cells),
        )
        return CellMeans(text, (text,), sources, np.zeros(1), np.ones(1), cells, means)

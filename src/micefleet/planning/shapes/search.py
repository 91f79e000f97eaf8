"""One look at one column's model in the pilot, and the shapes that it lacks."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from micefleet.methods import MATCHING, Cases, method_named
from micefleet.methods.response import Response
from micefleet.methods.scores import bordered, discriminants, target_sums
from micefleet.numerics.linalg import Cholesky
from micefleet.planning.shapes import labels
from micefleet.planning.shapes.candidates import MOST_VALUES
from micefleet.planning.shapes.catalogue import Catalogue
from micefleet.planning.shapes.crowding import clear_effects
from micefleet.planning.shapes.labels import Part, Shape
from micefleet.planning.shapes.levels import matching_shapes
from micefleet.planning.shapes.pilot import Pilot
from micefleet.planning.shapes.reshape import possible
from micefleet.planning.shapes.scales import better_scale
from micefleet.planning.shapes.screen import Screen
from micefleet.planning.shapes.selection import Bar, Trial, cost, residuals_on, select, whitened
from micefleet.sampler.block import Current, is_gap
from micefleet.sampler.plan import Step

_FEWEST_ROWS = 40
_MOST_ROWS = 14_000
_ROWS_PER_SLOT = 6
_MOST_SLOTS = 26
# A model that has gained so many columns is searched no further.
_ENOUGH = 13
_MOST_COLUMNS = 32
# A straight line is given the benefit of the doubt. Once it is known to be wrong, a missed term costs more
# than an idle one.
_STRAIGHT, _SHAPED = Bar(alarm=0.008, gain=0.002), Bar(alarm=0.05, gain=0.001)
_FURTHER_SCORE, _ITS_TERMS = Bar(alarm=0.004, gain=0.008), Bar(alarm=0.01, gain=0.01)
# A column with a smaller share of gaps than this must gain more, in proportion.
_FEW_GAPS = 0.03
_CLOSE_FIT = 0.01
# Means of cells are fixed once, on the sample, so curves that do nearly as well come first.
_CELL_CREDIT = 0.5
# A multinomial model that needs curves is matched instead, past so many parameters.
_MATCHED_PARAMETERS = 100
# One that the user named takes no more terms past so many.
_MOST_PARAMETERS = 300
_HINGES = np.array([0.03, 0.12, 0.3, 0.5, 0.7, 0.88, 0.97])
#: By kind of curve, the kinds of the same column that it makes needless.
_INCLUDES = {
    "fine_curve": ("curve",),
    "values": ("log", "square", "curve", "fine_curve", "spikes"),
    "weekday": ("weekend",),
}


class Search:
    def __init__(
        self,
        pilot: Pilot,
        screen: Screen,
        catalogue: Catalogue,
        step: Step,
        shapes: set[Shape],
        barred: set[Shape],
    ) -> None:
        """`step` is the run's own, and has `shapes` already."""
        self.pilot, self.screen, self.catalogue, self.step = pilot, screen, catalogue, step
        self.candidates = catalogue.column
        self.shapes, self.barred, self.method = set(shapes), barred, method_named(step.target.method)
        cases = pilot.cases(step)
        if pair := pilot.plan.slow_pairs.get(step.name):
            # The pilot is far too short for the partner's imputed values to mean anything.
            cases = cases.subset(~is_gap(pilot.block.observed.values[pair.partner][cases.rows]))
        size = len(cases.rows)
        self.cases = cases.subset(np.arange(_MOST_ROWS) * size // _MOST_ROWS) if size > _MOST_ROWS else cases
        #: Terms that this look has adopted, and that the pilot's design so lacks.
        self._added: list[Shape] = []

    def run(self, first: bool, room: int) -> set[Shape]:
        """All the shapes that the model should have. The design can take `room` more columns."""
        column, rows, slots = self.step.target.column, len(self.cases.rows), len(self.step.slots)
        if self.step.name in self.pilot.plan.slow_pairs and self.candidates(column.name).is_bell_shaped:
            for shape in possible(self.step, [labels.NORMAL_DRAWS], self.catalogue):
                self._adopt(shape)
            if self.shapes and self.method.takes_response:
                return self.shapes
        if rows < 10 or (slots == 1 and column.kind != "nominal"):
            return self.shapes
        if column.kind == "nominal" and first and rows >= _FEWEST_ROWS:
            self._try_matching()
            if self.pilot.steps[column.name].target.method != self.step.target.method or self.shapes:
                return self.shapes
        events = rows - np.bincount(self.cases.y).max() if column.categorical else rows
        if slots > (0.45 * rows if self.method.has_sigma else 0.2 * events) and not self._matched:
            self._spare_clear_effects()
            return self.shapes
        self._room = min(room, _MOST_SLOTS - self.width(self.shapes), events // _ROWS_PER_SLOT - slots)
        if rows < _FEWEST_ROWS or slots == 1:
            return self.shapes
        if self.method.has_sigma:
            self._number(first)
        elif self._matched:
            if len(column.levels) <= 64:
                self._further_terms(self.cases, self._level_scores(self.cases, self.cases.y), [])
        else:
            self._likelihood()
        return self.shapes

    @property
    def _matched(self) -> bool:
        return self.step.target.method == MATCHING

    def _adopt(self, shape: Shape) -> bool:
        if shape not in self.barred:
            self.shapes.add(shape)
        return shape in self.shapes

    def width(self, shapes: set[Shape] | list[Shape]) -> int:
        terms = filter(labels.is_term, shapes)
        fields = (self.catalogue.field(self.step.name, term, self.shapes) for term in terms)
        return sum(cost(len(field.names), field.binary) for field in fields)

    def _cells(self, term: Shape, rows: np.ndarray) -> np.ndarray:
        if term[0].kind != labels.CELLS:
            return self.screen.cells(term, rows)
        return self.catalogue.field(self.step.name, term, self.shapes).encode(Current(self.pilot.block, rows))

    def _design(self, cases: Cases) -> np.ndarray:
        """Shape (columns, rows), with the terms just adopted."""
        added = (self._cells(shape, cases.rows) for shape in self._added)
        return np.concatenate([cases.matrix.dense().T, *added])

    @cached_property
    def _columns(self) -> list[str]:
        """The predictors to try. Of very many, those most linked with the target or its square."""
        design, allowed = self.pilot.plan.design, set(self.step.predictors)
        fields = [field for field in design.fields_in(self.step.slots) if allowed.issuperset(field.sources)]
        names = list(dict.fromkeys(source for field in fields for source in field.sources))
        if len(names) <= _MOST_COLUMNS // 2:
            return names
        some = self.cases.subset(slice(None, None, len(self.cases.rows) // 1500 + 1))
        x, y = some.matrix.dense().clip(-4, 4), some.y.argsort().argsort() / len(some.rows) - 0.5
        merits = np.zeros(len(self.step.slots))
        for cells, response in ((x, y), (x * x, y), (x, np.abs(y) - 0.25)):
            cells = cells - cells.mean(axis=0)
            links = np.square(response.astype(np.float32) @ cells) / (np.square(cells).sum(axis=0) + 1e-6)
            merits = np.maximum(merits, links / (response @ response))
        sources = design.by_slot(None, lambda field: field.sources[:1] * len(field.names))
        ranked = dict.fromkeys(sources[slot] for slot in self.step.slots[np.argsort(-merits, kind="stable")])
        return [name for name in ranked if name in allowed][:_MOST_COLUMNS]

    def _scaled(self, bar: Bar) -> Bar:
        margin = self.step.target.margin
        share = margin.missing / (margin.missing + margin.observed) or _FEW_GAPS
        return replace(bar, gain=min(bar.gain * max(_FEW_GAPS / share, 1), 0.05))

    def _terms(
        self,
        cases: Cases,
        residuals: np.ndarray,
        bar: Bar,
        weights: np.ndarray | None = None,
        extra: tuple[np.ndarray, ...] = (),
    ) -> bool:
        """Adopt what explains `residuals` beside the model and the `extra` columns. Whether anything did."""
        residuals, bar = whitened(residuals), replace(self._scaled(bar), adopted=self.width(self.shapes))
        if self._room < 1 or not len(residuals) or bar.adopted >= _ENOUGH:
            return False
        barred = self.barred | self.shapes | _included(self.shapes)
        trials = self.screen.trials(self._columns, self.shapes, cases.rows, residuals, bar, barred=barred)
        if len(residuals) == 1 and not extra:
            for shape in self.screen.uneven_cells(self._columns, cases.rows, residuals[0], bar):
                if shape not in barred and self.catalogue.offers(self.step.name, shape):
                    trials[shape] = Trial(
                        self._cells(shape, cases.rows), len(self._columns) ** 2, _CELL_CREDIT
                    )
        if not trials:
            return False
        chosen = select(
            np.concatenate([self._design(cases), *extra]), residuals, weights, trials, bar, self._room
        )
        self._added += chosen
        self._room -= self.width(chosen)
        self.shapes = self.shapes.union(chosen)
        self.shapes -= _included(self.shapes)
        return bool(chosen)

    @property
    def _bar(self) -> Bar:
        return _SHAPED if any(map(labels.is_term, self.shapes)) else _STRAIGHT

    def _likelihood(self) -> None:
        draw = self.pilot.draw(self.step)
        if (found := method_named(draw.method).residuals(self.cases, draw)) is None:
            return
        residuals, weights = found
        column = self.step.target.column
        matchable = (
            column.kind == "nominal" and not self.step.target.named and labels.MATCHED not in self.barred
        )
        if not matchable:
            self._room = min(self._room, _MOST_PARAMETERS // len(residuals) - len(self.step.slots))
        if self._terms(self.cases, residuals, self._bar, weights + 1e-6):
            parameters = len(residuals) * (len(self.step.slots) + self.width(self._added))
            if matchable and parameters > _MATCHED_PARAMETERS:
                self._adopt(labels.MATCHED)

    def _number(self, first: bool) -> None:
        target, own = self.step.target, self.candidates(self.step.name)
        flexible = self.method.takes_response and not target.column.categorical and len(own.values) > 2
        if first and flexible:
            smooth = np.count_nonzero(~np.isin(self.cases.y, own.ends))
            if own.ends and smooth >= max(_FEWEST_ROWS, _ROWS_PER_SLOT * len(self.step.slots)):
                self._adopt(labels.SPIKES)
            self._choose_scale()
        if target.response and target.response.spikes:
            self._likelihood()
        response = own.response(self.shapes, target.named) if len(own.values) > 1 else Response(None, 0, 1)
        cases = self._outside_spikes()
        y = response.modelled(cases.y)
        residuals = self._residuals(cases, y)
        if residuals.std() < 1e-3 * y.std() or not y.std():
            residuals = np.zeros_like(y)
        if self._terms(cases, residuals[None], self._bar):
            residuals = residuals_on(self._design(cases), y[None])[0]
        if not flexible:
            return
        if residuals.var() < _CLOSE_FIT * y.var() and len(own.values) > MOST_VALUES and not target.named:
            self._adopt(labels.CLOSE_FIT)
        if not residuals.any():
            return
        means = _hinges(y - residuals)
        sizes = np.minimum(np.abs(residuals), 4 * residuals.std())[None]
        if self._has_score(labels.UNEVEN, cases, sizes, means):
            means = self._further_terms(cases, sizes, [means])
        bins = np.searchsorted(own.cuts, cases.y)
        if (
            self._has_score(labels.MODES, cases, bins == np.unique(bins)[1:, None], means)
            and len(own.values) <= MOST_VALUES
        ):
            self._further_terms(cases, self._level_scores(cases, bins), [means])

    def _outside_spikes(self) -> Cases:
        spikes = self.candidates(self.step.name).ends
        return (
            self.cases.subset(~np.isin(self.cases.y, spikes)) if labels.SPIKES in self.shapes else self.cases
        )

    def _residuals(self, cases: Cases, y: np.ndarray) -> np.ndarray:
        """Of the model as the pilot has it."""
        matrix = cases.matrix
        if len(matrix) == len(self.pilot.cases(self.step).rows):
            step = self.step
            gram = self.pilot.chain.cross_products(step.name, step.slots, step.fits_completed, False)[0]
        else:
            gram = matrix.gram(precise=False)
        coefficients = Cholesky.of(gram, dependent=1e-6).solve(matrix.weighted_sums(y[None])[0])
        return y - matrix.scores(coefficients[None])[0]

    def _choose_scale(self) -> None:
        own, cases = self.candidates(self.step.name), self._outside_spikes()
        scales = {shape: scale for shape, scale in own.scales.items() if shape not in self.barred}
        if not scales or self.shapes.intersection(own.scales):
            return
        design, columns = self._design(cases), self._columns[: len(cases.rows) // 40]

        def with_curves(*kinds: str) -> np.ndarray:
            parts = (
                Part(kind, name) for name in columns for kind in kinds if kind in self.candidates(name).curves
            )
            return np.concatenate([design, *(self.screen.cells((part,), cases.rows) for part in parts)])

        if shape := better_scale(cases.y, scales, with_curves("log"), with_curves("log", "square")):
            self.shapes.add(shape)

    def _has_score(self, shape: Shape, cases: Cases, responses: np.ndarray, means: np.ndarray) -> bool:
        """Whether the predictors tell more of `responses` than the scores behind `means` do."""
        if shape in self.shapes or shape in self.barred or not len(responses):
            return shape in self.shapes
        residuals, bar = whitened(residuals_on(means, responses)), self._scaled(_FURTHER_SCORE)
        if not len(residuals):
            return False
        bar = replace(bar, gain=bar.gain * len(residuals) ** 0.5)
        trials = (
            self.screen.trials(
                self._columns, (), cases.rows, residuals, bar, barred=self.barred, crossing=False
            )
            if len(residuals) == 1
            else {}
        )
        trials |= self._likeliest_predictors(cases, residuals, bar)
        return bool(trials and select(means, residuals, None, trials, bar, _MOST_SLOTS)) and self._adopt(
            shape
        )

    def _likeliest_predictors(self, cases: Cases, residuals: np.ndarray, bar: Bar) -> dict[Shape, Trial]:
        """The model's own columns, as the one combination and the single ones that look best."""
        matrix, rows = cases.matrix, len(cases.rows)
        moments, gram = matrix.weighted_sums(residuals), matrix[:: rows // 1000 + 1].gram(precise=False)
        squares = np.maximum(gram.diagonal() - gram[0] ** 2 / gram[0, 0], 1e-3) * rows / gram[0, 0]
        statistics, tried = (
            np.square(moments).sum(axis=0) / squares,
            len(matrix.slots) + self.width(self._added),
        )
        best = np.argsort(-statistics, kind="stable")[:12]
        best = best[statistics[best] > 0.2 * bar.height(1, len(residuals), tried, rows)]
        cells = replace(matrix, slots=matrix.slots[best]).dense().T.clip(-6, 6) if len(best) else ()
        trials = {(Part("slot", str(at)),): Trial(each[None], tried) for at, each in enumerate(cells)}
        return trials | {shape: Trial(self._cells(shape, cases.rows), tried) for shape in self._added}

    def _further_terms(self, cases: Cases, responses: np.ndarray, known: list[np.ndarray]) -> np.ndarray:
        """Adopt terms for further scores, and return `known` with their hinges.

        Matching needs a score only up to a monotone function, so terms must tell more than its hinges do.
        """
        design = self._design(cases)
        fitted = responses - residuals_on(design, responses) if len(responses) else ()
        extra = np.concatenate([design[:1], *known, *map(_hinges, fitted)])
        if len(responses):
            self._terms(
                cases, residuals_on(np.concatenate([design, extra]), responses), _ITS_TERMS, None, (extra,)
            )
        return extra

    def _level_scores(self, cases: Cases, levels: np.ndarray) -> np.ndarray:
        """Each row's level, as its mean on the best two discriminants."""
        sums = cases.matrix.level_sums(levels, levels.max() + 1)
        means = discriminants(cases.matrix.gram(precise=False), sums, 2) @ sums.T / sums[:, 0].clip(1)
        return means[:, levels]

    def _try_matching(self) -> None:
        target, current = self.step.target, Current(self.pilot.block, self.cases.rows)
        if target.named and not self._matched:
            return
        schema, others = self.pilot.plan.schema, {}
        for name in () if target.strata else self.step.predictors:
            # A model has indicators of few levels, and so no use for them as strata.
            if (
                len(schema[name].levels) > (2 if self._matched else 64)
                and (Part(labels.WITHIN, name),) not in self.barred
            ):
                others[name] = np.nan_to_num(current[name], nan=-1).astype(np.intp) + 1
        if others or not self._matched:
            for shape in matching_shapes(self.cases, len(target.column.levels), others, not self._matched):
                self._adopt(shape)

    def _spare_clear_effects(self) -> None:
        target, matrix, y = self.step.target, self.cases.matrix, self.cases.y
        if target.column.kind == "nominal":
            y = y == np.bincount(y).argmax()
        y = (y - y.mean()) / (y.std() or 1)
        known = [0, *target.spares(matrix.slots).tolist()]
        sources = self.pilot.plan.design.by_slot((), lambda field: [field.sources] * len(field.names))
        for place in clear_effects(bordered(matrix.gram(), target_sums(matrix, y)), known):
            for name in set(sources[matrix.slots[place]]).intersection(self.step.predictors):
                self._adopt((Part(labels.UNSHRUNK, name),))


def _included(shapes: set[Shape]) -> set[Shape]:
    singles = (shape[0] for shape in shapes if len(shape) == 1 and shape[0].column is not None)
    return {(Part(kind, part.column),) for part in singles for kind in _INCLUDES.get(part.kind, ())}


def _hinges(score: np.ndarray) -> np.ndarray:
    """Ones, the score, and hinges that let any smooth function of it be fitted."""
    ordered = np.sort(score[:: len(score) // 2000 + 1])
    low, high = ordered[[len(ordered) // 500, -1 - len(ordered) // 500]]
    knots = ordered[(_HINGES[:: 1 if len(score) > 400 else 2] * len(ordered)).astype(np.intp)]
    knots, score = (
        (each - ordered[len(ordered) // 2]) / (ordered.clip(low, high).std() or 1) for each in (knots, score)
    )
    score, knots = score.clip(-8, 8).astype(np.float32), knots.astype(np.float32)[:, None]
    hinges = np.maximum((score - knots) * np.copysign(np.float32(1), knots), 0)
    return np.concatenate([np.ones((1, len(score)), np.float32), score[None], hinges])

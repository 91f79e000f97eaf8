"""One column's model as the pilot has it, and the tests by which it gains terms and scores."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from micefleet.methods import Cases
from micefleet.numerics.linalg import Cholesky
from micefleet.planning.shapes import labels
from micefleet.planning.shapes.catalogue import Catalogue
from micefleet.planning.shapes.labels import Part, Shape
from micefleet.planning.shapes.pilot import Pilot
from micefleet.planning.shapes.screen import Screen
from micefleet.planning.shapes.selection import Bar, Trial, cost, hinges, residuals_on, select, whitened
from micefleet.sampler.block import Current, is_gap
from micefleet.sampler.plan import Step

_MOST_ROWS = 14_000
_MOST_PREDICTORS = 32
# In the columns that terms cost: the most for one model, and so many that it is searched no further.
_MOST_COST, _ENOUGH = 26, 13
# A straight line is given the benefit of the doubt. Once it is known to be wrong, a missed term costs more
# than an idle one.
_STRAIGHT, _SHAPED = Bar(alarm=0.008, gain=0.002), Bar(alarm=0.05, gain=0.001)
_FURTHER_SCORE, _ITS_TERMS = Bar(alarm=0.004, gain=0.008), Bar(alarm=0.01, gain=0.01)
# A column with a smaller share of gaps than this must gain more, in proportion.
_FEW_GAPS = 0.03
# Means of cells are fixed once, on the sample, so curves that do nearly as well come first.
_CELL_CREDIT = 0.5
#: By kind of curve, the kinds of the same column that it makes needless.
_INCLUDES = {
    "curve": ("log",),
    "fine_curve": ("log", "curve"),
    "values": ("log", "square", "curve", "fine_curve", "spikes"),
    "weekday": ("weekend",),
}


class Look:
    def __init__(
        self,
        pilot: Pilot,
        screen: Screen,
        catalogue: Catalogue,
        step: Step,
        shapes: set[Shape],
        barred: set[Shape],
        room: int,
    ) -> None:
        """`step` is the run's own, and has `shapes` already. The design can take `room` more columns."""
        self.pilot, self.catalogue, self.step, self._screen = pilot, catalogue, step, screen
        self.shapes, self.barred = set(shapes), barred
        self.room = min(room, _MOST_COST - self.cost(shapes))
        self._every = cases = pilot.cases(step)
        if pair := pilot.plan.slow_pairs.get(step.name):
            # The pilot is far too short for the partner's imputed values to mean anything.
            cases = cases.subset(~is_gap(pilot.block.observed.values[pair.partner][cases.rows]))
        size = len(cases.rows)
        self.cases = cases.subset(np.arange(_MOST_ROWS) * size // _MOST_ROWS) if size > _MOST_ROWS else cases
        #: Terms that this look has adopted, and that the pilot's design so lacks.
        self.added: list[Shape] = []

    def adopt(self, shape: Shape) -> bool:
        if shape not in self.barred:
            self.shapes.add(shape)
        return shape in self.shapes

    def cost(self, shapes: Iterable[Shape]) -> int:
        fields = (
            self.catalogue.field(self.step.name, term, self.shapes) for term in filter(labels.is_term, shapes)
        )
        return sum(cost(len(field.names), field.binary) for field in fields)

    def design(self, cases: Cases, more: Iterable[Shape] = ()) -> np.ndarray:
        """Shape (columns, rows), with the terms just adopted and any `more`."""
        terms = (self._cells(term, cases.rows) for term in (*self.added, *more))
        return np.concatenate([cases.matrix.dense().T, *terms])

    def _cells(self, term: Shape, rows: np.ndarray) -> np.ndarray:
        if term[0].kind != labels.CELLS:
            return self._screen.cells(term, rows)
        return self.catalogue.field(self.step.name, term, self.shapes).encode(Current(self.pilot.block, rows))

    def residuals(self, cases: Cases, y: np.ndarray) -> np.ndarray:
        if self.added:
            return residuals_on(self.design(cases), y[None])[0]
        matrix, step = cases.matrix, self.step
        if len(matrix) == len(self._every.rows):
            gram = self.pilot.chain.cross_products(step.name, step.slots, step.fits_completed, False)[0]
        else:
            gram = matrix.gram(precise=False)
        coefficients = Cholesky.of(gram, dependent=1e-6).solve(matrix.weighted_sums(y[None])[0])
        return y - matrix.scores(coefficients[None])[0]

    @cached_property
    def predictors(self) -> list[str]:
        """Those to try. Of very many, the most linked with the target, by a line, a bend or its spread."""
        design, allowed = self.pilot.plan.design, set(self.step.predictors)
        sources = design.by_slot(None, lambda field: field.sources[:1] * len(field.names))
        slots = self.step.slots
        if len(allowed) > _MOST_PREDICTORS // 2:
            some = self.cases.subset(slice(None, None, len(self.cases.rows) // 1500 + 1))
            x, y = some.matrix.dense().clip(-4, 4), some.y.argsort().argsort() / len(some.rows) - 0.5
            merits = np.zeros(len(slots))
            for cells, response in ((x, y), (x * x, y), (x, np.abs(y) - 0.25)):
                cells = cells - cells.mean(axis=0)
                links = np.square(response.astype(np.float32) @ cells) / (np.square(cells).sum(axis=0) + 1e-6)
                merits = np.maximum(merits, links / (response @ response))
            slots = slots[np.argsort(-merits, kind="stable")]
        ranked = dict.fromkeys(sources[slot] for slot in slots.tolist())
        return [name for name in ranked if name in allowed][:_MOST_PREDICTORS]

    def _scaled(self, bar: Bar) -> Bar:
        margin = self.step.target.margin
        share = margin.missing / (margin.missing + margin.observed) or _FEW_GAPS
        return replace(bar, gain=min(bar.gain * max(_FEW_GAPS / share, 1), 0.05))

    def explain(self, cases: Cases, residuals: np.ndarray, weights: np.ndarray | None = None) -> bool:
        """Adopt the terms that explain the model's own residuals, and say whether any did."""
        bar = _SHAPED if any(map(labels.is_term, self.shapes)) else _STRAIGHT
        return self._adopt_terms(cases, residuals, bar, weights, None)

    def _adopt_terms(
        self,
        cases: Cases,
        residuals: np.ndarray,
        bar: Bar,
        weights: np.ndarray | None,
        known: np.ndarray | None,
    ) -> bool:
        residuals, bar = whitened(residuals), replace(self._scaled(bar), adopted=self.cost(self.shapes))
        if self.room < 1 or not len(residuals) or bar.adopted >= _ENOUGH:
            return False
        barred, rows = self.barred | self.shapes | _included(self.shapes), cases.rows
        trials = self._screen.trials(self.predictors, self.shapes, rows, residuals, bar, barred=barred)
        if len(residuals) == 1 and known is None:
            for term in self._screen.uneven_cells(self.predictors, rows, residuals[0], bar):
                if term not in barred and self.catalogue.offers(self.step.name, term):
                    trials[term] = Trial(self._cells(term, rows), len(self.predictors) ** 2, _CELL_CREDIT)
        if not trials:
            return False
        base = self.design(cases) if known is None else np.concatenate([self.design(cases), known])
        chosen = select(base, residuals, weights, trials, bar, self.room)
        self.added += chosen
        self.room -= self.cost(chosen)
        self.shapes.update(chosen)
        self.shapes -= _included(self.shapes)
        return bool(chosen)

    def earns_score(self, shape: Shape, cases: Cases, responses: np.ndarray, known: np.ndarray) -> bool:
        """Adopt `shape` if the predictors tell more of `responses` than the `known` scores' hinges do."""
        if shape in self.shapes or shape in self.barred or not len(responses):
            return shape in self.shapes
        residuals, bar = whitened(residuals_on(known, responses)), self._scaled(_FURTHER_SCORE)
        if not len(residuals):
            return False
        bar = replace(bar, gain=bar.gain * len(residuals) ** 0.5)
        trials = self._likeliest_slots(cases, residuals, bar)
        if len(residuals) == 1:
            trials |= self._screen.trials(
                self.predictors, (), cases.rows, residuals, bar, barred=self.barred, crossing=False
            )
        return bool(trials and select(known, residuals, None, trials, bar, _MOST_COST)) and self.adopt(shape)

    def _likeliest_slots(self, cases: Cases, residuals: np.ndarray, bar: Bar) -> dict[Shape, Trial]:
        matrix, rows, tried = cases.matrix, len(cases.rows), len(cases.matrix.slots) + len(self.added)
        gram = matrix[:: rows // 1000 + 1].gram(precise=False)
        squares = np.maximum(gram.diagonal() - gram[0] ** 2 / gram[0, 0], 1e-3) * rows / gram[0, 0]
        statistics = np.square(matrix.weighted_sums(residuals)).sum(axis=0) / squares
        best = np.argsort(-statistics, kind="stable")[:12]
        best = best[statistics[best] > 0.2 * bar.height(1, len(residuals), tried, rows)]
        cells = replace(matrix, slots=matrix.slots[best]).dense().T.clip(-6, 6) if len(best) else ()
        trials: dict[Shape, Trial] = {
            (Part(f"slot {at}"),): Trial(each[None], tried) for at, each in enumerate(cells)
        }
        return trials | {term: Trial(self._cells(term, cases.rows), tried) for term in self.added}

    def sharpen_scores(
        self, cases: Cases, responses: np.ndarray, known: np.ndarray | None = None
    ) -> np.ndarray:
        """Adopt terms for the scores of `responses`, and return `known` with those scores' hinges.

        Matching needs a score only up to a monotone function, so terms must tell more than its hinges do.
        """
        design = self.design(cases)
        known = design[:1] if known is None else known
        if len(responses):
            known = np.concatenate([known, *map(hinges, responses - residuals_on(design, responses))])
            residuals = residuals_on(np.concatenate([design, known]), responses)
            self._adopt_terms(cases, residuals, _ITS_TERMS, None, known)
        return known


def _included(shapes: set[Shape]) -> set[Shape]:
    singles = (shape[0] for shape in shapes if len(shape) == 1 and shape[0].column is not None)
    return {(Part(kind, part.column),) for part in singles for kind in _INCLUDES.get(part.kind, ())}

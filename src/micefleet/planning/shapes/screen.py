"""A quick look at every curve and product, which leaves few for the exact test."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np

from micefleet.design.terms import products
from micefleet.planning.shapes import labels
from micefleet.planning.shapes.candidates import MOST_VALUES, ROWS_PER_CELL
from micefleet.planning.shapes.catalogue import Catalogue
from micefleet.planning.shapes.labels import Part, Shape
from micefleet.planning.shapes.selection import REPEATS, Bar, Trial, gram_of
from micefleet.sampler.block import Block, Current

# Of the exact test's bar. The look ignores the model's other columns, and so understates a term.
_LENIENCE = 0.5
_MOST_TRIED = 72
_MOST_CROSSED = 72
_WIDEST_PRODUCT = 24
_MOST_CELL_COLUMNS = 8


@dataclass(frozen=True)
class _Stack:
    """All curves of one column in the pilot's rows, below a row of ones."""

    cells: np.ndarray
    spans: dict[str, slice]
    #: Combinations of the cells: orthonormal for each curve, and beyond what a straight line spans.
    unit: np.ndarray
    firsts: np.ndarray
    widths: np.ndarray


class Screen:
    def __init__(self, block: Block, catalogue: Catalogue) -> None:
        self._current, self._candidates, self.size = Current(block), catalogue.column, len(block.x)
        self._stack, self._standard = cache(self._make_stack), cache(self._make_standard)
        self._places = cache(self._make_places)

    def _make_stack(self, name: str) -> _Stack:
        cells = {kind: curve(self._current[name]) for kind, curve in self._candidates(name).curves.items()}
        ends = np.cumsum([1, *map(len, cells.values())]).tolist()
        spans = dict(zip(cells, map(slice, ends[:-1], ends[1:], strict=True), strict=True))
        stack, units = np.concatenate([np.ones((1, self.size), np.float32), *cells.values()]), []
        if len(cells) > 1:
            gram = gram_of(stack) / self.size
            left = np.eye(len(stack))
            left[:, :2] -= gram[:, :2] @ np.linalg.pinv(gram[:2, :2], hermitian=True)
            gram = left @ gram @ left.T
            for span in list(spans.values())[1:]:
                spectrum, axes = np.linalg.eigh(gram[span, span])
                units.append((axes / np.sqrt(np.maximum(spectrum, REPEATS))).T @ left[span])
        widths = np.array([len(unit) for unit in units], np.intp)
        return _Stack(
            stack,
            spans,
            np.concatenate([np.empty((0, len(stack))), *units]),
            widths.cumsum() - widths,
            widths,
        )

    def _cells(self, part: Part) -> np.ndarray:
        stack = self._stack(str(part.column))
        return stack.cells[stack.spans[part.kind]]

    def _make_standard(self, part: Part) -> np.ndarray:
        cells = self._candidates(str(part.column)).curves[part.kind](self._current[str(part.column)])
        cells = cells - cells.mean(axis=1, keepdims=True)
        return cells / np.maximum(cells.std(axis=1, keepdims=True), 1e-6)

    def cells(self, shape: Shape, rows: np.ndarray) -> np.ndarray:
        return products([self._cells(part).take(rows, axis=1) for part in shape])

    def trials(
        self,
        columns: Sequence[str],
        adopted: Iterable[Shape],
        rows: np.ndarray,
        residuals: np.ndarray,
        bar: Bar,
        *,
        barred: set[Shape],
        crossing: bool = True,
    ) -> dict[Shape, Trial]:
        """The likeliest terms of `columns`, which come strongest first. `residuals` are whitened."""
        spread = np.zeros((len(residuals), self.size), np.float32)
        spread[:, rows] = residuals
        curved = sorted(shape[0] for shape in adopted if labels.is_term(shape) and len(shape) == 1)
        curved = [part for part in curved if part.kind != labels.CELLS]
        looks = [self._curves(columns, spread, len(rows))]
        if crossing:
            parts = [Part("", name) for name in columns if self._candidates(name).curves]
            parts += (Part("weekend", name) for name in columns if "weekend" in self._candidates(name).curves)
            looks.append(self._products(list(dict.fromkeys([*curved, *parts])), spread, len(rows)))
        ranked = []
        for shapes, statistics, widths in looks:
            merits = statistics / bar.height(widths, len(residuals), len(shapes), len(rows))
            # Among related predictors a look sees little, so a model that has shapes gets a wider search.
            for at in np.flatnonzero(
                merits > (_LENIENCE / 3 if curved else _LENIENCE + min(len(shapes) / 2000, 0.25))
            ).tolist():
                shape = labels.product(*shapes[at]) if len(shapes[at]) == 2 else shapes[at]
                ranked.append((-merits[at], shape, widths[at], len(shapes)))
        trials, room = {}, _MOST_TRIED
        for _, shape, width, tried in sorted(ranked):
            if width <= room and shape not in barred:
                binary = all(self._candidates(str(part.column)).curves[part.kind].binary for part in shape)
                trials[shape], room = Trial(self.cells(shape, rows), tried, binary=binary), room - width
        return trials

    def uneven_cells(
        self, columns: Sequence[str], rows: np.ndarray, residuals: np.ndarray, bar: Bar
    ) -> list[Shape]:
        """The columns and pairs with too many values for indicators, where `residuals` differ by cell."""
        sizes = {name: len(cells.points) for name in columns if (cells := self._candidates(name).cells)}
        crossed = combinations(list(sizes)[:_MOST_CELL_COLUMNS], 2)
        tried: list[tuple[str, ...]] = [(name,) for name in sizes if self._lacks_indicators(name)]
        tried += (pair for pair in crossed if (sizes[pair[0]] - 1) * (sizes[pair[1]] - 1) > _WIDEST_PRODUCT)
        ranked = []
        for names in tried:
            if np.prod([sizes[name] for name in names]) > 2 * len(rows):
                continue
            bins = self._places(names[0])
            bins = (bins * (sizes[names[1]] + 1) + self._places(names[1]) if names[1:] else bins).take(rows)
            counts = np.bincount(bins)
            used, totals = counts > 0, np.bincount(bins, residuals)
            excess = (totals[used] ** 2 / counts[used]).sum() - bar.chance(int(used.sum()), len(tried))
            if excess > 2 * bar.least(1) * len(rows) and used.sum() * ROWS_PER_CELL <= len(rows):
                ranked.append((-excess, tuple(sorted((Part(labels.CELLS, name) for name in names), key=str))))
        return [shape for _, shape in sorted(ranked)[:3]]

    def _lacks_indicators(self, name: str) -> bool:
        own = self._candidates(name)
        return not own.column.categorical and len(own.values) > MOST_VALUES

    def _make_places(self, name: str) -> np.ndarray:
        cells = self._candidates(name).cells
        assert cells
        return cells(self._current[name])

    def _curves(
        self, columns: Sequence[str], spread: np.ndarray, rows: int
    ) -> tuple[list[Shape], np.ndarray, np.ndarray]:
        shapes: list[Shape] = []
        statistics, widths = [np.empty(0)], [np.empty(0, np.intp)]
        for name in columns:
            if len(self._candidates(name).curves) > 1:
                stack = self._stack(name)
                squares = np.square(stack.unit @ (stack.cells @ spread.T)).sum(axis=1)
                shapes += [(Part(kind, name),) for kind in stack.spans if kind]
                statistics.append(np.add.reduceat(squares, stack.firsts) / rows)
                widths.append(stack.widths)
        return shapes, np.concatenate(statistics), np.concatenate(widths)

    def _products(
        self, parts: Sequence[Part], spread: np.ndarray, rows: int
    ) -> tuple[list[Shape], np.ndarray, np.ndarray]:
        kept, room = [], _MOST_CROSSED
        for part in parts:
            if (width := len(self._candidates(str(part.column)).curves[part.kind].names)) <= min(room, 24):
                kept.append(part)
                room -= width
        if len(kept) < 2:
            return [], np.empty(0), np.empty(0, np.intp)
        cells = np.concatenate([self._standard(part) for part in kept])
        sizes = np.array([len(self._standard(part)) for part in kept])
        squares, firsts = sum(np.square((cells * each) @ cells.T) for each in spread), sizes.cumsum() - sizes
        some = np.square(cells[:, :: self.size // 1500 + 1])
        squares = squares / np.maximum(some @ some.T / some.shape[1], 1)
        statistics = np.add.reduceat(np.add.reduceat(squares, firsts), firsts, axis=1) / rows
        names, widths = (
            np.unique([_family(part) for part in kept], return_inverse=True)[1],
            np.outer(sizes, sizes),
        )
        first, second = np.nonzero(np.triu((names[:, None] != names) & (widths <= _WIDEST_PRODUCT)))
        shapes: list[Shape] = [
            (kept[one], kept[other]) for one, other in zip(first.tolist(), second.tolist(), strict=True)
        ]
        return shapes, statistics[first, second], widths[first, second]


def _family(part: Part) -> str:
    """Curves of one column are never crossed, but for a time's weekends with its other parts."""
    return f"{part.column} {part.kind.startswith('week')}"

"""Sums over the rows of each completed table, wherever those rows are."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from micefleet.design.expressions import Values
from micefleet.errors import InputError
from micefleet.numerics.matrix import Matrix, Packed, padded
from micefleet.numerics.sums import add
from micefleet.pooling.basis import Basis
from micefleet.pooling.poolable import PoolableTables
from micefleet.pooling.regression import Regression, rows_of
from micefleet.tasks import Mapper

#: A design up to this size is kept by the task that fits it. A larger one is read again at each pass.
HELD_BYTES = 320 << 20


class Tile(NamedTuple):
    #: The design in the coordinates of a basis.
    matrix: Matrix
    #: For least squares, what the basis's guess leaves of the outcome.
    y: np.ndarray
    weights: np.ndarray | None = None
    #: Least squares has taken it off the outcome instead.
    offset: np.ndarray | None = None
    #: What `Survival.evaluate` gives.
    spells: np.ndarray | None = None

    def weighted(self, by_row: np.ndarray) -> np.ndarray:
        return by_row if self.weights is None else by_row * self.weights


@dataclass(frozen=True)
class AnalysisDesign:
    """A model's rows in all the completed tables."""

    tables: PoolableTables
    model: Regression
    basis: Basis

    def blocks(self, imputation: int, stripe: int) -> Iterator[Tile]:
        return (
            tile for tile, _ in self.tiles_of(self.tables.working(imputation, stripe, self.model.columns))
        )

    def tiles_of(self, values: Values) -> Iterator[tuple[Tile, np.ndarray | slice]]:
        """Each tile, and its rows among the values."""
        model, basis = self.model, self.basis
        loadings = np.pad(basis.loadings, [(0, 0), (0, padded(basis.width) - basis.width)])
        for cells, rows in self.model.tiles_of(values):
            if not cells.size:
                continue
            cells[:-1] -= basis.centre[:-1, None]
            matrix = Matrix.whole(Packed.of(cells[:-1].T @ loadings), np.arange(basis.width))
            y = cells[-1] - basis.centre[-1]
            if self.model.likelihood is None:
                y -= matrix.scores(basis.guess[None])[0]
            own = rows_of(values, rows) if model.domain.weight or model.offset or model.survival else {}
            offset = model.offset.evaluate(own) if model.offset and model.likelihood else None
            spells = model.survival.evaluate(own) if model.survival else None
            yield Tile(matrix, y, model.domain.weights(own), offset, spells), rows

    @property
    def fits_in_memory(self) -> bool:
        return self.tables.schema.rows * (padded(self.basis.width) + 2) * 8 <= HELD_BYTES

    def each[Result](
        self, job: Callable[[TableRows], Result], imputations: Iterable[int], mapper: Mapper
    ) -> list[Result]:
        """Do a job on each table: a task apiece where that saves work, else a task per stripe and pass."""
        if self.fits_in_memory and (self.model.likelihood is not None or self.tables.stripe_count < 4):
            return list(mapper(partial(_on_held_rows, job, self), imputations))
        return [job(TableRows(self, imputation, mapper)) for imputation in imputations]


@dataclass(frozen=True)
class TableRows:
    """A model's rows in one completed table."""

    design: AnalysisDesign
    imputation: int
    mapper: Mapper
    held: list[list[Tile]] | None = None

    def total(self, summarise: Callable[[Tile], Any]) -> Any:
        """Added in the order of the rows, so the same to the last bit whoever does the work."""
        parts: Iterable[Any]
        if self.held is not None:
            parts = (reduce(add, map(summarise, stripe), None) for stripe in self.held)
        else:
            task = partial(_stripe_total, summarise, self.design, self.imputation)
            parts = self.mapper(task, range(self.design.tables.stripe_count))
        if (total := reduce(add, parts)) is None:
            raise InputError(
                f"In imputation {self.imputation}, every row has an empty cell; use other terms."
            )
        return total


def _stripe_total(
    summarise: Callable[[Tile], Any], design: AnalysisDesign, imputation: int, stripe: int
) -> Any:
    return reduce(add, map(summarise, design.blocks(imputation, stripe)), None)


def _on_held_rows[Result](
    job: Callable[[TableRows], Result], design: AnalysisDesign, imputation: int
) -> Result:
    held = [list(design.blocks(imputation, stripe)) for stripe in range(design.tables.stripe_count)]
    return job(TableRows(design, imputation, map, held))

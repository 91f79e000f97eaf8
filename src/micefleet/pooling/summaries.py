"""Columns to summarise, the cells to do it in, and their moments in some rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from micefleet.design.expressions import Expression, Values, modelled_column
from micefleet.design.factors import Levels, bind_levels
from micefleet.errors import InputError
from micefleet.grammar import Factor, Node, parse_expression
from micefleet.pooling.domain import Domain
from micefleet.pooling.poolable import PoolableTables
from micefleet.pooling.regression import rows_of, usable_rows
from micefleet.schema import Margin, Schema

MAX_RESULT_ROWS = 200_000


class Moments(NamedTuple):
    """Each of shape (groups, terms)."""

    rows: np.ndarray
    weight: np.ndarray
    mean: np.ndarray
    squares: np.ndarray

    def merged(self, other: Moments) -> Moments:
        weight, gap = self.weight + other.weight, other.mean - self.mean
        share = other.weight / _divisor(weight)
        squares = self.squares + other.squares + gap**2 * self.weight * share
        return Moments(self.rows + other.rows, weight, self.mean + gap * share, squares)


def _divisor(weight: np.ndarray) -> np.ndarray:
    return np.where(weight > 0, weight, 1)


@dataclass(frozen=True)
class Summary:
    subjects: tuple[Expression | Levels, ...]
    by: tuple[Levels, ...]
    domain: Domain

    @classmethod
    def bind(
        cls,
        columns: Sequence[str],
        by: Sequence[str],
        domain: Domain,
        schema: Schema,
        margins: Mapping[str, Margin],
    ) -> Summary:
        def factor(text: str) -> Factor:
            node = Node("column", value=text) if text in schema else parse_expression(text)
            if not node.columns:
                raise InputError(f"{text!r} uses no column; name a column or an expression of columns.")
            return Factor(text, node)

        subjects = [
            bind_levels(each, schema, margins)
            if each.node.operation == "column" and modelled_column(each.node.value, schema).categorical
            else Expression.of(each.node, each.label, schema)
            for each in map(factor, columns)
        ]
        if not subjects:
            raise InputError("There is no column to average; name at least one.")
        summary = cls(
            tuple(subjects), tuple(bind_levels(factor(text), schema, margins) for text in by), domain
        )
        if summary.groups * len(summary.terms) > MAX_RESULT_ROWS:
            raise InputError(
                f"The result would have over {MAX_RESULT_ROWS:,} rows; use fewer groups or columns."
            )
        return summary

    @property
    def factors(self) -> tuple[Expression | Levels, ...]:
        return self.subjects + self.by

    @property
    def groups(self) -> int:
        return math.prod(len(factor.levels) for factor in self.by)

    @property
    def terms(self) -> list[tuple[str, bool]]:
        """Each term's name, and whether it is a share."""
        terms = []
        for subject in self.subjects:
            if isinstance(subject, Levels):
                terms += [(f"{subject.label}[{level}]", True) for level in subject.levels]
            else:
                terms.append((subject.text, subject.condition))
        return terms

    @property
    def columns(self) -> list[str]:
        sources = [each.source if isinstance(each, Levels) else each for each in self.factors]
        return list(
            dict.fromkeys([*(name for source in sources for name in source.columns), *self.domain.columns])
        )

    def cells_of(self, values: Values) -> np.ndarray:
        """The number of each row's combination of the levels of `by`. NaN if it has none, or is outside."""
        cells = np.zeros(len(values[self.columns[0]]))
        for factor in self.by:
            cells = cells * len(factor.levels) + factor.codes(values)
        return cells if (inside := self.domain.holds(values)) is None else np.where(inside, cells, np.nan)

    def cases(
        self, subject: Expression | Levels, values: Values
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Of the rows that count: the subject's numbers or codes, the cells, and any weights."""
        cells = self.cells_of(values)
        if (outside := np.isnan(cells)).any():
            values, cells = rows_of(values, ~outside), cells[~outside]
        if isinstance(subject, Levels):
            kept = ~np.isnan(x := subject.codes(values))
        else:
            kept = usable_rows(subject.text, subject.columns, (x := subject.evaluate(values))[None], values)
        weights = self.domain.weights(values)
        return x[kept], cells[kept].astype(np.intp), None if weights is None else weights[kept]

    def moments(self, tables: PoolableTables, task: tuple[int, int]) -> Moments:
        values = tables.working(*task, self.columns)
        return Moments(
            *map(np.hstack, zip(*(self._moments_of(each, values) for each in self.subjects), strict=True))
        )

    def _moments_of(self, subject: Expression | Levels, values: Values) -> Moments:
        x, cells, weights = self.cases(subject, values)
        rows = np.bincount(cells, minlength=self.groups)[:, None]
        weight = rows if weights is None else np.bincount(cells, weights, self.groups)[:, None]
        if isinstance(subject, Levels):
            width = len(subject.levels)
            counts = np.bincount(cells * width + x.astype(np.intp), weights, self.groups * width).reshape(
                -1, width
            )
            shares = counts / _divisor(weight)
            return Moments(rows.repeat(width, 1), weight.repeat(width, 1), shares, counts * (1 - shares))

        def total(by_row: np.ndarray) -> np.ndarray:
            return np.bincount(cells, by_row if weights is None else by_row * weights, self.groups)[:, None]

        mean = np.zeros((self.groups, 1))
        # The second round recovers the digits that a large offset cost the first.
        for _ in range(2):
            mean += total(x - mean.take(cells)) / _divisor(weight)
        return Moments(rows, weight, mean, total((x - mean.take(cells)) ** 2))


def terms_of(subject: Expression | Levels) -> int:
    return len(subject.levels) if isinstance(subject, Levels) else 1

"""The rows that an analysis is about, and their weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from micefleet.design.expressions import Expression, Values, condition
from micefleet.errors import InputError
from micefleet.grammar import Node
from micefleet.schema import Margin, Schema


@dataclass(frozen=True)
class Domain:
    where: Expression | None = None
    #: With a mean of one, so that a fit's tolerances keep their meaning.
    weight: Expression | None = None

    @classmethod
    def bind(
        cls, where: str | None, weights: str | None, schema: Schema, margins: Mapping[str, Margin]
    ) -> Domain:
        weight = None
        if weights:
            column, margin = schema[weights], margins[weights]
            mean = (
                np.average(np.array(column.levels), weights=margin.counts) if column.levels else margin.mean
            )
            scaled = Node("/", (Node("column", value=weights), Node("literal", value=float(mean))))
            weight = Expression.of(scaled, weights, schema)
        test = None if where is None else condition(where, schema, "argument where")
        if test and not test.columns:
            raise InputError(f"The condition {where!r} uses no column; name one, as in 'age >= 18'.")
        return cls(test, weight)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(name for each in (self.where, self.weight) if each for name in each.columns)

    def holds(self, values: Values) -> np.ndarray | None:
        """None where all rows are inside."""
        tests = [self.where.evaluate(values) == 1] if self.where else []
        tests += [self.weight.evaluate(values) > 0] if self.weight else []
        return None if not tests or (inside := np.logical_and.reduce(tests)).all() else inside

    def weights(self, values: Values) -> np.ndarray | None:
        return self.weight.evaluate(values) if self.weight else None

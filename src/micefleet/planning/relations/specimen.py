"""The sampled rows that rules are looked for in."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from micefleet.design.expressions import Values
from micefleet.sampler.plan import Rule
from micefleet.sampler.rules import misses, precision
from micefleet.schema import Column, Margin, Schema

_MOST_DECIMALS = 8
#: A rule that chance would have broken in so many rows is beyond chance: one in a million.
BEYOND_CHANCE = 14
_FEWEST_ROWS = 30
# Two closely correlated columns can agree at one boundary between values for hundreds of rows.
_ROWS_FOR_ONE_BOUNDARY = 600
# Of the rows, those that must miss an equation before the sources' rounding is blamed.
_ROUNDED_APART = 0.1


def rows_needed(values: int) -> float:
    """Rows away from the commonest value that must keep a rule, where a column has so many values."""
    return max(_FEWEST_ROWS, _ROWS_FOR_ONE_BOUNDARY / max(values - 1, 1))


class Specimen:
    def __init__(self, schema: Schema, margins: Mapping[str, Margin], values: Values) -> None:
        self.schema, self.margins, self.values = schema, margins, values
        self.rows = len(next(iter(values.values()), ()))
        self._rounded: dict[str, Column] = {}

    def rounded(self, name: str) -> Column:
        """The column, with the last decimal place of its values as its step."""
        if name not in self._rounded:
            column = self.schema[name]
            if not column.step and column.dtype[0] == "f":
                column = replace(column, step=_last_place(column, self.margins[name].support))
            self._rounded[name] = column
        return self._rounded[name]

    def part(self, names: Iterable[str]) -> Schema:
        return Schema(tuple(map(self.rounded, names)), self.schema.rows)

    def complete(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """These columns, in the rows that have them all."""
        cells = {name: self.values[name] for name in names}
        rows = np.flatnonzero(~np.isnan(sum(cells.values())))
        return {name: each.take(rows) for name, each in cells.items()}


def with_slack(schema: Schema, column: Column, rule: Rule, values: Values, wanted: np.ndarray) -> Rule:
    """An equation, made loose if the sources' rounding explains why many rows miss it."""
    missed, loose = misses(schema, column, rule, values, wanted).sum(), replace(rule, loose=True)
    many = missed > _ROUNDED_APART * len(wanted)
    return loose if many and 2 * misses(schema, column, loose, values, wanted).sum() < missed else rule


def _last_place(column: Column, support: np.ndarray) -> float:
    """0 unless the values have fewer decimals than their type could show."""
    scales, error = 10.0 ** np.arange(_MOST_DECIMALS + 1), 2e-7 if column.dtype != "float64" else 1e-14
    for values in (support[:: len(support) // 8 + 1], support):
        scaled = values * scales[:, None]
        sizes = np.abs(scaled)
        whole = (np.abs(scaled - np.rint(scaled)) <= error * sizes).all(axis=1)
        scales = scales[whole & (sizes.max(axis=1, initial=0) * precision(column) < 0.5)]
        if not len(scales):
            return 0.0
    return float(1 / scales[0]) if len(support) else 0.0

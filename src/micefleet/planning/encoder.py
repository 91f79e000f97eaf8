"""How columns and terms become design fields."""

from collections.abc import Collection, Mapping

import numpy as np

from micefleet.design.fields import Field, Indicators, TermField, number_field, robust_spread
from micefleet.design.terms import Term
from micefleet.numerics.jit import WIDE
from micefleet.numerics.matrix import padded
from micefleet.sampler.plan import Rule
from micefleet.schema import Column, Margin, Schema

#: A category with more observed levels than this gets no indicators.
MOST_INDICATORS = 64
_PROBE_ROWS = 512


def has_many_levels(column: Column, margin: Margin) -> bool:
    return column.categorical and int(np.count_nonzero(margin.counts)) > MOST_INDICATORS


def expected_design(schema: Schema) -> tuple[int, int]:
    """The slots of the plain design and the bytes in one of its rows, from the schema alone."""
    indicated = [
        len(column.levels) - 1 for column in schema.modelled if 0 < len(column.levels) <= MOST_INDICATORS
    ]
    numbers, bits = padded(1 + len(schema.modelled) - len(indicated)), padded(sum(indicated), WIDE)
    return numbers + bits, 4 * numbers + bits // 8


class Encoder:
    def __init__(
        self,
        schema: Schema,
        margins: Mapping[str, Margin],
        rules: Mapping[str, Rule],
        ids: Collection[str] = (),
    ) -> None:
        """The `ids` of groups predict through the groups' effects alone."""
        self.schema, self.margins, self.rules = schema, margins, rules
        self.predicting = [column.name for column in schema.modelled if column.name not in ids]

    def column(self, name: str) -> Field | None:
        """The field through which a column predicts others. Nominal ones with many levels have none."""
        column, margin, rule = self.schema[name], self.margins[name], self.rules[name]
        if has_many_levels(column, margin):
            return number_field(name, margin) if column.kind == "ordinal" else None
        if column.categorical:
            # A level that was never observed can still come from a rule.
            codes = np.flatnonzero(
                (margin.counts > 0) | (np.arange(len(column.levels)) == rule.otherwise) | rule.computes
            )[1:]
            names = tuple(f"{name}[T.{column.levels[code]}]" for code in codes)
            return Indicators(name, names, (name,), np.zeros(len(codes)), np.ones(len(codes)), codes)
        if len(margin.support) < 2 and rule.derive:
            return Field(name, (name,), (name,), *_standardising(self._probe(name)[None] - column.origin))
        return number_field(name, margin)

    def term(self, term: Term) -> Field:
        cells = term.evaluate({name: self._probe(name) for name in term.columns})
        return TermField(term.label, term.names, term.columns, *_standardising(cells), term)

    def _probe(self, name: str) -> np.ndarray:
        """Made-up values with the column's margin, good enough to find a scale."""
        margin, derive = self.margins[name], self.rules[name].derive
        if len(margin.support) < 2 and derive:
            return np.broadcast_to(
                derive.evaluate({source: self._probe(source) for source in derive.columns}), _PROBE_ROWS
            )
        shares = np.random.default_rng(self.schema.positions[name]).uniform(0.01, 0.99, _PROBE_ROWS)
        return np.rint(margin.quantile(shares)) if self.schema[name].categorical else margin.quantile(shares)


def _standardising(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    finite = [row[np.isfinite(row)] for row in cells]
    centres = [np.median(row) if len(row) else 0.0 for row in finite]
    # A spline basis is zero over most of its range, so its robust spread can be next to nothing.
    spreads = [max(robust_spread(row), 0.2 * row.std()) if len(row) else 0.0 for row in finite]
    return np.array(centres), np.array([spread or 1.0 for spread in spreads])

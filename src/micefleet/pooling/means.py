"""Pooled means and shares, overall or by group."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice, product
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from micefleet.design.expressions import Expression, Values, modelled_column
from micefleet.design.factors import Levels, bind_levels
from micefleet.errors import InputError
from micefleet.grammar import Factor, Node, parse_expression
from micefleet.pooling.poolable import PoolableTables, distinct_imputations
from micefleet.pooling.regression import usable_rows
from micefleet.pooling.rubin import as_frame, combine, t_quantile
from micefleet.schema import Margin, Schema
from micefleet.tasks import Mapper

if TYPE_CHECKING:
    import pandas as pd

MAX_RESULT_ROWS = 200_000


class Moments(NamedTuple):
    """Each of shape (groups, terms)."""

    rows: np.ndarray
    mean: np.ndarray
    squares: np.ndarray


@dataclass(frozen=True)
class Summary:
    subjects: tuple[Expression | Levels, ...]
    by: tuple[Levels, ...]

    @classmethod
    def bind(
        cls, columns: Sequence[str], by: Sequence[str], schema: Schema, margins: Mapping[str, Margin]
    ) -> "Summary":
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
        summary = cls(tuple(subjects), tuple(bind_levels(factor(text), schema, margins) for text in by))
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
        return list(dict.fromkeys(name for source in sources for name in source.columns))

    def moments(self, tables: PoolableTables, task: tuple[int, int]) -> Moments:
        values = tables.working(*task, self.columns)
        group = np.zeros(len(values[self.columns[0]]))
        for factor in self.by:
            group = group * len(factor.levels) + factor.codes(values)
        parts = [self._moments_of(subject, values, group) for subject in self.subjects]
        return Moments(*map(np.hstack, zip(*parts, strict=True)))

    def _moments_of(self, subject: Expression | Levels, values: Values, group: np.ndarray) -> Moments:
        if isinstance(subject, Levels):
            width = len(subject.levels)
            cells = group * width + subject.codes(values)
            counts = np.bincount(cells[~np.isnan(cells)].astype(np.intp), minlength=self.groups * width)
            counts = counts.reshape(self.groups, width)
            rows = np.broadcast_to(counts.sum(axis=1, keepdims=True), counts.shape)
            shares = counts / np.maximum(rows, 1)
            return Moments(rows, shares, counts * (1 - shares))
        x = subject.evaluate(values)
        kept = usable_rows(subject.text, subject.columns, x[None], values) & ~np.isnan(group)
        x, codes = x[kept], group[kept].astype(np.intp)
        rows, mean = np.bincount(codes, minlength=self.groups), np.zeros(self.groups)
        # The second round recovers the digits that a large offset cost the first.
        for _ in range(2):
            mean += np.bincount(codes, x - mean[codes], self.groups) / np.maximum(rows, 1)
        return Moments(
            rows[:, None], mean[:, None], np.bincount(codes, (x - mean[codes]) ** 2, self.groups)[:, None]
        )


def _merge(left: Moments, right: Moments) -> Moments:
    rows, gap = left.rows + right.rows, right.mean - left.mean
    share = right.rows / np.maximum(rows, 1)
    return Moments(rows, left.mean + gap * share, left.squares + right.squares + gap**2 * left.rows * share)


def pooled_means(tables: PoolableTables, summary: Summary, level: float, mapper: Mapper) -> "pd.DataFrame":
    import pandas as pd

    distinct, stripes = distinct_imputations(tables, summary.columns), tables.stripe_count
    parts = mapper(partial(summary.moments, tables), product(range(distinct), range(stripes)))
    each = [reduce(_merge, islice(parts, stripes)) for _ in range(distinct)] * (tables.m // distinct)
    rows, means, squares = (np.reshape(field, (tables.m, -1)) for field in zip(*each, strict=True))
    names, are_shares = zip(*summary.terms, strict=True)
    with np.errstate(all="ignore"):
        variances = np.where(rows > 1, squares / (rows - 1) / rows, np.nan)
        pooled = combine(np.where(rows > 0, means, np.nan), variances, rows.min(axis=0) - 1.0, level)
        pooled["rows"] = rows.mean(axis=0)
        for side, bound in zip(("ci_low", "ci_high"), _wilson_interval(pooled, level), strict=True):
            pooled[side] = np.where(np.tile(are_shares, summary.groups), bound, pooled[side])
    index = pd.Index(names, name="term")
    if summary.by:
        levels = [factor.levels for factor in summary.by]
        index = pd.MultiIndex.from_product(
            [*levels, names], names=[*(each.label for each in summary.by), "term"]
        )
    return as_frame(pooled, index)[pooled["rows"] > 0]


def _wilson_interval(pooled: dict[str, np.ndarray], level: float) -> np.ndarray:
    """For shares: it stays within 0 and 1, and has some width even at either."""
    share, variance = pooled["estimate"], pooled["std_error"] ** 2
    effective_rows = np.where(variance == 0, pooled["rows"], share * (1 - share) / variance)
    pull = np.minimum(t_quantile(pooled["df"], level), 1e50) ** 2 / effective_rows
    margin = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return np.clip((share + pull / 2 + np.array([-margin, margin])) / (1 + pull), 0, 1)

"""Pooled means and shares, overall or by group."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice, product
from typing import NamedTuple

import numpy as np
lazy import pandas as pd

from micefleet.design.expressions import Expression, Values, modelled_column
from micefleet.design.factors import Levels, bind_levels
from micefleet.errors import InputError
from micefleet.grammar import Factor, Node, parse_expression
from micefleet.pooling.clusters import Clusters
from micefleet.pooling.group_totals import add_rows
from micefleet.pooling.poolable import PoolableTables, distinct_imputations
from micefleet.pooling.regression import usable_rows
from micefleet.pooling.rubin import as_frame, combine, t_quantile
from micefleet.sampler.identities import keys_within
from micefleet.schema import Margin, Schema
from micefleet.tasks import Mapper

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

    def cells_of(self, values: Values) -> np.ndarray:
        """The number of each row's combination of the levels of `by`. NaN if it has none."""
        cells = np.zeros(len(values[self.columns[0]]))
        for factor in self.by:
            cells = cells * len(factor.levels) + factor.codes(values)
        return cells

    def moments(self, tables: PoolableTables, task: tuple[int, int]) -> Moments:
        values = tables.working(*task, self.columns)
        group = self.cells_of(values)
        parts = [self._moments_of(subject, values, group) for subject in self.subjects]
        return Moments(*map(np.hstack, zip(*parts, strict=True)))

    def _moments_of(self, subject: Expression | Levels, values: Values, group: np.ndarray) -> Moments:
        if isinstance(subject, Levels):
            width = len(subject.levels)
            cells = group * width + subject.codes(values)
            known = cells[~np.isnan(cells)].astype(np.intp)
            counts = np.bincount(known, minlength=self.groups * width).reshape(self.groups, width)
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


@dataclass(frozen=True)
class _Deviations:
    """Sums over a cluster's rows in one cell of `by`.

    They are of each term's deviations from the cell's mean, of the rows that have each subject, of all the
    rows, and of the cell's number, which the last two give back.
    """

    summary: Summary
    #: Shape (cells, terms).
    means: np.ndarray

    @property
    def columns(self) -> list[str]:
        return self.summary.columns

    @property
    def width(self) -> int:
        return self.means.shape[1] + len(self.summary.subjects) + 2

    @property
    def cells(self) -> int:
        return len(self.means)

    def divide(self, keys: np.ndarray, values: Values) -> np.ndarray:
        cells = self.summary.cells_of(values)
        return np.where(np.isnan(cells), np.nan, keys_within(keys, cells))

    def sums(self, values: Values, members: np.ndarray, groups: int) -> np.ndarray:
        cells, deviations, counts = np.zeros(groups, np.intp), [], []
        cells[members], first = self.summary.cells_of(values), 0
        for subject in self.summary.subjects:
            x = subject.codes(values) if isinstance(subject, Levels) else subject.evaluate(values)
            own, x, width = members[np.isfinite(x)], x[np.isfinite(x)], _terms_of(subject)
            means = self.means[cells, first : (first := first + width)]
            counts.append(np.bincount(own, minlength=groups))
            if isinstance(subject, Levels):
                hits = np.bincount(own * width + x.astype(np.intp), minlength=groups * width)
                deviations.append(hits.reshape(groups, width) - counts[-1][:, None] * means)
            else:
                deviations.append(np.bincount(own, x - means[own, 0], groups))
        rows = np.bincount(members, minlength=groups)
        return np.column_stack([*deviations, *counts, rows, rows * cells])


def _terms_of(subject: Expression | Levels) -> int:
    return len(subject.levels) if isinstance(subject, Levels) else 1


def _cluster_squares(summary: Summary, imputation: int, totals: Iterator[np.ndarray]) -> np.ndarray:
    """Shape (2, cells, terms): the squares of the clusters' sums of `_Deviations`, and how many have rows."""
    terms = len(summary.terms)
    sums = np.zeros((summary.groups, terms + len(summary.subjects)))
    for some in totals:
        cells = np.rint(some[:, -1] / some[:, -2]).astype(np.intp)
        add_rows(cells, np.hstack([some[:, :terms] ** 2, some[:, terms:-2] > 0]), sums)
    return np.array([sums[:, :terms], sums[:, terms:].repeat(list(map(_terms_of, summary.subjects)), axis=1)])


def pooled_means(
    tables: PoolableTables, summary: Summary, level: float, mapper: Mapper, clusters: Clusters | None
) -> pd.DataFrame:
    distinct, stripes = distinct_imputations(tables, summary.columns), tables.stripe_count
    parts = mapper(partial(summary.moments, tables), product(range(distinct), range(stripes)))
    each = [reduce(_merge, islice(parts, stripes)) for _ in range(distinct)] * (tables.m // distinct)
    rows, means, squares = (np.reshape(field, (tables.m, -1)) for field in zip(*each, strict=True))
    names, are_shares = zip(*summary.terms, strict=True)
    units = rows
    if clusters:
        deviations = [_Deviations(summary, moments.mean) for moments in each[:distinct]]
        found = clusters.totals(deviations, mapper, partial(_cluster_squares, summary))
        squares, units = np.reshape(found * (tables.m // distinct), (tables.m, 2, -1)).swapaxes(0, 1)
    with np.errstate(all="ignore"):
        variances = np.where(units > 1, squares / (units - 1) / rows * (units / rows), np.nan)
        pooled = combine(np.where(rows > 0, means, np.nan), variances, units.min(axis=0) - 1.0, level)
        pooled["rows"] = rows.mean(axis=0)
        if clusters:
            pooled["groups"] = units.min(axis=0)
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
    effective_rows = np.where(
        variance == 0, pooled.get("groups", pooled["rows"]), share * (1 - share) / variance
    )
    pull = np.minimum(t_quantile(pooled["df"], level), 1e50) ** 2 / effective_rows
    margin = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return np.clip((share + pull / 2 + np.array([-margin, margin])) / (1 + pull), 0, 1)

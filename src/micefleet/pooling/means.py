"""Pooled means, shares, standard deviations and quantiles, overall or by group."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice, product

import numpy as np
lazy import pandas as pd

from micefleet.design.expressions import Values
from micefleet.design.factors import Levels
from micefleet.errors import InputError
from micefleet.pooling.clusters import Clusters, Strata, Totals
from micefleet.pooling.group_totals import add_rows
from micefleet.pooling.poolable import PoolableTables, distinct_imputations
from micefleet.pooling.quantiles import quantiles_of
from micefleet.pooling.rubin import as_frame, combine, t_quantile
from micefleet.pooling.summaries import Moments, Summary, terms_of
from micefleet.sampler.identities import keys_within
from micefleet.tasks import Mapper

_MOST_STRATUM_TOTALS = 30_000_000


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
        cells[members], first, weights = self.summary.cells_of(values), 0, self.summary.domain.weights(values)
        for subject in self.summary.subjects:
            x = subject.codes(values) if isinstance(subject, Levels) else subject.evaluate(values)
            kept, width = np.isfinite(x), terms_of(subject)
            own, x, weight = members[kept], x[kept], 1.0 if weights is None else weights[kept]
            means = self.means[cells, first : (first := first + width)]
            counts.append(np.bincount(own, weight * np.ones(len(x)), groups))
            if isinstance(subject, Levels):
                hits = np.bincount(own * width + x.astype(np.intp), weight * np.ones(len(x)), groups * width)
                deviations.append(hits.reshape(groups, width) - counts[-1][:, None] * means)
            else:
                deviations.append(np.bincount(own, weight * (x - means[own, 0]), groups))
        rows = np.bincount(members, minlength=groups)
        return np.column_stack([*deviations, *counts, rows, rows * cells])


def _spreads(
    summary: Summary, strata: Strata | None, imputation: int, totals: Iterator[Totals]
) -> np.ndarray:
    """Shape (2, cells, terms): the variance of each total of `_Deviations`, and its clusters."""
    terms, count = len(summary.terms), len(strata.units) if strata else 1
    if count * summary.groups * terms > _MOST_STRATUM_TOTALS:
        raise InputError(
            f"The result is too large for a survey of {count:,} strata; use fewer groups or columns."
        )
    sums, by_stratum = (
        np.zeros((summary.groups, terms + len(summary.subjects))),
        np.zeros((count * summary.groups, terms)),
    )
    for some, numbers in totals:
        cells, own = np.rint(some[:, -1] / some[:, -2]).astype(np.intp), np.ascontiguousarray(some[:, :terms])
        inflation = strata.inflation.take(numbers)[:, None] if strata else 1
        add_rows(cells, np.hstack([inflation * own**2, some[:, terms:-2] > 0]), sums)
        add_rows(numbers * summary.groups + cells, own, by_stratum)
    squares, units = sums[:, :terms], sums[:, terms:].repeat(list(map(terms_of, summary.subjects)), axis=1)
    if not strata:
        return np.array([squares * units / (units - 1).clip(1), units])
    squares -= (by_stratum.reshape(count, -1, terms) ** 2 / (strata.units - 1)[:, None, None]).sum(axis=0)
    return np.array([squares.clip(0), units])


def pooled_means(
    tables: PoolableTables,
    summary: Summary,
    quantiles: Sequence[float],
    level: float,
    mapper: Mapper,
    clusters: Clusters | None,
) -> pd.DataFrame:
    distinct, stripes = distinct_imputations(tables, summary.columns), tables.stripe_count
    parts = mapper(partial(summary.moments, tables), product(range(distinct), range(stripes)))
    each = [reduce(Moments.merged, islice(parts, stripes)) for _ in range(distinct)]
    copies, strata = tables.m // distinct, clusters.strata if clusters else None
    rows, weight, means, squares = (
        np.reshape(field, (tables.m, -1)) for field in zip(*each * copies, strict=True)
    )
    names, are_shares = zip(*summary.terms, strict=True)
    shares = np.tile(are_shares, summary.groups)
    with np.errstate(all="ignore"):
        spreads, units = squares * rows / (rows - 1), rows
        sd = np.sqrt((spreads / weight).mean(axis=0))
        if clusters:
            deviations = {at: _Deviations(summary, moments.mean) for at, moments in enumerate(each)}
            found = clusters.totals(deviations, mapper, partial(_spreads, summary, strata))
            spreads, units = np.reshape(found * copies, (tables.m, 2, -1)).swapaxes(0, 1)
        variances, df = np.where(units > 1, spreads / weight**2, np.nan), units.min(axis=0) - 1.0
        pooled = combine(np.where(rows > 0, means, np.nan), variances, strata.df if strata else df, level)
        pooled["rows"] = rows.mean(axis=0)
        if clusters and clusters.ids:
            pooled["groups"] = units.min(axis=0)
        for side, bound in zip(("ci_low", "ci_high"), _wilson_interval(pooled, level), strict=True):
            pooled[side] = np.where(shares, bound, pooled[side])
    pooled["sd"] = np.where(shares, np.nan, sd)
    if quantiles:
        points = np.mean(
            [quantiles_of(tables, summary, own, quantiles, at, mapper) for at, own in enumerate(each)], axis=0
        )
        pooled |= {f"{100 * share:g}%": own.ravel() for share, own in zip(quantiles, points, strict=True)}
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

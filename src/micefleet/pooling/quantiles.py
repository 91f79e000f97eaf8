"""Exact quantiles in bounded memory: each pass over the rows narrows the interval that holds each one."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from micefleet.design.expressions import Expression
from micefleet.numerics.jit import kernel
from micefleet.pooling.poolable import PoolableTables
from micefleet.pooling.summaries import Moments, Summary, terms_of
from micefleet.tasks import Mapper

_BINS_IN_ALL, _BINS = 1_000_000, (8, 4096)
# A weight within this share of the one sought has reached it.
_ROUNDING = 1e-12


def quantiles_of(
    tables: PoolableTables,
    summary: Summary,
    moments: Moments,
    shares: Sequence[float],
    imputation: int,
    mapper: Mapper,
) -> np.ndarray:
    """Shape (shares, cells, terms), NaN for what is no number.

    They are interpolated as in pandas or, with weights, the least value that reaches the share.
    """
    found = np.full((len(shares), *moments.rows.shape), np.nan)
    firsts = np.cumsum([0, *map(terms_of, summary.subjects)])
    for term, subject in zip(firsts, summary.subjects, strict=False):
        if not isinstance(subject, Expression) or subject.condition:
            continue
        rows, reach = (
            moments.rows[:, term, None],
            partial(_reach, tables, summary, subject, imputation, mapper),
        )
        if summary.domain.weight:
            own = reach(moments.weight[:, term, None] * np.array(shares))
        else:
            ranks = 1 + (rows - 1) * np.array(shares)
            below, above = np.hsplit(reach(np.hstack([np.floor(ranks), np.ceil(ranks)])), 2)
            with np.errstate(invalid="ignore"):
                own = below + ranks % 1 * (above - below)
        found[:, :, term] = np.where(rows > 0, own, np.nan).T
    return found


def _reach(
    tables: PoolableTables,
    summary: Summary,
    subject: Expression,
    imputation: int,
    mapper: Mapper,
    wanted: np.ndarray,
) -> np.ndarray:
    """For each cell and each of its `wanted` weights, the least value whose rows up to it have that."""
    limits = np.full(wanted.shape, -np.inf), np.full(wanted.shape, np.inf)
    bins, wanted = 1, wanted * (1 - _ROUNDING)
    while (limits[0] < limits[1]).any():
        task = partial(_stripe_bins, tables, summary, subject, imputation, limits, bins)
        weights, least, most = reduce(_merged, mapper(task, range(tables.stripe_count)))
        reached = weights.cumsum(axis=2)
        place = ((reached >= np.minimum(wanted[..., None], reached[..., -1:])) & (weights > 0)).argmax(axis=2)
        before, *chosen = (
            np.take_along_axis(each, place[..., None], 2)[..., 0] for each in (reached - weights, least, most)
        )
        limits, wanted = (chosen[0], chosen[1]), wanted - before
        bins = int(np.clip(_BINS_IN_ALL // wanted.size, *_BINS))
    return limits[0]


def _stripe_bins(
    tables: PoolableTables,
    summary: Summary,
    subject: Expression,
    imputation: int,
    limits: tuple[np.ndarray, np.ndarray],
    bins: int,
    stripe: int,
) -> np.ndarray:
    """The weight, and the least and greatest value, in equal parts of each interval."""
    x, cells, weights = summary.cases(subject, tables.working(imputation, stripe, summary.columns))
    found = np.zeros((3, *limits[0].shape, bins))
    found[1], found[2] = np.inf, -np.inf
    _count(
        x, cells, np.ones(len(x)) if weights is None else weights, *map(np.ascontiguousarray, limits), found
    )
    return found


@kernel
def _count(
    x: np.ndarray,
    cells: np.ndarray,
    weights: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    found: np.ndarray,
) -> None:
    bins = found.shape[3]
    for i in range(len(x)):
        cell = cells[i]
        for k in range(low.shape[1]):
            if low[cell, k] <= x[i] <= high[cell, k]:
                share = (x[i] - low[cell, k]) / (high[cell, k] - low[cell, k])
                place = (
                    bins - 1
                    if x[i] == high[cell, k]
                    else min(int(share * bins), bins - 1)
                    if share > 0
                    else 0
                )
                found[0, cell, k, place] += weights[i]
                found[1, cell, k, place] = min(found[1, cell, k, place], x[i])
                found[2, cell, k, place] = max(found[2, cell, k, place], x[i])


def _merged(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.array([left[0] + right[0], np.minimum(left[1], right[1]), np.maximum(left[2], right[2])])

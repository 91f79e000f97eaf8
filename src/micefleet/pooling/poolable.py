"""What pooling needs from a run."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Protocol

import numpy as np

from micefleet.design.factors import MAX_NUMERIC_LEVELS, Levels
from micefleet.pooling.domain import Domain
from micefleet.schema import Margin, Schema
from micefleet.tasks import Mapper


class PoolableTables(Protocol):
    """The m completed tables, read a stripe of consecutive rows at a time. It must pickle."""

    @property
    def schema(self) -> Schema: ...

    @property
    def margins(self) -> Mapping[str, Margin]: ...

    @property
    def m(self) -> int: ...

    @property
    def stripe_count(self) -> int: ...

    def working(self, imputation: int, stripe: int, names: Sequence[str]) -> Mapping[str, np.ndarray]:
        """Working values, with NaN in the cells that stay empty. They are only read."""

    def keys(self, stripe: int, names: Sequence[str]) -> Mapping[str, np.ndarray]:
        """Under `key_of`, the keys of any columns. They are NaN where the input had a gap."""


def distinct_imputations(tables: PoolableTables, names: Sequence[str]) -> int:
    """How many tables to analyse: one stands for all if none of these columns was imputed."""
    return tables.m if any(tables.margins[name].missing for name in names) else 1


class _HasFactors(Protocol):
    @property
    def factors(self) -> Iterable[object]: ...


def bind_exactly[Bound: _HasFactors](
    bind: Callable[[Schema, Mapping[str, Margin]], Bound],
    tables: PoolableTables,
    mapper: Mapper,
    domain: Domain,
    named: Sequence[str] = (),
) -> Bound:
    """Bind so that a number which serves as levels has all its values, even rare or imputed ones.

    A margin may lack those, and their rows would be counted with the nearest level. A category that is
    `named` counts as having just the levels that occur in the domain.
    """
    exact = partial(_exact_margin, tables, mapper, domain)
    categories = [name for name in named if domain.where and tables.schema[name].categorical]
    margins = (
        dict(tables.margins) | {name: exact(name) for name in categories} if categories else tables.margins
    )
    bound = bind(tables.schema, margins)
    numbers = {
        each.source.columns[0] for each in bound.factors if isinstance(each, Levels) and each.cuts is not None
    }
    return bind(tables.schema, dict(margins) | {name: exact(name) for name in numbers}) if numbers else bound


def _exact_margin(tables: PoolableTables, mapper: Mapper, domain: Domain, name: str) -> Margin:
    margin, found = tables.margins[name], np.empty(0)
    tasks = product(range(distinct_imputations(tables, [name, *domain.columns])), range(tables.stripe_count))
    most = max(MAX_NUMERIC_LEVELS + 1, len(margin.counts))
    for part in mapper(partial(_distinct_values, tables, name, domain, most), tasks):
        found = np.union1d(found, part)[:most]
    counts = margin.counts * np.isin(np.arange(len(margin.counts)), found)
    return dataclasses.replace(margin, support=found, counts=counts)


def _distinct_values(
    tables: PoolableTables, name: str, domain: Domain, most: int, task: tuple[int, int]
) -> np.ndarray:
    values = tables.working(*task, [name, *domain.columns])
    own = values[name] if (inside := domain.holds(values)) is None else values[name][inside]
    return np.unique(own[~np.isnan(own)])[:most]


def rows_within(tables: PoolableTables, domain: Domain, mapper: Mapper) -> list[int]:
    """In each table."""
    if not domain.columns:
        return [tables.schema.rows] * tables.m
    distinct = distinct_imputations(tables, domain.columns)
    counts = mapper(
        partial(_rows_within, tables, domain), product(range(distinct), range(tables.stripe_count))
    )
    return np.reshape(list(counts), (distinct, -1)).sum(axis=1).tolist() * (tables.m // distinct)


def _rows_within(tables: PoolableTables, domain: Domain, task: tuple[int, int]) -> int:
    inside = domain.holds(values := tables.working(*task, domain.columns))
    return len(values[domain.columns[0]]) if inside is None else int(inside.sum())

"""What pooling needs from a run."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Protocol

import numpy as np

from micefleet.design.factors import MAX_NUMERIC_LEVELS, Levels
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
    bind: Callable[[Schema, Mapping[str, Margin]], Bound], tables: PoolableTables, mapper: Mapper
) -> Bound:
    """Bind so that a number which serves as levels has all its values, even rare or imputed ones.

    A margin may lack those, and their rows would be counted with the nearest level.
    """
    bound = bind(tables.schema, tables.margins)
    names = {
        each.source.columns[0] for each in bound.factors if isinstance(each, Levels) and each.cuts is not None
    }
    margins = dict(tables.margins) if names else {}
    for name in sorted(names):
        tasks, found = (
            product(range(distinct_imputations(tables, [name])), range(tables.stripe_count)),
            np.empty(0),
        )
        for part in mapper(partial(_distinct_values, tables, name), tasks):
            found = np.union1d(found, part)[: MAX_NUMERIC_LEVELS + 1]
        margins[name] = dataclasses.replace(margins[name], support=found)
    return bind(tables.schema, margins) if names else bound


def _distinct_values(tables: PoolableTables, name: str, task: tuple[int, int]) -> np.ndarray:
    values = tables.working(*task, [name])[name]
    return np.unique(values[~np.isnan(values)])[: MAX_NUMERIC_LEVELS + 1]

"""What pooling needs from a run."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from micefleet.schema import Margin, Schema


class CompletedTables(Protocol):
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


def distinct_imputations(tables: CompletedTables, names: Sequence[str]) -> int:
    """How many tables to analyse: one stands for all if none of these columns was imputed."""
    return tables.m if any(tables.margins[name].missing for name in names) else 1

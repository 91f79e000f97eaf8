"""A table with a known truth, and how far completed tables are from it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

#: In standard errors. A right model errs by about one.
LIMIT = 4
_RESAMPLES = 30


@dataclass
class Trial:
    truth: pd.DataFrame
    #: By column, the rows to hide.
    hidden: dict[str, np.ndarray]
    statistics: dict[str, Callable]
    #: Each gives the rows that break a rule of the table.
    rules: dict[str, Callable] = field(default_factory=dict)

    @property
    def table(self):
        return self.truth.assign(**{name: self.truth[name].mask(rows) for name, rows in self.hidden.items()})

    def _measure(self, table):
        return np.array([float(statistic(table)) for statistic in self.statistics.values()])

    def errors(self, completed):
        """Each statistic's error, in the bootstrap's standard errors for the rows that have no gap."""
        rng, rows = np.random.default_rng(0), len(self.truth)
        whole = int((~np.any(list(self.hidden.values()), axis=0)).sum())
        resamples = [
            self._measure(self.truth.take(rng.integers(rows, size=whole))) for _ in range(_RESAMPLES)
        ]
        error = np.mean([self._measure(table) for table in completed], axis=0) - self._measure(self.truth)
        return dict(zip(self.statistics, (error / np.std(resamples, axis=0)).tolist(), strict=True))

    def broken(self, completed):
        """The most rows that break a rule in any table."""
        return max((int(rule(table).sum()) for rule in self.rules.values() for table in completed), default=0)

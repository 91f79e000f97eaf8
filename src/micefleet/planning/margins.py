"""Summaries of each column's observed values, built a stripe at a time."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from micefleet.numerics.vectors import true_rows
from micefleet.schema import Column, Margin

Sketch = dict[str, Any]
_SHARES = np.linspace(0, 1, 201)
_SORTED = 8192
# Places from 0 to 1 that no period in the data lines up with.
_SCATTERED = np.sort(np.arange(_SORTED) * 0.6180339887498949 % 1)


def resolution(columns: int) -> int:
    """How many values to keep for a column."""
    return min(max(400_000 // columns, 256), 4096)


def sketch(column: Column, working: np.ndarray, usable: np.ndarray | None, size: int) -> Sketch:
    """Counts cover every row. The rest covers only `usable` rows, so that held-out rows shape no draw."""
    seen = ~np.isnan(working)
    values = working.take(true_rows(seen))
    counts = (
        np.bincount(values.astype(np.intp), minlength=len(column.levels))
        if column.categorical
        else np.empty(0, np.int64)
    )
    summary = {"observed": len(values), "missing": len(working) - len(values), "counts": counts}
    if usable is not None:
        values = working[seen & usable]
    if not len(values):
        return summary | {"rows": 0, "mean": 0.0, "squares": 0.0, "points": values, "support": values}
    sample = np.sort(
        values if len(values) <= 4 * _SORTED else values[(_SCATTERED * len(values)).astype(np.intp)]
    )
    tails = values[(values < sample[8]) | (values > sample[-9])] if len(sample) < len(values) else values[:0]
    support = np.unique(
        values if column.categorical and len(column.levels) > 2048 else np.concatenate([sample, tails])
    )
    deviations = values - (mean := float(values.mean()))
    return summary | {
        "rows": len(values),
        "mean": mean,
        "squares": float(deviations @ deviations),
        "points": _evenly(sample, size // 4),
        "support": _thinned(support, size),
    }


def _evenly(ordered: np.ndarray, size: int) -> np.ndarray:
    if len(ordered) <= 4 * size:
        return ordered
    return ordered[((np.arange(size) + 0.5) * len(ordered) / size).astype(np.intp)]


def _thinned(support: np.ndarray, size: int) -> np.ndarray:
    """Keeps both tails whole, since matching needs the support most where donors are few."""
    if len(support) <= size:
        return support
    tail = size // 16
    middle = np.linspace(tail, len(support) - tail - 1, size - 2 * tail).astype(np.intp)
    return np.concatenate([support[:tail], support[middle], support[-tail:]])


class _Accumulator:
    def __init__(self, size: int) -> None:
        self.size, self.observed, self.missing, self.rows, self.mean, self.squares = size, 0, 0, 0, 0.0, 0.0
        self.counts: Any = 0
        self.points, self.weights, self.support = np.empty((3, 0))

    def add(self, part: Sketch) -> None:
        self.observed += part["observed"]
        self.missing += part["missing"]
        self.counts = self.counts + part["counts"]
        if not part["rows"]:
            return
        rows, gap = self.rows + part["rows"], part["mean"] - self.mean
        self.squares += part["squares"] + gap * gap * self.rows * part["rows"] / rows
        self.mean, self.rows = self.mean + gap * part["rows"] / rows, rows
        self.points = np.concatenate([self.points, part["points"]])
        self.weights = np.concatenate(
            [self.weights, np.full(len(part["points"]), part["rows"] / len(part["points"]))]
        )
        self.support = np.concatenate([self.support, part["support"]])
        if len(self.points) + len(self.support) > 16 * self.size:
            self.points = self._quantiles((np.arange(self.size) + 0.5) / self.size)
            self.weights = np.full(self.size, rows / self.size)
            self.support = _thinned(np.unique(self.support), 4 * self.size)

    def _quantiles(self, shares: np.ndarray) -> np.ndarray:
        order = np.argsort(self.points, kind="stable")
        reached = self.weights[order].cumsum()
        return self.points[order[np.searchsorted(reached, shares * reached[-1]).clip(max=len(order) - 1)]]

    def margin(self) -> Margin:
        support, quantiles = _thinned(np.unique(self.support), self.size), np.zeros(len(_SHARES))
        if self.rows:
            exact = len(self.points) == self.rows
            quantiles = (
                np.interp(_SHARES * (self.rows - 1), np.arange(self.rows), np.sort(self.points))
                if exact
                else self._quantiles(_SHARES)
            )
            quantiles[[0, -1]] = support[[0, -1]]
        sd = (self.squares / max(self.rows - 1, 1)) ** 0.5
        return Margin(self.observed, self.missing, self.mean, sd, quantiles, support, self.counts)


def merge_sketches(stripes: Iterable[dict[str, Sketch]]) -> dict[str, Margin]:
    totals: dict[str, _Accumulator] = {}
    for sketches in stripes:
        for name, part in sketches.items():
            totals.setdefault(name, _Accumulator(resolution(len(sketches)))).add(part)
    return {name: total.margin() for name, total in totals.items()}

"""Whether a fit's models still suit new rows: hide some of their observed cells, and draw each twice.

If a model is right, the truth is just one more draw. It lies above a draw as often as below, and no further
from it than the other draw does. Both are counted by signs, so neither outliers nor units can sway them.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from micefleet.errors import InputError
from micefleet.pipeline.batches import Batch
from micefleet.pipeline.calendar_shift import moments
from micefleet.pipeline.models import Models
from micefleet.sampler.groups import KEYS, key_of
from micefleet.schema import Column, Margin
from micefleet.store.observed import ObservedCells

_FEWEST_CELLS, _MOST_CELLS, _MOST_COLUMNS, _MOST_ROWS, _STRIPES = 30, 1_000, 40, 20_000, 4
# In standard errors, and as the excess of one sign over the other. For a normal draw, the first excess is a
# bias of a quarter of its spread, and the second a spread that is off by a factor of about 1.7.
_BEYOND_CHANCE, _BIAS, _SPREAD = 4.5, 0.15, 0.25
_RARE_SHARE = 0.02
_HIDDEN_ONE_IN = 5


class ModelsUnsuited(InputError):
    pass


class ModelsWarning(UserWarning):
    """New rows were filled from models that do not suit them."""


def unsuited(
    models: Models, cells: ObservedCells, margins: Mapping[str, Margin], shift: float
) -> dict[str, str]:
    """By column, why its gaps cannot be trusted to these models."""
    schema, settings = cells.schema, models.spec.settings
    causes = {
        column.name: "the fit has no model of it"
        for column in schema.columns
        if 0 < column.missing < schema.rows
        and column.reason
        and column.notes[0].code in ("untrained", "unobserved")
    }
    times = moments(schema)
    if schema.rows >= _FEWEST_CELLS and not any(margins[name].observed for name in times):
        causes |= dict.fromkeys(times, "no observed time shows how far the calendar has moved")
    unfilled = models.plan.grouping.unfilled if models.plan.grouping else ()
    # A delta is a bias on purpose, and no observed cell is like a censored one.
    names = [
        name
        for name, margin in sorted(margins.items(), key=lambda each: -each[1].missing)
        if margin.missing
        and margin.observed >= _FEWEST_CELLS
        and not (settings.column(name).delta or settings.column(name).censored)
        and name not in unfilled
    ][:_MOST_COLUMNS]
    if not names:
        return causes
    values, hidden = _sample(models, cells, names)
    truths = {name: values[name][rows] for name, rows in hidden.items()}
    for name, rows in hidden.items():
        values[name][rows] = np.nan
    batch = Batch.of(models, schema, np.arange(len(values[names[0]])), values, shift)
    draws = batch.fill(0), batch.fill(1)
    for name, rows in hidden.items():
        if len(rows) >= _FEWEST_CELLS:
            one, other = (each[name][batch.rows.gaps[name].searchsorted(rows)] for each in draws)
            kept = ~np.isnan(one + other)
            compared = _signs(schema[name], models.margins[name], truths[name][kept], one[kept], other[kept])
            for cause, more, fewer, limit in compared:
                untied = more + fewer
                if more - fewer > max(_BEYOND_CHANCE * untied**0.5, limit * untied, _RARE_SHARE * len(rows)):
                    causes.setdefault(name, cause)
    return causes


def _sample(
    models: Models, cells: ObservedCells, names: list[str]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Some rows, and for each column those in which to hide it. No row hides two."""
    grouping, stripes, rng = models.plan.grouping, cells.geometry.stripes, np.random.default_rng(0)
    if grouping:
        values = cells.working(0, [name for name in grouping.keyed if name in cells.schema])
        rows = np.arange(cells.schema.rows)
        values = {key_of(name): np.full(len(rows), np.nan) for name in grouping.keyed} | values
        if grouping.ids and grouping.counts[0] > _FEWEST_CELLS:
            rows = np.flatnonzero(np.fmax(values[key_of(grouping.ids[0])], 0) < KEYS * _MOST_ROWS / len(rows))
        rows = rows[: 2 * _MOST_ROWS]
        turns = rng.integers(max(len(names), _HIDDEN_ONE_IN), size=len(rows))
    else:
        parts = list(
            map(cells.working, np.unique(np.linspace(0, stripes - 1, _STRIPES).astype(int)).tolist())
        )
        values = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        most = min(_MOST_CELLS, _MOST_ROWS // len(names))
        chosen = [rng.permutation(np.flatnonzero(~np.isnan(values[name])))[:most] for name in names]
        rows, turns = np.concatenate(chosen), np.arange(len(names)).repeat(list(map(len, chosen)))
    values = {name: column.take(rows) for name, column in values.items()}
    return values, {
        name: np.flatnonzero((turns == turn) & ~np.isnan(values[name])) for turn, name in enumerate(names)
    }


def _signs(
    column: Column, trained: Margin, truth: np.ndarray, one: np.ndarray, other: np.ndarray
) -> Iterator[tuple[str, int, int, float]]:
    """Each fault, the cells that speak for it and against it, and the excess that matters."""

    def limit(excess: float, rows: float) -> float:
        """A model from few rows has an error of its own, which its draws from chain to chain allow for."""
        return min(excess + 3 / np.sqrt(max(rows, 1)), 0.8)

    def count(cells: np.ndarray) -> int:
        return int(np.count_nonzero(cells))

    if column.categorical:
        counts = np.pad(trained.counts, (0, len(column.levels) - len(trained.counts)))
        for level in np.argsort(-np.bincount(truth.astype(int)))[:10]:
            more, fewer = count((truth == level) & (one != level)), count((truth != level) & (one == level))
            yield "a level is commoner than its model expects", more, fewer, limit(_BIAS, counts[level])
        further, nearer = count((truth != one) & (other == one)), count((truth == one) & (other != one))
    else:
        # Rounding is no fault, and a donor that both draws share says nothing of their spread.
        tie = 0.01 * (trained.quantile(0.9) - trained.quantile(0.1))
        above, below = count(truth > one + tie), count(truth < one - tie)
        yield "its values lie above those that its model draws", above, below, limit(_BIAS, trained.observed)
        yield "its values lie below those that its model draws", below, above, limit(_BIAS, trained.observed)
        excess = (np.abs(truth - one) - np.abs(other - one))[(truth != one) & (other != one)]
        further, nearer = count(excess > tie), count(excess < -tie)
    yield (
        "its values lie further from its model's draws than they did",
        further,
        nearer,
        limit(_SPREAD, trained.observed),
    )

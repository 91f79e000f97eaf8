"""Skip logic, derived columns and bounds, applied to the current values of some rows."""

from collections.abc import Iterable

import numpy as np

from micefleet.design.expressions import Expression
from micefleet.numerics.noise import Noise
from micefleet.sampler.block import Current
from micefleet.sampler.plan import Plan, Step
from micefleet.schema import Column

# In seconds: the days that Python's dates can hold in every time zone.
_CALENDAR = np.array(["0001-01-02", "9999-12-30"], "M8[s]").astype(np.int64).tolist()


def _per_row(expression: Expression, current: Current) -> np.ndarray:
    return np.broadcast_to(
        expression.evaluate(current), len(current.block.x if current.rows is None else current.rows)
    )


def is_open(plan: Plan, name: str, current: Current) -> np.ndarray | None:
    """Where a column applies, unless it applies everywhere."""
    gate = plan.rules[name].gate
    return None if gate is None else _per_row(gate, current) == 1


def grid(column: Column) -> float:
    """The gap between legal working values; 0 if any value is legal."""
    return 1.0 if column.categorical else column.step * column.unit


def legalise(column: Column, values: np.ndarray) -> np.ndarray:
    """The nearest values that the column's dtype can hold."""
    if spacing := grid(column):
        values = (
            np.rint(values / spacing) * spacing
            if spacing >= 1
            else np.rint(values / spacing) / np.rint(1 / spacing)
        )
    if column.dtype == "float64":
        return values
    dtype = np.dtype(column.dtype)
    if dtype.kind == "f":
        return values.clip(np.finfo(dtype).min, np.finfo(dtype).max).astype(dtype).astype(np.float64)
    return values.clip(*_limits(column))


def _limits(column: Column) -> tuple[float, float]:
    dtype = np.dtype(column.dtype)
    limits = np.iinfo(dtype if dtype.kind in "iu" else np.int64)
    # Keep clear of the ends of 64-bit types, which float64 rounds out of range.
    margin = 2**50 if dtype.itemsize == 8 and not column.origin else 4096 * (dtype.itemsize == 8)
    low, high = limits.min + margin * (limits.min < 0), limits.max - margin
    first, last = (low - column.origin) * column.unit, (high - column.origin) * column.unit
    return (max(first, _CALENDAR[0]), min(last, _CALENDAR[1])) if dtype.kind == "M" else (first, last)


def bounds(plan: Plan, name: str, current: Current) -> tuple[np.ndarray, np.ndarray]:
    """The user's bounds in working values, infinite where unknown."""
    rule, origin, size = plan.rules[name], plan.schema[name].origin, len(current.observed(name))
    low, high = np.full(size, -np.inf), np.full(size, np.inf)
    return (
        np.fmax(low, _per_row(rule.low, current) - origin) if rule.low else low,
        np.fmin(high, _per_row(rule.high, current) - origin) if rule.high else high,
    )


def computed(column: Column, expression: Expression, current: Current) -> np.ndarray:
    """A derived column's working values; NaN where the result is not a value that it can hold."""
    result = _per_row(expression, current)
    if not column.categorical:
        return legalise(column, np.where(np.isfinite(result), result - column.origin, np.nan))
    # A condition picks the last of two labelled levels, as a binary outcome's event does.
    numbers = range(2) if isinstance(column.levels[0], str) else column.levels
    return np.select([result == number for number in numbers], list(map(float, range(len(numbers)))), np.nan)


def propagate(plan: Plan, names: Iterable[str], current: Current, noise: Noise | None = None) -> None:
    """Bring derived and gated columns up to date with the changes set in `current`.

    A cell whose gate has just opened gets any observed value from `noise` until its own update, so that
    the models in between do not see `otherwise` there. With no noise it is left empty.
    """
    before = Current(current.block, current.rows)
    for name in names:
        rule, observed = plan.rules[name], current.observed(name)
        values = computed(plan.schema[name], rule.derive, current) if rule.derive else current[name]
        if (now := is_open(plan, name, current)) is not None:
            if not rule.derive:
                support = plan.margins[name].support
                opened = support[(noise.uniform() * len(support)).astype(np.intp)] if noise else np.nan
                values = np.where(is_open(plan, name, before), values, opened)  # type: ignore[arg-type]
            values = np.where(now, values, rule.otherwise)
        current[name] = np.where(np.isnan(observed), values, observed)


def _undecided(plan: Plan, name: str, current: Current) -> np.ndarray:
    """Where a cell still waits for a draw, its own or a source's. One behind a closed gate does not."""
    rule = plan.rules[name]
    waiting = _decided(plan, rule.derive, current)[1] if rule.derive else np.isnan(current[name])
    if rule.gate:
        gate, unknown = _decided(plan, rule.gate, current)
        waiting = unknown | (gate == 1) & waiting
    return waiting & np.isnan(current.observed(name))


def _decided(plan: Plan, expression: Expression, current: Current) -> tuple[np.ndarray, np.ndarray]:
    """An expression's values from decided cells alone, and where it must wait for others."""
    waiting = {name: _undecided(plan, name, current) for name in expression.columns}
    known = Current(current.block, current.rows)
    known.update({name: np.where(cells, np.nan, current[name]) for name, cells in waiting.items()})
    values = _per_row(expression, known)
    return values, np.isnan(values) & np.any(list(waiting.values()), axis=0)


def obeys_guards(plan: Plan, step: Step, current: Current) -> np.ndarray:
    """Where the values tried in `current` agree with the other columns' gates and bounds."""
    changed = {step.name, *step.downstream}
    agrees = np.ones(len(current[step.name]), bool)
    for name in step.guards:
        rule, observed = plan.rules[name], current.observed(name)
        if rule.gate and changed.intersection(rule.gate.columns):
            gate, waiting = _decided(plan, rule.gate, current)
            agrees &= np.isnan(observed) | waiting | ((gate == 1) == (observed != rule.otherwise))
        if rule.bounded:
            low, high = bounds(plan, name, current)
            outside = (current[name] < low) | (current[name] > high)
            if not changed.intersection(rule.limits):
                outside &= np.isnan(observed)
            applies = is_open(plan, name, current)
            agrees &= ~(outside if applies is None else outside & applies)
    return agrees


def deduce(plan: Plan, step: Step, block_rows: Current, values: np.ndarray) -> np.ndarray:
    """Where a derived column was observed although this source was not, solve for the source."""
    column, rows = step.target.column, block_rows.rows
    assert rows is not None
    for name in step.downstream:
        derive, wanted = plan.rules[name].derive, block_rows.observed(name) + plan.schema[name].origin
        known = np.flatnonzero(~np.isnan(wanted))
        if not derive or column.categorical or plan.schema[name].categorical or not len(known):
            continue
        trial, guess, nudge = Current(block_rows.block, rows[known]), values[known], 1e-4 * step.target.scale
        with np.errstate(all="ignore"):
            for _ in range(12):
                trial[step.name] = guess + nudge
                ahead = _per_row(derive, trial)
                trial[step.name] = guess
                error = _per_row(derive, trial) - wanted[known]
                guess = guess - error * nudge / (ahead - wanted[known] - error)
        low, high = bounds(plan, step.name, trial)
        solved = (
            (np.abs(error) <= 1e-9 * (np.abs(wanted[known]) + plan.margins[name].sd))
            & (low <= guess)
            & (guess <= high)
        )
        values[known[solved]] = legalise(column, guess[solved])
    return values

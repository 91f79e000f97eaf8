"""Skip logic, derived columns and bounds, applied to the current values of some rows."""

from collections.abc import Iterable, Iterator
from functools import reduce

import numpy as np

from micefleet.design.expressions import Expression, Values
from micefleet.grammar import Node
from micefleet.numerics.noise import Noise
from micefleet.sampler.block import Current, censoring_limits, known_values
from micefleet.sampler.plan import Plan, Rule, Step
from micefleet.schema import Column, Schema

# In seconds: the days that Python's dates can hold in every time zone.
_CALENDAR = np.array(["0001-01-02", "9999-12-30"], "M8[s]").astype(np.int64).tolist()
#: Half a step of rounding, and a little for a constant that was estimated.
HALF = 0.51
#: The faults of a broken rule. An observed `otherwise` value inside its gate has 1: it may be an answer.
BROKEN = 64
_BOTH_WAYS = np.array([[-1.0], [1.0]])


def per_row(expression: Expression, current: Current) -> np.ndarray:
    values = expression.evaluate(current)
    return values if values.ndim else np.broadcast_to(values, current.size)


def is_open(plan: Plan, name: str, current: Current) -> np.ndarray | None:
    """Where a column applies, unless it applies everywhere."""
    gate = plan.rules[name].gate
    return None if gate is None else per_row(gate, current) == 1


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


def bounds(plan: Plan, name: str, current: Current, *, solved: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """In working values, infinite where unknown.

    Those that were found give way to the user's. A value that was `solved` for heeds only a firm floor,
    and those of the user's that rest on no draw.
    """
    rule, origin = plan.rules[name], plan.schema[name].origin
    if solved:
        current = without_draws(plan, rule.limits, current)
    floor = (0.0 if rule.firm else -np.inf) if solved else rule.floor
    low, high = np.full(current.size, floor), np.full(current.size, np.inf)
    for other in () if solved else rule.above:
        low = np.fmax(low, current[other])
    for other in () if solved else rule.below:
        high = np.fmin(high, current[other])
    if rule.censored:
        gaps, limits = np.isnan(current.observed(name)), censoring_limits(name, current)
        low, high = np.where(gaps, [np.fmax(low, limits[0]), np.fmin(high, limits[1])], [low, high])
    least = per_row(rule.low, current) - origin if rule.low else np.nan
    most = per_row(rule.high, current) - origin if rule.high else np.nan
    if rule.low or rule.high:
        low, high = np.fmax(np.fmin(low, most), least), np.fmin(np.fmax(high, least), most)
    return low, high


def without_draws(plan: Plan, names: Iterable[str], current: Current) -> Current:
    """With gaps again where these columns were drawn: they can make room at their own next update."""
    known = Current(current.block, current.rows)
    known.update(current)
    known.update({name: np.where(is_free(plan, name, current), np.nan, current[name]) for name in names})
    return known


def hair(column: Column, values: np.ndarray) -> np.ndarray:
    """How far values may be from the legal ones that they stand for."""
    return np.minimum(1e-6 * grid(column) + precision(column) * np.abs(values), grid(column) / 4)


def on_grid(column: Column, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bounds moved in to the nearest legal values, and widened by a hair."""
    if not (spacing := grid(column)):
        return low, high
    below, above = hair(column, low), hair(column, high)
    return np.ceil((low - below) / spacing) * spacing - below, np.floor(
        (high + above) / spacing
    ) * spacing + above


def computed(column: Column, rule: Rule, current: Current, *, rounded: bool = True) -> np.ndarray:
    """A derived column's working values; NaN where the result is not a value that it can hold."""
    assert rule.derive
    result = per_row(rule.derive, current)
    if rule.lookup:
        return result
    if not column.categorical:
        result = np.where(np.isfinite(result), result - column.origin, np.nan)
        return legalise(column, result) if rounded else result
    # A condition picks the last of two labelled levels, as a binary outcome's event does.
    numbers = range(2) if isinstance(column.levels[0], str) else column.levels
    return np.select([result == number for number in numbers], list(map(float, range(len(numbers)))), np.nan)


def propagate(
    plan: Plan, names: Iterable[str], current: Current, noise: Noise | None = None, *, rounded: bool = True
) -> None:
    """Bring derived and gated columns up to date with the changes set in `current`.

    A cell whose gate has just opened gets any observed value from `noise` until its own update, so that
    the models in between do not see `otherwise` there. With no noise it is left empty. A value that is
    known for its whole group comes first, since no update serves such a cell.
    """
    before = Current(current.block, current.rows)
    for name in names:
        rule, observed = plan.rules[name], current.observed(name)
        values = computed(plan.schema[name], rule, current, rounded=rounded) if rule.derive else current[name]
        if rule.partial:
            values = np.where(np.isnan(values), current[name], values)
        if (now := is_open(plan, name, current)) is not None:
            if not rule.derive:
                support = plan.margins[name].support
                opened = support[(noise.uniform() * len(support)).astype(np.intp)] if noise else np.nan
                if (level := plan.level_of(name)) is not None:
                    known = known_values(current.block, name, level)
                    known = known if current.rows is None else known.take(current.rows)
                    opened = np.where(np.isnan(known), opened, known)
                values = np.where(is_open(plan, name, before), values, opened)  # type: ignore[arg-type]
            values = np.where(now, values, rule.otherwise)
        current[name] = np.where(np.isnan(observed), values, observed)


def is_free(plan: Plan, name: str, current: Current) -> np.ndarray:
    """Where a cell is a gap that neither a gate nor `derive` decides."""
    rule, free = plan.rules[name], np.isnan(current.observed(name))
    if rule.derive:
        free &= np.isnan(computed(plan.schema[name], rule, current))
    applies = is_open(plan, name, current)
    return free if applies is None else free & applies


def precision(column: Column) -> float:
    """The relative error that arithmetic and a trip through text can leave in a value."""
    return {"float64": 1e-9, "float32": 4e-7, "float16": 2e-3}.get(column.dtype, 1e-14)


def misses(schema: Schema, column: Column, rule: Rule, values: Values, wanted: np.ndarray) -> np.ndarray:
    """Where `derive` is further from the `wanted` values of a number than rounding explains."""
    assert rule.derive
    result = np.broadcast_to(rule.derive.evaluate(values), len(wanted))
    with np.errstate(invalid="ignore"):
        excess = (
            np.abs(result - column.origin - wanted) - HALF * grid(column) - precision(column) * np.abs(wanted)
        )
        far = np.flatnonzero((excess > 0) & np.isfinite(result))
        near = {name: values[name][far] for name in rule.derive.columns}
        for name, cells in near.items() if len(far) and rule.equation else ():
            if not (source := schema[name]).categorical:
                nudge = precision(source) * np.abs(cells) + rule.loose * HALF * grid(source)
                moved = rule.derive.evaluate(near | {name: cells + nudge * _BOTH_WAYS})
                excess[far] -= np.fmax.reduce(np.abs(moved - result[far]), initial=0)
    return (excess > 0) & np.isfinite(result)


def contradicts(plan: Plan, name: str, current: Current) -> np.ndarray:
    """Where a derived column was observed, and its sources' current values give something else."""
    column, rule, observed = plan.schema[name], plan.rules[name], current.observed(name)
    if rule.lookup:
        # A level with no entry cannot vouch for the value.
        wrong = computed(column, rule, current) != observed
    elif column.categorical:
        wrong = np.abs(computed(column, rule, current) - observed) > 0
    else:
        wrong = misses(plan.schema, column, rule, current, observed)
    applies = is_open(plan, name, current)
    return wrong & ~np.isnan(observed) & (True if applies is None else applies)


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
    if not (unknown := reduce(np.logical_or, waiting.values(), np.zeros(current.size, bool))).any():
        return per_row(expression, current), unknown
    known = Current(current.block, current.rows)
    known.update({name: np.where(cells, np.nan, current[name]) for name, cells in waiting.items()})
    values = per_row(expression, known)
    return values, np.isnan(values) & unknown


def faults(plan: Plan, step: Step, current: Current) -> np.ndarray:
    """How badly the values tried in `current` disagree with the other columns' gates, bounds and values."""
    changed = {step.name, *step.downstream}
    found = np.zeros(current.size, np.intp)
    for name in step.guards:
        rule, observed = plan.rules[name], current.observed(name)
        if rule.gate and (read := changed.intersection(rule.gate.columns)):
            # A gate that reads observed cells alone is beyond the reach of any draw.
            judged = ~np.isnan(observed) & np.isnan(sum(map(current.observed, read)))
            if judged.any():
                gate, waiting = _decided(plan, rule.gate, current)
                answered = observed != rule.otherwise
                found += (judged & ~waiting & ((gate == 1) != answered)) * np.where(answered, BROKEN, 1)
        if rule.derive and name in changed and (step.solves or not rule.equation):
            found += BROKEN * contradicts(plan, name, current)
        if rule.bounded:
            low, high = bounds(plan, name, current)
            outside = (current[name] < low) | (current[name] > high)
            if not changed.intersection(rule.limits):
                outside &= np.isnan(observed)
            applies = is_open(plan, name, current)
            # An observed cell cannot make room, as a drawn one can.
            weight = np.where(np.isnan(observed), BROKEN, 2 * BROKEN)
            found += weight * (outside if applies is None else outside & applies)
    return found


def leeways(plan: Plan, step: Step, current: Current) -> Iterator[np.ndarray]:
    """For each bound and comparison among a step's guards, a number that is zero where it is just met."""
    for name in step.guards:
        rule = plan.rules[name]
        if rule.bounded:
            yield from (current[name] - limit for limit in bounds(plan, name, current))
        for sides in _compared(rule.gate.program) if rule.gate else ():
            yield per_row(Expression.working(name, Node("-", sides)), current)


def _compared(node: Node) -> Iterator[tuple[Node, ...]]:
    if node.operation in ("<", "<=", ">", ">=", "=="):
        yield node.operands
    for operand in node.operands:
        yield from _compared(operand)

"""Solve for the missing sources of derived columns that were observed."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import product

import numpy as np

from micefleet.numerics.noise import Noise
from micefleet.sampler import rules
from micefleet.sampler.block import Block, Current
from micefleet.sampler.plan import Plan, Step, System

_MOST_STEPS = 40
# As a share of a value's size and spread: a step below this changes nothing.
_SETTLED = 1e-11
_ROUNDING = 2e-15
# Of each equation's own weight. A curve's slopes have 7 digits, so equations that repeat seem to differ.
_RIDGE, _CURVED_RIDGE = 1e-13, 1e-7
# A step may take a positive factor down to this share of itself, and so never across a pole at zero.
_LEAST_KEPT = 0.25
# In steps of its rounding: how far a rounded column's equation may be from the value that it keeps.
_SLACK = 0.4999
#: By column, the rows in which it may change.
Freedom = Mapping[str, np.ndarray]


def follow(step: Step, current: Current, noise: Noise | None = None) -> None:
    """Bring all that follows from a step's draws up to date. See `rules.propagate` for the noise."""
    plan = current.block.plan
    followers = [name for name in step.downstream if name not in step.solves]
    if step.move:
        followers.remove(step.move.columns[0])
    if step.solves:
        rules.propagate(plan, followers, current, noise)
        reconcile(plan.system_of(step.solves[0]), step.solves, current)
    rules.propagate(plan, followers, current, noise)


def reconcile(system: System, names: Sequence[str], current: Current, *, finely: bool = False) -> None:
    """Change the gaps of these columns in proportion to their size, until the equations hold.

    They are then rounded one at a time, and the rest make up for each. If no rounded values fit, `finely`
    lets the columns that have decimals take more of them.
    """
    plan = current.block.plan
    free = {name: rules.is_free(plan, name, current) for name in names}
    chosen = np.flatnonzero(
        np.any(list(free.values()), axis=0) & current.any_observed(equations_in(plan, system))
    )
    if not len(chosen):
        return
    part, free = current.part(chosen), {name: rows[chosen] for name, rows in free.items()}
    left, changed = dict(free), np.ones(len(chosen), bool)
    for name in names:
        _solve(system, part, {other: rows & changed for other, rows in left.items()})
        exact = part[name]
        part[name] = np.where(left.pop(name), _rounded(name, part), exact)
        changed = part[name] != exact
    _mend(system, part, free, finely=finely)
    for name in names:
        current[name] = current[name].copy()
        current[name][chosen] = part[name]


def solve_lone_gaps(system: System, current: Current) -> list[str]:
    """Fill each gap that is the only one in an equation. Returns the columns that it may have changed."""
    plan, solved = current.block.plan, True
    names = [name for name in system.unknowns if name in current.block.imputed]
    given = current.any_observed(equations_in(plan, system))
    while solved:
        solved = False
        for name in names:
            chosen = np.flatnonzero(np.isnan(current[name]) & given)
            part = current.part(chosen)
            free = {name: rules.is_free(plan, name, part)}
            part[name] = np.where(free[name], plan.margins[name].quantile(0.5), np.nan)
            known = _solve(system, part, free, alone=True)
            part[name] = np.where(known, _rounded(name, part, alone=True), np.nan)
            _mend(system, part, {name: known}, alone=True, finely=True)
            current[name] = current[name].copy()
            current[name][chosen] = part[name]
            solved |= len(equations_in(plan, system)) > 1 and bool(np.isfinite(part[name]).any())
    return names


def count_unmet(block: Block, step: Step) -> int:
    """The gaps that a step leaves to its derived columns, and whose rows contradict those."""
    current = Current(block, block.observed.gaps[step.name])
    return int(contradicted(block.plan, step.yields, current).sum())


def slopes(system: System, name: str, current: Current) -> np.ndarray:
    """Of each equation in one column: shape (equations, rows)."""
    return _slopes(system, name, current, _results(system, current))


def equations_in(plan: Plan, system: System) -> list[str]:
    return [name for name in system.derived if plan.rules[name].equation]


def contradicted(plan: Plan, equations: Sequence[str], current: Current) -> np.ndarray:
    each = (rules.contradicts(plan, name, current) for name in equations)
    return np.any([np.zeros(current.size, bool), *each], axis=0)


def _results(system: System, current: Current, held: Sequence[str] = ()) -> np.ndarray:
    """What each equation gives, unrounded, where it applies: shape (equations, rows).

    Later equations read the `held` columns as they stand.
    """
    plan, trial, results = current.block.plan, Current(current.block, current.rows), []
    trial.update(current)
    for name in system.derived:
        if (rule := plan.rules[name]).equation:
            result, applies = (
                rules.computed(plan.schema[name], rule, trial, rounded=False),
                rules.is_open(plan, name, trial),
            )
            results.append(result if applies is None else np.where(applies, result, np.nan))
        if name != system.derived[-1] and name not in held:
            rules.propagate(plan, [name], trial, rounded=False)
    # What was fetched on the way is worth keeping.
    current.update({name: values for name, values in trial.items() if name not in system.derived})
    return np.array(results)


def _slopes(
    system: System, name: str, current: Current, results: np.ndarray, held: Sequence[str] = ()
) -> np.ndarray:
    values, spread = current[name], _spread(current.block.plan, name)
    nudge = spread if system.linear else 1e-7 * np.abs(values) + 1e-9 * spread
    current[name] = values + nudge
    moved = _results(system, current, held)
    current[name] = values
    # A column that cancels leaves only rounding, which is no slope to solve by.
    return np.where(np.abs(moved - results) < _ROUNDING * np.abs(results), 0, moved - results) / nudge


def _spread(plan: Plan, name: str) -> float:
    return plan.margins[name].sd or 1.0


def _limits(name: str, current: Current, alone: bool) -> tuple[np.ndarray, np.ndarray]:
    """A gap that is `alone` in an equation has one right value, and so the widest limits."""
    column, (low, high) = (
        current.block.plan.schema[name],
        rules.bounds(current.block.plan, name, current, solved=alone),
    )
    return (
        (np.maximum(low, 0), np.minimum(high, len(column.levels) - 1)) if column.categorical else (low, high)
    )


def _rounded(name: str, current: Current, alone: bool = False) -> np.ndarray:
    column = current.block.plan.schema[name]
    return rules.legalise(column, current[name].clip(*rules.on_grid(column, *_limits(name, current, alone))))


def _mend(system: System, current: Current, free: Freedom, *, alone: bool = False, finely: bool) -> None:
    """Solve again where an equation is still broken: for more decimals, then around rounded results."""
    plan = current.block.plan
    equations, floats = (
        equations_in(plan, system),
        [name for name in free if plan.schema[name].dtype[0] == "f"],
    )
    decimals = [name for name in floats if finely and 0 < plan.schema[name].step < 1]
    unrounded = [name for name in floats if not plan.schema[name].step]
    rounded = [name for name in equations if rules.grid(plan.schema[name]) and len(equations) > 1]
    for names, held in (decimals, []), (decimals + unrounded if rounded else [], rounded):
        if names:
            trial = current.part(np.arange(current.size))
            rules.propagate(plan, system.derived, trial)
            broken = contradicted(plan, equations, trial)
            _solve(system, trial, {name: free[name] & broken for name in names}, alone, held)
            current.update(
                {name: np.where(free[name] & broken, trial[name], current[name]) for name in names}
            )
    if finely:
        _force(system, current, free, decimals)


def _force(system: System, current: Current, free: Freedom, decimals: Sequence[str]) -> None:
    """Where nothing else keeps the equations, one gap takes the widest limits, even across zero."""
    plan, equations = current.block.plan, equations_in(current.block.plan, system)
    settled = current.part(np.arange(current.size))
    rules.propagate(plan, system.derived, settled)
    broken = contradicted(plan, equations, settled)
    # The column that comes nearest to zero is the likeliest to cross it.
    names = sorted(free, key=lambda name: abs(plan.margins[name].mean) / _spread(plan, name))
    for sign, name in product((1, -1), names):
        if len(rows := np.flatnonzero(broken & free[name])):
            trial = settled.part(rows)
            defined = np.isfinite(_results(system, trial))
            trial[name] = sign * trial[name]
            _solve(system, trial, {name: np.ones(len(rows), bool)}, alone=True)
            trial[name] = trial[name].clip(*_limits(name, trial, alone=True))
            if name not in decimals:
                trial[name] = _rounded(name, trial, alone=True)
            rules.propagate(plan, system.derived, trial)
            kept = ~contradicted(plan, equations, trial) & np.isfinite(trial[name])
            # A division by zero contradicts nothing, and is no solution.
            kept &= (np.isfinite(_results(system, trial)) >= defined).all(axis=0)
            current[name] = current[name].copy()
            current[name][rows[kept]], broken[rows[kept]] = trial[name][kept], False


def _solve(
    system: System, current: Current, free: Freedom, alone: bool = False, held: Sequence[str] = ()
) -> np.ndarray:
    """Gauss-Newton steps of the least weighted size. Returns the rows in which an equation had a say.

    The `held` columns keep their values, observed or not, and their equations need only round to those.
    """
    plan, known = current.block.plan, np.zeros(current.size, bool)
    if not (names := [name for name, rows in free.items() if rows.any()]):
        return known
    movable = np.array([free[name] for name in names])
    x, rows = np.array([current[name] for name in names]), np.flatnonzero(movable.any(axis=0))
    spreads = np.array([[_spread(plan, name)] for name in names])
    positive = np.array([[plan.rules[name].floor >= 0] for name in names])
    equations = equations_in(plan, system)
    slack = np.array([[_SLACK * rules.grid(plan.schema[name]) * (name in held)] for name in equations])
    ridge = _RIDGE if system.linear or len(equations) == 1 else _CURVED_RIDGE
    for _ in range(_MOST_STEPS):
        part, before = current.part(rows), x[:, rows]
        part.update(zip(names, before, strict=True))
        results = _results(system, part, held)
        errors = results - np.array(
            [part[name] if name in held else part.observed(name) for name in equations]
        )
        if held:
            errors = np.where(np.abs(errors) < slack, np.nan, errors)
        low, high = np.array([_limits(name, part, alone) for name in names]).transpose(1, 0, 2)
        if not system.linear:
            low = np.where(positive & (before > 0), np.maximum(low, _LEAST_KEPT * before), low)
        jacobian = np.array([_slopes(system, name, part, results, held) for name in names])
        jacobian = np.where(np.isfinite(jacobian + errors) & movable[:, None, rows], jacobian, 0)
        known[rows] |= jacobian.any(axis=(0, 1))
        weights = np.nan_to_num(np.where(positive, np.abs(before) + 1e-6 * spreads, spreads))
        errors = np.nan_to_num(errors, posinf=0, neginf=0)
        step = _least_step(jacobian, weights, errors, ridge)
        if (stopped := (before <= low) & (step < 0) | (before >= high) & (step > 0)).any():
            step = _least_step(jacobian, weights * ~stopped, errors, ridge)
        x[:, rows] = after = np.where(step != 0, (before + step).clip(low, high), before)
        rows = rows[(np.abs(after - before) > _SETTLED * (np.abs(before) + spreads)).any(axis=0)]
        if not len(rows):
            break
    current.update(zip(names, x, strict=True))
    return known


def _least_step(jacobian: np.ndarray, weights: np.ndarray, errors: np.ndarray, ridge: float) -> np.ndarray:
    """Shapes: (unknowns, equations, rows), (unknowns, rows) and (equations, rows)."""
    # Loops, so that a row's sum does not depend on how many rows there are.
    jacobian = jacobian * (roots := np.sqrt(weights))[:, None]
    sizes = reduce(np.hypot, np.abs(jacobian))
    # Equations that repeat each other, or that have no free unknown, must not make this singular.
    sizes[sizes == 0] = np.inf
    jacobian, pulls = jacobian / sizes, errors / sizes
    if len(errors) > 1:
        normal = reduce(np.add, (each[:, None] * each for each in jacobian)).T
        normal[:, *np.diag_indices(len(errors))] = 1 + ridge
        pulls = np.linalg.solve(normal, pulls.T[..., None])[..., 0].T
    return -roots * reduce(np.add, (jacobian[:, place] * pull for place, pull in enumerate(pulls)))

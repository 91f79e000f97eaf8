"""Bring a block's starting values into line with its equations, by solutions that are not far-fetched."""

import numpy as np

from micefleet.numerics.noise import Noise
from micefleet.sampler import rules
from micefleet.sampler.block import Block, Current, save
from micefleet.sampler.equations import contradicted, equations_in, reconcile
from micefleet.sampler.plan import System

_RESTARTS = 8


def reconcile_block(block: Block, key: int) -> None:
    """Make every row keep its equations. The design is rewritten, and its cross-products are not told."""
    plan = block.plan
    for system in plan.systems:
        rows = np.flatnonzero(_faults(system, Current(block))).astype(np.int32)
        current, noise = Current(block, rows), block.observed.noise(key, rows).branch("reconciled")
        faults = _settle(system, current, noise)
        # Several equations can have several solutions, and the nearest to a poor start may be far-fetched.
        for attempt in range(_RESTARTS):
            if not len(again := np.flatnonzero(faults)):
                break
            trial, own = current.part(again), noise.branch(attempt, again)
            for name in system.unknowns:
                if plan.margins[name].observed:
                    usual = plan.margins[name].quantile(own.uniform())
                    trial[name] = np.where(rules.is_free(plan, name, trial), usual, trial[name])
            better = (found := _settle(system, trial, own)) < faults[again]
            faults[again[better]] = found[better]
            for name in (*system.unknowns, *system.derived):
                current[name][again[better]] = trial[name][better]
        save((*system.unknowns, *system.derived), current)
        block.write(fields := range(len(plan.design.fields)), current)
        block.summarise(fields if len(rows) else ())


def _settle(system: System, current: Current, noise: Noise) -> np.ndarray:
    reconcile(system, system.unknowns, current, finely=True)
    rules.propagate(current.block.plan, system.derived, current, noise)
    return _faults(system, current)


def _faults(system: System, current: Current) -> np.ndarray:
    """A broken equation is worse than a far-fetched value. Rows that observe none are left to the sweeps."""
    plan, equations = current.block.plan, equations_in(current.block.plan, system)
    odd = far_fetched(system, current) & current.any_observed(equations)
    return 2 * contradicted(plan, equations, current) + odd


def far_fetched(system: System, current: Current) -> np.ndarray:
    """Where a gap lies further from the observed values than they span, or has a sign that none has."""
    plan, found = current.block.plan, np.zeros(current.size, bool)
    for name in dict.fromkeys((*system.unknowns, *equations_in(plan, system))):
        if name in current.block.imputed and len(support := plan.margins[name].support) > 1:
            low, high, values = support[0], support[-1], current[name]
            outside = (values < 2 * low - high) | (values > 2 * high - low) | (values < 0) & (low >= 0)
            found |= outside & np.isnan(current.observed(name))
    return found

"""Fill gaps through a view that a rule leaves free: a share, a distance, or a level within a stratum."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from micefleet.methods import Draw, Recipients, Record, method_named
from micefleet.numerics.matrix import Matrix
from micefleet.numerics.noise import Noise
from micefleet.sampler import equations, rules
from micefleet.sampler.block import NO_ROWS, Block, Current
from micefleet.sampler.draws import ROUNDS, batches, best_of, repeated
from micefleet.sampler.plan import Step
from micefleet.sampler.reconciling import far_fetched

# Candidates for a cell whose present value breaks an equation, after the usual rounds.
_SEARCH = 256


def movable_rows(block: Block, step: Step) -> np.ndarray:
    plan, move = block.plan, step.move
    assert move
    rows = block.observed.gaps.get(move.columns[0], NO_ROWS)
    for name in move.columns:
        rows = rows[rules.is_free(plan, name, Current(block, rows))]
    current = Current(block, rows)
    usable = (current.any_observed(move.given) | (not move.given)) & ~current.any_observed(step.yields)
    for name in set(move.inverse.columns) - {step.name}:
        usable &= ~np.isnan(current[name])
    return rows[usable]


@dataclass
class Moving:
    block: Block
    step: Step
    draw: Draw
    pool: Record
    tally: Counter[str]

    def __post_init__(self) -> None:
        assert self.step.move
        self.plan, self.move = self.block.plan, self.step.move
        self.column = self.plan.schema[self.move.columns[0]]

    def values(self, rows: np.ndarray, noise: Noise) -> tuple[np.ndarray, Current]:
        """The views drawn, and their rows with the column set. A row that finds no value keeps its own."""
        views, values = np.full((2, len(rows)), np.nan)
        pending, before = np.arange(len(rows)), Current(self.block, rows)
        held = self._faults(before)
        broken = (held >= rules.BROKEN) & bool(self.move.anchor)
        tolerated = np.minimum(held, rules.BROKEN - 1)
        for number, tries in enumerate((*ROUNDS, _SEARCH)):
            for cells in batches(
                pending[broken[pending]] if tries == _SEARCH else pending, tries, self.block
            ):
                drawn, candidates, faults = self._try(
                    rows[cells].repeat(tries), repeated(noise, number, cells, tries), tries
                )
                best, found = best_of(np.where(faults <= tolerated[cells].repeat(tries), 0, -np.inf), tries)
                views[cells[found]], values[cells[found]] = drawn[best[found]], candidates[best[found]]
            if not len(pending := np.flatnonzero(np.isnan(values))):
                break
        taken = np.flatnonzero(~np.isnan(values))
        after = Current(self.block, rows[taken])
        after[self.column.name] = values[taken]
        if self.move.anchor and not self.plan.system_of(self.column.name).linear:
            odds = self._sparseness(after) / self._sparseness(before.part(taken))
            kept = np.flatnonzero(broken[taken] | (noise.branch("lattice", taken).uniform() < odds))
            taken, after = taken[kept], after.part(kept)
        return views[taken], after

    def _try(self, rows: np.ndarray, noise: Noise, tries: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Views, the column's values that they give, and the faults of those."""
        first, name = tries == 1, self.column.name
        matrix, tally = Matrix(self.block.x, rows, self.draw.slots), self.tally if first else Counter()
        recipients = Recipients(self.step.target, matrix, noise, tally, None, 0 if first else 10 * tries)
        drawn = method_named(self.draw.method).fill(recipients, self.draw, self.pool)
        trial = Current(self.block, rows)
        trial[self.step.name] = drawn
        values = self.move.inverse.evaluate(trial)
        del trial[self.step.name]
        if spacing := rules.grid(self.column):
            # Rounded at random, so that small counts keep their mean.
            hair = rules.hair(self.column, values) / spacing
            values = np.floor(values / spacing + noise.uniform().clip(hair, 1 - hair)) * spacing
        trial[name] = values = rules.legalise(self.column, values)
        equations.follow(self.step, trial)
        low, high = rules.on_grid(self.column, *rules.bounds(self.plan, name, trial))
        allowed = (low <= values) & (values <= high)
        if self.column.categorical:
            allowed &= (values >= 0) & (values < len(self.column.levels))
        return drawn, values, np.where(allowed, self._faults(trial), rules.BROKEN)

    def _faults(self, current: Current) -> np.ndarray:
        faults = rules.faults(self.plan, self.step, current)
        if self.move.anchor:
            faults += far_fetched(self.plan.system_of(self.column.name), current)
        return faults

    def _sparseness(self, current: Current) -> np.ndarray:
        """How many values of the anchor lie between two that a rounded partner can give.

        The model knows how often a quantity goes with totals near this one. Of those totals a quantity of
        7 can give only every seventh, so where it fits it is 7 times as likely as the model says.
        """
        partner, anchor = self.move.columns[1], self.move.anchor
        assert anchor
        spacing, finest = (rules.grid(self.plan.schema[name]) for name in (partner, anchor))
        if not spacing or self.plan.rules[anchor].loose:
            return np.ones(current.size)
        system = self.plan.system_of(partner)
        place = [name for name in system.derived if self.plan.rules[name].equation].index(anchor)
        jumps = spacing * np.abs(equations.slopes(system, partner, current)[place])
        return np.fmax(jumps, finest or 1e-300)

"""Draw values for one block's gaps from a model, within the column's rules."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from micefleet.methods import Draw, Recipients, Record, method_named
from micefleet.methods.analysis import analysis_model
from micefleet.numerics.matching import snap
from micefleet.numerics.matrix import Matrix
from micefleet.numerics.noise import Noise, pick_levels
from micefleet.sampler import rules
from micefleet.sampler.block import Block, Current
from micefleet.sampler.equations import follow
from micefleet.sampler.plan import Step

#: Candidates for each cell in successive rounds of rejection sampling.
ROUNDS = (1, 2, 6, 32)
# Of the two samplers for the cells that those leave.
_RESAMPLED, _LAST_RESORTS = 256, 64
# A compatible draw reweights its candidates, and is biased if the same few donors keep coming up. So it
# takes an eighth of them, within these limits, or so many for each try.
_COMPATIBLE_DONORS = 64, 2048
_DONORS_PER_TRY = 32
_CANDIDATE_BYTES = 1 << 25
# A value within the column's own fixed bounds is better than none, whatever else it breaks.
_OUT_OF_BOUNDS = rules.BROKEN**3
# A level that was never observed is drawn only where every other breaks a rule.
_UNSEEN = rules.BROKEN // 2
_NO_CHANCE = np.float64(1e-200)
# In standard deviations: how far from the edge of a guard a value is tried.
_PAST_EDGE = np.array([0, *(sign * 8.0**-power for power in (1, 2, 3, 5) for sign in (1, -1))])


def batches(cells: np.ndarray, tries: int, block: Block) -> list[np.ndarray]:
    """As many cells at a time as leave room for all their candidates."""
    size = max(1, _CANDIDATE_BYTES // (tries * 4 * block.x.width))
    return [cells[first : first + size] for first in range(0, len(cells), size)]


def repeated(noise: Noise, number: int, cells: np.ndarray, tries: int) -> Noise:
    """For one round's candidates of these cells."""
    noise = noise.branch(number, cells)
    return Noise(noise.key, (noise.identities[:, None] * np.int64(tries) + np.arange(tries)).ravel())


def best_of(merit: np.ndarray, tries: int) -> tuple[np.ndarray, np.ndarray]:
    """The place of each cell's first best candidate, and whether that has any merit."""
    best = merit.reshape(-1, tries).argmax(axis=1) + np.arange(0, len(merit), tries)
    return best, merit[best] > -np.inf


@dataclass
class Drawing:
    block: Block
    step: Step
    draw: Draw
    pool: Record
    #: The drawn model of the declared analysis, if draws must be compatible with it.
    outcome: Draw | None = None
    level_weights: np.ndarray | None = None
    tally: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.plan, self.target = self.block.plan, self.step.target
        self.method = method_named(self.draw.method)
        #: Whether the values themselves take a delta.
        self.shifted = bool(self.target.delta or self.target.shift) and not (
            self.method.applies_delta or self.target.column.categorical
        )
        column, lowest = self.target.column, self.target.margin.quantiles[:1]
        free = self.method.extrapolates or self.shifted or self.step.guards
        #: Counts and unsigned integers have a lower bound without being told.
        self.floor = (
            -column.origin
            if free and (column.kind == "count" or column.dtype[0] == "u") and lowest + column.origin >= 0
            else None
        )
        self.bounded = self.plan.rules[self.step.name].bounded or self.floor is not None
        self.restricted = bool(self.bounded or self.step.guards or self.outcome)

    def values(self, rows: np.ndarray, noise: Noise) -> np.ndarray:
        recipients = self._recipients(rows, noise, 0, self.tally)
        chances = self.method.probabilities(recipients, self.draw, self.pool)
        if chances is not None:
            if self.restricted:
                chances = self._reweighted(chances, rows)
            return pick_levels(chances, noise.uniform()).astype(np.float64)
        values = self._propose(recipients)
        if self.restricted:
            self._reject_and_redraw(values, rows, noise)
        return values

    def _recipients(self, rows: np.ndarray, noise: Noise, tries: int, tally: Counter[str]) -> Recipients:
        """`tries` counts the candidates for each cell, after the first was rejected."""
        limits, reach = None, 10 * tries
        delta: float | np.ndarray = self.target.delta
        if self.target.shift:
            delta = np.nan_to_num(
                rules.per_row(self.target.shift, Current(self.block, rows)), posinf=0, neginf=0
            )
        if self.outcome:
            least, most = _COMPATIBLE_DONORS
            reach = max(least, min(self.draw.rows // 8, most), _DONORS_PER_TRY * tries)
        if self.bounded and self.method.extrapolates:
            # Widened by half a step, so that rounding gives the end values their full share.
            low, high = self._bounds(rows)
            half = rules.grid(self.target.column) / 2
            limits = (low - half - delta * self.shifted, high + half - delta * self.shifted)
        matrix = Matrix(self.block.x, rows, self.draw.slots)
        return Recipients(self.target, matrix, noise, tally, limits, reach, delta)

    def _bounds(self, rows: np.ndarray, *, fixed: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The least and greatest legal values. The `fixed` ones rest on no other cell's draw."""
        current, rule = Current(self.block, rows), self.plan.rules[self.step.name]
        if fixed:
            current = rules.without_draws(self.plan, (*rule.limits, *rule.above, *rule.below), current)
        low, high = rules.bounds(self.plan, self.step.name, current)
        if self.floor is not None:
            low = np.maximum(low, self.floor)
        return rules.on_grid(self.target.column, low, high)

    def _propose(self, recipients: Recipients) -> np.ndarray:
        values, column = self.method.fill(recipients, self.draw, self.pool), self.target.column
        if self.shifted and (spacing := rules.grid(column)):
            # Rounded at random, so that a shift smaller than a step still moves the mean.
            values = values + np.floor(recipients.delta / spacing + recipients.noise.uniform()) * spacing
        elif self.shifted:
            values = values + recipients.delta
        return rules.legalise(column, values) if self.method.extrapolates or self.shifted else values

    def _tried(self, rows: np.ndarray, candidates: np.ndarray) -> Current:
        trial = Current(self.block, rows)
        trial[self.step.name] = candidates
        if self.step.guards or self.outcome:
            follow(self.step, trial)
        return trial

    def _judge(self, rows: np.ndarray, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The candidates' faults, and the logs of their chances of acceptance if they have none."""
        trial = self._tried(rows, candidates)
        faults = rules.faults(self.plan, self.step, trial)
        if self.bounded:
            low, high = self._bounds(rows)
            if len(outside := np.flatnonzero(~((low <= candidates) & (candidates <= high)))):
                (low, high), own = self._bounds(rows[outside], fixed=True), candidates[outside]
                faults[outside] += np.where((low <= own) & (own <= high), rules.BROKEN, _OUT_OF_BOUNDS)
        if self.target.column.categorical:
            faults += _UNSEEN * ~self._seen[candidates.astype(np.intp)]
        return faults, self._log_likelihood(trial) if self.outcome else np.zeros(len(rows))

    def faults(self, rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        return self._judge(rows, candidates)[0]

    def _accepted(self, rows: np.ndarray, candidates: np.ndarray, noise: Noise) -> np.ndarray:
        faults, logs = self._judge(rows, candidates)
        return (faults == 0) & (np.log(noise.uniform()) < logs)

    def _log_likelihood(self, trial: Current) -> np.ndarray:
        design, analysis, rows = self.plan.design, self.plan.outcome, trial.rows
        assert analysis and self.outcome and rows is not None
        matrix, y = Matrix.whole(self.block.x.take(rows), self.outcome.slots), trial[analysis.name]
        for number in self.step.fields:
            matrix.x.write(matrix.rows, design.spans[number], design.fields[number].encode(trial))
        for effect in analysis.effects:
            if effect.own_slope:
                before, after = (
                    Matrix(x, chosen, np.array([effect.slope])).dense()[:, 0]
                    for x, chosen in ((self.block.x, rows), (matrix.x, matrix.rows))
                )
                matrix.x.numbers[:, effect.slot] += matrix.x.numbers[:, effect.own_slope] * (after - before)
        likelihood = analysis_model(analysis.target).log_likelihood(matrix, y, analysis.target, self.outcome)
        return np.where(np.isnan(y), 0.0, likelihood)

    @cached_property
    def _seen(self) -> np.ndarray:
        """For each level, whether it was observed or stands for a closed gate."""
        counts = self.target.margin.counts
        return (counts > 0) | (np.arange(len(counts)) == self.plan.rules[self.step.name].otherwise)

    @cached_property
    def _codes(self) -> np.ndarray:
        """The levels worth trying."""
        return np.flatnonzero(self._seen | bool(self.step.guards))

    def _log_acceptances(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For every level, shape (levels, rows); where all levels are open; and each row's fewest faults."""
        logs, codes = np.full((len(self.target.column.levels), len(rows)), -np.inf), self._codes
        fewest = np.zeros(len(rows), np.intp)
        for cells in batches(np.arange(len(rows)), len(codes), self.block):
            faults, own = (
                each.reshape(len(codes), -1)
                for each in self._judge(
                    np.tile(rows[cells], len(codes)), codes.repeat(len(cells)).astype(np.float64)
                )
            )
            fewest[cells] = least = faults.min(axis=0)
            logs[codes, cells[0] : cells[-1] + 1] = np.where(faults == least, own, -np.inf)
        return logs, np.isfinite(logs[np.flatnonzero(self.target.margin.counts)]).all(axis=0), fewest

    def _reweighted(self, chances: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Exact conditional weights. A level with no chance is drawn only if the rules leave no other."""
        logs, free, fewest = self._log_acceptances(rows)
        self._count_unmet(fewest)
        if (weights := self.level_weights) is not None:
            logs[: len(weights)] += np.log(weights)[:, None] * free
        return (chances + _NO_CHANCE) * np.exp(logs - logs.max(axis=0))

    def expected_and_revealed(self, rows: np.ndarray, noise: Noise) -> np.ndarray | None:
        """Shape (2, levels): the rows expected at each level, and those that the rules put there."""
        chances = self.method.probabilities(self._recipients(rows, noise, 0, Counter()), self.draw, self.pool)
        if chances is None:
            return None
        logs, free, _ = self._log_acceptances(rows)
        revealed = ((chances + _NO_CHANCE) * np.isfinite(logs))[:, ~free]
        return np.array(
            [
                chances.sum(axis=1, dtype=np.float64),
                (revealed / np.maximum(revealed.sum(axis=0), 1e-300)).sum(axis=1),
            ]
        )

    def _reject_and_redraw(self, values: np.ndarray, rows: np.ndarray, noise: Noise) -> None:
        """Replace rejected `values`, trying ever more candidates at once for the cells that remain."""
        pending = np.flatnonzero(~self._accepted(rows, values, noise))
        for number, tries in enumerate(ROUNDS):
            left = [pending[:0]]
            for cells in batches(pending, tries, self.block):
                each, own = rows[cells].repeat(tries), repeated(noise, number, cells, tries)
                candidates = self._propose(self._recipients(each, own, tries, Counter()))
                best, found = best_of(np.where(self._accepted(each, candidates, own), 0, -np.inf), tries)
                values[cells[found]] = candidates[best[found]]
                left.append(cells[~found])
            if not len(pending := np.concatenate(left)):
                return
        self._settle(values, rows, pending, noise)

    def _settle(self, values: np.ndarray, rows: np.ndarray, pending: np.ndarray, noise: Noise) -> None:
        """Few cells get this far. Each takes a candidate with the fewest faults, by its likelihood.

        So a guard that no value can meet does not cancel the others.
        """
        # Each with its candidates for a cell, and the fewest faults that call for it.
        sources = [(self._resampled, _RESAMPLED, 1)]
        if self.target.column.categorical:
            sources.append((self._every_level, len(self._codes), 1))
        else:
            sources.append((self._spread_over_bounds, _LAST_RESORTS, 1))
            if edges := len(self._leeways(rows[:1], values[:1])):
                sources.append((self._near_edges, edges * len(_PAST_EDGE), rules.BROKEN))
        fewest = np.full(len(rows), np.inf)
        for number, (source, tries, needed) in enumerate(sources, len(ROUNDS)):
            for cells in batches(pending[fewest[pending] >= needed], tries, self.block):
                each, own = rows[cells].repeat(tries), repeated(noise, number, cells, tries)
                candidates = source(each, own, tries)
                faults, logs = self._judge(each, candidates)
                least = faults.reshape(-1, tries).min(axis=1)
                merit = np.where(
                    faults == least.repeat(tries), logs - np.log(-np.log(own.uniform())), -np.inf
                )
                best = best_of(merit, tries)[0]
                better = faults[best] < fewest[cells]
                values[cells[better]], fewest[cells[better]] = candidates[best[better]], faults[best[better]]
        self._count_unmet(fewest[pending])

    def _resampled(self, rows: np.ndarray, noise: Noise, tries: int) -> np.ndarray:
        candidates = self._propose(self._recipients(rows, noise, tries, Counter()))
        if self.outcome:
            # A choice among few candidates is biased, unless the value that the cell has is one of them.
            held = Current(self.block, rows[::tries])[self.step.name]
            drawn = ~np.isnan(held) & (held != self.plan.rules[self.step.name].otherwise)
            candidates[::tries][drawn] = held[drawn]
        return candidates

    def _every_level(self, rows: np.ndarray, noise: Noise, tries: int) -> np.ndarray:
        return np.tile(self._codes, len(rows) // tries).astype(np.float64)

    def _spread_over_bounds(self, rows: np.ndarray, noise: Noise, tries: int) -> np.ndarray:
        """Values spread over the bounds: observed ones where any lie within them."""
        support = self.target.margin.support
        low, high = self._bounds(rows)
        start = np.where(np.isfinite(low), low, np.minimum(support[0], high - self.target.scale))
        stop = np.where(np.isfinite(high), high, np.maximum(support[-1], low + self.target.scale))
        place = (np.arange(len(rows)) % tries + noise.uniform()) / tries
        spread = start + place * (stop - start)
        observed = snap(spread, support)
        usable = (low <= observed) & (observed <= high)
        return np.where(usable, observed, rules.legalise(self.target.column, spread))

    def _leeways(self, rows: np.ndarray, candidates: np.ndarray) -> list[np.ndarray]:
        return list(rules.leeways(self.plan, self.step, self._tried(rows, candidates)))

    def _near_edges(self, rows: np.ndarray, noise: Noise, tries: int) -> np.ndarray:
        """Values around those that just meet each guard, which may lie beyond all that were observed."""
        column, margin, cells = self.target.column, self.target.margin, rows[::tries]
        spread = max(margin.sd or 1.0, 8 * rules.grid(column))
        start = np.full(len(cells), margin.support[len(margin.support) // 2])
        with np.errstate(all="ignore"):
            here, there = (np.array(self._leeways(cells, each)) for each in (start, start + spread))
            edges = (start - spread * here / (there - here)).T[..., None]
        edges = np.where(np.isfinite(edges), edges, start[0])
        values = edges + spread * _PAST_EDGE
        if margin.support[0] >= 0:
            # Only a guard that asks for it takes a column below zero.
            values = np.where((values < 0) & (edges > 0), edges / 2, values)
        return rules.legalise(column, values.ravel().clip(*self._bounds(rows, fixed=True)))

    def _count_unmet(self, faults: np.ndarray) -> None:
        if count := int(np.count_nonzero(faults >= rules.BROKEN)):
            self.tally["rules_unmet"] += count

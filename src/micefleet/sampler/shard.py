"""A run of one chain's blocks, held in one place. Every placement does its work through `Shard.step`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from micefleet.design.expressions import look_up
from micefleet.design.fields import IDENTITIES
from micefleet.methods import Cases, Draw, Record, method_named
from micefleet.numerics.noise import Noise, derive_key
from micefleet.numerics.sums import Subtree, merge_subtrees
from micefleet.numerics.vectors import moments
from micefleet.sampler import rules
from micefleet.sampler.block import NO_ROWS, Block, Current, Tracking, known_values, save
from micefleet.sampler.draws import Drawing
from micefleet.sampler.equations import count_unmet, follow, solve_lone_gaps
from micefleet.sampler.group_level import copy_known, draw_for_groups
from micefleet.sampler.moves import Moving, movable_rows
from micefleet.sampler.plan import Plan, Step
from micefleet.sampler.reconciling import reconcile_block

#: Donors come from the shortest run of blocks expected to hold this many.
POOL_ROWS = 32_000
#: Where blocks hold whole groups, a run must really have half as many, from this many groups.
POOL_GROUPS = 10
#: The audit log gives shares for categories with at most this many levels.
MOST_SHARES = 64
Donations = dict[int, tuple[np.ndarray, ...]]


class Question(Protocol):
    def answer(self, block: Block) -> Any:
        """One block's part of a sum."""


@dataclass(frozen=True)
class Query:
    """A request for a sum over the rows that a column's model learns from."""

    name: str | None
    slots: np.ndarray
    summarise: Callable[[Cases], Any]
    #: Learn from imputed cells too.
    completed: bool = False
    share: float = 1.0

    def answer(self, block: Block) -> Any:
        # Each block is a fair sample of the table, and so is every so many of its rows.
        wanted = self.share * block.plan.blocks
        if block.observed.number >= wanted:
            return None
        cases = block.cases(self.name, self.slots, completed=self.completed)
        if (part := wanted - block.observed.number) < 1:
            cases = cases.subset(
                np.arange(0, len(cases.matrix), 1 / part).astype(np.intp).clip(max=len(cases.matrix) - 1)
            )
        return self.summarise(cases)


@dataclass(frozen=True)
class CrossQuery:
    """A request for `Block.cross_products`."""

    tracking: Tracking

    def answer(self, block: Block) -> np.ndarray:
        return block.cross_products(self.tracking)


@dataclass(frozen=True)
class GapsQuery:
    """A request for `Block.gap_products`."""

    name: str
    slots: np.ndarray
    precise: bool

    def answer(self, block: Block) -> np.ndarray:
        return block.gap_products(self.name, self.slots, self.precise)


@dataclass(frozen=True)
class ServedQuery:
    """A request for the number of `served_rows`."""

    name: str

    def answer(self, block: Block) -> int:
        return len(served_rows(block, block.plan.steps[self.name]))


@dataclass(frozen=True)
class RevealedQuery:
    """A request for `Drawing.expected_and_revealed` over a column's gaps."""

    name: str
    draw: Draw

    def answer(self, block: Block) -> np.ndarray | None:
        rows = served_rows(block, block.plan.steps[self.name])
        drawing = Drawing(block, block.plan.steps[self.name], self.draw, {})
        return drawing.expected_and_revealed(rows, block.observed.noise(0, rows))


@dataclass(frozen=True)
class Entries:
    """For each level of a lookup's source, the value of the row that ranks first."""

    ranks: np.ndarray
    values: np.ndarray

    def __add__(self, other: Entries) -> Entries:
        own = self.ranks <= other.ranks
        return Entries(np.where(own, self.ranks, other.ranks), np.where(own, self.values, other.values))


@dataclass(frozen=True)
class EntriesQuery:
    """A request for one drawn value for each level that a lookup has no entry for."""

    name: str

    def answer(self, block: Block) -> Entries:
        plan, current = block.plan, Current(block, block.observed.gaps[self.name])
        lookup = plan.rules[self.name].derive
        assert lookup
        current = current.part(np.flatnonzero(rules.is_free(plan, self.name, current)))
        # A row whose other cells restrict the value knows the most about it.
        restricted = current.any_observed(plan.steps[self.name].downstream)
        ranks = current[IDENTITIES] - restricted * float(plan.schema.rows)
        order = np.argsort(ranks)
        levels, firsts = np.unique(current[lookup.columns[0]][order], return_index=True)
        levels, firsts = levels[~np.isnan(levels)].astype(np.intp), order[firsts[~np.isnan(levels)]]
        entries = Entries(np.full(len(lookup.entries), np.inf), np.full(len(lookup.entries), np.nan))
        entries.ranks[levels], entries.values[levels] = ranks[firsts], current[self.name][firsts]
        return entries


@dataclass(frozen=True)
class Fill:
    """An order to redraw a column's gaps."""

    name: str
    draw: Draw
    key: int
    #: The drawn model of the declared analysis, for a compatible draw.
    outcome: Draw | None = None
    #: Whether the model learnt from imputed cells too.
    completed: bool = False
    #: Of each level, in the rows where the rules leave all open.
    level_weights: np.ndarray | None = None
    #: By block, the donors of groups that span several shards.
    donations: Donations = field(default_factory=dict)
    #: Of a lookup, the value for each level of its source that has no entry but was given one.
    entries: np.ndarray | None = None
    #: Whether every row is then made to keep its equations.
    reconciles: bool = False
    #: How many runs of blocks have donors of their own, if `DonorsQuery` has settled it.
    pools: int | None = None
    tracking: Tracking = "none"

    def groups(self, blocks: int) -> list[range]:
        """The runs of blocks that share their donors."""
        count = blocks
        if method_named(self.draw.method).uses_donors:
            count = max(
                1, blocks // -(-POOL_ROWS * blocks // max(self.draw.fewest_rows or self.draw.rows, 1))
            )
        return even_ranges(blocks, self.pools or count)


@dataclass(frozen=True)
class DonorsQuery:
    """A request for each block's donors, and the outermost groups that they come from."""

    name: str
    completed: bool

    def answer(self, block: Block) -> list[tuple[int, int]]:
        rows = block.cases(self.name, np.zeros(1, np.intp), completed=self.completed).rows
        groups, donors = block.groups, np.zeros(len(block.x), bool)
        donors[rows] = True
        giving = np.logical_or.reduceat(donors.take(groups.order), groups.starts[0][:-1])
        return [(len(rows), int(np.count_nonzero(giving)))]


def with_enough_donors(fill: Fill, plan: Plan, count: Callable[[DonorsQuery], np.ndarray]) -> Fill:
    """Where whole groups are missing, a block can have far fewer donors than its share, or none."""
    pools = len(fill.groups(plan.blocks))
    if not plan.dealing or pools == 1 or not method_named(fill.draw.method).uses_donors:
        return fill
    donors = count(DonorsQuery(fill.name, fill.completed))
    while pools > 1:
        firsts = [run.start for run in even_ranges(plan.blocks, pools)]
        if (np.add.reduceat(donors, firsts) >= (POOL_ROWS // 2, POOL_GROUPS)).all():
            break
        pools //= 2
    return replace(fill, pools=pools)


def even_ranges(total: int, count: int) -> list[range]:
    return [range(*ends) for ends in pairwise(total * part // count for part in range(count + 1))]


@dataclass(frozen=True)
class Extremes:
    low: float
    high: float

    def __add__(self, other: Extremes) -> Extremes:
        return Extremes(min(self.low, other.low), max(self.high, other.high))


class Filled(NamedTuple):
    """Sums over the values that a fill drew."""

    cells: int
    #: Of the deviations from the target's centre.
    total: float
    squares: float
    extremes: Extremes
    level_counts: np.ndarray | None
    checksum: int
    tally: Counter[str]
    #: For each rewritten slot, to its row in each of `Block.cross_products`.
    change: np.ndarray | None


class Shard:
    def __init__(self, plan: Plan, blocks: Sequence[Block], check: Callable[[], None] = lambda: None) -> None:
        """`check` is called before each block, and may raise to stop the work."""
        self.plan, self.check = plan, check
        self.blocks = {block.observed.number: block for block in blocks}

    def step(self, fill: Fill | None, query: Question | None) -> list[Subtree]:
        """Fill, then answer, a block at a time while it is in cache. Each sum is a pair: filled, answer."""
        return merge_subtrees(self._leaves(fill, query))

    def _leaves(self, fill: Fill | None, query: Question | None) -> Iterator[Subtree]:
        for group in fill.groups(self.plan.blocks) if fill else [range(self.plan.blocks)]:
            own = [self.blocks[number] for number in group if number in self.blocks]
            pool = self.pool(fill, group) if fill and own else {}
            for block in own:
                self.check()
                filled = fill_block(block, fill, pool) if fill else None
                yield block.observed.number, 1, (filled, query.answer(block) if query else None)
                block.rest()

    def donations(self, fill: Fill, numbers: Sequence[int]) -> Donations:
        method, given = method_named(fill.draw.method), {}
        for number in numbers:
            if block := self.blocks.get(number):
                cases = block.cases(fill.name, fill.draw.slots, completed=fill.completed)
                given[number] = method.donate(cases, fill.draw, derive_key(fill.key, "donors", number))
                if len(numbers) > 1:
                    block.rest()
        return given

    def pool(self, fill: Fill, group: range) -> Record:
        method = method_named(fill.draw.method)
        if not method.uses_donors:
            return {}
        given = fill.donations if group[0] in fill.donations else self.donations(fill, group)
        joined = given[group[0]]
        if len(group) > 1:
            joined = tuple(map(np.concatenate, zip(*(given[number] for number in group), strict=True)))
        target = self.plan.steps[fill.name].target
        return method.pool(joined, target, fill.draw, derive_key(fill.key, "pool", group[0]))


def served_rows(block: Block, step: Step) -> np.ndarray:
    """The rows in which an update draws."""
    plan = block.plan
    if step.move:
        return movable_rows(block, step)
    rows = block.observed.gaps.get(step.name, NO_ROWS)
    if (level := plan.level_of(step.name)) is not None:
        rows = rows[np.isnan(known_values(block, step.name, level).take(rows))]
    current, rule = Current(block, rows), plan.rules[step.name]
    if step.yields or step.starts_only:
        left = step.starts_only | current.any_observed(step.yields)
        return rows[rules.is_free(plan, step.name, current) & (~left | np.isnan(current[step.name]))]
    return rows[rules.is_free(plan, step.name, current)] if rule.gate or rule.derive else rows


def fill_block(block: Block, fill: Fill, pool: Record) -> Filled:
    """Redraw a column's gaps, and bring the columns that follow it and the design up to date."""
    step = block.plan.steps[fill.name]
    rows, tally = served_rows(block, step), Counter[str]()
    noise = block.observed.noise(fill.key, rows)
    if step.move:
        drawn, current = Moving(block, step, fill.draw, pool, tally).values(rows, noise)
    else:
        drawing = Drawing(block, step, fill.draw, pool, fill.outcome, fill.level_weights, tally)
        current = Current(block, rows)
        drawn = current[step.name] = _values(drawing, fill.entries, current, noise)
    if step.downstream:
        assert current.rows is not None
        follow(step, current, block.observed.noise(fill.key, current.rows).branch("opened"))
    save(step.downstream if step.move else (step.name, *step.downstream), current)
    changes = [
        block.write(step.fields, current, fill.tracking),
        *block.summarise(step.summaries, fill.tracking),
    ]
    change = None if fill.tracking == "none" else np.concatenate(changes)
    if fill.reconciles:
        reconcile_block(block, fill.key)
    if step.yields and not step.move and (unmet := count_unmet(block, step)):
        tally["rules_unmet"] += unmet
    return _summary(step, drawn, block.observed.number, tally, change)


def _values(drawing: Drawing, entries: np.ndarray | None, current: Current, noise: Noise) -> np.ndarray:
    assert current.rows is not None
    if (level := drawing.plan.level_of(drawing.step.name)) is not None:
        return draw_for_groups(drawing, current.rows, noise, level)
    if entries is None:
        return drawing.values(current.rows, noise)
    (source,) = drawing.plan.rules[drawing.step.name].sources
    values = look_up(np.append(entries, np.nan), current[source])
    if len(left := np.flatnonzero(np.isnan(values))):
        values[left] = drawing.values(current.rows[left], noise.branch("no entry", left))
    return values


def fill_determined(block: Block) -> None:
    """Before the start, fill the cells that the observed values already decide."""
    plan, current = block.plan, Current(block)
    names = [name for name, rule in plan.rules.items() if rule.derive or rule.gate]
    copy_known(current)
    rules.propagate(plan, names, current)
    if plan.systems:
        solved = [name for system in plan.systems for name in solve_lone_gaps(system, current)]
        rules.propagate(plan, names, current)
        names += solved
    save(names, current)


def _summary(
    step: Step, drawn: np.ndarray, number: int, tally: Counter[str], change: np.ndarray | None
) -> Filled:
    levels, (total, squares, low, high) = len(step.target.column.levels), moments(drawn, step.target.centre)
    return Filled(
        cells=len(drawn),
        total=total,
        squares=squares,
        extremes=Extremes(low, high),
        level_counts=np.bincount(drawn.astype(np.intp), minlength=levels)
        if 0 < levels <= MOST_SHARES
        else None,
        checksum=xxhash.xxh3_64_intdigest(drawn.data, number),
        tally=tally,
        change=change,
    )

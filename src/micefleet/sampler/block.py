"""One block of rows: what was observed, which all chains share, and one chain's current values."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, Protocol

import numpy as np

from micefleet.design.expressions import Expression, Values
from micefleet.design.fields import IDENTITIES, GroupSummary
from micefleet.methods import Cases
from micefleet.numerics import writes
from micefleet.numerics.matrix import UNTRACKED, Matrix, Packed, aligned
from micefleet.numerics.noise import Noise, derive_key
from micefleet.numerics.vectors import true_rows
from micefleet.sampler.gap_patterns import GapPatterns
from micefleet.sampler.gap_products import GapProducts
from micefleet.sampler.group_sums import KEPT_SUMS_ROWS, GroupSums
from micefleet.sampler.groups import Groups, Past, key_of
from micefleet.sampler.plan import Plan
from micefleet.schema import Column

_LARGEST_ALLOCATION = 256 << 20
NO_ROWS = np.empty(0, np.int32)
#: The cross-products that writes keep up to date: none, those of all rows exactly, or to about 7 digits those
#: of all rows and of each of `Plan.tracked_gaps`.
Tracking = Literal["none", "all", "gaps"]


class Space(Protocol):
    """Where a block's arrays live."""

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> np.ndarray: ...

    def rest(self) -> None:
        """The arrays are not needed for a while, and may leave memory."""


class Memory:
    """Hands out parts of a few large allocations, for which NumPy asks the kernel for huge pages."""

    def __init__(self) -> None:
        self._free, self._next_bytes = np.empty(0, np.uint8), 1 << 16

    def zeros(self, shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
        size = np.dtype(dtype).itemsize * (shape if isinstance(shape, int) else math.prod(shape))
        if size >= len(self._free):
            self._free = aligned((max(size, self._next_bytes),), np.uint8)
            self._next_bytes = min(4 * len(self._free), _LARGEST_ALLOCATION)
        array = np.ndarray(shape, dtype, self._free)
        self._free = self._free[size + -size % 64 :]
        return array

    def rest(self) -> None:
        pass


def keep(space: Space, values: np.ndarray) -> np.ndarray:
    kept = space.zeros(values.shape, values.dtype)
    kept[...] = values
    return kept


@dataclass
class Observed:
    number: int
    #: An int64 for each row: its place in the input, or a hash of its id.
    identities: np.ndarray
    #: Working values, but for categories integer codes with -1 in gaps.
    values: dict[str, np.ndarray]
    #: The rows of each incomplete column's gaps, as int32.
    gaps: dict[str, np.ndarray]
    #: The rows that models may learn from, unless all are.
    fittable: np.ndarray | None
    space: Space
    #: Whether a row's random numbers follow its identity. Its place in the block is faster to find.
    portable: bool = False
    groups: Groups | None = None
    #: Unlike the rest, these serve one design alone.
    gap_products: GapProducts | None = None

    def noise(self, key: int, rows: np.ndarray) -> Noise:
        if self.portable:
            return Noise(key, self.identities.take(rows))
        return Noise(derive_key(key, "block", self.number), rows)

    @classmethod
    def of(
        cls, plan: Plan, number: int, identities: np.ndarray, values: dict[str, np.ndarray], space: Space
    ) -> Observed:
        """In a grouped plan, `values` must have the keys of its ids too."""
        values = values | {
            name: keep(space, as_held(plan.schema[name], cells))
            for name, cells in hidden_values(plan.hidden, values).items()
        }
        gaps = {
            name: keep(space, np.flatnonzero(is_gap(values[name])).astype(np.int32))
            for name in plan.incomplete
        }
        observed = cls(number, identities, values, gaps, None, space)
        if plan.grouping:
            observed.groups = Groups.of(plan.grouping, identities, values, partial(keep, space))
        if plan.fit_where or plan.fences:
            fittable = np.ones(len(identities), bool)
            if plan.fit_where:
                fittable &= (
                    plan.fit_where.evaluate(
                        {name: as_working(values[name]) for name in plan.fit_where.columns}
                    )
                    == 1
                )
            for name, (low, high) in plan.fences.items():
                fittable &= ~((values[name] < low) | (values[name] > high))
            observed.fittable = keep(space, fittable)
        return observed


def hidden_values(hidden: Mapping[str, Expression], values: Values) -> dict[str, np.ndarray]:
    """The working values of hidden columns, from the observed cells of the table's own."""
    rows, found = len(next(iter(values.values()), ())), dict[str, np.ndarray]()
    for name, formula in hidden.items():
        cells = formula.evaluate(
            {each: found[each] if each in found else as_working(values[each]) for each in formula.columns}
        )
        found[name] = np.full(rows, np.where(np.isfinite(cells), cells, np.nan))
    return found


def as_held(column: Column, working: np.ndarray) -> np.ndarray:
    return np.nan_to_num(working, nan=-1).astype(column.dtype) if column.categorical else working


def is_gap(values: np.ndarray) -> np.ndarray:
    return np.isnan(values) if values.dtype.kind == "f" else values < 0


def as_working(values: np.ndarray) -> np.ndarray:
    """A float64 copy, NaN in gaps."""
    return values.copy() if values.dtype.kind == "f" else np.where(values < 0, np.nan, values)


class Current(dict[str, np.ndarray]):
    """Current working values in some rows of a block, fetched on demand. Set a column to try a change."""

    def __init__(self, block: Block, rows: np.ndarray | None = None) -> None:
        self.block, self.rows = block, rows

    def observed(self, name: str) -> np.ndarray:
        values = self.block.observed.values[name]
        return as_working(values if self.rows is None else values.take(self.rows))

    @property
    def size(self) -> int:
        return len(self.block.x if self.rows is None else self.rows)

    def part(self, chosen: np.ndarray) -> Current:
        """A copy of the rows at these places, with the changes that were set."""
        part = Current(self.block, chosen if self.rows is None else self.rows[chosen])
        part.update({name: values[chosen] for name, values in self.items()})
        return part

    def any_observed(self, names: Iterable[str]) -> np.ndarray:
        """The value that stands for a closed gate does not count."""
        seen = np.zeros(self.size, bool)
        for name in names:
            values = self.observed(name)
            seen |= ~np.isnan(values) & (values != self.block.plan.rules[name].otherwise)
        return seen

    def __missing__(self, name: str) -> np.ndarray:
        if view := self.block.plan.views.get(name):
            return view.evaluate(self)
        if name == IDENTITIES:
            identities = self.block.observed.identities
            return identities if self.rows is None else identities.take(self.rows)
        values = self[name] = self.observed(name)
        if (gaps := self.block.observed.gaps.get(name)) is not None:
            if self.rows is None:
                values[gaps] = self.block.imputed[name]
            else:
                empty = np.flatnonzero(np.isnan(values))
                values[empty] = self.block.imputed[name][np.searchsorted(gaps, self.rows[empty])]
        return values


def known_values(block: Block, name: str, level: int) -> np.ndarray:
    """For every row, the value that was observed in its group, or else that the fit gave it."""
    values = Current(block).observed(name)
    values = values.take(block.groups.leaders(np.flatnonzero(~np.isnan(values)), level))
    if not block.past:
        return values
    return np.where(np.isnan(values), block.past.values[name].take(block.groups.members(level)), values)


def censoring_limits(name: str, current: Current) -> np.ndarray:
    """Shape (2, rows), in working values. A limit that is not given, or is empty, is infinite."""
    plan, limits = current.block.plan, np.full((2, current.size), [[-np.inf], [np.inf]])
    for side, limit in zip(limits, plan.rules[name].censored, strict=True):
        if limit:
            values = limit.evaluate({each: current.observed(each) for each in limit.columns})
            np.copyto(side, values - plan.schema[name].origin, where=~np.isnan(values))
    return limits


def save(names: Iterable[str], current: Current) -> None:
    """Make the values set in `current` the block's own, in the gaps of these columns."""
    for name in names:
        if (gaps := current.block.observed.gaps.get(name)) is None:
            continue
        if gaps is current.rows:
            current.block.imputed[name][:] = current[name]
        else:
            empty = np.flatnonzero(np.isnan(current.observed(name)))
            places = slice(None) if current.rows is None else np.searchsorted(gaps, current.rows[empty])
            current.block.imputed[name][places] = current[name][empty]


class Block:
    def __init__(self, plan: Plan, observed: Observed, space: Space) -> None:
        """Gaps start empty. Set `imputed` if there are values to restore, then call `encode`."""
        self.plan, self.observed, self.space = plan, observed, space
        self.past: Past | None = None
        self._sums: GroupSums | None = None
        self._crossed: np.ndarray | None = None
        #: The last column whose `cases` depend on no draw, and their rows. An update asks for them often.
        self._last_cases: tuple[str, np.ndarray] | None = None
        #: The current value in each gap.
        self.imputed = {name: keep(space, np.full(len(rows), np.nan)) for name, rows in observed.gaps.items()}
        rows, design = len(observed.identities), plan.design
        self.x = Packed(
            space.zeros((rows, design.numbers), np.float32),
            space.zeros((rows, (design.width - design.numbers) // 8), np.uint8),
        )

    def encode(self) -> None:
        """Build the design from the current values."""
        design, rows = self.plan.design, np.arange(len(self.x), dtype=np.int32)
        by_slot = np.zeros(self.x.numbers.shape[::-1], np.float32)
        by_slot[0] = 1
        for field, span in zip(design.fields, design.spans, strict=True):
            if span.start < design.numbers:
                by_slot[span.start : span.stop] = field.encode(Current(self))
            else:
                self.x.write(rows, span, field.encode(Current(self)))
        writes.transpose(by_slot, self.x.numbers)
        self._sums = None
        self.summarise(range(len(design.fields)))

    @property
    def groups(self) -> Groups:
        assert self.observed.groups
        return self.observed.groups

    @property
    def sums(self) -> GroupSums:
        if self._sums is None:
            self._sums = GroupSums(self.x, self.groups.inner, len(self.groups.starts[-1]) - 1)
        return self._sums

    def crossed_codes(self, keys: np.ndarray) -> np.ndarray:
        """Each row's place among the plan's sorted `keys` of the crossed factor, or else past the last."""
        if self._crossed is None:
            assert self.plan.grouping and self.plan.grouping.crossed
            own = self.observed.values[key_of(self.plan.grouping.crossed)]
            codes = keys.searchsorted(own).clip(max=len(keys) - 1)
            self._crossed = keep(self.space, np.where(keys[codes] == own, codes, len(keys)).astype(np.int32))
        return self._crossed

    @property
    def fits_on_all(self) -> bool:
        """Whether the chain's cross-products are over all these rows, as `sums` are."""
        return self.observed.fittable is None and not self.observed.portable

    def rest(self) -> None:
        if self.plan.blocks > 1:
            self._last_cases = None
        if self._sums and self.plan.blocks > 1:
            small = len(self.x) >= KEPT_SUMS_ROWS * len(self.groups.starts[-1])
            self._sums = self._sums if small and isinstance(self.space, Memory) else None
        self.observed.space.rest()
        self.space.rest()

    def cases(
        self, name: str | None, slots: np.ndarray, *, completed: bool = False, held_out: bool = False
    ) -> Cases:
        """The rows to learn `name` from: where it is observed or, if `completed`, imputed too.

        With `held_out`, also those that no model is fitted on.
        """
        observed = self.observed
        fixed = (
            name if name and not (completed or held_out) and self.plan.learns_from_observed(name) else None
        )
        if self._last_cases and (last := self._last_cases)[0] == fixed:
            return Cases(Matrix(self.x, last[1], slots), observed.values[last[0]])
        usable = (
            np.ones(len(self.x), bool) if observed.fittable is None or held_out else observed.fittable.copy()
        )
        column, limits = NO_ROWS, None
        if name is not None and (move := self.plan.moves.get(name)):
            current = Current(self)
            usable &= np.isfinite(values := current[name])
            column = np.where(usable, values, 0).astype(self.plan.steps[name].target.column.dtype, copy=False)
            for each in move.columns:
                usable[observed.gaps.get(each, NO_ROWS)] = False
                if gate := self.plan.rules[each].gate:
                    usable &= gate.evaluate(current) == 1
        elif name is not None:
            column = observed.values[name]
            if completed:
                values = Current(self)[name]
                if self.plan.rules[name].censored:
                    limits = np.where(np.isnan(column), censoring_limits(name, Current(self)), column).T
                    # Before the first draw, a gap counts as the nearest to the usual that it can be.
                    usual = np.clip(self.plan.margins[name].quantile(0.5), *limits.T)
                    values = np.where(np.isnan(values), usual, values)
                    usable &= (limits[:, 0] < limits[:, 1]) | ~np.isnan(column)
                usable &= ~np.isnan(values)
                column = np.nan_to_num(values).astype(column.dtype, copy=False)
            else:
                usable[observed.gaps.get(name, NO_ROWS)] = False
            if gate := self.plan.rules[name].gate:
                usable &= gate.evaluate(Current(self)) == 1
        rows = true_rows(usable)
        if name is not None and (level := self.plan.level_of(name)) is not None:
            rows = rows[self.groups.leaders(rows, level).take(rows) == rows]
        if fixed:
            self._last_cases = fixed, rows
        return Cases(Matrix(self.x, rows, slots), column, limits)

    def gap_products(self, name: str, slots: np.ndarray, precise: bool) -> np.ndarray:
        """The cross-products of the rows that `cases` leaves out only because `name` is missing there."""
        rows, fittable = self.observed.gaps.get(name, NO_ROWS), self.observed.fittable
        gaps = Matrix(self.x, rows if fittable is None else rows[fittable[rows]], slots)
        if self.observed.gap_products and len(rows) and len(slots) == self.x.width and not precise:
            return self.observed.gap_products.over(name, gaps)
        return gaps.gram(precise=precise)

    @cached_property
    def _patterns(self) -> GapPatterns:
        gaps = [self.observed.gaps[name] for name in self.plan.tracked_gaps]
        return GapPatterns.of(len(self.x), gaps, self.space.zeros)

    def cross_products(self, tracking: Tracking) -> np.ndarray:
        """Of every slot: over all fittable rows, and then over any gaps that are tracked."""
        slots, names = np.arange(self.x.width), self.plan.tracked_gaps if tracking == "gaps" else ()
        gaps = (self.gap_products(name, slots, precise=False) for name in names)
        return np.array([self.cases(None, slots).matrix.gram(precise=not names), *gaps])

    def write(self, fields: Sequence[int], current: Current, tracking: Tracking = "none") -> np.ndarray:
        """Rewrite design fields in the rows of `current`, and return what `write_slots` gives."""
        design, rows = self.plan.design, current.rows
        assert rows is not None
        cells = [design.fields[number].encode(current) for number in fields]
        joined = (
            cells[0] if len(cells) == 1 else np.concatenate([np.empty((0, len(rows)), np.float32), *cells])
        )
        return self.write_slots(rows, design.slots(fields)[1:].tolist(), joined, tracking)

    def summarise(self, fields: Iterable[int], tracking: Tracking = "none") -> list[np.ndarray]:
        """As `write`, for each group summary among these fields, in every row."""
        design, changes = self.plan.design, []
        for number in fields:
            if isinstance(summary := design.fields[number], GroupSummary):
                groups, span = self.groups, design.spans[summary.field]
                if summary.kind == "mean" and summary.level == len(groups.starts) - 1 and self.fits_on_all:
                    sums = self.sums.current
                    means = sums[:, span.start : span.stop].T / sums[:, 0]
                    changes.append(
                        np.array(list(map(self.sums.write, design.spans[number], means, strict=True)))
                    )
                    continue
                rows = np.arange(len(self.x), dtype=np.int32) if summary.kind == "mean" else groups.order
                cells = Matrix(self.x, rows, np.arange(span.start, span.stop)).dense().T
                if summary.kind != "mean":
                    cells = groups.neighbours(cells, summary.kind == "previous")
                else:
                    earlier = (past.means[number], past.sizes[summary.level]) if (past := self.past) else ()
                    cells = groups.means(cells, summary.level, *earlier)
                changes.append(self.write_slots(rows, design.spans[number], cells, tracking))
        return changes

    def write_slots(
        self, rows: np.ndarray, slots: Sequence[int], cells: np.ndarray, tracking: Tracking = "none"
    ) -> np.ndarray:
        """If tracking, return `writes.replace`'s change to each of `cross_products`, for each slot."""
        fittable, cells = self.observed.fittable, np.ascontiguousarray(cells)
        if self._sums:
            self._sums.changed(slots)
        if tracking == "none":
            self.x.write(rows, slots, cells)
            return UNTRACKED
        if fittable is not None:
            self.x.write(rows[~fittable[rows]], slots, cells.compress(~fittable[rows], axis=1))
            rows, cells = rows[fittable[rows]], cells.compress(fittable[rows], axis=1)
        if tracking == "gaps":
            return self._patterns.write(self.x, rows, slots, cells)
        self.x.write(rows, slots, cells, change := np.zeros((len(cells), self.x.width)))
        return change[:, None]

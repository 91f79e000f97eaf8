"""A plan for independent rows, given its groups: effects for each model, and summaries of its predictors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from micefleet.design.expressions import Values
from micefleet.design.fields import Field, GroupField, GroupSummary
from micefleet.grammar import RandomTerm, quote
from micefleet.methods import method_named
from micefleet.notes import Note
from micefleet.numerics.variances import Variances
from micefleet.planning.groups.outcomes import free_to_drift, outcomes
from micefleet.planning.groups.signs import Residuals, centred, renumbered
from micefleet.planning.rows import ObservedRows, Sample
from micefleet.planning.widening import widened
from micefleet.sampler.block import Block, Memory, Observed, as_held, is_gap
from micefleet.sampler.groups import Grouping, key_of
from micefleet.sampler.latents import Effect, Latent, Number
from micefleet.sampler.plan import Plan, Step
from micefleet.sampler.shard import fill_determined

# Each group mean costs a degree of freedom between groups.
_GROUPS_PER_MEAN, _MOST_MEANS, _MOST_NEIGHBOURS = 10, 24, 8
_WIDEST_SUMMARISED = 6
# The spread of a column's group means, against what chance gives. Below it they are all but equal.
_LEAST_SPREAD = 0.3
_MOST_SLOPES = 24
# A serial state lasts at most so many times as long as a long group.
_SLOWEST = 20
_GROUPS_FOR_OPENING = 30
# Of the variance within groups, that between neighbours in time: a column that is worth its neighbours.
_SERIAL = 0.15


def add_effects(plan: Plan, sample: Sample, rows: ObservedRows, declared: Sequence[RandomTerm]) -> Plan:
    """`plan` has its grouping, `sample` has whole groups, and `declared` are the analysis's random terms."""
    study = _Study(plan, sample, rows, declared)
    effects = {name: study.effects(step) for name, step in plan.steps.items()}
    analysis = study.effects(plan.outcome) if plan.outcome and not plan.outcome.target.survival else []
    sloped = bool(declared and analysis and plan.changing[analysis[0].slope])
    shared, summaries = max(map(len, effects.values()), default=0), study.summaries()
    names = [f"group effect {place + 1}" if place else "group effect" for place in range(shared)]
    names += ["group effect of the outcome"] * len(analysis) + ["group slope of the outcome"] * sloped
    slots = [GroupField(name, (name,), (), np.zeros(1), np.ones(1)) for name in names]
    old, plan = plan.design, widened(plan, (*summaries, *slots))
    design, first = plan.design, len(old.fields)
    numbered = dict(enumerate(summaries, first))
    moved = dict(zip(old.slots(range(first)).tolist(), design.slots(range(first)).tolist(), strict=True))
    free = design.slots(range(first + len(summaries), len(design.fields)))[1:].tolist()

    def grouped(step: Step, own: list[Effect], free: list[int]) -> Step:
        # A row's likelihood cannot judge a draw through its group's mean, which the formula lacks anyway.
        blind = bool(declared) and step is plan.outcome
        own = [
            replace(each, slot=slot, slope=moved[each.slope]) for each, slot in zip(own, free, strict=False)
        ]
        level, taken = plan.level_of(step.name), [each.slot for each in own]
        if level is not None and step.compatible:
            # One row's likelihood cannot judge a value that a whole group takes.
            assert plan.outcome
            outcome = (at for at, each in enumerate(old.fields) if each.sources == (plan.outcome.name,))
            slots = np.union1d(step.slots, design.slots(outcome))
            step = replace(step, slots=slots, compatible=False, fits_completed=False)

        if any(each.variances.rates for each in own) and not step.target.column.categorical:
            step = replace(
                step, target=free_to_drift(step.target, study.block.cases(step.name, step.slots[:1]).y)
            )

        def extended(slots: np.ndarray) -> np.ndarray:
            added = [
                number
                for number, each in numbered.items()
                if design.spans[each.field].start in slots
                and not (blind and plan.changing[design.spans[each.field].start])
                and (level is None or (each.kind == "mean" and each.level <= level))
            ]
            if level is not None:
                kept = (at for at, each in enumerate(old.fields) if study.is_constant(each, level))
                slots = slots[np.isin(slots, design.slots(kept))]
            return np.array([*slots, *design.slots(added)[1:], *taken])

        return replace(
            step,
            target=replace(step.target, unshrunk=(*step.target.unshrunk, *taken)),
            slots=extended(step.slots),
            start_slots=extended(step.start_slots),
            effects=tuple(own),
            summaries=tuple(number for number, each in numbered.items() if each.field in step.fields),
        )

    analysis = [replace(each, own_slope=free[-1] * sloped) for each in analysis]
    steps = {name: grouped(step, effects[name], free) for name, step in plan.steps.items()}
    notes = {name: (*plan.notes.get(name, ()), *_notes(plan, step)) for name, step in steps.items()}
    return replace(
        plan,
        steps=steps,
        outcome=plan.outcome and grouped(plan.outcome, analysis, free[shared:]),
        notes=plan.notes | {name: own for name, own in notes.items() if own},
    )


def _notes(plan: Plan, step: Step) -> Iterator[Note]:
    assert plan.grouping
    ids, time = plan.grouping.ids, plan.grouping.time
    if (level := plan.level_of(step.name)) is not None:
        yield Note("group_level", f"it has one value for each {ids[level]}", {"groups": ids[level]})
    parts: dict[str, None] = {}
    for effect in step.effects:
        variances = effect.variances
        names = (*ids[: len(variances.inflation)], *[plan.grouping.crossed] * (effect.crossed is not None))
        parts |= dict.fromkeys(f"an intercept for each {name}" for name in names)
        if variances.sloped is not None:
            (field,) = plan.design.fields_in(np.array([effect.slope]))
            parts[f"a slope on {field.label} for each {ids[variances.sloped]}"] = None
        if variances.rates:
            parts[f"serial correlation in {time}"] = None
    if parts:
        yield Note("group_effects", f"its model has {', '.join(parts)}", {"effects": list(parts)})


class _Study:
    """The sample, with zeros in the gaps of its design."""

    def __init__(
        self, plan: Plan, sample: Sample, rows: ObservedRows, declared: Sequence[RandomTerm]
    ) -> None:
        assert plan.grouping
        self._declared = declared
        self.plan, self.grouping, self._rows = plan, plan.grouping, rows
        values = {
            name: as_held(plan.schema[name], cells) if name in plan.schema else cells
            for name, cells in sample.values.items()
        }
        self.block = Block(plan, Observed.of(plan, 0, sample.places, values, Memory()), Memory())
        fill_determined(self.block)
        self.block.encode()
        self.groups = groups = self.block.groups
        self._members = [groups.members(level).take(groups.order) for level in range(len(groups.starts))]

    def is_constant(self, field: Field, level: int) -> bool:
        levels = (self._level_of(name) for name in field.sources)
        return all(own is not None and own <= level for own in levels)

    def _level_of(self, name: str) -> int | None:
        """A derived column is as constant as its sources."""
        if (level := self.plan.level_of(name)) is not None or name not in self.plan.rules:
            return level
        rule = self.plan.rules[name]
        levels = [self._level_of(each) for each in rule.sources] if rule.derive else []
        known = [each for each in levels if each is not None]
        return max(known) if known and known == levels else None

    @cached_property
    def _own(self) -> dict[int, np.ndarray]:
        """The field of each column as it stands, with the places in order at which it is observed."""
        values, own = self.block.observed.values, dict[str, tuple[int, np.ndarray]]()
        for number, field in enumerate(self.plan.design.fields):
            if field.sources == (field.label,) and field.names and field.label in self.plan.table:
                own.setdefault(field.label, (number, ~is_gap(values[field.label]).take(self.groups.order)))
        return dict(own.values())

    def _cells(self, slots: np.ndarray, places: np.ndarray) -> np.ndarray:
        return (
            replace(self.block.cases(None, slots).matrix, rows=self.groups.order[places])
            .dense()
            .astype(np.float64)
        )

    def _residuals(self, x: np.ndarray, y: np.ndarray, places: np.ndarray) -> Residuals:
        return Residuals(x, y, [renumbered(members[places]) for members in self._members])

    def summaries(self) -> list[GroupSummary]:
        design, ids = self.plan.design, self.grouping.ids
        means: list[list[tuple[float, int]]] = [[] for _ in ids]
        serial = []
        for number, seen in self._own.items():
            field = design.fields[number]
            if len(field.names) > _WIDEST_SUMMARISED or seen.sum() < 3:
                continue
            cells = self._cells(design.slots([number])[1:], seen).clip(-10, 10)
            for level in range(len(ids)):
                if not self.is_constant(field, level):
                    means[level].append((_spread(cells, renumbered(self._members[level][seen])), number))
            if self.grouping.time not in (None, field.label) and not self.is_constant(field, len(ids) - 1):
                serial.append((self._persistence(cells[:, -1], seen), number))
        chosen = [
            (number, "mean", level)
            for level, count in enumerate(self.grouping.counts)
            for number in self._best(means[level], _LEAST_SPREAD, min(count // _GROUPS_PER_MEAN, _MOST_MEANS))
        ]
        for number in self._best(serial, _SERIAL, _MOST_NEIGHBOURS):
            chosen += [(number, kind, len(self._members) - 1) for kind in ("previous", "next")]
        return [_summary(design.fields[each[0]], self.grouping, *each) for each in chosen]

    def _persistence(self, cells: np.ndarray, seen: np.ndarray) -> float:
        """Beyond a trend, since the neighbours of a column that only follows the clock tell nothing new."""
        assert self.groups.times is not None
        times = np.nan_to_num(self.groups.times[seen] - np.nanmean(self.groups.times)) / self._waits[0]
        residuals = self._residuals(times[:, None], cells, seen)
        return (residuals.correlation() or 0.0) * (residuals.within.var() > 1e-3 * cells.var())

    def _best(self, merits: list[tuple[float, int]], least: float, slots: int) -> list[int]:
        ranked = [number for merit, number in sorted(merits, reverse=True) if merit > least]
        widths = np.cumsum([len(self.plan.design.fields[number].names) for number in ranked])
        return sorted(ranked[: np.count_nonzero(widths <= slots)])

    @cached_property
    def _waits(self) -> tuple[float, float]:
        """The usual time between two rows of a group, and how many of those a long group spans."""
        waits = np.where(self.groups.begins < len(self.groups.starts), 0, np.nan_to_num(self.groups.waits))
        if not waits.any():
            return 1.0, 1.0
        usual = float(np.median(waits[waits > 0]))
        # The sample may hold only a part of each group.
        longest = max(
            np.bincount(self._members[-1], waits).max() / usual,
            self.plan.schema.rows / max(self.grouping.counts, default=1),
        )
        return usual, float(longest)

    @cached_property
    def _crossed(self) -> np.ndarray | None:
        if not (name := self.grouping.crossed):
            return None
        keys = np.unique(np.concatenate(self._rows.total(partial(_distinct_keys, name), [name])))
        return keys[~np.isnan(keys)]

    def effects(self, step: Step) -> list[Effect]:
        level = self.plan.level_of(step.name)
        if (
            not method_named(step.target.method).uses_predictors
            or level == 0
            or (step.move.columns[0] if step.move else step.name) in self.grouping.keyed
        ):
            return []
        cases, y = self.block.cases(step.name, step.slots), np.full(len(self.block.x), np.nan)
        y[cases.rows] = cases.y
        found = (
            self._effect(step, each, y.take(self.groups.order), level)
            for each in outcomes(step.target, y[cases.rows])
        )
        return list(filter(None, found))

    def _effect(
        self, step: Step, outcome: Number | Latent, y: np.ndarray, level: int | None
    ) -> Effect | None:
        low, high = outcome.limits(y, 1.0)
        seen, design, levels = (
            ~np.isnan(low),
            self.plan.design,
            len(self.grouping.ids) if level is None else level,
        )
        if seen.sum() < 3:
            return None
        y = (low[seen].clip(-4, 4) + high[seen].clip(-4, 4)) / 2 if outcome.cuts else low[seen]
        residuals, places = self._residuals(self._cells(step.slots, seen), y, seen), step.slots.tolist()
        slope = correlation = None
        if level is None:
            tried = {
                places.index(span.start): known[seen]
                for number, known in self._own.items()
                if len(span := design.spans[number]) == 1 and span.start in places
            }
            # A flag for one level of several is a rough model, whose misfit would pass for slopes.
            flag = isinstance(outcome, Latent) and not outcome.ordered
            tried = dict(list(tried.items())[: 0 if flag else _MOST_SLOPES])
            slope = self._declared_slope(step) or residuals.slope(tried, levels)
            correlation = residuals.correlation() if self.grouping.time else None
        if not (levels or correlation):
            return None
        rates = (
            (float(-np.log(max(correlation, 0.5))), 1 / (_SLOWEST * self._waits[1])) if correlation else None
        )
        # The filter has no lane left for it beside two levels and a slope.
        many = max(self.grouping.counts, default=1) >= _GROUPS_FOR_OPENING
        opening = bool(rates and many and not outcome.cuts and not (levels == 2 and slope))
        intercepts_only = level is None and not (slope or rates or self.grouping.crossed or step.move)
        inflation = tuple(self._inflation(step, each, seen) for each in range(levels))
        return Effect(
            0,
            outcome,
            Variances(inflation, slope and slope[1], rates, opening),
            1.0 if outcome.cuts else max(residuals.variance, 1e-8),
            places[slope[0]] if slope else 0,
            *(self._waits if rates else (1.0, 1.0)),
            self._crossed if level is None else None,
            step.target.slot
            * (intercepts_only and isinstance(outcome, Number) and outcome.is_plain(step.target)),
        )

    def _declared_slope(self, step: Step) -> tuple[int, int] | None:
        """Its place among the slots, and its level. Of several, one on a column with gaps."""
        design, places, ids = self.plan.design, step.slots.tolist(), self.grouping.ids
        slopes = [
            (places.index(span.start), max(map(ids.index, term.ids)))
            for term in self._declared
            if self.plan.outcome and step.name == self.plan.outcome.name and set(term.ids) <= set(ids)
            for product in term.predictor.expand()
            for field, span in zip(design.fields, design.spans, strict=True)
            if field.label == ":".join(each.label for each in product)
            and len(span) == 1
            and span.start in places
        ]
        return max(slopes, key=lambda each: self.plan.changing[places[each[0]]], default=None)

    def _inflation(self, step: Step, level: int, seen: np.ndarray) -> float:
        """Maximum likelihood takes the coefficients as known, and so finds too little variance."""
        members, count = self._members[level], self.grouping.counts[level]
        observed = count * len(np.unique(members[seen])) / (members[-1] + 1)
        fields = self.plan.design.fields_in(step.slots)
        between = sum(len(each.names) for each in fields if self.is_constant(each, level))
        between += 1 + min(count // _GROUPS_PER_MEAN, len(step.slots) - 1 - between, _MOST_MEANS)
        return float(observed / max(observed - between, observed / 3))


def _distinct_keys(name: str, values: Values, start: int) -> list[np.ndarray]:
    return [np.unique(values[key_of(name)])]


def _spread(cells: np.ndarray, members: np.ndarray) -> float:
    """The mean square between groups, over that within."""
    groups, within = members[-1] + 1, np.square(centred(cells, members)).sum()
    between = np.square(cells - cells.mean(axis=0)).sum() - within
    return float(between / max(groups - 1, 1) / (within / max(len(members) - groups, 1) + 1e-12))


def _summary(field: Field, grouping: Grouping, number: int, kind: str, level: int) -> GroupSummary:
    given = f" | {quote(grouping.ids[level])}" if kind == "mean" else ""
    label, *names = (f"{kind}({name}{given})" for name in (field.label, *field.names))
    return GroupSummary(label, tuple(names), field.sources, field.centres, field.scales, number, kind, level)

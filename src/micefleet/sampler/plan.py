"""Everything that a chain needs to know, fixed before the first sweep."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from micefleet.design.expressions import Expression
from micefleet.design.fields import Design
from micefleet.methods import Target, method_named
from micefleet.notes import Note
from micefleet.sampler.dealing import Dealing
from micefleet.sampler.gap_patterns import can_track
from micefleet.sampler.groups import Grouping
from micefleet.sampler.latents import Effect
from micefleet.schema import Column, Margin, Schema


@dataclass(frozen=True)
class Rule:
    """What a column's imputed values must obey."""

    derive: Expression | None = None
    gate: Expression | None = None
    #: The working value of gaps outside the gate.
    otherwise: float = np.nan
    low: Expression | None = None
    high: Expression | None = None
    #: Whether `derive` gives working values, from a table with an entry for each level of its source.
    lookup: bool = False
    #: Whether the column has a model too, for the rows in which `derive` has no value.
    partial: bool = False
    #: Whether `derive` is an equation: where the column is observed, its sources are solved for.
    equation: bool = False
    #: Whether the sources were rounded after `derive` was computed, so that it holds less closely.
    loose: bool = False
    #: The columns that this one never falls below, and never exceeds. `low` and `high` come first.
    above: tuple[str, ...] = ()
    below: tuple[str, ...] = ()
    #: A floor that the observed values keep, for columns whose values are computed rather than donated.
    floor: float = -np.inf
    #: Whether the observed values come so close to zero that even an equation may not take one below it.
    firm: bool = False
    #: What the value of a gap lies between, from observed cells. These restrict no other column.
    censored: tuple[Expression | None, ...] = ()

    @property
    def sources(self) -> tuple[str, ...]:
        """The columns whose change rewrites this one."""
        return _columns(self.derive, self.gate)

    @property
    def limits(self) -> tuple[str, ...]:
        """The columns that the bounds read."""
        return _columns(self.low, self.high)

    @property
    def computes(self) -> bool:
        """Whether the column can take values that were never observed in it."""
        return bool(self.derive) and not self.lookup

    @property
    def bounded(self) -> bool:
        return bool(
            self.low or self.high or self.above or self.below or self.floor > -np.inf or self.censored
        )


def _columns(*expressions: Expression | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for each in expressions if each for name in each.columns))


@dataclass(frozen=True)
class Relation:
    """An exact rule that was found or pinned."""

    #: As the settings `pin` and `ignore` spell it.
    label: str
    kind: Literal["equation", "total", "one_hot", "lookup", "order"]
    #: First the one that is derived or, of an order, the lesser.
    columns: tuple[str, ...]
    #: How the first column follows from the others. For a total or a one-hot set, the sum of all.
    rule: Rule = Rule()
    total: float = np.nan


@dataclass(frozen=True)
class System:
    """Equations that share columns."""

    #: The columns that can be solved for, the most coarsely rounded first.
    unknowns: tuple[str, ...]
    #: All that follow from those, sources first.
    derived: tuple[str, ...]
    linear: bool


@dataclass(frozen=True)
class Move:
    """Fills a column through a view, such as its share of a pair or its distance from another column."""

    #: The column to fill, then any partner that is solved for. A row must miss all of them.
    columns: tuple[str, ...]
    #: The first column's working value, from the view's and the current ones.
    inverse: Expression
    #: A row must have one of these observed, if any are listed.
    given: tuple[str, ...] = ()
    #: The equation that the partner is solved from.
    anchor: str | None = None


@dataclass(frozen=True)
class Step:
    """The update of one column."""

    target: Target
    #: The intercept and the predictors.
    slots: np.ndarray
    #: Those of `slots` that have values by this column's turn in the start.
    start_slots: np.ndarray
    #: Derived and gated columns that follow this one, sources first.
    downstream: tuple[str, ...] = ()
    #: The design fields that an update rewrites.
    fields: tuple[int, ...] = ()
    #: Other columns whose rules a draw could break.
    guards: tuple[str, ...] = ()
    #: Whether draws are accepted by the likelihood of the declared analysis.
    compatible: bool = False
    #: Whether, after the start, the model learns from the column's imputed cells too.
    fits_completed: bool = False
    #: The columns that the model may read, those with no field of their own included.
    predictors: tuple[str, ...] = ()
    #: Whether the user named the model's terms, so that none may be added.
    named_terms: bool = False
    #: If there is one, the target is a view, and `downstream` starts with the columns that it fills.
    move: Move | None = None
    #: Rows in which any of these is observed are left to other steps, once they have a value.
    yields: tuple[str, ...] = ()
    #: Whether every row is.
    starts_only: bool = False
    #: Columns that are solved for after each draw, to keep the equations.
    solves: tuple[str, ...] = ()
    #: The views that read a column which an update changes.
    views: tuple[str, ...] = ()
    #: Whether, after the update, every row is made to keep its equations.
    reconciles: bool = False
    #: Drawn before each fit, into slots that are among the model's.
    effects: tuple[Effect, ...] = ()
    #: The design's group summaries of `fields`.
    summaries: tuple[int, ...] = ()

    @property
    def written(self) -> tuple[int, ...]:
        """Every design field that an update rewrites."""
        return *self.fields, *self.summaries

    @property
    def name(self) -> str:
        return self.target.column.name

    @property
    def rewrites(self) -> tuple[str, ...]:
        """The columns and views that an update can change."""
        return tuple(dict.fromkeys((self.name, *self.downstream, *self.views)))


@dataclass(frozen=True)
class SlowPair:
    """A column's link with another that is seldom observed with it."""

    partner: str
    #: How many it takes to learn the link.
    sweeps: int
    #: Of the column's observed rows, those that have the partner too.
    share: float
    #: Whether the cause is instead an interaction. `share` is then of all rows, those that miss both.
    interacts: bool = False


@dataclass(frozen=True)
class Plan:
    schema: Schema
    margins: dict[str, Margin]
    design: Design
    #: For every modelled column, each after its sources.
    rules: dict[str, Rule]
    #: In visit order.
    steps: dict[str, Step]
    start_order: tuple[str, ...]
    seed: int
    blocks: int
    #: The model of the declared analysis, or else of an interaction that was found.
    outcome: Step | None = None
    fit_where: Expression | None = None
    #: Rows with an observed value outside these limits are imputed, but no model learns from them.
    fences: dict[str, tuple[float, float]] = field(default_factory=dict)
    #: What the user should know about a column's treatment.
    notes: dict[str, tuple[Note, ...]] = field(default_factory=dict)
    slow_pairs: dict[str, SlowPair] = field(default_factory=dict)
    #: The shapes and rules that were found or pinned, spelled as the settings `pin` and `ignore` take them.
    found: tuple[str, ...] = ()
    relations: tuple[Relation, ...] = ()
    systems: tuple[System, ...] = ()
    #: Columns that the table lacks, with how to find their observed values. They come last in `schema`.
    hidden: dict[str, Expression] = field(default_factory=dict)
    #: Values that are computed when they are read, and never kept. A move's has a margin and a rule too.
    views: dict[str, Expression] = field(default_factory=dict)
    #: How the rows belong together, unless they are independent.
    grouping: Grouping | None = None
    #: With a `grouping`, which block holds each group. Otherwise rows are dealt as the stripes are stored.
    dealing: Dealing | None = None
    #: The columns of a survey's design, whose terms may repeat each other.
    survey: tuple[str, ...] = ()

    @cached_property
    def moves(self) -> dict[str, Move]:
        return {name: step.move for name, step in self.steps.items() if step.move}

    @cached_property
    def table(self) -> Schema:
        """The schema without the hidden columns."""
        columns = tuple(column for column in self.schema.columns if column.name not in self.hidden)
        return replace(self.schema, columns=columns)

    @cached_property
    def column_steps(self) -> dict[str, Step]:
        """The steps whose target is a column of the table."""
        return {name: step for name, step in self.steps.items() if name in self.table}

    def column(self, name: str) -> Column:
        """Of the schema, or a move's view."""
        return self.steps[name].target.column if name in self.moves else self.schema[name]

    def filled_by(self, name: str) -> tuple[str, ...]:
        """The table's columns whose gaps a step draws, itself or through a view or a hidden column."""
        step = self.steps[name]
        if step.move:
            return tuple(each for own in step.move.columns for each in self.filled_by(own))
        return self.hidden[name].columns if name in self.hidden else (name,)

    def learns_from_observed(self, name: str) -> bool:
        """Whether a step's model is fitted on each fittable row in which its column is observed."""
        return not self.rules[name].gate and name not in self.moves and self.level_of(name) is None

    def level_of(self, name: str) -> int | None:
        """The level within whose groups a column is constant, if it is."""
        return self.grouping.constant.get(name) if self.grouping else None

    def system_of(self, name: str) -> System:
        return next(system for system in self.systems if name in system.unknowns)

    @cached_property
    def incomplete(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.schema.modelled if self.margins[column.name].missing)

    @cached_property
    def keeps_cross_products(self) -> bool:
        steps = [*self.steps.values(), *filter(None, [self.outcome])]
        return any(method_named(step.target.method).linear for step in steps)

    @cached_property
    def tracked_gaps(self) -> tuple[str, ...]:
        """The columns whose gaps' cross-products are cheaper to keep up to date than to find again."""
        names = tuple(
            name
            for name, step in self.steps.items()
            if method_named(step.target.method).linear
            and self.learns_from_observed(name)
            and 0 < self.margins[name].missing <= self.margins[name].observed
        )
        writes = sum(
            step.target.margin.missing * (len(self.design.slots(step.fields)) - 1)
            for step in self.steps.values()
        )
        cheaper = self.blocks > 1 and writes <= 2 * sum(self.margins[name].missing for name in names)
        return names if cheaper and can_track(len(names), self.design.width) and not self.grouping else ()

    @cached_property
    def changing(self) -> np.ndarray:
        """For each slot, whether any update rewrites it."""
        changing = np.zeros(self.design.width, bool)
        for step in self.steps.values():
            changing[self.design.slots(step.written)[1:]] = True
        return changing

    @cached_property
    def exact_in_one_sweep(self) -> bool:
        """Whether no model reads an imputed cell, so that more sweeps could add nothing."""
        return not any(
            step.compatible
            or step.guards
            or step.downstream
            or (step.fits_completed and step.effects)
            or self.changing[step.slots].any()
            for step in self.steps.values()
        )

    def describe(self) -> list[dict[str, object]]:
        """A row for each column: its kind, gaps, method and any note."""
        rows: list[dict[str, object]] = []
        for column in self.table.columns:
            name = column.name
            derived = (name in self.incomplete or name in self.steps) and self.rules[name].derive
            method = "derive" if derived else self.steps[name].target.method if name in self.steps else ""
            missing = self.margins[name].missing if column.modelled else column.missing
            rows.append(describe_column(column, missing, method, self.notes.get(name, ())))
        return rows


def describe_column(column: Column, missing: int, method: str, notes: Sequence[Note]) -> dict[str, object]:
    """As plain JSON. `note` has the words of `notes`, which follow the column's own."""
    notes = (*column.notes, *notes)
    return {
        "column": column.name,
        "kind": column.kind,
        "missing": missing,
        "method": method,
        "note": "; ".join(map(str, notes)),
        "notes": list(map(asdict, notes)),
    }

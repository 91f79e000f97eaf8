"""Everything that a chain needs to know, fixed before the first sweep."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property

import numpy as np

from micefleet.design.expressions import Expression
from micefleet.design.fields import Design
from micefleet.methods import Target, method_named
from micefleet.notes import Note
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

    @property
    def sources(self) -> tuple[str, ...]:
        """The columns whose change rewrites this one."""
        return _columns(self.derive, self.gate)

    @property
    def limits(self) -> tuple[str, ...]:
        """The columns that the bounds read."""
        return _columns(self.low, self.high)

    @property
    def bounded(self) -> bool:
        return bool(self.low or self.high)


def _columns(*expressions: Expression | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for each in expressions if each for name in each.columns))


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

    @property
    def name(self) -> str:
        return self.target.column.name

    @property
    def rewrites(self) -> tuple[str, ...]:
        """The columns that an update can change."""
        return self.name, *self.downstream


@dataclass(frozen=True)
class SlowPair:
    """A column's link with another that is seldom observed with it."""

    partner: str
    #: How many it takes to learn the link.
    sweeps: int
    #: Of the column's observed rows, those that have the partner too.
    share: float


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
    #: The model of the declared analysis.
    outcome: Step | None = None
    fit_where: Expression | None = None
    #: Rows with an observed value outside these limits are imputed, but no model learns from them.
    fences: dict[str, tuple[float, float]] = field(default_factory=dict)
    #: What the user should know about a column's treatment.
    notes: dict[str, tuple[Note, ...]] = field(default_factory=dict)
    slow_pairs: dict[str, SlowPair] = field(default_factory=dict)
    #: The shapes and rules that were found or pinned, spelled as the settings `pin` and `ignore` take them.
    found: tuple[str, ...] = ()

    @cached_property
    def incomplete(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.schema.modelled if self.margins[column.name].missing)

    @cached_property
    def keeps_cross_products(self) -> bool:
        steps = [*self.steps.values(), *filter(None, [self.outcome])]
        return any(method_named(step.target.method).linear for step in steps)

    @cached_property
    def changing(self) -> np.ndarray:
        """For each slot, whether any update rewrites it."""
        changing = np.zeros(self.design.width, bool)
        for step in self.steps.values():
            changing[self.design.slots(step.fields)[1:]] = True
        return changing

    @property
    def exact_in_one_sweep(self) -> bool:
        """Whether no model reads an imputed cell, so that more sweeps could add nothing."""
        return not any(
            step.compatible or step.guards or step.downstream or self.changing[step.slots].any()
            for step in self.steps.values()
        )

    def describe(self) -> list[dict[str, object]]:
        """A row for each column: its kind, gaps, method and any note."""
        rows: list[dict[str, object]] = []
        for column in self.schema.columns:
            name = column.name
            derived = name in self.incomplete and self.rules[name].derive
            method = self.steps[name].target.method if name in self.steps else "derive" if derived else ""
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

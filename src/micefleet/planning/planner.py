"""From the schema, margins and settings to a plan."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from micefleet.design.fields import Design, fence
from micefleet.errors import InputError
from micefleet.limits import MAX_DESIGN_WIDTH
from micefleet.methods import Target, method_named
from micefleet.methods.analysis import ANALYSIS_METHODS
from micefleet.notes import Note
from micefleet.planning.choices import bind_fit_where, bind_rules, choose_method, named_method
from micefleet.planning.dependencies import Dependencies
from micefleet.planning.encoder import Encoder
from micefleet.planning.predictors import Predictors
from micefleet.planning.rows import ObservedRows
from micefleet.planning.shapes import add_shapes
from micefleet.planning.survey import Findings, Survey
from micefleet.sampler.plan import Plan, Rule, SlowPair, Step
from micefleet.schema import Margin, Schema
from micefleet.settings import Settings


@dataclass(frozen=True)
class _Model:
    method: str
    #: Fields, by number.
    predictors: list[int]
    response: int | None
    of_analysis: bool = False


def make_plan(
    schema: Schema,
    margins: Mapping[str, Margin],
    settings: Settings,
    rows: ObservedRows,
    every_column: bool = False,
) -> Plan:
    """With `every_column`, complete columns get a model too, as filling new rows needs."""
    planner = _Planner(schema, margins, settings, every_column)
    survey = planner.survey()
    findings = survey.conclude(rows.total(survey.sums)) if survey.needed else {}
    return add_shapes(planner.plan(findings, rows.geometry.blocks), settings, partial(rows.sample, schema))


class _Planner:
    def __init__(
        self, schema: Schema, margins: Mapping[str, Margin], settings: Settings, every_column: bool
    ) -> None:
        self.schema, self.settings = schema, settings
        self.rules, self.fit_where = bind_rules(schema, settings), bind_fit_where(schema, settings)
        self.margins = {name: _within_gate(margin, self.rules[name]) for name, margin in margins.items()}
        self.encoder, self.dependencies = Encoder(schema, margins, self.rules), Dependencies(self.rules)
        self.notes: dict[str, list[Note]] = {column.name: [] for column in schema.modelled}
        self.targets = [
            name
            for name in self.notes
            if (every_column or margins[name].missing) and not self.rules[name].derive
        ]
        for name in list(self.targets):
            if not len(margins[name].support):
                cause = f"Column {name!r} has no observed value to learn from"
                remedy = "widen fit_where or narrow reimpute, or set its kind to id"
                self._give_up(name, InputError(f"{cause}; {remedy}."))

    def _give_up(self, name: str, error: InputError) -> None:
        """A complete column can do without a model, until new rows have a gap in it."""
        if self.margins[name].missing:
            raise error
        self.targets.remove(name)
        self.notes[name].append(Note("no_model", str(error)))

    def survey(self) -> Survey:
        return Survey.of(self.encoder, self.targets, self.settings.max_predictors, self.fit_where)

    def plan(self, findings: Findings, blocks: int) -> Plan:
        predictors = Predictors(self.encoder, self.dependencies, self.settings, findings)
        notes, models = self.notes, {}
        for name in list(self.targets):
            try:
                models[name] = self._model(name, predictors, notes[name])
            except InputError as error:
                self._give_up(name, error)
        outcome, analysis = predictors.outcome, None
        if outcome and self.settings.analysis:
            method = ANALYSIS_METHODS[self.settings.analysis.family]
            analysis = _Model(
                method, predictors.of(outcome), predictors.as_number(outcome, needed=False), True
            )
        slow_pairs = {name: SlowPair(**pair) for name, pair in findings.get("slow_pairs", {}).items()}
        steps = _Steps(self, predictors, slow_pairs)

        start_order = self.dependencies.ordered(sorted(self.targets, key=self._start_rank))
        made, unfilled = {}, set()
        for name in reversed(start_order):
            following = [other for other in self.dependencies.downstream(name) if self.margins[other].missing]
            unfilled |= steps.fields_reading(name, *following)
            made[name] = steps.make(name, models[name], unfilled)
        first = [name for name in self.settings.visit_order if name in made]
        fences = {
            column.name: limits
            for column in self.schema.modelled
            if not column.categorical and (limits := fence(self.margins[column.name]))
        }
        for name, (low, high) in fences.items():
            text = f"rows outside {low:.3g} to {high:.3g} are not fitted on"
            notes[name].append(Note("outliers", text, {"low": low, "high": high}))
        return Plan(
            self.schema,
            self.margins,
            steps.design,
            self.rules,
            {name: made[name] for name in self.dependencies.ordered([*first, *self.targets])},
            start_order,
            self.settings.seed,
            blocks,
            steps.make(outcome, analysis, set()) if outcome and analysis else None,
            self.fit_where,
            fences,
            {name: tuple(each) for name, each in notes.items() if each},
            {
                name: pair
                for name, pair in slow_pairs.items()
                if steps.reads(models[name], pair.partner) and steps.reads(models[pair.partner], name)
            },
        )

    def _start_rank(self, name: str) -> tuple[int, float]:
        """Of columns with as many gaps, the coarser comes later, since it may be a recoding of the finer."""
        return self.margins[name].missing, -(len(self.schema[name].levels) or math.inf)

    def _model(self, name: str, predictors: Predictors, notes: list[Note]) -> _Model:
        fields = predictors.of(name)
        width = 1 + sum(len(predictors.fields[number].names) for number in fields)
        method, note = choose_method(self.schema[name], self.margins[name], self.settings, width)
        notes += [note] if note else []
        if count := predictors.selects(name):
            notes.append(Note("predictors_selected", f"{count} predictors selected", {"count": count}))
        return _Model(method, fields, predictors.as_number(name, needed=method_named(method).linear))


def _within_gate(margin: Margin, rule: Rule) -> Margin:
    """The value that stands for a closed gate is never drawn for an open one."""
    inside = margin.support[margin.support != rule.otherwise]
    return replace(margin, support=inside) if 0 < len(inside) < len(margin.support) else margin


class _Steps:
    """Makes steps, once every field is known."""

    def __init__(self, planner: _Planner, predictors: Predictors, slow_pairs: Mapping[str, SlowPair]) -> None:
        self._slow_pairs = slow_pairs
        self._planner, self._predictors, self.design = planner, predictors, Design(tuple(predictors.fields))
        if self.design.size > MAX_DESIGN_WIDTH:
            raise InputError(
                f"The models need {self.design.size:,} design columns, over the limit of "
                f"{MAX_DESIGN_WIDTH:,}; merge levels, or set unneeded columns to kind id."
            )

    @cached_property
    def _readers(self) -> dict[str, list[int]]:
        readers: dict[str, list[int]] = {name: [] for name in self._planner.rules}
        for number, field in enumerate(self.design.fields):
            for source in field.sources:
                readers[source].append(number)
        return readers

    @cached_property
    def _gaps(self) -> list[int]:
        """For each field, the most gaps that any of its sources has to be drawn."""
        planner = self._planner
        drawn = {name: planner.margins[name].missing for name in planner.targets}
        return [max(drawn.get(source, 0) for source in field.sources) for field in self.design.fields]

    def fields_reading(self, *names: str) -> set[int]:
        return {number for name in names for number in self._readers[name]}

    def reads(self, model: _Model, name: str) -> bool:
        return method_named(model.method).uses_predictors and not self.fields_reading(name).isdisjoint(
            model.predictors
        )

    def make(self, name: str, model: _Model, unfilled: set[int]) -> Step:
        dependencies, outcome = self._planner.dependencies, self._predictors.outcome
        downstream, compatible = dependencies.downstream(name), self._predictors.needs_compatible_draws(name)
        # A compatible draw meets the outcome through the analysis. The start has none yet, and may use it.
        unseen = (outcome, *dependencies.downstream(outcome)) if outcome and compatible else ()
        barred, readable = self.fields_reading(*unseen), self._predictors.readable(name)
        return Step(
            self._target(name, model),
            self.design.slots(number for number in model.predictors if number not in barred),
            self.design.slots(number for number in model.predictors if number not in unfilled),
            downstream,
            tuple(sorted(self.fields_reading(name, *downstream))),
            dependencies.guards(name),
            compatible,
            fits_completed=compatible or model.of_analysis,
            predictors=tuple(other for other in readable if other not in unseen),
            named_terms=self._planner.settings.column(name).predictors is not None,
        )

    def _target(self, name: str, model: _Model) -> Target:
        column, margin, settings = (
            self._planner.schema[name],
            self._planner.margins[name],
            self._planner.settings,
        )
        gaps = max((self._gaps[number] for number in model.predictors), default=0)
        overlap = max(1 - gaps / max(margin.observed, 1), 0)
        # The margins also count rows that are gated or held out, which can hide how little a pair overlaps.
        if (pair := self._slow_pairs.get(name)) and self.reads(model, pair.partner):
            overlap = min(overlap, pair.share)
        target = Target(
            column,
            margin,
            model.method,
            named=bool(named_method(column, settings)),
            delta=settings.column(name).delta,
            overlap=overlap,
            unshrunk=tuple(self.design.slots(self._predictors.declared(name, model.predictors))[1:].tolist()),
        )
        if model.response is None:
            return target
        slot = self.design.spans[model.response].start
        return replace(
            target, slot=slot, centre=float(self.design.centres[slot]), scale=float(self.design.scales[slot])
        )

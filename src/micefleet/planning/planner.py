"""From the schema, margins and settings to a plan."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial

from micefleet.design.expressions import Expression, Values
from micefleet.design.fields import Field, LevelMeans, fence
from micefleet.errors import InputError
from micefleet.grammar import parse_formula
from micefleet.methods import method_named
from micefleet.methods.analysis import ANALYSIS_METHODS
from micefleet.notes import Note
from micefleet.planning.choices import (
    bind_fit_where,
    bind_rules,
    choose_method,
    named_method,
    refuse_bounds_for_censoring,
)
from micefleet.planning.dealing import deal_groups
from micefleet.planning.dependencies import Dependencies
from micefleet.planning.encoder import Encoder
from micefleet.planning.groups.effects import add_effects
from micefleet.planning.groups.finding import find_grouping
from micefleet.planning.groups.roles import with_notes, with_rules
from micefleet.planning.groups.sample import sample_groups
from micefleet.planning.predictors import Predictors
from micefleet.planning.relations.adoption import Ruled, adopt_rules
from micefleet.planning.rows import ObservedRows, StripeSum
from micefleet.planning.settling import slow_interactions
from micefleet.planning.shapes import add_shapes
from micefleet.planning.steps import Model, Steps, start_order
from micefleet.planning.study import check_weights, survival_fields, with_implied_groups, with_separate_models
from micefleet.planning.survey import Findings, Survey
from micefleet.planning.systems import Systems, keep_signs
from micefleet.planning.views import View, Views
from micefleet.sampler.block import hidden_values
from micefleet.sampler.groups import Grouping
from micefleet.sampler.plan import Plan, Rule, SlowPair, Step
from micefleet.schema import Margin, Schema
from micefleet.settings import Settings


def make_plan(
    schema: Schema,
    margins: Mapping[str, Margin],
    settings: Settings,
    rows: ObservedRows,
    every_column: bool = False,
    moves: bool = True,
    fit: Plan | None = None,
) -> Plan:
    """With `every_column`, complete columns get a model too, as filling new rows needs.

    Without `moves` each step is a column's own, as in the logs of a store of format 1.
    The groups of a `fit` to the same rows are taken as they are.
    """
    sample = cache(partial(rows.sample, schema))
    check_weights(settings, schema, margins)
    settings = with_implied_groups(settings, schema, margins, rows)
    if moves and not every_column:
        refuse_bounds_for_censoring(bind_rules(schema, settings), schema, lambda: sample().values)
    grouping = fit.grouping if fit else find_grouping(schema, margins, settings, rows, sample)
    ruled = adopt_rules(
        schema, margins, settings, rows, sample, every_column, grouping.unfilled if grouping else ()
    )
    grouping = grouping and with_rules(grouping, ruled, every_column)
    planner = _Planner(
        ruled, settings, every_column, grouping, survival_fields(settings, schema, margins, rows)
    )
    survey = planner.survey()
    findings = (
        survey.conclude(rows.total(partial(_with_hidden, ruled.hidden, survey.sums))) if survey.needed else {}
    )
    dealing = deal_groups(grouping, rows) if grouping else None
    plan = planner.plan(findings, len(dealing.sizes) if dealing else rows.geometry.blocks, moves)
    plan = replace(
        add_shapes(_with_views_kept(plan), settings, sample, grouping), schema=plan.schema, hidden=plan.hidden
    )
    if grouping:
        plan = with_notes(replace(plan, grouping=grouping, dealing=dealing), grouping)
        if plan.steps:
            random = parse_formula(settings.analysis.formula).random if settings.analysis else ()
            plan = add_effects(plan, sample_groups(schema, grouping, rows), rows, random)
    return with_separate_models(plan, settings.by) if settings.by else plan


def _with_views_kept(plan: Plan) -> Plan:
    """Each move's view as a hidden column, so that its shapes are looked for like any column's."""
    columns = (*plan.schema.columns, *(plan.steps[name].target.column for name in plan.moves))
    hidden = plan.hidden | {name: plan.views[name] for name in plan.moves}
    return replace(plan, schema=replace(plan.schema, columns=columns), hidden=hidden)


def _with_hidden(
    hidden: Mapping[str, Expression], summarise: StripeSum, values: Values, start: int
) -> object:
    return summarise({**values, **hidden_values(hidden, values)}, start)


class _Planner:
    def __init__(
        self,
        ruled: Ruled,
        settings: Settings,
        every_column: bool,
        grouping: Grouping | None,
        survival: tuple[Field, ...],
    ) -> None:
        self.survival = survival
        self.constant = grouping.constant if grouping else {}
        self.ids, unfilled = (grouping.keyed, grouping.unfilled) if grouping else ((), ())
        self.ruled, self.settings, self.every_column = ruled, settings, every_column
        self.systems, self.fit_where = Systems(ruled), bind_fit_where(ruled.schema, settings)
        self.systems.keep_signs(settings)
        margins = ruled.margins
        self.encoder, self.dependencies = (
            Encoder(ruled.schema, margins, ruled.rules, self.ids),
            Dependencies(ruled.rules),
        )
        self.margins = ruled.margins = {
            name: _within_gate(each, ruled.rules[name]) for name, each in margins.items()
        }
        self.notes: dict[str, list[Note]] = {column.name: [] for column in ruled.schema.modelled}
        for name, note in ruled.notes:
            self.notes[name].append(note)
        self.targets = [
            name
            for name in self.notes
            if (every_column or margins[name].missing)
            and name not in unfilled
            and (not ruled.rules[name].derive or ruled.rules[name].partial)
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

    def plan(self, findings: Findings, blocks: int, moves: bool) -> Plan:
        ruled, notes, models = self.ruled, self.notes, {}
        predictors = Predictors(
            self.encoder, self.dependencies, self.settings, findings, set(ruled.hidden), self.survival
        )
        for name in list(self.targets):
            try:
                models[name] = self._model(name, predictors, notes[name], format_1=not moves)
            except InputError as error:
                self._give_up(name, error)
        views = list(self._views(models, predictors)) if moves else []
        models |= {view.column.name: self._view_model(view, models, predictors) for view in views}
        outcome, analysis = predictors.outcome, None
        if outcome and self.settings.analysis:
            method = ANALYSIS_METHODS[self.settings.analysis.family]
            analysis = Model(
                method, predictors.of_analysis(), predictors.as_number(outcome, needed=False), True
            )
        slow_pairs = {name: SlowPair(**pair) for name, pair in findings.get("slow_pairs", {}).items()}
        steps = Steps(
            ruled, self.settings, self.dependencies, self.systems, predictors, slow_pairs, self.targets, views
        )

        starting = self.dependencies.ordered(sorted(self.targets, key=self._start_rank))
        made, unfilled = (
            {view.column.name: steps.of_view(view, models[view.column.name]) for view in views},
            set(),
        )
        for name in reversed(starting):
            following = [other for other in self.dependencies.downstream(name) if self.margins[other].missing]
            unfilled |= steps.fields_reading(name, *following)
            made[name] = steps.of_column(name, models[name], unfilled)
        fences = {
            column.name: limits
            for column in ruled.schema.modelled
            if not (column.categorical or column.name in self.ids)
            and (limits := fence(self.margins[column.name]))
        }
        for name, (low, high) in fences.items():
            text = f"rows outside {low:.3g} to {high:.3g} are not fitted on"
            notes[name].append(Note("outliers", text, {"low": low, "high": high}))
        slow = [
            (name, pair)
            for name, pair in slow_pairs.items()
            if steps.reads(models[name], pair.partner) and steps.reads(models[pair.partner], name)
        ]
        if outcome and analysis and not (ruled.schema[outcome].categorical or self.survival):
            terms = [
                predictors.fields[number] for number in predictors.declared(outcome, analysis.predictors)
            ]
            terms = [field for field in terms if not isinstance(field, LevelMeans)]
            slow += slow_interactions(terms, outcome, ruled.specimen().values, ruled.schema.rows).items()
        return Plan(
            ruled.schema,
            self.margins | {view.column.name: view.margin for view in views},
            steps.design,
            ruled.rules | {view.column.name: Rule() for view in views},
            self._in_visit_order(made, views),
            start_order(starting, views),
            self.settings.seed,
            blocks,
            steps.of_column(outcome, analysis, set()) if outcome and analysis else None,
            self.fit_where,
            fences,
            {name: tuple(each) for name, each in notes.items() if each},
            {name: pair for name, pair in sorted(slow, key=lambda each: each[1].sweeps) if name in made},
            found=tuple(relation.label for relation in ruled.relations),
            relations=tuple(ruled.relations),
            systems=self.systems.all,
            hidden=ruled.hidden,
            views=steps.formulas,
            survey=tuple(self.settings.survey.columns.values()) if self.settings.survey else (),
        )

    def _in_visit_order(self, made: Mapping[str, Step], views: list[View]) -> dict[str, Step]:
        """Each column comes after the moves that fill it."""
        first = [name for name in self.settings.visit_order if name in self.targets]
        steps = [
            made[each]
            for name in self.dependencies.ordered([*first, *self.targets])
            for each in (*(view.column.name for view in views if view.move.columns[0] == name), name)
        ]
        # A gate that opens, or a lookup's new entry, changes a source of an equation without solving it.
        rules = [
            self.ruled.rules[name] for each in self.systems.all for name in (*each.unknowns, *each.derived)
        ]
        if steps and any(rule.gate or rule.partial for rule in rules):
            steps[-1] = replace(steps[-1], reconciles=True)
        return {step.name: step for step in steps}

    def _views(self, models: Mapping[str, Model], predictors: Predictors) -> Iterator[View]:
        ruled, views = self.ruled, Views(self.ruled, self.systems, self.dependencies, self.every_column)
        yield from views.pairs(set(models))
        for name, model in models.items():
            plain = not (
                named_method(ruled.schema[name], self.settings) or predictors.needs_compatible_draws(name)
            )
            if (
                plain
                and name not in self.constant
                and ruled.schema[name].categorical
                and method_named(model.method).uses_donors
            ):
                yield from views.within_strata(name)
        distances: list[tuple[tuple[float, ...], View]] = []
        for pair in ruled.ordered_pairs():
            for view in views.distances(
                pair, {name for name in pair if name in models and self._is_plain(name, predictors)}
            ):
                name = view.move.columns[0]
                # Upward from the least, then downward from the greatest.
                sign, height = -1 if name == pair[0] else 1, len(ruled.rules[name].above)
                distances.append(((-sign, sign * height, sign * self.margins[name].mean), view))
                ruled.round_like_observed([name])
                keep_signs(ruled, [name], self.settings)
        yield from (view for _, view in sorted(distances, key=lambda each: each[0]))

    def _is_plain(self, name: str, predictors: Predictors) -> bool:
        """Whether nothing but its bounds says how a column is to be drawn."""
        given, column = self.settings.column(name), self.ruled.schema[name]
        shaped = (
            named_method(column, self.settings)
            or given.predictors is not None
            or given.exclude
            or given.delta
        )
        ruled = self.ruled.rules[name].derive or name in self.systems.slopes or name in self.constant
        return not (shaped or ruled or predictors.needs_compatible_draws(name))

    def _view_model(self, view: View, models: Mapping[str, Model], predictors: Predictors) -> Model:
        fields = predictors.of_move(view, [models[name].predictors for name in view.move.columns])
        method = models[view.move.columns[0]].method if view.column.categorical else "pmm"
        response = predictors.of_view(view.column.name, view.margin) if method_named(method).linear else None
        return Model(
            method, fields, response, strata=predictors.codes(view.strata.text) if view.strata else None
        )

    def _start_rank(self, name: str) -> tuple[int, float]:
        """Of columns with as many gaps, the coarser comes later, since it may be a recoding of the finer."""
        return self.margins[name].missing, -(len(self.ruled.schema[name].levels) or math.inf)

    def _model(self, name: str, predictors: Predictors, notes: list[Note], format_1: bool) -> Model:
        fields = predictors.of(name)
        width = 1 + sum(len(predictors.fields[number].names) for number in fields)
        method, note = choose_method(
            self.ruled.schema[name], self.margins[name], self.settings, width, format_1
        )
        notes += [note] if note else []
        if count := predictors.selects(name):
            notes.append(Note("predictors_selected", f"{count} predictors selected", {"count": count}))
        return Model(method, fields, predictors.as_number(name, needed=method_named(method).linear))


def _within_gate(margin: Margin, rule: Rule) -> Margin:
    """The value that stands for a closed gate is never drawn for an open one."""
    inside = margin.support[margin.support != rule.otherwise]
    return replace(margin, support=inside) if 0 < len(inside) < len(margin.support) else margin

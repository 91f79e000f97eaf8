"""What a study's design asks of the models: a survey, separate arms, a cohort's times, or groups."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from micefleet.design.expressions import Values, has_numeric_labels
from micefleet.design.fields import ByLevel, Field
from micefleet.design.survival import CumulativeHazard, RiskPlaces, Survival
from micefleet.errors import InputError, suggestion
from micefleet.grammar import parse_formula
from micefleet.notes import Note
from micefleet.planning.encoder import MOST_INDICATORS
from micefleet.planning.rows import ObservedRows
from micefleet.planning.widening import widened
from micefleet.sampler.groups import key_of
from micefleet.sampler.identities import keys_within
from micefleet.sampler.plan import Plan, Step
from micefleet.schema import Margin, Schema
from micefleet.settings import Settings

MOST_ARMS = 100
# Of a declared Cox model: the times of events that a stratum tells apart, and those that all strata do.
_TIMES, _TIMES_IN_ALL = (20, 1_000), 50_000


def check_study(schema: Schema, settings: Settings) -> None:
    """Before anything is written."""
    roles = (
        {f"survey.{role}": name for role, name in settings.survey.columns.items()} if settings.survey else {}
    )
    for key, name in (roles | {"by": settings.by} if settings.by else roles).items():
        if name not in schema:
            raise InputError(
                f"The table has no column {name!r}, which {key} names; {suggestion(name, schema.positions)}"
            )
        column = schema[name]
        if column.missing or settings.column(name).reimpute:
            raise InputError(
                f"Column {name!r} has gaps, but {key} needs none; fill them, or leave those rows out."
            )
        if key in ("by", "survey.weights") and not column.modelled:
            raise InputError(
                f"Column {name!r} is carried through ({column.reason}), so {key} cannot use it; set its kind."
            )
        if key == "survey.weights" and (column.kind == "datetime" or not has_numeric_labels(column)):
            raise InputError(f"Column {name!r} holds no numbers, so it cannot be the weights; name another.")
    ids = parse_formula(settings.analysis.formula).ids if settings.analysis else ()
    for name in ids:
        if settings.groups is not None and schema[name].name not in settings.groups:
            raise InputError(
                f"The analysis has random terms for {name!r}, which is not in groups; add it there."
            )
        schema[name]
    if len(ids) > 3:
        raise InputError("The analysis has random terms for more than 3 columns; declare the main ones.")


def with_implied_groups(
    settings: Settings, schema: Schema, margins: Mapping[str, Margin], rows: ObservedRows
) -> Settings:
    """A mixed model's groups or else a survey's units, unless the user names others."""
    if settings.groups is not None:
        return settings
    ids = parse_formula(settings.analysis.formula).ids if settings.analysis else ()
    if not ids and (survey := settings.survey):
        named = [name for name in (survey.strata, survey.units) if name]
        strata = survey.strata and (
            survey.strata not in margins or len(margins[survey.strata].support) > MOST_INDICATORS
        )
        units = False
        if survey.units:
            own, pairs = (
                len(np.unique(np.concatenate(each))) for each in rows.total(partial(_units, named), named)
            )
            units = pairs < schema.rows
            strata = strata or (units and own < pairs)
        ids = tuple(str(name) for name, wanted in ((survey.strata, strata), (survey.units, units)) if wanted)
    return settings.model_copy(update={"groups": ids}) if ids else settings


def _units(names: list[str], values: Values, start: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """A stripe's ids of units, and their pairs with strata."""
    own = values[key_of(names[-1])]
    return [np.unique(own)], [np.unique(keys_within(own, values[key_of(names[0])]))]


def check_weights(settings: Settings, schema: Schema, margins: Mapping[str, Margin]) -> None:
    if settings.survey and (name := settings.survey.weights):
        values = np.array(schema[name].levels or margins[name].quantiles, float)
        if values.min() < 0 or not values.max() > 0:
            raise InputError(f"Column {name!r} has weights below zero, or none above; correct them.")


def survival_fields(
    settings: Settings, schema: Schema, margins: Mapping[str, Margin], rows: ObservedRows
) -> tuple[Field, ...]:
    """Of a declared Cox model: its `RiskPlaces` and its `CumulativeHazard`."""
    if not settings.analysis or not (formula := parse_formula(settings.analysis.formula)).times:
        return ()
    survival = Survival.bind(formula, schema, margins)
    most = int(np.clip(_TIMES_IN_ALL // survival.stratum_count, *_TIMES))
    if survival.stratum_count > _TIMES_IN_ALL:
        raise InputError(f"The analysis has over {_TIMES_IN_ALL:,} strata; declare it with fewer.")
    times = _thinned(np.concatenate(rows.total(partial(_event_times, survival))), most)
    if not len(times):
        raise InputError(f"{survival.label} has no observed event; check how the event is coded.")
    return RiskPlaces.of(survival, times), CumulativeHazard.of(survival, times, rows.sample(schema).values)


def _event_times(survival: Survival, values: Values, start: int) -> list[np.ndarray]:
    survival.check(spells := survival.evaluate(values))
    return [_thinned(spells[0, (spells[3] == 1) & np.isfinite(spells[0])], _TIMES[1])]


def _thinned(times: np.ndarray, most: int) -> np.ndarray:
    """Evenly spaced among the distinct ones, down from the last."""
    distinct = np.unique(times)
    return distinct[::-1][:: max(-(-len(distinct) // most), 1)][::-1].copy()


def with_separate_models(plan: Plan, name: str) -> Plan:
    """For each level of a column. Shapes and group effects were found on all levels together."""
    column, values = plan.schema[name], plan.margins[name].support
    if len(values) > MOST_ARMS:
        raise InputError(
            f"Column {name!r} has over {MOST_ARMS} values, too many for by; name it in groups instead."
        )
    labels = [column.levels[int(code)] for code in values] if column.levels else column.to_stored(values)
    label, cuts = f"level of {name}", (values[1:] + values[:-1]) / 2
    plan = widened(
        plan, [ByLevel(label, (label,), (name,), np.zeros(1), np.ones(1), tuple(map(str, labels)), cuts)]
    )
    number = len(plan.design.fields) - 1

    def separate(step: Step) -> Step:
        if name in step.rewrites:
            return replace(step, fields=(*step.fields, number))
        return replace(step, target=replace(step.target, by=plan.design.spans[number].start))

    note = Note("by", f"each of its {len(values)} levels has models of its own", {"levels": len(values)})
    return replace(
        plan,
        steps={own: separate(step) for own, step in plan.steps.items()},
        outcome=plan.outcome and separate(plan.outcome),
        notes=plan.notes | {name: (*plan.notes.get(name, ()), note)},
    )

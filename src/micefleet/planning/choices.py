"""Each column's method and rules, checked against the schema before anything is written."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

import numpy as np

from micefleet.design.expressions import Expression, Values, condition, level_code
from micefleet.errors import InputError
from micefleet.methods import CENSORED, DEFAULT_METHODS, method_named
from micefleet.notes import Note
from micefleet.planning.groups.declared import check_declared
from micefleet.planning.relations.labels import read_labels
from micefleet.planning.study import check_study
from micefleet.sampler.plan import Rule
from micefleet.schema import Column, Margin, Schema
from micefleet.settings import ColumnSettings, Settings
from micefleet.settings.imputation import as_expression

_MODEL_KEYS = ("method", "predictors", "exclude", "delta")
_FEWEST_OUTSIDE, _MOST_INSIDE = 5, 0.1


def check_choices(schema: Schema, settings: Settings) -> None:
    for kind, name in settings.methods.items():
        if kind not in method_named(name).kinds:
            remedy = f"use {DEFAULT_METHODS[kind]}" if kind in DEFAULT_METHODS else "they take no method"
            raise InputError(f"The method {name} does not suit {kind} columns; {remedy}.")
    for name, given in settings.columns.items():
        if given.kind == "drop":
            continue
        _check_column(schema[name], given)
        for other in given.exclude:
            schema[other]
        bind_shift(name, given, schema)
        if given.reimpute:
            condition(given.reimpute, schema, f"reimpute of column {name!r}")
    for name in settings.visit_order:
        schema[name]
        if settings.visit_order.count(name) > 1:
            raise InputError(f"Column {name!r} is twice in visit_order; list it once.")
    check_declared(schema, settings)
    check_study(schema, settings)
    bind_rules(schema, settings)
    bind_fit_where(schema, settings)
    read_labels(settings.pin, schema, "pin")
    read_labels(settings.ignore, schema, "ignore")


def _check_column(column: Column, given: ColumnSettings) -> None:
    subject = f"Column {column.name!r}"
    used = [
        key
        for key in (*_MODEL_KEYS, "bounds", "only_where", "derive", "reimpute", "censored")
        if getattr(given, key)
    ]
    if used and not column.modelled:
        raise InputError(
            f"{subject} is carried through ({column.reason}), so {used[0]} cannot apply; "
            "give it another kind."
        )
    if given.derive and (clash := [key for key in used if key in _MODEL_KEYS]):
        raise InputError(f"{subject} is derived, so {clash[0]} cannot apply; remove one of the two.")
    if given.method and column.kind not in method_named(given.method).kinds:
        what = f"{column.kind} with {len(column.levels)} levels" if column.categorical else column.kind
        raise InputError(
            f"{subject} is {what}, which the method {given.method} does not suit; "
            f"use {DEFAULT_METHODS[column.kind]}, or set its kind."
        )
    if column.categorical and (given.bounds or given.censored):
        raise InputError(
            f"{subject} is {column.kind}, but {'bounds' if given.bounds else 'limits'} need numbers "
            "or dates; remove them, or set its kind."
        )
    if column.kind == "nominal" and given.delta:
        raise InputError(
            f"{subject} is nominal, so a delta has no direction; remove it, or make the column ordinal."
        )
    if given.otherwise is not None and not given.only_where:
        raise InputError(f"{subject} has an otherwise value but no only_where; say where the column applies.")


def named_method(column: Column, settings: Settings) -> str | None:
    given = settings.column(column.name)
    return CENSORED if given.censored else given.method or settings.methods.get(column.kind)


def bind_shift(name: str, given: ColumnSettings, schema: Schema) -> Expression | None:
    """A delta that is an expression."""
    if not isinstance(given.delta, str):
        return None
    try:
        shift = Expression.bind(given.delta, schema)
    except InputError as error:
        raise InputError(f"Cannot use the delta of column {name!r}. {error.marked}") from None
    if name in shift.columns:
        raise InputError(f"The delta of column {name!r} depends on the column itself; use other columns.")
    return shift


def choose_method(
    column: Column, margin: Margin, settings: Settings, width: int, format_1: bool
) -> tuple[str, Note | None]:
    """The method for a model of `width` design columns, and a note if it is not the one expected."""
    named, note = named_method(column, settings), None
    method, levels = named or DEFAULT_METHODS[column.kind], int(np.count_nonzero(margin.counts))
    objection = method_named(method).objection(column, levels, width)
    # A store of format 1 is planned again, and its logs hold the methods of its day.
    if not (objection or named or format_1):
        objection = method_named(method).better_default(levels, width, margin.observed)
    if objection:
        cause, other = objection
        if named and margin.missing:
            raise InputError(f"Column {column.name!r} has {cause}; use {other}.")
        note = Note("method_replaced", f"it has {cause}, so {other} is used", {"method": method})
        method = other
    if settings.column(column.name).delta and column.categorical and not method_named(method).applies_delta:
        raise InputError(
            f"Column {column.name!r} has a delta, but {method} has no log odds to shift; "
            f"use {DEFAULT_METHODS[column.kind]}."
        )
    return method, note


def bind_fit_where(schema: Schema, settings: Settings) -> Expression | None:
    if not settings.fit_where:
        return None
    expression = condition(settings.fit_where, schema, "setting fit_where")
    for name in expression.columns:
        if schema[name].missing or settings.column(name).reimpute:
            raise InputError(
                f"Column {name!r} has gaps, so fit_where cannot depend on it; use complete columns."
            )
    return expression


def bind_rules(schema: Schema, settings: Settings) -> dict[str, Rule]:
    """A rule for every modelled column, each after its sources."""
    return sources_first(
        {column.name: _rule(column, settings.column(column.name), schema) for column in schema.modelled}
    )


def rebind_rules(rules: Mapping[str, Rule], schema: Schema, settings: Settings) -> dict[str, Rule]:
    """`rules`, with what the user declared bound again to a schema that has more levels."""
    rebound = dict(rules)
    for name in rules.keys() & settings.columns.keys():
        own = _rule(schema[name], settings.column(name), schema)
        derive = own.derive or rules[name].derive
        rebound[name] = replace(
            rules[name], derive=derive, gate=own.gate, low=own.low, high=own.high, censored=own.censored
        )
    return rebound


def sources_first(rules: dict[str, Rule]) -> dict[str, Rule]:
    try:
        order = list(TopologicalSorter({name: rule.sources for name, rule in rules.items()}).static_order())
    except CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise InputError(
            f"Columns depend on each other through derive or only_where ({cycle}); break the cycle."
        ) from None
    return {name: rules[name] for name in order}


def _rule(column: Column, given: ColumnSettings, schema: Schema) -> Rule:
    derive = Expression.bind(given.derive, schema) if given.derive else None
    labelled = any(isinstance(level, str) for level in column.levels)
    if derive and labelled and not (derive.condition and len(column.levels) == 2):
        raise InputError(
            f"Column {column.name!r} holds labels, but derive gives numbers; "
            "use numbers, or two levels and a condition."
        )
    low, high, *censored = (
        None if bound is None else Expression.bind(as_expression(bound), schema)
        for bound in (*(given.bounds or (None, None)), *(given.censored or ()))
    )
    if any(column.name in each.columns for each in (low, high, *censored) if each):
        raise InputError(
            f"The bounds of column {column.name!r} depend on the column itself; use other columns."
        )
    gate = (
        condition(given.only_where, schema, f"only_where of column {column.name!r}")
        if given.only_where
        else None
    )
    return Rule(derive, gate, _otherwise(column, given, schema), low, high, censored=tuple(censored))


def _otherwise(column: Column, given: ColumnSettings, schema: Schema) -> float:
    if given.otherwise is None:
        return np.nan
    if column.categorical:
        return float(level_code(column.name, column.levels, given.otherwise))
    expression = Expression.bind(as_expression(given.otherwise), schema)
    if not expression.columns:
        value = expression.evaluate({}).reshape(1) - column.origin
        held = float(column.to_working(column.to_stored(value))[0])
        if np.isclose(held, value[0], rtol=1e-6):
            return held
    raise InputError(
        f"Column {column.name!r} cannot hold the otherwise value {given.otherwise!r}; "
        "give one of its own type."
    )


def refuse_bounds_for_censoring(
    rules: Mapping[str, Rule], schema: Schema, sample: Callable[[], Values]
) -> None:
    """A model of the observed values knows nothing of gaps that all lie beyond them."""
    for name, rule in rules.items():
        if rule.derive or rule.censored or not (rule.low or rule.high):
            continue
        own = sample()[name] + schema[name].origin
        low = rule.low.evaluate(sample()) if rule.low else -np.inf
        high = rule.high.evaluate(sample()) if rule.high else np.inf
        inside, outside = np.sum((low < own) & (own < high)), np.sum((own < low) | (own > high))
        judged = inside + outside + np.sum((own == low) | (own == high))
        if outside >= max(_FEWEST_OUTSIDE, judged / 2) and inside <= _MOST_INSIDE * judged:
            raise InputError(
                f"The bounds of column {name!r} exclude {1 - inside / judged:.0%} of its observed values; "
                "if its gaps lie beyond a limit, as of detection, write censored in place of bounds."
            )

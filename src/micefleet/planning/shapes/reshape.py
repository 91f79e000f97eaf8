"""A plan of straight lines, given shapes. Found and pinned ones take the same way in."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from micefleet.design.curves import CurveField, Smooth
from micefleet.design.fields import Field, code_field
from micefleet.methods import MATCHING, NORMAL, method_named
from micefleet.notes import Note
from micefleet.planning.shapes import labels
from micefleet.planning.shapes.catalogue import Catalogue
from micefleet.planning.shapes.labels import Shape, Shapes
from micefleet.planning.widening import widened
from micefleet.sampler.plan import Plan, Step

_RESPONSES = {labels.LOG, labels.SHIFTED_LOG, labels.SPIKES, labels.UNEVEN, labels.MODES, labels.CLOSE_FIT}


def possible(step: Step, shapes: Iterable[Shape], catalogue: Catalogue) -> set[Shape]:
    """Those that this step and these rows allow, since a pin may be from another night's."""
    plan, target, method = catalogue.plan, step.target, method_named(step.target.method)
    if not method.takes_terms:
        return set()

    def allowed(shape: Shape) -> bool:
        if any(part.column is not None and part.column not in step.predictors for part in shape):
            return False
        if labels.is_term(shape):
            return catalogue.offers(step.name, shape)
        if shape in _RESPONSES:
            if (
                not method.takes_response
                or target.column.categorical
                or len(catalogue.column(step.name).values) < 2
            ):
                return False
            if shape in (labels.LOG, labels.SHIFTED_LOG):
                return shape in catalogue.column(step.name).scales
            return bool(catalogue.column(step.name).ends) if shape == labels.SPIKES else True
        if shape == labels.NORMAL_DRAWS:
            return method.takes_response and not (target.named or target.column.categorical)
        matchable = target.column.kind == "nominal" and (not target.named or target.method == MATCHING)
        if shape[0].kind == labels.WITHIN:
            return matchable and not target.strata and plan.schema[str(shape[0].column)].categorical
        return matchable if shape == labels.MATCHED else True

    return set(filter(allowed, shapes))


def reshape(shapes: Shapes, catalogue: Catalogue) -> Plan:
    plan = catalogue.plan
    if not (shapes := {name: shapes[name] for name in plan.steps if shapes.get(name)}):
        return plan
    wanted = {
        (name, shape): catalogue.field(name, shape, own)
        if labels.is_term(shape)
        else code_field(str(shape[0].column))
        for name, own in shapes.items()
        for shape in own
        if labels.is_term(shape) or shape[0].kind == labels.WITHIN
    }
    # Beside a curve, the straight line's slope is arbitrary. So if the curve is held level, so is the line.
    levelled: dict[tuple[str, Shape], Field] = {
        (name, line): catalogue.field(name, line, set())
        for (name, shape), field in wanted.items()
        if len(shape) == 1 and any(_key(field)[1:])
        for line in [(labels.Part("", shape[0].column),)]
    }
    wanted |= levelled
    added = {_key(field): field for field in sorted(wanted.values(), key=_key)}
    straight, plan = plan.design.fields, widened(plan, added.values())
    design, numbers = plan.design, {text: len(straight) + place for place, text in enumerate(added)}

    def changed(step: Step, own: set[Shape]) -> Step:
        target, rewritten = step.target, set(step.rewrites)
        lines = {line for name, line in levelled if name == step.name and own}
        own, replaced = own | lines, {str(line[0].column) for line in lines}
        dropped = design.slots(at for at, field in enumerate(straight) if field.label in replaced)[1:]
        own_numbers = {
            shape: numbers[_key(wanted[step.name, shape])] for shape in own if (step.name, shape) in wanted
        }
        terms = sorted(number for shape, number in own_numbers.items() if labels.is_term(shape))
        started = _sources(plan.design.fields_in(step.start_slots)) if terms else set()
        early = [number for number in terms if started.issuperset(design.fields[number].sources)]
        unshrunk = [*target.unshrunk, *design.slots(terms)[1:].tolist()]
        for name in labels.columns_with(labels.UNSHRUNK, own):
            readers = (number for number, field in enumerate(straight) if field.sources == (name,))
            unshrunk += design.slots(readers)[1:].tolist()
        strata = [design.spans[own_numbers[shape]].start for shape in own if shape[0].kind == labels.WITHIN]
        method = (
            MATCHING
            if strata or labels.MATCHED in own
            else NORMAL
            if labels.NORMAL_DRAWS in own
            else target.method
        )
        shaped = own & _RESPONSES and method_named(method).takes_response
        target = replace(
            target,
            unshrunk=tuple(sorted(set(unshrunk))),
            strata=min(strata, default=target.strata),
            method=method,
            response=catalogue.column(step.name).response(own, target.named) if shaped else None,
        )
        following = (numbers[text] for text, field in added.items() if rewritten.intersection(field.sources))
        return replace(
            step,
            target=target,
            slots=np.append(step.slots[~np.isin(step.slots, dropped)], design.slots(terms)[1:]),
            start_slots=np.append(
                step.start_slots[~np.isin(step.start_slots, dropped)], design.slots(early)[1:]
            ),
            fields=(*step.fields, *following),
        )

    listed = {
        name: sorted(own, key=lambda shape: (labels.is_term(shape), len(shape), shape))
        for name, own in shapes.items()
    }
    found = {name: [labels.label(name, shape) for shape in own] for name, own in listed.items()}
    notes = {
        name: (
            *plan.notes.get(name, ()),
            Note("shapes", f"its model has {', '.join(map(labels.spelled, own))}", {"labels": found[name]}),
        )
        for name, own in listed.items()
    }
    return replace(
        plan,
        steps={name: changed(step, shapes.get(name, set())) for name, step in plan.steps.items()},
        outcome=plan.outcome and changed(plan.outcome, set()),
        notes=plan.notes | notes,
        found=(*plan.found, *(text for own in found.values() for text in own)),
    )


def _key(field: Field) -> tuple[Any, ...]:
    """Models share a term, unless they hold it level beyond different spans."""
    curves = field.curves if isinstance(field, CurveField) else ()
    return field.label, *(each.span for each in curves if isinstance(each, Smooth))


def without_fields(plan: Plan, step: Step, fields: Iterable[Field]) -> Step:
    dropped = {field.label for field in fields}
    numbers = (number for number, field in enumerate(plan.design.fields) if field.label in dropped)
    return replace(step, slots=step.slots[~np.isin(step.slots, plan.design.slots(numbers)[1:])])


def _sources(fields: Iterable[Field]) -> set[str]:
    return {source for field in fields for source in field.sources}

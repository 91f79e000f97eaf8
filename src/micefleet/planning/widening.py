"""More fields for a plan's design."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from micefleet.design.fields import Design, Field
from micefleet.sampler.plan import Plan, Step


def widened(plan: Plan, fields: Iterable[Field]) -> Plan:
    """The new fields come last. Indicators stand after all numbers, so their slots may move."""
    design, old = Design((*plan.design.fields, *fields)), range(len(plan.design.fields))
    moved = np.zeros(plan.design.width, np.intp)
    moved[plan.design.slots(old)] = design.slots(old)

    def changed(step: Step) -> Step:
        target = replace(
            step.target,
            slot=int(moved[step.target.slot]),
            unshrunk=tuple(moved[list(step.target.unshrunk)].tolist()),
            strata=int(moved[step.target.strata]),
        )
        effects = tuple(replace(each, slope=int(moved[each.slope])) for each in step.effects)
        return replace(
            step, target=target, effects=effects, slots=moved[step.slots], start_slots=moved[step.start_slots]
        )

    steps = {name: changed(step) for name, step in plan.steps.items()}
    return replace(plan, design=design, steps=steps, outcome=plan.outcome and changed(plan.outcome))

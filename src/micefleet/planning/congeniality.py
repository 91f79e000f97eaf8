"""Whether imputation took account of a term of an analysis. One that it ignored is biased towards zero."""

import re

from micefleet.design.fields import Field
from micefleet.design.terms import Term
from micefleet.methods import method_named
from micefleet.sampler.plan import Plan, Step


def ignores(plan: Plan, outcome: str, term: Term) -> bool:
    for name in (outcome, *term.columns):
        if (step := plan.steps.get(name)) is None:
            continue
        if name == outcome:
            respected = _models(plan, step, term)
        elif step.compatible and plan.outcome and plan.outcome.name == outcome:
            respected = _models(plan, plan.outcome, term)
        else:
            respected = (term.plain or method_named(step.target.method).flexible) and _reads(
                plan, step, outcome
            )
        if not respected:
            return True
    return False


def _reads(plan: Plan, step: Step, name: str) -> bool:
    # A column that follows the target, or that never varies, has nothing to tell it.
    needless = name in step.downstream or name not in plan.margins or len(plan.margins[name].support) == 1
    grouped = bool(plan.grouping and name in plan.grouping.keyed)
    return needless or grouped or any(name in field.sources for field in plan.design.fields_in(step.slots))


def _models(plan: Plan, step: Step, term: Term) -> bool:
    if term.plain or method_named(step.target.method).flexible:
        return all(_reads(plan, step, name) for name in term.columns)
    return any(_factors(field) == set(term.label.split(":")) for field in plan.design.fields_in(step.slots))


def _factors(field: Field) -> set[str]:
    """As a formula spells them, also where the term was found."""
    return {re.sub(r"^square\((.*)\)$", r"I(\1 ** 2)", label) for label in field.label.split(":")}

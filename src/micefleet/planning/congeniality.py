"""Whether imputation took account of a term of an analysis. One that it ignored is biased towards zero."""

import re

import numpy as np

from micefleet.design.fields import Field
from micefleet.design.terms import Term
from micefleet.grammar import Formula, quote
from micefleet.methods import method_named
from micefleet.sampler.plan import Plan, Step


def ignores(plan: Plan, formula: Formula, term: Term) -> bool:
    outcome = formula.response.node.columns[0]
    if formula.times:
        declared = plan.outcome if plan.outcome and plan.outcome.target.survival else None
        drawn = [step for step in plan.steps.values() if not set(step.rewrites).isdisjoint(term.columns)]
        return bool(drawn) and not (declared and declared.name == outcome and _models(plan, declared, term))
    for name in (outcome, *term.columns):
        if (step := plan.steps.get(name)) is None:
            continue
        if step.target.by and _is_line_by_level(plan, step, term):
            model = plan.outcome if step.compatible and plan.outcome else step
            respected = all(_reads(plan, model, other) for other in {outcome, *term.columns} - {model.name})
        elif name == outcome:
            respected = _models(plan, step, term)
        elif step.compatible and plan.outcome and plan.outcome.name == outcome:
            respected = _models(plan, plan.outcome, term)
        else:
            logged = plan.rules[name].censored and term.label == f"log({quote(name)})"
            respected = (term.plain or logged or method_named(step.target.method).flexible) and _reads(
                plan, step, outcome
            )
        if not respected:
            return True
    return False


def _is_line_by_level(plan: Plan, step: Step, term: Term) -> bool:
    """Whether a term is one column as it stands, within each level of `by`."""
    (field,) = plan.design.fields_in(np.array([step.target.by]))
    others = [factor for factor in term.factors if factor.source.columns != field.sources]
    return len(others) <= 1 and all(each.source.columns == (each.label,) for each in others)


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

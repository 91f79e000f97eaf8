"""An interaction that was found, treated like that of a declared analysis.

If y rests on z times x, then z given y and x is no regression at all: its slope and its spread both bend
with x. So z is drawn without y, and accepted by the likelihood of y's model.
"""

from dataclasses import replace

import numpy as np

from micefleet.methods import method_named
from micefleet.methods.analysis import ANALYSIS_METHODS
from micefleet.notes import Note
from micefleet.planning.settling import slow_interactions
from micefleet.planning.shapes.catalogue import Catalogue
from micefleet.planning.shapes.labels import CELLS, CLOSE_FIT, Shape, Shapes, is_term
from micefleet.planning.shapes.reshape import reshape
from micefleet.planning.shapes.selection import residuals_on
from micefleet.sampler.block import as_working
from micefleet.sampler.plan import Plan, Step

# A model with more terms than this is no simple statement of how its column arises.
_MOST_TERMS = 3
_FEWEST_ROWS = 30


def with_outcome(shapes: Shapes, catalogue: Catalogue) -> Plan:
    """Reshape. Of the models with a plain product and little else, the one that gains most leads."""
    straight = catalogue.plan
    values = {name: as_working(cells) for name, cells in catalogue.observed.values.items()}
    gains = {
        name: _gain(name, own, catalogue, values)
        for name, own in shapes.items()
        if not straight.outcome and _may_lead(catalogue, name, own)
    }
    if not gains or not gains[outcome := max(gains, key=gains.__getitem__)] > 0:
        return reshape(shapes, catalogue)
    drawn = [
        name
        for name in _columns(shapes[outcome])
        if name in straight.steps and name not in catalogue.constant
    ]
    blind = {name: {shape for shape in shapes[name] if _is_blind(shape, outcome)} for name in drawn}
    plan = reshape(shapes | blind, catalogue)
    own = plan.steps[outcome]
    leading = own
    if method_named(own.target.method).takes_response:
        # A product has long tails, where draws that keep to the observed values would flatten it.
        response = catalogue.column(outcome).response({CLOSE_FIT}, own.target.named)
        leading = replace(own, target=replace(own.target, response=response))
    seen = plan.design.slots(
        number for number, each in enumerate(plan.design.fields) if outcome in each.sources
    )

    def compatible(step: Step) -> Step:
        predictors = tuple(other for other in step.predictors if other != outcome)
        slots = step.slots[~np.isin(step.slots, seen[1:])]
        return replace(step, slots=slots, predictors=predictors, compatible=True, fits_completed=True)

    note = Note(
        "compatible", f"it is drawn to suit the interaction in the model of {outcome}", {"outcome": outcome}
    )
    terms = [catalogue.field(outcome, term, set()) for term in sorted(shapes[outcome])]
    terms += [each for each in plan.design.fields_in(own.slots) if each.label in _columns(shapes[outcome])]
    return replace(
        plan,
        steps=plan.steps | {outcome: leading} | {name: compatible(plan.steps[name]) for name in drawn},
        outcome=replace(
            own, target=replace(own.target, method=ANALYSIS_METHODS["gaussian"]), fits_completed=True
        ),
        notes=plan.notes | {name: (*plan.notes.get(name, ()), note) for name in drawn},
        slow_pairs=slow_interactions(terms, outcome, values, plan.schema.rows) | plan.slow_pairs,
    )


def _columns(shapes: set[Shape]) -> list[str]:
    return sorted({str(part.column) for shape in shapes for part in shape})


def _is_blind(shape: Shape, outcome: str) -> bool:
    """Whether a shape neither reads the outcome nor may have been found through it."""
    return all(part.column not in (outcome, None) for part in shape)


def _drawn(catalogue: Catalogue, shapes: set[Shape]) -> list[str]:
    """One row's likelihood cannot judge a value that a whole group takes."""
    return [
        name for name in _columns(shapes) if name in catalogue.plan.steps and name not in catalogue.constant
    ]


def _may_lead(catalogue: Catalogue, name: str, shapes: set[Shape]) -> bool:
    plan = catalogue.plan
    terms = all(is_term(shape) and shape[0].kind != CELLS for shape in shapes)
    plain = any(len(shape) == 2 and not any(part.kind for part in shape) for shape in shapes)
    if (
        not (terms and plain and len(shapes) <= _MOST_TERMS)
        or plan.steps[name].target.column.kind != "continuous"
    ):
        return False
    drawn = [plan.steps[each] for each in _drawn(catalogue, shapes)]
    ruled = (
        step.move or step.yields or step.downstream or step.named_terms or plan.rules[step.name].sources
        for step in (plan.steps[name], *drawn)
    )
    seeing = all(name in step.predictors for step in drawn)
    return any(step.target.margin.missing for step in drawn) and seeing and not any(ruled)


def _gain(name: str, shapes: set[Shape], catalogue: Catalogue, values: dict[str, np.ndarray]) -> float:
    """What the terms add to the log likelihood of a row that has all their columns."""
    columns = _columns(shapes)
    rows = np.flatnonzero(~np.isnan(sum(values[each] for each in (name, *columns))))
    complete = {each: values[each][rows] for each in (name, *columns)}
    if len(rows) < _FEWEST_ROWS or not (spread := complete[name].std()):
        return 0.0
    mains = [field.encode(complete) for field in catalogue.plan.design.fields if field.label in columns]
    lines = np.concatenate([np.ones((1, len(rows)), np.float32), *mains])
    products = [catalogue.field(name, term, set()).encode(complete) for term in sorted(shapes)]
    y = (complete[name] - complete[name].mean())[None] / spread
    before, after = (residuals_on(each, y).var() for each in (lines, np.concatenate([lines, *products])))
    return float(np.log(before / max(after, 1e-12)) / 2)

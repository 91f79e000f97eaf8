"""Curves, interactions and scales that the rows show, added to a plan of straight lines.

A pilot chain completes a sample. Each column's model is searched for what it lacks, the pilot goes on with
the better models, and the search is repeated while it finds more.
"""

from collections.abc import Callable

from micefleet.methods import MATCHING, method_named
from micefleet.planning.rows import Sample
from micefleet.planning.shapes.catalogue import Catalogue
from micefleet.planning.shapes.labels import Shapes, is_lasting, is_term, read_labels
from micefleet.planning.shapes.look import Look
from micefleet.planning.shapes.outcome import with_outcome
from micefleet.planning.shapes.pilot import Pilot, observe
from micefleet.planning.shapes.reshape import possible, reshape, without_fields
from micefleet.planning.shapes.screen import Screen
from micefleet.planning.shapes.search import search
from micefleet.planning.shapes.trends import trends
from micefleet.sampler.groups import Grouping
from micefleet.sampler.plan import Plan, Step
from micefleet.settings import Settings

_MOST_LOOKS = 3
# Design columns that all shapes together may add.
_MOST_ADDED = 512
_CHEAP_LEVELS = 4


def add_shapes(
    plan: Plan, settings: Settings, sample: Callable[[], Sample], grouping: Grouping | None
) -> Plan:
    """A column with a pin has just its pinned shapes, and is not searched.

    Nor is one that is constant within groups, since the tests would take each of its rows for evidence.
    """
    constant = {name: grouping.counts[level] for name, level in grouping.constant.items()} if grouping else {}
    pinned, barred = (read_labels(getattr(settings, key), plan.schema, key) for key in ("pin", "ignore"))
    searched = [
        name
        for name, step in plan.steps.items()
        if "shapes" in settings.discover
        and name not in (*pinned, *constant)
        and method_named(step.target.method).takes_terms
        and not step.named_terms
    ]
    if not (searched or pinned) or not len((observed := observe(plan, sample())).identities):
        return plan
    catalogue, barred = (
        Catalogue(plan, observed, constant),
        {name: barred.get(name, set()) for name in plan.steps},
    )
    pinned |= dict.fromkeys(searched, trends(catalogue, grouping))
    shapes = {
        name: possible(step, pinned.get(name, set()) - barred[name], catalogue)
        for name, step in plan.steps.items()
    }
    return with_outcome(_searched(catalogue, searched, shapes, barred), catalogue)


def _searched(catalogue: Catalogue, waiting: list[str], given: Shapes, barred: Shapes) -> Shapes:
    straight, shapes, pilot = catalogue.plan, dict(given), None
    # A large multinomial model is fitted only once matching has had its chance.
    spared = {name for name in waiting if _is_costly(straight.steps[name])}
    for number in range(_MOST_LOOKS):
        if not waiting:
            break
        plan = reshape(shapes, catalogue)
        pilot = Pilot(plan, catalogue.observed, pilot, waiting, spared)
        screen, room = Screen(pilot.block, catalogue), _MOST_ADDED - (plan.design.size - straight.design.size)
        for name in list(waiting):
            step, own = plan.steps[name], shapes[name]
            if number == 1 and plan.changing[step.slots].any():
                # The first look saw predictors filled by straight lines, and may have found their faults.
                own = given[name] | set(filter(is_lasting, own))
                dropped = (catalogue.field(name, term, own) for term in filter(is_term, shapes[name] - own))
                step = without_fields(plan, step, dropped)
            look = Look(pilot, screen, catalogue, step, own, barred[name], room)
            search(look, first=not number)
            if look.shapes == own == shapes[name] and name not in spared:
                waiting = [other for other in waiting if other != name]
            shapes[name], room = look.shapes, room - look.cost(look.added)
        spared = set()
    return shapes


def _is_costly(step: Step) -> bool:
    target, column = step.target, step.target.column
    modelled = column.kind == "nominal" and not target.named and target.method != MATCHING
    return modelled and len(column.levels) > _CHEAP_LEVELS

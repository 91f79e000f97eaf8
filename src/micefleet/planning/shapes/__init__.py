"""Curves, interactions and scales that the rows show, added to a plan of straight lines.

A pilot chain completes a sample. Each column's model is searched for what it lacks, the pilot goes on with
the better models, and the search is repeated while it finds more.
"""

from collections.abc import Callable, Collection

from micefleet.methods import MATCHING, method_named
from micefleet.planning.rows import Sample
from micefleet.planning.shapes.catalogue import Catalogue
from micefleet.planning.shapes.labels import LASTING, WITHIN, Shapes, is_term, read_labels
from micefleet.planning.shapes.mirrors import mirrored
from micefleet.planning.shapes.pilot import Pilot, observe
from micefleet.planning.shapes.reshape import possible, reshape, without_fields
from micefleet.planning.shapes.screen import Screen
from micefleet.planning.shapes.search import Search
from micefleet.sampler.plan import Plan
from micefleet.settings import Settings

_MOST_LOOKS = 3
# Design columns that all shapes together may add.
_MOST_ADDED = 512
_CHEAP_LEVELS = 4


def add_shapes(
    plan: Plan, settings: Settings, sample: Callable[[], Sample], known: Collection[str] = ()
) -> Plan:
    """The `known` columns have their shapes among the pinned ones, and are not searched."""
    pinned, barred = (read_labels(getattr(settings, key), plan.schema, key) for key in ("pin", "ignore"))
    searched = [
        name
        for name, step in plan.steps.items()
        if "shapes" in settings.discover
        and name not in known
        and method_named(step.target.method).takes_terms
        and not step.named_terms
    ]
    if not (searched or pinned):
        return plan
    observed = observe(plan, sample())
    catalogue = Catalogue(plan, observed)
    shapes: Shapes = {
        name: possible(step, pinned.get(name, set()) - barred.get(name, set()), catalogue)
        for name, step in plan.steps.items()
    }
    shaped, pilot, waiting = reshape(shapes, catalogue), None, searched
    # A large multinomial model is fitted only once matching has had its chance.
    costly = {
        name
        for name in searched
        if (target := plan.steps[name].target).column.kind == "nominal"
        and len(target.column.levels) > _CHEAP_LEVELS
        and not target.named
        and target.method != MATCHING
    }
    given = {name: set(own) for name, own in shapes.items()}
    for look in range(_MOST_LOOKS if len(observed.identities) else 0):
        if not waiting:
            break
        pilot = Pilot(shaped, observed, pilot, waiting, () if look else costly)
        screen, changed = Screen(pilot.block, catalogue), []
        room = _MOST_ADDED - (shaped.design.size - plan.design.size)
        for name in waiting:
            step, own = shaped.steps[name], shapes[name]
            if look == 1 and shaped.changing[step.slots].any():
                # The first look saw predictors filled by straight lines, and may have found their faults.
                own = own & (given[name] | LASTING) | {shape for shape in own if shape[0].kind == WITHIN}
                dropped = filter(is_term, shapes[name] - own)
                step = without_fields(shaped, step, [catalogue.field(name, term, own) for term in dropped])
            search = Search(pilot, screen, catalogue, step, own, barred.get(name, set()))
            found = search.run(not look, room)
            if found != own or own != shapes[name]:
                shapes[name], room = found, room - search.width(found - shapes[name])
                changed.append(name)
        shaped = reshape(shapes, catalogue) if changed else shaped
        waiting = [name for name in waiting if name in changed or (name in costly and not look)]
    implied = [(name, own) for name, own in mirrored(shapes) if name in searched]
    for name, own in implied:
        if method_named(plan.steps[name].target.method).has_sigma:
            shapes[name] |= possible(plan.steps[name], own - barred.get(name, set()), catalogue)
    return reshape(shapes, catalogue) if implied else shaped

"""What becomes of the columns of a grouped table."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from micefleet.errors import counted
from micefleet.notes import Note
from micefleet.planning.relations.adoption import Ruled
from micefleet.sampler.groups import Grouping
from micefleet.sampler.plan import Plan


def with_rules(grouping: Grouping, ruled: Ruled, every_column: bool) -> Grouping:
    """A column that a rule computes follows its sources. A hidden one is constant if its sources are."""
    constant = dict(grouping.constant)
    for name, formula in ruled.hidden.items():
        if formula.columns and all(each in constant for each in formula.columns):
            constant[name] = max(constant[each] for each in formula.columns)
    # An equation is solved row by row.
    solved = {name for rule in ruled.rules.values() if rule.equation for name in rule.sources}
    free = (name for name in constant if not (ruled.rules[name].derive or name in solved))
    # Labels that were complete, such as towns, may have gaps in new rows.
    labels = (name for name in grouping.unfilled if name in grouping.found and ruled.schema[name].categorical)
    imputed = (*grouping.imputed, *labels) if every_column else grouping.imputed
    return replace(grouping, constant={name: constant[name] for name in free}, imputed=imputed)


def with_notes(plan: Plan, grouping: Grouping) -> Plan:
    notes = dict(plan.notes)
    for name, note in _notes(grouping):
        notes[name] = (note, *notes.get(name, ()))
    return replace(plan, notes=notes)


def _notes(grouping: Grouping) -> Iterator[tuple[str, Note]]:
    def note(name: str, code: str, what: str, **values: Any) -> tuple[str, Note]:
        found = name in grouping.found
        return name, Note(
            code, f"it {'was found' if found else 'is set'} to {what}", values | {"found": found}
        )

    ids = grouping.ids
    for level, (name, count) in enumerate(zip(ids, grouping.counts, strict=True)):
        what = f"name {counted(count, 'group')} of rows" + f" within {ids[0]!r}" * level
        yield note(name, "groups", what, count=count, level=level)
    if grouping.crossed:
        yield note(grouping.crossed, "crossed_groups", f"name groups that cross those of {ids[-1]!r}")
    if grouping.time:
        what = f"the rows of each {ids[-1]!r}" if ids else "all rows, as one series"
        yield note(grouping.time, "time", f"be the time, which orders {what}")

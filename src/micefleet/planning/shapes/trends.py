"""Terms that rows in groups and time get without a test.

How groups of each kind change over time is what such a table is kept for. A test on independent rows can
miss that, and dropout then draws every kind towards the others.
"""

from micefleet.planning.shapes.catalogue import Catalogue
from micefleet.planning.shapes.labels import Part, Shape, product
from micefleet.sampler.groups import Grouping

_GROUPS_PER_SLOT, _MOST_SLOTS = 20, 8
_MOST_VISITS = 12


def trends(catalogue: Catalogue, grouping: Grouping | None) -> set[Shape]:
    """A mean for each of a few visits, and a trend for each of the groups' own columns, narrowest first."""
    if not (grouping and grouping.ids and (time := grouping.time)):
        return set()
    room, own = min(grouping.counts[-1] // _GROUPS_PER_SLOT, _MOST_SLOTS), catalogue.column(time)
    shapes: set[Shape] = {(Part("values", time),)} if room and 2 < len(own.values) <= _MOST_VISITS else set()
    lines = {name: line for name in grouping.constant if (line := catalogue.column(name).curves.get(""))}
    for name in sorted(lines, key=lambda name: len(lines[name].names)) if "" in own.curves else ():
        if (room := room - len(lines[name].names) * len(own.curves[""].names)) >= 0:
            shapes.add(product(Part("", name), Part("", time)))
    return shapes

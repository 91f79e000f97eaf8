"""The groups and the time of a table, as declared."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from micefleet.planning.groups.census import census, constant_in
from micefleet.planning.groups.sample import Quota, take
from micefleet.planning.rows import ObservedRows, Sample, sample_size
from micefleet.sampler.groups import Grouping
from micefleet.schema import Margin, Schema
from micefleet.settings import Settings


def find_grouping(
    schema: Schema,
    margins: Mapping[str, Margin],
    settings: Settings,
    rows: ObservedRows,
    sample: Callable[[], Sample],
) -> Grouping | None:
    if not (ids := settings.groups or ()):
        return Grouping((), (), settings.time) if settings.time else None
    grouping = Grouping(ids, (), settings.time)
    names = [each.name for each in schema.modelled if each.name not in (*ids, settings.time)]
    values = take([Quota(ids, sample_size(schema), (100,) * len(ids))], rows, ids)[0].values
    levels = [(ids[: level + 1], constant_in(values, ids, level, names)) for level in range(len(ids))]
    counted = census(rows, levels, schema.rows / 4)
    constant = {name: level for level in reversed(range(len(ids))) for name in counted[level][1]}
    return replace(grouping, counts=tuple(count for count, _ in counted), constant=constant)

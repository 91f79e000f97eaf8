"""The groups and the time of a table: as declared, and otherwise as its rows show them."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from micefleet.design.expressions import Values
from micefleet.errors import InputError
from micefleet.numerics.blas import single_threaded_blas
from micefleet.planning.groups.candidates import few_valued, is_to_be_filled
from micefleet.planning.groups.census import census, constant_in
from micefleet.planning.groups.levels import declared_levels, found_levels
from micefleet.planning.groups.sample import Quota, estimated_groups, joint_keys, numbered, take
from micefleet.planning.groups.timing import few_series, group_time, series_time
from micefleet.planning.rows import ObservedRows, Sample, sample_size
from micefleet.sampler.groups import Grouping, key_of
from micefleet.schema import Margin, Schema
from micefleet.settings import Settings

# In the first sample of a large table, the most rows of an outer group and of an innermost one.
_MOST_ROWS = 400, 100


def find_grouping(
    schema: Schema,
    margins: Mapping[str, Margin],
    settings: Settings,
    rows: ObservedRows,
    sample: Callable[[], Sample],
) -> Grouping | None:
    """None if the rows are independent."""
    searching = "groups" in settings.discover and settings.groups != () and bool(schema.modelled)
    with single_threaded_blas():
        if searching and settings.groups is None:
            grouping = found_levels(schema, margins, settings, rows, sample().values)
        else:
            grouping = declared_levels(schema, settings, rows)
        grouping = replace(grouping, time=settings.time)
        if searching and not grouping.ids:
            grouping = _series(schema, margins, settings, rows, sample().values)
        if grouping.ids:
            grouping = _surveyed(schema, margins, grouping, rows, searching and not grouping.time)
    if not (grouping.ids or grouping.time):
        return None
    declared = (*(settings.groups or ()), settings.time)
    found = tuple(name for name in (*grouping.keyed, grouping.time) if name and name not in declared)
    imputed = tuple(
        name
        for name in grouping.keyed
        if is_to_be_filled(settings.column(name))
        or (name in found and schema[name].categorical and schema[name].missing)
    )
    return replace(grouping, found=found, imputed=imputed)


def _series(
    schema: Schema, margins: Mapping[str, Margin], settings: Settings, rows: ObservedRows, values: Values
) -> Grouping:
    """Of a table in which no column is a group by itself: one series, a few, or none."""
    if not settings.time and (time := series_time(schema, rows, values)):
        return Grouping((), (), time)
    if few := few_series(schema, few_valued(schema, margins, settings), values, settings.time):
        return Grouping(few[:1], (), few[1])
    return Grouping((), (), settings.time)


def _surveyed(
    schema: Schema, margins: Mapping[str, Margin], grouping: Grouping, rows: ObservedRows, timing: bool
) -> Grouping:
    """With the numbers of groups, the constant columns and, if `timing`, any time that is found."""
    ids, size = grouping.ids, sample_size(schema)
    most = (size,) * len(ids) if size == schema.rows else _MOST_ROWS[-len(ids) :]
    sample = take([Quota(ids, size, most)], rows, ids)[0]
    values, names = (
        sample.values,
        [each.name for each in schema.modelled if each.name not in (*grouping.keyed, grouping.time)],
    )
    levels = [(ids[: level + 1], constant_in(values, ids, level, names)) for level in range(len(ids))]
    sizes = np.bincount(numbered(joint_keys(values, ids)))
    expected = max(estimated_groups(values[key_of(ids[0])]), schema.rows / sizes.mean() * (len(ids) > 1))
    counted = census(rows, levels, expected)
    if not counted[-1][0]:
        raise InputError(
            f"Column {ids[-1]!r} holds no text or numbers, so it cannot name groups; convert it."
        )
    grouping = replace(
        grouping,
        counts=tuple(count for count, _ in counted),
        constant={name: level for level in reversed(range(len(ids))) for name in counted[level][1]},
    )
    if not timing:
        return grouping
    cut = size < schema.rows and sizes[sizes == most[-1]].sum() > len(sample.places) / 2
    time = group_time(schema, margins, grouping, rows, sample, bool(cut))
    return replace(grouping, time=time, crossed=None if grouping.crossed == time else grouping.crossed)

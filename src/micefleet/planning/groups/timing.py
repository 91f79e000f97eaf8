"""The column that orders each group's rows, or all the rows of a table that is one series."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from micefleet.design.expressions import Values
from micefleet.planning.groups.candidates import fits_one_block
from micefleet.planning.groups.likeness import bar
from micefleet.planning.groups.measures import Measures, centred, means, sums
from micefleet.planning.groups.sample import joint_keys, numbered, quota_for, take
from micefleet.planning.rows import ObservedRows, Sample
from micefleet.sampler.groups import Grouping
from micefleet.schema import Column, Margin, Schema

# As shares of the rows: the most gaps in a time, and the most ties, within groups and in a series.
_GAPS, _TIES, _SERIES_TIES = 0.05, 0.05, 0.01
# The least correlation of neighbours: along a clock, along any other number, and in a series.
_ALONG_CLOCK, _ALONG_NUMBER, _IN_SERIES = 0.02, 0.05, 0.2
# Rows in a run of neighbouring times, within which whatever all groups share is taken as even.
_RUN = 50
_FEWEST_DROPOUTS = 15
_MOST_RESAMPLED = 4
_HOUR, _YEAR = 3600, 365.25 * 86_400


def series_time(schema: Schema, rows: ObservedRows, values: Values) -> str | None:
    """A date that no two rows share, along which residuals are correlated beyond any calendar."""
    if schema.rows < _RUN or not fits_one_block(schema):
        return None
    names = [
        column.name
        for column in schema.modelled
        if column.kind == "datetime"
        and _may_be_time(column, schema)
        and np.mean(np.diff(np.sort(values[column.name])) == 0) <= _SERIES_TIES
    ]
    if not any(each.missing and each.name not in names for each in schema.modelled):
        return None
    whole = len(next(iter(values.values()))) == schema.rows
    runs = dict.fromkeys(names, values) if whole else _runs(schema, Grouping((), ()), rows, names)
    for name, own in runs.items():
        times = own[name][order := np.argsort(own[name])[: np.count_nonzero(~np.isnan(own[name]))]]
        if np.mean(np.diff(times) == 0) > _SERIES_TIES:
            continue
        hours, days = times // _HOUR % 24, times // (24 * _HOUR) % 7
        calendar = [each == value for each in (hours, days) for value in np.unique(each)[1:]]
        calendar += [wave(2 * np.pi * times / _YEAR) for wave in (np.sin, np.cos)]
        ordered = {key: each[order] for key, each in own.items()}
        cells = _residuals(schema, Measures.of(schema, ordered, names, calendar), name)
        correlations, z = serial_correlation(np.arange(len(times)) // _RUN, times, cells, True)
        if ((correlations > _IN_SERIES) & (z > bar(len(cells) * len(names)) + 1)).any():
            return name
    return None


def few_series(
    schema: Schema, names: Mapping[str, int], values: Values, time: str | None
) -> tuple[str, str] | None:
    """Of these columns, each with so few values, one that names series such as sensors, and their time."""
    if schema.rows < _RUN or not fits_one_block(schema) or not any(each.missing for each in schema.modelled):
        return None
    merits, times = (
        {},
        [each for each in schema.modelled if _may_be_time(each, schema) and time in (None, each.name)],
    )
    for name, count in names.items():
        for column in times:
            own = values[column.name]
            if column.name == name or not (
                time or column.kind == "datetime" or _is_schedule(column, own, schema.rows / count)
            ):
                continue
            if not _is_untied(groups := numbered(values[name]), own):
                continue
            order = np.lexsort((own, groups))
            order = order[~np.isnan(own[order])]
            cells = _residuals(schema, Measures.of(schema, values, [name, column.name]), column.name)[
                :, order
            ]
            cells = _without_trend(groups[order], own[order], cells)
            correlations, z = serial_correlation(groups[order], own[order], cells, True)
            clear = (correlations > _IN_SERIES) & (z > bar(len(cells) * len(names) * len(times)) + 1)
            if clear.any():
                merits[name, column.name] = z[clear].max()
    return max(merits, key=merits.__getitem__, default=None)


def _is_schedule(column: Column, times: np.ndarray, length: float) -> bool:
    """Whether whole numbers have about as many values as a series has rows."""
    return column.step == 1 and bool(0.9 * length <= np.nanmax(times) - np.nanmin(times) + 1 <= 3 * length)


def group_time(
    schema: Schema,
    margins: Mapping[str, Margin],
    grouping: Grouping,
    rows: ObservedRows,
    sample: Sample,
    cut: bool,
) -> str | None:
    """`sample` has whole groups, unless they were `cut`. A number that crosses them may be the time."""
    groups = numbered(joint_keys(sample.values, grouping.ids))
    names = [
        column.name
        for column in schema.modelled
        if column.name not in grouping.ids
        and _may_be_time(column, schema)
        and _is_untied(groups, sample.values[column.name])
    ]
    grades = {name: _clock_grade(schema[name], margins[name], groups, sample.values[name]) for name in names}
    clocks = list(filter(grades.get, names))
    names = sorted(names, key=lambda name: -grades[name])[: 2 * _MOST_RESAMPLED]
    runs = _runs(schema, grouping, rows, names) if cut else dict.fromkeys(names, sample.values)
    merits, measures = {}, dict[bool, Measures]()
    for name, values in runs.items():
        groups, times, is_clock = numbered(joint_keys(values, grouping.ids)), values[name], name in clocks
        if not _is_untied(groups, times):
            continue
        if cut or is_clock not in measures:
            # Clocks follow each other, whatever the rows are like.
            measures[is_clock] = Measures.of(schema, values, [*grouping.keyed, *clocks * is_clock])
        order = np.lexsort((times, groups))
        order = order[~np.isnan(times[order])]
        groups, times = groups[order], times[order]
        cells = _without_trend(groups, times, _residuals(schema, measures[is_clock], name)[:, order])
        correlations, z = serial_correlation(groups, times, cells, not is_clock)
        least = _ALONG_CLOCK if is_clock else _ALONG_NUMBER
        z = z[(correlations > least) & (z > bar(len(cells) * len(names)))]
        if len(z) or (is_clock and _has_dropout(schema, groups, values, order)):
            flawless = not (schema[name].missing or ((np.diff(groups) == 0) & (np.diff(times) == 0)).any())
            is_date = schema[name].kind == "datetime"
            merits[name] = grades[name], name != grouping.crossed, flawless, is_date, z.max(initial=0)
    return max(merits, key=merits.__getitem__, default=None)


def _may_be_time(column: Column, schema: Schema) -> bool:
    return column.kind not in ("nominal", "binary") and column.missing <= _GAPS * schema.rows


def _runs(schema: Schema, grouping: Grouping, rows: ObservedRows, names: list[str]) -> dict[str, Values]:
    quotas = [quota_for(schema, replace(grouping, time=name), rows) for name in names[:_MOST_RESAMPLED]]
    samples = take(quotas, rows, grouping.ids) if quotas else []
    return {name: sample.values for name, sample in zip(names, samples, strict=False)}


def _is_untied(groups: np.ndarray, times: np.ndarray) -> bool:
    repeats = len(groups) - groups.max() - 1
    return bool(repeats and len(groups) - numbered(groups, times).max() - 1 <= _TIES * repeats)


def _clock_grade(column: Column, margin: Margin, groups: np.ndarray, times: np.ndarray) -> int:
    """2 for a date, a shared schedule or a count in even steps; 1 for what else the input is sorted by."""
    if column.kind == "datetime" or len(margin.support) <= 2 * np.bincount(groups).max() < _RUN * 4:
        return 2
    as_given, by_time = (
        np.diff(times[order])[np.diff(groups[order]) == 0]
        for order in (np.argsort(groups, kind="stable"), np.lexsort((times, groups)))
    )
    even = np.unique(by_time[by_time > 0], return_counts=True)[1].max(initial=0) > 0.5 * len(by_time)
    return 2 if even else int(np.mean(as_given < 0) < 0.02)


def _residuals(schema: Schema, measures: Measures, time: str) -> np.ndarray:
    """Of the incomplete columns, if there are any."""
    others = ~measures.among({time})
    incomplete = others & measures.among({each.name for each in schema.modelled if each.missing})
    return measures.residuals[incomplete if incomplete.any() else others]


def _without_trend(groups: np.ndarray, times: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Less the course in time that all groups share, which curves can follow."""
    runs = np.searchsorted(np.sort(times), times)
    if len(np.unique(runs)) * 8 > len(runs):
        runs //= _RUN
    runs, trend = numbered(runs), np.zeros_like(cells)
    offsets = np.nan_to_num(centred(runs, times[None])) * ~np.isnan(cells)
    # Groups that are seen at different times pull the two sets of means apart, so they are fitted in turn.
    for _ in range(4):
        left = centred(groups, cells - trend)
        slopes = sums(runs, left * offsets) / (sums(runs, offsets**2) + 1e-300)
        trend += np.nan_to_num(means(runs, left)[0])[:, runs] + slopes[:, runs] * offsets
    return cells - trend


def serial_correlation(
    groups: np.ndarray, times: np.ndarray, cells: np.ndarray, lines: bool
) -> tuple[np.ndarray, np.ndarray]:
    """How much more neighbours agree than chance would have it, and that in standard errors.

    Rows come by group and time. Each group's mean is taken out and, with `lines`, its own slope too.
    """
    correlations, z = np.zeros((2, len(cells)))
    for place, own in enumerate(cells):
        seen = np.flatnonzero(~np.isnan(own))
        seen = seen[np.bincount(groups[seen])[groups[seen]] > 2 + lines]
        if not len(seen):
            continue
        members = np.unique(groups[seen], return_inverse=True)[1]
        sizes, follows = np.bincount(members), np.diff(members) == 0
        left, steps = centred(members, np.array([own[seen], times[seen]]))
        steps *= lines / np.sqrt(np.bincount(members, steps**2) + 1e-300)[members]
        # A small bend in steep lines may come from the scale alone.
        least = max(0.2 * left @ left, 1e-4 * len(seen))
        left -= steps * np.bincount(members, steps * left)[members]
        products, overlaps = sums(
            members[1:], follows * np.array([left[1:] * left[:-1], steps[1:] * steps[:-1]])
        )
        squares = np.bincount(members, left**2)
        # Taking out a mean and a line leaves neighbours this much at odds.
        excess = products + ((sizes - 1) / sizes + overlaps) * squares / (sizes - 1 - lines)
        correlations[place] = excess.sum() / max(squares.sum(), least)
        noise = min(excess @ excess if len(sizes) > 30 else np.inf, follows @ (left[1:] * left[:-1]) ** 2)
        z[place] = excess.sum() / np.sqrt(noise + 1e-300)
    return correlations, z


def _has_dropout(schema: Schema, groups: np.ndarray, values: Values, order: np.ndarray) -> bool:
    """Whether some column's gaps, once begun, last to the group's end."""
    follows = np.diff(groups) == 0
    for name in (each.name for each in schema.modelled if each.missing):
        changes = np.diff(np.isnan(values[name][order]).astype(np.int8))[follows]
        if (leaving := (changes > 0).sum()) >= _FEWEST_DROPOUTS and (changes < 0).sum() <= 0.2 * leaving:
            return True
    return False

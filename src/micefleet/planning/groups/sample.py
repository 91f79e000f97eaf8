"""Samples of whole groups. Each keeps the first rows of one fixed order, so stripes do not change it."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from micefleet.design.expressions import Values
from micefleet.planning.rows import ObservedRows, Sample, sample_size
from micefleet.sampler.groups import KEYS, Grouping, key_of
from micefleet.schema import Schema

# Groups are cut short if the sample would otherwise have fewer than this.
_FEWEST_GROUPS = 200
# Among small groups, one is kept whole up to this share of the sample.
_LARGEST_SHARE = 0.1


def scrambled(numbers: np.ndarray) -> np.ndarray:
    """Whole numbers as keys."""
    bits = numbers.astype(np.int64).view(np.uint64)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits = (bits ^ (bits >> np.uint64(29))) * np.uint64(factor) + np.uint64(factor)
    return (bits >> np.uint64(11)).astype(np.float64)


def joint_keys(values: Values, ids: tuple[str, ...]) -> np.ndarray:
    """A key for each group of the last of `ids`, whose ids may repeat from one outer group to the next."""
    keys = values[key_of(ids[-1])]
    for outer in ids[:-1]:
        keys = (keys + scrambled(np.nan_to_num(values[key_of(outer)]))) % KEYS
    return keys


def numbered(*keys: np.ndarray) -> np.ndarray:
    """From 0, each row's group by all these keys. A row with a gap in any is alone."""
    order = np.lexsort(keys[::-1])
    numbers = np.empty(len(order), np.intp)
    numbers[order] = _begins(*(each[order] for each in keys)).cumsum() - 1
    return numbers


def estimated_groups(keys: np.ndarray) -> float:
    """In the whole table, from a sample of those with the lowest keys."""
    keys = np.unique(keys[~np.isnan(keys)])
    return len(keys) * KEYS / keys[-1] if len(keys) and keys[-1] < KEYS / 2 else len(keys)


def _begins(*ordered: np.ndarray) -> np.ndarray:
    begins = np.arange(len(ordered[0])) == 0
    for each in ordered:
        begins[1:] |= each[1:] != each[:-1]
    return begins


def _ranks(begins: np.ndarray) -> np.ndarray:
    places = np.arange(len(begins))
    return places - np.maximum.accumulate(places * begins)


@dataclass(frozen=True)
class Quota:
    """Takes groups by rising key until it has `size` rows."""

    ids: tuple[str, ...]
    size: int
    #: For each level, the most rows of one group. With no ids, of the one series.
    most: tuple[int, ...]
    #: A group that is cut keeps the rows nearest to one of these `moments`, or else rows at random.
    time: str | None = None
    moments: tuple[float, ...] = ()

    def of(self, values: Values, start: int) -> Taken:
        places = np.arange(start, start + len(next(iter(values.values()))))
        return self.cut(Sample(places, dict(values)))

    def cut(self, sample: Sample) -> Taken:
        chance = scrambled(sample.places)
        keys = [sample.values[key_of(name)] for name in self.ids] or [np.zeros(len(chance))]
        keys = [np.where(np.isnan(each), chance, each) for each in keys]
        share = 4 * self.size / max(len(chance), 1)
        # Most rows have keys too high to be reached, and need no sorting.
        for limit in (share * KEYS, np.inf):
            rows = np.flatnonzero(keys[0] < limit)
            rows = self._capped(sample, rows, [each[rows] for each in keys], chance[rows])
            if len(rows) >= self.size:
                rows = rows[keys[0][rows] <= keys[0][rows[self.size - 1]]]
                break
        rows = rows[np.argsort(sample.places[rows])]
        values = {name: cells[rows] for name, cells in sample.values.items()}
        return Taken(self, Sample(sample.places[rows], values))

    def _capped(
        self, sample: Sample, rows: np.ndarray, keys: list[np.ndarray], chance: np.ndarray
    ) -> np.ndarray:
        distances = []
        if self.time and self.moments:
            middles = np.take(self.moments, (keys[-1] % len(self.moments)).astype(np.intp))
            distances = [np.abs(sample.values[self.time][rows] - middles)]
        order = np.lexsort((chance, *distances, *keys[::-1]))
        for level in reversed(range(len(keys))):
            order = order[_ranks(_begins(*(each[order] for each in keys[: level + 1]))) < self.most[level]]
        return rows[order]


@dataclass(frozen=True)
class Taken:
    quota: Quota
    sample: Sample

    def __add__(self, other: Taken) -> Taken:
        return self.quota.cut(Sample.join([self.sample, other.sample]))


def take(quotas: list[Quota], rows: ObservedRows, ids: tuple[str, ...]) -> list[Sample]:
    """All in one pass, each with the keys of `ids`."""
    return [taken.sample for taken in rows.total(partial(_take, quotas), ids)]


def _take(quotas: list[Quota], values: Values, start: int) -> tuple[Taken, ...]:
    return tuple(quota.of(values, start) for quota in quotas)


def quota_for(schema: Schema, grouping: Grouping, rows: ObservedRows) -> Quota:
    size = sample_size(schema)
    if size == schema.rows or not (grouping.ids or grouping.time):
        return Quota(grouping.ids, size, (size,) * max(len(grouping.ids), 1))
    most: list[int] = []
    for count in grouping.counts or (1,):
        fair = size // min(count, _FEWEST_GROUPS * 2 ** len(most)) or 1
        most.append(max(fair, int(_LARGEST_SHARE * size)) if schema.rows <= fair * count else fair)
    times = np.sort(rows.sample(schema).values[grouping.time]) if grouping.time else np.empty(0)
    times = times[~np.isnan(times)]
    moments = (
        times[len(times) // 202 :: len(times) // 101 + 1] if grouping.ids else times[len(times) // 2 :][:1]
    )
    return Quota(grouping.ids, size, tuple(most), grouping.time, tuple(moments.tolist()))


def sample_groups(schema: Schema, grouping: Grouping, rows: ObservedRows) -> Sample:
    """Whole outermost groups in input order, with the keys of `grouping.keyed`; all of a small table.

    Huge groups are cut to a run of neighbouring times or, with no time, thinned.
    """
    return take([quota_for(schema, grouping, rows)], rows, grouping.keyed)[0]

"""Which groups an analysis treats as its independent units, and sums over each of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple, Protocol

import numpy as np

from micefleet.design.expressions import Values
from micefleet.design.factors import Levels
from micefleet.errors import InputError, counted
from micefleet.pooling.group_totals import joined
from micefleet.pooling.poolable import PoolableTables
from micefleet.pooling.regression import rows_of
from micefleet.sampler.groups import KEYS, Grouping, key_of
from micefleet.sampler.identities import keys_within, outermost_keys
from micefleet.tasks import Mapper

#: With fewer, a sandwich is too rough to be the default.
FEWEST_GROUPS = 30
#: Of one task's totals. A stripe with more is shared among tasks by key.
TASK_BYTES = 32 << 20
#: The argument `groups` of an analysis.
Asked = str | Sequence[str] | None


class GroupSums(Protocol):
    """What to add up in each group of one completed table. It must pickle."""

    @property
    def columns(self) -> Sequence[str]: ...

    @property
    def width(self) -> int: ...

    @property
    def cells(self) -> int:
        """How many parts `divide` can make of a group."""

    def divide(self, keys: np.ndarray, values: Values) -> np.ndarray:
        """The keys of the parts that are summed apart. NaN leaves a row out."""

    def sums(self, values: Values, members: np.ndarray, groups: int) -> np.ndarray:
        """Shape (groups, width), given the number of each row's group."""


class Totals(NamedTuple):
    """Of some groups."""

    #: Shape (groups, width).
    sums: np.ndarray
    #: The number of each one's stratum, in a survey.
    strata: np.ndarray


@dataclass(frozen=True)
class Strata:
    """Of a survey. One that names none has a single stratum."""

    #: Rising.
    keys: np.ndarray
    #: The units in each, whether an analysis has their rows or not.
    units: np.ndarray

    @property
    def df(self) -> int:
        return int(self.units.sum()) - len(self.units)

    @property
    def inflation(self) -> np.ndarray:
        return self.units / (self.units - 1)


@dataclass(frozen=True)
class Clusters:
    tables: PoolableTables
    #: The column of ids, then any that stand in where it has a gap. With none, each row is a group.
    ids: tuple[str, ...]
    #: The outer column of ids, or the strata, since inner ids may repeat from one to the next.
    within: str | None = None
    #: The most groups and the most rows that a stripe has.
    most: tuple[int, int] = (0, 0)
    #: If the groups are a survey's units.
    strata: Strata | None = None

    def keys(self, stripe: int, rows: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Also where the id is known, and the keys of `within`. With no ids, it must be told the `rows`."""
        keys = dict(self.tables.keys(stripe, [*self.ids, *filter(None, [self.within])]))
        outer = keys[key_of(self.within)] if self.within else None
        if not self.ids:
            return np.arange(rows) + float(stripe << 32), np.ones(rows, bool), outer
        own = key_of(self.ids[0])
        if outer is not None:
            keys[own] = keys_within(keys[own], outer)
        return outermost_keys(self.ids, keys, stripe << 32), ~np.isnan(keys[own]), outer

    def totals(
        self,
        by_table: Mapping[int, GroupSums],
        mapper: Mapper,
        finish: Callable[[int, Iterator[Totals]], Any],
    ) -> list[Any]:
        """`finish` gets each table's number and its sums, some groups at a time."""
        first, (groups, rows) = next(iter(by_table.values())), self.most
        shares = -(-min(groups * first.cells, rows) * (first.width + 1) * 8 // TASK_BYTES) if self.ids else 1
        places = list(product(range(self.tables.stripe_count), range(shares)))
        tasks = ((sums, imputation, *place) for imputation, sums in by_table.items() for place in places)
        parts, join = mapper(partial(_group_sums, self, shares), tasks), joined if self.ids else iter
        return [
            finish(imputation, map(_unpacked, join(islice(parts, len(places))))) for imputation in by_table
        ]


def _group_sums(clusters: Clusters, shares: int, task: tuple[GroupSums, int, int, int]) -> np.ndarray:
    """For each group: its key, a one, the number of its stratum, and its sums."""
    wanted, imputation, stripe, share = task
    values = clusters.tables.working(imputation, stripe, wanted.columns)
    keys, _, outer = clusters.keys(stripe, len(values[wanted.columns[0]]))
    keys = wanted.divide(keys, values)
    strata = clusters.strata.keys.searchsorted(outer) if clusters.strata and outer is not None else 0 * keys
    rows = np.flatnonzero((share * KEYS / shares <= keys) & (keys < (share + 1) * KEYS / shares))
    if len(rows) < len(keys):
        keys, strata, values = keys.take(rows), strata.take(rows), rows_of(values, rows)
    distinct, members = np.unique(keys, return_inverse=True) if clusters.ids else (keys, np.arange(len(keys)))
    packed = np.ones((len(distinct), 3 + wanted.width))
    packed[:, 0], packed[members, 2], packed[:, 3:] = (
        distinct,
        strata,
        wanted.sums(values, members, len(distinct)),
    )
    return packed


def _unpacked(joined: np.ndarray) -> Totals:
    return Totals(joined[:, 3:], np.rint(joined[:, 2] / joined[:, 1]).astype(np.intp))


class Choice(NamedTuple):
    clusters: Clusters | None = None
    #: What the standard errors allow for, in words. Empty if the rows are not known to be grouped.
    note: str = ""
    #: Whether they leave out some dependence that the run knows of.
    doubtful: bool = False

    @property
    def attrs(self) -> dict[str, Any]:
        return {
            "groups": self.clusters.ids[0] if self.clusters and self.clusters.ids else None,
            "note": self.note,
        }


def choose(
    tables: PoolableTables, grouping: Grouping | None, asked: Asked, terms: Iterable[object], mapper: Mapper
) -> Choice:
    """Those asked for, or else the outermost groups that are enough and are not among the `terms`."""
    if asked is not None:
        return _named(tables, asked, mapper)
    if grouping is None:
        return Choice()
    absorbed = {
        each.source.columns[0] for each in terms if isinstance(each, Levels) and not each.source.condition
    }
    reasons, doubtful = [], False
    for candidate in _candidates(tables, grouping):
        if (name := candidate.ids[0]) in absorbed:
            reasons.append(f"the analysis has the levels of {name!r}")
            continue
        clusters, count = measured(candidate, mapper)
        if count >= FEWEST_GROUPS:
            return Choice(clusters, _note(f"are cluster-robust by {name!r}", reasons), doubtful)
        doubtful = True
        reasons.append(f"{name!r} has only {counted(count, 'group')}, under the {FEWEST_GROUPS} needed")
    if not grouping.ids:
        return Choice(
            None, f"Standard errors are for independent rows, not a series in {grouping.time!r}.", True
        )
    return Choice(None, _note("are for independent rows", reasons), doubtful) if reasons else Choice()


def _note(claim: str, reasons: Sequence[str]) -> str:
    return f"Standard errors {claim}{', since ' * bool(reasons)}{' and '.join(reasons)}."


def _candidates(tables: PoolableTables, grouping: Grouping) -> Iterator[Clusters]:
    # New rows may come without a carried column.
    ids = tuple(name for name in grouping.ids if name in tables.schema)
    for level in range(len(ids)):
        yield Clusters(tables, ids[level:], ids[0] if level else None)
    if grouping.crossed and grouping.crossed in tables.schema:
        yield Clusters(tables, (grouping.crossed,))


def _named(tables: PoolableTables, asked: Any, mapper: Mapper) -> Choice:
    names = [asked] if isinstance(asked, str) else asked
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError("groups must be the name of a column, or [] for independent rows.")
    if not names:
        return Choice()
    clusters, count = measured(Clusters(tables, tuple(tables.schema[name].name for name in names)), mapper)
    if count < 2:
        raise InputError(
            f"Column {names[0]!r} has {counted(count, 'group')}, but cluster-robust errors need 2 or more; "
            "name another, or give groups=[]."
        )
    return Choice(clusters, _note(f"are cluster-robust by {names[0]!r}", ()))


def measured(clusters: Clusters, mapper: Mapper) -> tuple[Clusters, int]:
    """With `most` set; and how many ids there are, up to `FEWEST_GROUPS`."""
    groups, rows, some = zip(
        *mapper(partial(_measure, clusters), range(clusters.tables.stripe_count)), strict=True
    )
    count = min(len(np.unique(np.concatenate(some))), FEWEST_GROUPS)
    return replace(clusters, most=(max(groups), max(rows))), count


def _measure(clusters: Clusters, stripe: int) -> tuple[int, int, np.ndarray]:
    keys, known, _ = clusters.keys(stripe)
    distinct = np.unique(keys[known])
    return len(distinct) + int(np.count_nonzero(~known)), len(keys), distinct[:FEWEST_GROUPS].copy()

"""What the gates measure of a night. The ledger keeps it for later nights, so it holds no label."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash

from micefleet.run.stored_run import StoredRun
from micefleet.sampler.identities import row_hashes
from micefleet.schema import Schema
from micefleet.store.observed import ObservedCells, read_carried
from micefleet.tasks import Mapper

_SHARES = np.linspace(0.025, 0.975, 39)
_MOST_LEVELS = 50
# The most hashes that this process holds. A key's are gone through in parts, and whole rows' are sampled.
_HASHES_AT_ONCE = 8_000_000


def missing_rates(schema: Schema) -> dict[str, float]:
    return {column.name: column.missing / schema.rows for column in schema.columns}


def distributions(run: StoredRun) -> dict[str, Any]:
    """Of each column that should look alike every night: its quantiles, or its levels' shares by hash."""
    found = {}
    ids = (*run.grouping.keyed, run.grouping.time) if run.grouping else ()
    for column in run.spec.schema.modelled:
        margin = run.prepared.margins[column.name]
        if column.name in ids or np.dtype(column.dtype).kind == "M" or len(margin.support) < 2:
            continue
        if not column.categorical:
            quantiles = (margin.quantile(_SHARES) + column.origin).tolist()
            found[column.name] = {"rows": margin.observed, "quantiles": quantiles}
        elif len(column.levels) <= _MOST_LEVELS:
            counts = zip(column.levels, margin.counts.tolist(), strict=True)
            shares = {_hashed(level): count / margin.observed for level, count in counts if count}
            found[column.name] = {"rows": margin.observed, "shares": shares}
    return found


def _hashed(level: object) -> str:
    return xxhash.xxh32_hexdigest(str(float(level) if isinstance(level, int) else level).encode())


def moved_share(one: Mapping[str, Any], other: Mapping[str, Any]) -> float | None:
    """How far apart two `distributions` are, less what chance explains. None if they are of two kinds."""
    chance = np.sqrt(1 / one["rows"] + 1 / other["rows"])
    if "shares" in one and "shares" in other:
        levels = {*one["shares"], *other["shares"]}
        apart = sum(abs(one["shares"].get(each, 0) - other["shares"].get(each, 0)) for each in levels) / 2
        return float(apart - chance * (1 + np.sqrt(len(levels)) / 2))
    if "quantiles" in one and "quantiles" in other:
        points = one["quantiles"] + other["quantiles"]
        below = [np.searchsorted(each["quantiles"], points, "right") / len(_SHARES) for each in (one, other)]
        return float(np.abs(below[0] - below[1]).max() - 1.6 * chance)
    return None


def repeats(run: StoredRun, key: Sequence[str], mapper: Mapper) -> dict[str, Any]:
    """The share of rows whose `key`, or whole content, an earlier row has, and how often every row occurs."""
    schema = run.spec.schema
    names = [schema[name].name for name in key] or [column.name for column in schema.columns]
    cells, parts = ObservedCells(run.store, schema, run.spec.geometry), -(-schema.rows // _HASHES_AT_ONCE)
    rows = distinct = times = 0
    for part in range(parts if key else 1):
        hashes = mapper(partial(_hashes, cells, names, parts, part), range(cells.geometry.stripes))
        counts = np.unique(np.concatenate(list(hashes)), return_counts=True)[1]
        rows, distinct = rows + int(counts.sum()), distinct + len(counts)
        times = int(np.gcd(times, np.gcd.reduce(counts)))
    return {"share": 1 - distinct / max(rows, 1), "distinct": distinct, "times": times}


def _hashes(cells: ObservedCells, names: Sequence[str], parts: int, part: int, stripe: int) -> np.ndarray:
    own = [name for name in names if cells.schema[name].modelled]
    working, (start, stop) = cells.working(stripe) if own else {}, cells.geometry.span(stripe)
    carried = read_carried(cells.store, stripe, [n for n in names if n not in own]) if own != names else None
    hashes = row_hashes(stop - start, [working[name] for name in own], carried.columns if carried else [])
    return hashes[hashes % parts == part]

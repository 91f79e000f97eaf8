"""Turn the chains' last checkpoints into Zarr arrays, and write the manifest last."""

import datetime
import platform
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow

from micefleet.cluster import Workers
from micefleet.errors import DamageError
from micefleet.locations import Location
from micefleet.methods import Record
from micefleet.numerics.blas import numeric_environment
from micefleet.sampler.plan import Plan
from micefleet.store.arrays import Array
from micefleet.store.audit import write_audit
from micefleet.store.checkpoints import Checkpoint, Part
from micefleet.store.completed import CompletedTables
from micefleet.store.layout import Prepared, RunSpec, save_manifest, tidy
from micefleet.store.lease import Lease
from micefleet.store.sealed import load_record, overlapped, save_record
from micefleet.tasks import Progress

_RECEIPTS = "state/written"


def completed_tables(store: Location, spec: RunSpec, prepared: Prepared, m: int) -> CompletedTables:
    ruled = [name for name, given in spec.settings.columns.items() if given.derive or given.only_where]
    grouping, schema = prepared.plan.grouping if prepared.stores_plan else None, spec.schema
    ids = [name for name in (grouping.unfilled if grouping else ()) if name in prepared.margins]
    gappy = frozenset(name for name in (*ruled, *ids) if prepared.margins[name].missing)
    if ids := [name for name in ids if name in gappy]:
        schema = replace(schema, original={**schema.original, "gappy": [*schema.original["gappy"], *ids]})
    # New rows are filled a stripe at a time, and a store with no plan has no groups.
    dealing = prepared.plan.dealing if prepared.stores_plan and not spec.models else None
    return CompletedTables(
        store, schema, spec.geometry, prepared.margins, m, gappy, prepared.has_carried, dealing
    )


def _write_chain(finished: int, checkpoint: Checkpoint) -> tuple[list[Part], list[Array], list[Record]]:
    """The checkpoint's parts, the audit log's arrays, and the numeric environments that the chain ran in."""
    record = checkpoint.record()
    log = write_audit(checkpoint.store, checkpoint.chain, record["log"], checkpoint.chain < finished)
    return record["parts"], log, record["environments"]


def _write_metadata(tables: CompletedTables, logs: Mapping[int, Sequence[Array]], finished: int) -> None:
    """The groups that hold copies go last. The logs of `finished` chains are left alone."""
    store, documents = tables.store, tables.documents(logs)
    kept = tuple(f"audit/{chain}/" for chain in range(finished))
    deep = [key for key in documents if key.count("/") > 1 and not key.startswith(kept)]
    list(overlapped(store, lambda key: store.put(key, documents[key]), deep))
    for key in ("completed/zarr.json", "masks/zarr.json", "audit/zarr.json", "zarr.json"):
        store.put(key, documents[key])


def _write_once(
    tables: CompletedTables,
    version: list[Any],
    write: Callable[[int], dict[str, int]],
    number: int,
) -> dict[str, int]:
    """`write` a stripe, unless an earlier attempt at the same `version` of the tables left it whole."""
    key = f"{_RECEIPTS}/{number:05}"
    with suppress(DamageError):
        receipt = load_record(tables.store, key)
        if receipt["version"] == version and tables.is_whole(number):
            return receipt["gaps_left"]
    left = write(number)
    save_record(tables.store, key, {"version": version, "gaps_left": left})
    return left


def finish(
    lease: Lease,
    spec: RunSpec,
    prepared: Prepared,
    plan: Plan,
    outcome: Mapping[str, Any],
    earlier: Mapping[str, Any] | None,
    workers: Workers,
    progress: Progress,
) -> None:
    """`outcome` has the manifest's `m` and `sweeps`. The chains of an `earlier` manifest are left alone."""
    store, geometry, m, finished = (
        lease.store,
        spec.geometry,
        outcome["m"],
        earlier["m"] if earlier else 0,
    )
    tables = completed_tables(store, spec, prepared, m)
    checkpoints = [Checkpoint(store, geometry, chain, outcome["sweeps"]) for chain in range(m)]
    parts, logs, environments = zip(*workers.map(partial(_write_chain, finished), checkpoints), strict=True)
    chains = list(zip(checkpoints, parts, strict=True))
    write = partial(tables.write_stripe, chains[finished:], not earlier)
    distinct = {tuple(each.items()): each for chain in environments for each in chain}
    outcome = {**outcome, "columns": plan.describe(), "environments": list(distinct.values())}
    publish(lease, spec, prepared, outcome, earlier, write, dict(enumerate(logs)), workers, progress)


def publish(
    lease: Lease,
    spec: RunSpec,
    prepared: Prepared,
    outcome: Mapping[str, Any],
    earlier: Mapping[str, Any] | None,
    write: Callable[[int], dict[str, int]],
    logs: Mapping[int, Sequence[Array]],
    workers: Workers,
    progress: Progress,
) -> None:
    """`write` each stripe, then the metadata, then the manifest."""
    store, geometry, m = lease.store, spec.geometry, outcome["m"]
    tables = completed_tables(store, spec, prepared, m)
    gaps: Counter[str] = Counter()
    if receipts := geometry.stripes > 1 and not store.memory:
        write = partial(_write_once, tables, [m, outcome.get("sweeps")], write)
    progress("Writing", 0, geometry.stripes)
    for done, left in enumerate(workers.map(write, range(geometry.stripes)), 1):
        gaps.update(left)
        progress("Writing", done, geometry.stripes)

    # No other program can read a store in memory, and micefleet itself needs no metadata.
    if not store.memory:
        _write_metadata(tables, logs, earlier["m"] if earlier else 0)
    tidy(store)
    lease.check()
    settings = spec.settings
    pinned = {"snapshot": found} if (found := spec.schema.original.get("snapshot")) else {}
    save_manifest(
        store,
        {
            **outcome,
            "seed": settings.seed,
            "settings": {"m": m, "sweeps": settings.sweeps, "seed": settings.seed, **settings.defining()},
            "input": {"source": spec.source, "rows": geometry.rows, "fingerprint": prepared.fingerprint}
            | pinned,
            "gaps_left": dict(gaps | Counter(earlier["gaps_left"] if earlier else {})),
            "versions": {
                "python": platform.python_version(),
                "pyarrow": pyarrow.__version__,
                **numeric_environment(),
            },
            "finished": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        },
    )
    if receipts:
        store.delete([entry.key for entry in store.entries(_RECEIPTS)])

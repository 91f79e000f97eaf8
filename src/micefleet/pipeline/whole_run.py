"""A whole run: begin it, resume it, add chains to it, or find that it is already done."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from micefleet.cluster import Workers
from micefleet.cluster.worker_cache import RunHandle
from micefleet.errors import DamageError, InputError
from micefleet.locations import Location
from micefleet.pipeline import preflight
from micefleet.pipeline.fleet import Fleet, SubmitChain
from micefleet.pipeline.ingestion import Ingestion, summary_key
from micefleet.pipeline.publication import finish
from micefleet.planning.footprint import estimate, readable
from micefleet.schema import Schema
from micefleet.settings import Settings
from micefleet.store import layout
from micefleet.store.checkpoints import discard_damaged
from micefleet.store.layout import Prepared, RunSpec
from micefleet.store.lease import Lease, hold
from micefleet.tasks import Progress

_START_OVER = "choose another output, or pass overwrite to start again"
_KEEP_IT = "a run can only be continued with the input and settings that it had"


def impute(
    table: Any,
    out: Location,
    settings: Settings,
    workers: Workers,
    *,
    overwrite: bool = False,
    continue_from: Location | None = None,
    progress: Progress | None = None,
    submit_chain: SubmitChain | None = None,
    check: Callable[[Schema], None] | None = None,
) -> None:
    """Leave a finished store at `out`. `check` sees the schema before anything is written."""
    began, progress = time.monotonic(), progress or preflight.silent
    preflight.require_apart(table, out)
    claimed = layout.is_claimed(out)
    known = RunSpec.find(out) if claimed and not overwrite else None
    origin = _origin(continue_from, out, settings) if continue_from else None
    if known and known.models:
        raise InputError(f"{out} holds new rows filled from another run's models; {_START_OVER}.")
    if continue_from and continue_from.is_local:
        workers.require_visible([continue_from.url])
    if known:
        preflight.require_same_settings(known, settings, out, _START_OVER)
    ingestion = preflight.identify(
        preflight.open_input(table, settings, workers), settings, workers, progress, known or origin
    )
    if check:
        check(ingestion.spec.schema)
    if continue_from and origin:
        preflight.require_same_input(origin, ingestion, continue_from, _KEEP_IT)
    if known:
        preflight.require_same_input(known, ingestion, out, _START_OVER)
        if _is_done(known, layout.find_manifest(out), settings, out):
            return
    spec, capacity = known or ingestion.spec, workers.capacity()
    footprint = estimate(spec.schema, spec.geometry, settings, capacity)
    if out.memory and 2 * footprint.store_bytes + footprint.memory_bytes > capacity.memory_bytes:
        raise InputError(
            f"The results need {readable(footprint.store_bytes)}, too much to keep in memory; "
            "give a path as out."
        )
    if claimed and overwrite:
        # Settings that only the rows can fault must fail before the old run is gone.
        ingestion.prepare(None)

    with writable(out) as lease:
        workers.require_visible([f"{out}/{lease.key}"] if out.is_local else [])
        if overwrite and layout.is_claimed(out):
            layout.erase(lease.store)
        elif RunSpec.find(out) != known:
            raise InputError(f"Another run has just written to {out}; run again to compare with it.")
        earlier = layout.find_manifest(out)
        if known and _is_done(known, earlier, settings, out):
            return
        handle, mended = RunHandle(lease.store, lease.token, footprint, lease), set[str]()
        while True:
            prepared = _prepare(ingestion, lease, fresh=not (known or mended))
            plan = prepared.plan
            prepared_at = time.monotonic()
            fleet = Fleet(handle, spec, plan, settings.m, workers, progress, submit_chain, continue_from)
            try:
                sweeps, verdict = fleet.run(earlier["sweeps"] if earlier else settings.sweeps)
                outcome = {
                    "m": settings.m,
                    "sweeps": sweeps,
                    "convergence": asdict(verdict),
                    "placement": footprint.placement,
                    "seconds": {"reading": prepared_at - began, "imputing": time.monotonic() - prepared_at},
                }
                return finish(lease, spec, prepared, plan, outcome, earlier, workers, progress)
            except DamageError as error:
                if error.key in mended or not _discard(lease.store, error):
                    raise
                mended.add(error.key)


def _discard(store: Location, error: DamageError) -> bool:
    """Forget a damaged stripe or checkpoint, so that it is made again from the input."""
    if stripe := error.store == store.url and re.match(r"(state/observed|carried)/(\d+)", error.key):
        store.delete([summary_key(int(stripe[2]))])
    return bool(stripe) or discard_damaged(store, error)


def _origin(old: Location, out: Location, settings: Settings) -> RunSpec:
    if old == out:
        raise InputError(f"A run is continued into a new store, but {out} is both; choose another output.")
    if (manifest := layout.find_manifest(old)) is None:
        raise InputError(
            f"There is no finished run at {old} to continue; check the path, or finish it first."
        )
    if isinstance(settings.sweeps, int) and settings.sweeps <= manifest["sweeps"]:
        raise InputError(
            f"{old} already has {manifest['sweeps']} sweeps, and sweeps counts those too; ask for more."
        )
    origin = RunSpec.load(old)
    if origin.models:
        raise InputError(f"{old} holds new rows and has no chains; continue the run that filled them.")
    preflight.require_same_settings(origin, settings, old, _KEEP_IT)
    return origin


def _is_done(known: RunSpec, manifest: dict[str, Any] | None, settings: Settings, out: Location) -> bool:
    if settings.sweeps not in (known.settings.sweeps, manifest and manifest["sweeps"]):
        remedy = "continue it into a new store, or pass overwrite to start again" if manifest else _START_OVER
        raise InputError(
            f"{out} was made with other settings: sweeps was {known.settings.sweeps} and is now "
            f"{settings.sweeps}; {remedy}."
        )
    if manifest and settings.m < manifest["m"]:
        raise InputError(
            f"{out} was made with other settings: m was {manifest['m']} and is now {settings.m}; "
            f"{_START_OVER}."
        )
    return bool(manifest and manifest["m"] == settings.m)


def _prepare(ingestion: Ingestion, lease: Lease, fresh: bool) -> Prepared:
    store, spec = lease.store, ingestion.spec
    if not fresh and not ingestion.missing_stripes(store):
        with suppress(DamageError):
            return Prepared.load(store)
    # The stamp too, so that stripes are never trusted for files that they did not come from.
    spec.save(store)
    try:
        prepared = ingestion.prepare(lease)
    except InputError:
        if fresh:
            layout.erase(store)
        raise
    prepared.save(store)
    return prepared


@contextmanager
def writable(out: Location) -> Iterator[Lease]:
    """Hold the lease. A folder that was made only for it does not outlast it."""
    new = out.is_local and not Path(out.url).exists()
    try:
        with hold(out) as lease:
            yield lease
    finally:
        if new:
            with suppress(OSError):
                Path(out.url).rmdir()

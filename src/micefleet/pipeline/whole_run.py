"""A whole run: begin it, resume it, add chains to it, or find that it is already done."""

import re
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any

from micefleet.cluster import Workers
from micefleet.cluster.many_cores import for_chains
from micefleet.cluster.worker_cache import RunHandle
from micefleet.diagnostics.convergence import updates
from micefleet.errors import DamageError, InputError
from micefleet.locations import Location
from micefleet.notes import Note
from micefleet.pipeline import preflight
from micefleet.pipeline.claims import START_OVER, Claim
from micefleet.pipeline.fleet import Fleet, SubmitChain
from micefleet.pipeline.ingestion import summary_key
from micefleet.pipeline.preparation import prepare
from micefleet.pipeline.publication import finish
from micefleet.planning.footprint import estimate, readable
from micefleet.sampler.plan import Plan
from micefleet.schema import Schema
from micefleet.settings import Settings
from micefleet.store import layout
from micefleet.store.checkpoints import Checkpoint, discard_damaged
from micefleet.store.layout import RunSpec
from micefleet.tasks import Progress
from micefleet.version import __version__

_KEEP_IT = "a run can only be continued with the input and settings that it had"
# Fewer draws than this often agree by chance.
_FEWEST_DRAWS = 10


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
    claim = Claim.on(out, table, overwrite)
    known, origin = claim.known, _origin(continue_from, out, settings) if continue_from else None
    if known and known.models:
        raise InputError(f"{out} holds new rows filled from another run's models; {START_OVER}.")
    if continue_from and continue_from.is_local:
        workers.require_visible([continue_from.url])
    if begun := origin or known:
        settings = begun.meaning_of(settings)
    claim.require_same_settings(settings)
    # A table that another release did not finish reading is read again, so that it is all read one way.
    trusted = known if known and (known.release == __version__ or layout.is_prepared(out)) else origin
    source = preflight.open_input(table, settings, workers)
    ingestion = preflight.identify(source, settings, workers, progress, trusted)
    if check:
        check(ingestion.spec.schema)
    if continue_from and origin:
        preflight.require_same_input(origin, ingestion, continue_from, _KEEP_IT)
    claim.require_same_input(ingestion)
    if known and _is_done(known, layout.find_manifest(out), settings, out):
        return
    spec = replace(ingestion.spec, release=begun.release) if begun else ingestion.spec
    ingestion, capacity = replace(ingestion, spec=spec), workers.capacity()
    footprint = estimate(spec.schema, spec.geometry, settings, capacity)
    if out.memory and 2 * footprint.store_bytes + footprint.memory_bytes > capacity.memory_bytes:
        raise InputError(
            f"The results need {readable(footprint.store_bytes)}, too much to keep in memory; "
            "give a path as out."
        )
    if claim.erases:
        # Settings that only the rows can fault must fail before the old run is gone.
        ingestion.prepare(None)

    with claim.held(workers) as lease:
        earlier = layout.find_manifest(out)
        if known and _is_done(known, earlier, settings, out):
            return
        mended = set[str]()
        while True:
            try:
                spec, prepared = prepare(ingestion, lease, continue_from, fresh=not (known or mended))
                plan, prepared_at = prepared.plan, time.monotonic()
                footprint = estimate(spec.schema, spec.geometry, settings, capacity, plan)
                placed = for_chains(workers, footprint, spec, plan, settings)
                with nullcontext((workers, footprint)) if out.memory else placed as (hosts, footprint):
                    handle = RunHandle(lease.store, lease.token, footprint, lease)
                    fleet = Fleet(
                        handle, spec, plan, settings.m, hosts, progress, submit_chain, continue_from
                    )
                    sweeps, verdict = fleet.run(earlier["sweeps"] if earlier else settings.sweeps)
                plan = _note_constant_draws(out, spec, plan, settings.m, sweeps)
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
    preflight.require_same_settings(origin, origin.meaning_of(settings), old, _KEEP_IT)
    return origin


def _is_done(known: RunSpec, manifest: dict[str, Any] | None, settings: Settings, out: Location) -> bool:
    if settings.sweeps not in (known.settings.sweeps, manifest and manifest["sweeps"]):
        remedy = "continue it into a new store, or pass overwrite to start again" if manifest else START_OVER
        raise InputError(
            f"{out} was made with other settings: sweeps was {known.settings.sweeps} and is now "
            f"{settings.sweeps}; {remedy}."
        )
    if manifest and settings.m < manifest["m"]:
        raise InputError(
            f"{out} was made with other settings: m was {manifest['m']} and is now {settings.m}; "
            f"{START_OVER}."
        )
    return bool(manifest and manifest["m"] == settings.m)


def _note_constant_draws(store: Location, spec: RunSpec, plan: Plan, m: int, sweeps: int) -> Plan:
    """The plan, with a note on each column whose gaps all got the same value in every chain."""
    values: dict[str, set[float]] = {name: set() for name in plan.column_steps}
    draws = dict.fromkeys(values, 0)
    for chain in range(m):
        if not values:
            break
        log = Checkpoint(store, spec.geometry, chain, sweeps).record()["log"]
        for name, places in updates(log, plan).items():
            if name in values and (cells := int(log["cells"][places[-1]])):
                values[name] |= {log["min"][places[-1]], log["max"][places[-1]]}
                draws[name] += cells
        values = {name: seen for name, seen in values.items() if len(seen) < 2}
    note = Note("constant_draws", "every draw is the same value, so its gaps add no uncertainty")
    noted = {name: (*plan.notes.get(name, ()), note) for name in values if draws[name] >= _FEWEST_DRAWS}
    return replace(plan, notes=plan.notes | noted)

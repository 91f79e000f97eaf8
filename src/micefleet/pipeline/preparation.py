"""Bring a store to where its chains can run: every stripe is in, and the plan is stored."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from micefleet.errors import DamageError, InputError
from micefleet.locations import Location
from micefleet.pipeline import preflight
from micefleet.pipeline.claims import START_OVER
from micefleet.pipeline.ingestion import Ingestion, summary_key
from micefleet.store import layout
from micefleet.store.checkpoints import forget, saved_sweeps
from micefleet.store.layout import Prepared, RunSpec
from micefleet.store.lease import Lease
from micefleet.store.observed import carried_key, stripe_key
from micefleet.store.sealed import fetch, load_record, record_digest, save_record
from micefleet.version import __version__


def prepare(
    ingestion: Ingestion, lease: Lease, origin: Location | None, fresh: bool
) -> tuple[RunSpec, Prepared]:
    """A run keeps the cells and the plan that its chains began with, also in the store that continues it.

    If the input is refused, a `fresh` store is erased.
    """
    store, workers = lease.store, ingestion.workers
    inherited = Prepared.load(origin, workers.map) if origin else None
    if own := _find_prepared(ingestion, store):
        spec = RunSpec.load(store)
        prepared = own if own.stores_plan else inherited or own
        if inherited and inherited.stores_plan and _digest(inherited) != _digest(prepared):
            raise InputError(f"{store} was not begun from {origin}; {START_OVER}.")
    elif origin and inherited:
        old, prepared = RunSpec.load(origin), inherited
        spec = replace(ingestion.spec, schema=old.schema, geometry=old.geometry)
        _begin(store, spec)
        copy = partial(_copy_stripe, origin, store, prepared.has_carried)
        list(workers.map(copy, replace(ingestion, spec=spec).missing_stripes(store)))
    else:
        return ingestion.spec, _read(ingestion, lease, fresh)
    _mend(replace(ingestion, spec=spec), lease, prepared)
    if not (own and own.stores_plan):
        # In this order, so that an earlier release refuses the store before it meets a later record.
        spec.save(store)
        prepared.save(store)
    return spec, prepared


def _find_prepared(ingestion: Ingestion, store: Location) -> Prepared | None:
    try:
        return Prepared.load(store, ingestion.workers.map)
    except DamageError:
        if layout.find_manifest(store):
            raise
        return None


def _digest(prepared: Prepared) -> str:
    return record_digest(prepared.to_record())


def _begin(store: Location, spec: RunSpec) -> None:
    # Checkpoints mean nothing without the plan that laid them out.
    for chain, sweep in saved_sweeps(store).items():
        forget(store, chain, sweep + 1)
    if spec.release != __version__:
        store.delete([entry.key for entry in store.entries("state/observed")])
    # The stamp too, so that stripes are never trusted for files that they did not come from.
    spec.save(store)


def _read(ingestion: Ingestion, lease: Lease, fresh: bool) -> Prepared:
    _begin(lease.store, ingestion.spec)
    try:
        prepared = ingestion.prepare(lease)
    except InputError:
        if fresh:
            layout.erase(lease.store)
        raise
    prepared.save(lease.store)
    return prepared


def _copy_stripe(origin: Location, store: Location, has_carried: bool, number: int) -> None:
    """One that is damaged is left out, to be read from the input."""
    with suppress(DamageError):
        for key in [stripe_key(number), *[carried_key(number)] * has_carried]:
            store.put(key, fetch(origin, key))
        save_record(store, summary_key(number), load_record(origin, summary_key(number)))


def _mend(ingestion: Ingestion, lease: Lease, prepared: Prepared) -> None:
    """Read again the stripes that were lost, if they come out as the chains have known them."""
    if not ingestion.missing_stripes(lease.store):
        return
    with preflight.naming_release(ingestion.spec, lease.store):
        if ingestion.take_in(None)[1] != prepared.fingerprint:
            raise InputError(f"The input has changed since {lease.store} was written; {START_OVER}.")
    ingestion.take_in(lease)

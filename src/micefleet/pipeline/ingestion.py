"""Bring the input's rows into the store, a stripe at a time. Each stripe is committed by itself."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash

from micefleet.cluster import Workers
from micefleet.design.expressions import Expression
from micefleet.errors import DamageError, InputError
from micefleet.locations import Location
from micefleet.planning.choices import bind_fit_where
from micefleet.planning.margins import merge_sketches, resolution, sketch
from micefleet.planning.planner import make_plan
from micefleet.planning.rows import ObservedRows, Sample, sample_stripe
from micefleet.sampler.identities import with_keys
from micefleet.sampler.plan import Plan
from micefleet.schema import Margin, Stripe
from micefleet.store import sizes
from micefleet.store.completed import CompletedTables
from micefleet.store.layout import Prepared, RunSpec
from micefleet.store.lease import Lease
from micefleet.store.observed import ObservedCells, carried_bytes, carried_key, read_carried, stripe_key
from micefleet.store.sealed import load_record, record_size, save_record
from micefleet.tables import Part, Source, read_stripe
from micefleet.tasks import Progress

Summary = dict[str, Any]
CARRIED = "\0carried"


def summary_key(stripe: int) -> str:
    return f"state/observed/{stripe:05}.summary"


def _read(spec: RunSpec, part: Part) -> tuple[Stripe, dict[str, np.ndarray]]:
    """A stripe, less the cells that are to be imputed although observed, and its working values."""
    schema, settings = spec.schema, spec.settings
    stripe = read_stripe(part, schema, settings)
    working = {
        column.name: column.to_working(stripe.values[column.name], stripe.gaps.get(column.name))
        for column in schema.modelled
    }
    conditions = {
        name: Expression.bind(given.reimpute, schema)
        for name, given in settings.columns.items()
        if given.reimpute
    }
    for name, hidden in {
        name: condition.evaluate(working) == 1 for name, condition in conditions.items()
    }.items():
        stripe.gaps[name] = np.isnan(working[name]) | hidden
        working[name] = np.where(hidden, np.nan, working[name])
        stripe.values[name] = stripe.values[name].copy()
        stripe.values[name][stripe.gaps[name]] = schema[name].gap_value
    return stripe, working


def _sketches(spec: RunSpec, working: dict[str, np.ndarray]) -> Summary:
    columns, fit_where = spec.schema.modelled, bind_fit_where(spec.schema, spec.settings)
    usable = fit_where.evaluate(working) == 1 if fit_where else None
    return {each.name: sketch(each, working[each.name], usable, resolution(len(columns))) for each in columns}


def stripe_bytes(spec: RunSpec, tables: CompletedTables, plan: Plan, numbered: tuple[int, Part]) -> int:
    """All that a stripe will add to the store."""
    stripe, working = _read(spec, numbered[1])
    return sizes.stripe_bytes(tables, plan, numbered[0], stripe) + record_size(_sketches(spec, working))


def _ingest(spec: RunSpec, lease: Lease | None, numbered: tuple[int, Part]) -> Summary:
    """Summarise a stripe and, given a lease, save it."""
    number, part = numbered
    stripe, working = _read(spec, part)
    carried = (
        carried_bytes(stripe.carried) if stripe.carried is not None and stripe.carried.num_columns else b""
    )
    digests = {
        name: xxhash.xxh3_64_hexdigest(np.ascontiguousarray(values).view(np.uint8).data)
        for name, values in working.items()
    }
    summary = {
        "sketches": _sketches(spec, working),
        "digests": digests | ({CARRIED: xxhash.xxh3_64_hexdigest(carried)} if carried else {}),
    }
    if lease:
        lease.check()
        ObservedCells(lease.store, spec.schema, spec.geometry).write(number, stripe)
        if carried:
            lease.store.put(carried_key(number), carried)
        save_record(lease.store, summary_key(number), summary)
    return summary | {"sample": sample_stripe(spec.schema, working, stripe.start)}


def _working(spec: RunSpec, part: Part, ids: Sequence[str]) -> dict[str, np.ndarray]:
    stripe, working = _read(spec, part)
    return with_keys(spec.schema, ids, working, stripe.carried)


def _saved_summary(store: Location, number: int) -> Summary | None:
    try:
        return load_record(store, summary_key(number))
    except DamageError:
        return None


@dataclass(frozen=True)
class Ingestion:
    source: Source
    spec: RunSpec
    workers: Workers
    progress: Progress

    def _parts(self, numbers: Any) -> Iterator[tuple[int, Part]]:
        return ((number, self.source.part(*self.spec.geometry.span(number))) for number in numbers)

    def missing_stripes(self, store: Location) -> list[int]:
        sizes = {entry.key: entry.size for entry in store.entries("state/observed")}
        size = ObservedCells(store, self.spec.schema, self.spec.geometry).stripe_bytes
        return [
            number
            for number in range(self.spec.geometry.stripes)
            if sizes.get(stripe_key(number)) != size or summary_key(number) not in sizes
        ]

    def prepare(self, lease: Lease | None) -> Prepared:
        """Read the stripes that the store lacks. With no lease, read all and write nothing."""
        margins, fingerprint, has_carried, rows = self.survey(lease)
        plan = make_plan(self.spec.schema, margins, self.spec.settings, rows)
        return Prepared(margins, fingerprint, has_carried, plan)

    def survey(self, lease: Lease | None) -> tuple[dict[str, Margin], str, bool, ObservedRows]:
        """`take_in`, and the rows to plan from."""
        spec, stripes = self.spec, range(self.spec.geometry.stripes)
        sampled: list[Sample] = []
        margins, fingerprint, has_carried = self.take_in(lease, sampled.extend)
        kept = sampled if len(sampled) == len(stripes) else ()
        if lease:
            read = ObservedCells(lease.store, spec.schema, spec.geometry).working
            rows = ObservedRows(spec.geometry, lambda: stripes, read, self.workers.map, kept)
        else:
            parts = lambda: (part for _, part in self._parts(stripes))  # noqa: E731
            rows = ObservedRows(spec.geometry, parts, partial(_working, spec), self.workers.map, kept)
        return margins, fingerprint, has_carried, rows

    def take_in(
        self, lease: Lease | None, keep: Callable[[list[Sample]], None] = lambda parts: None
    ) -> tuple[dict[str, Margin], str, bool]:
        """`prepare`, without the plan: the margins, the fingerprint, and whether any column is carried."""
        digest, carried = xxhash.xxh3_128(), []

        def sketches() -> Iterator[Any]:
            for summary in self._summaries(lease):
                digest.update(json.dumps(summary["digests"]).encode())
                carried.append(CARRIED in summary["digests"])
                keep(summary.get("sample", []))
                yield summary["sketches"]

        return merge_sketches(sketches()), digest.hexdigest(), any(carried)

    def _summaries(self, lease: Lease | None) -> Iterator[Summary]:
        stripes, work = self.spec.geometry.stripes, partial(_ingest, self.spec, lease)
        missing = set(self.missing_stripes(lease.store) if lease else range(stripes))
        fresh = self.workers.map(work, self._parts(sorted(missing)))
        for number in range(stripes):
            self.progress("Reading", number, stripes)
            saved = _saved_summary(lease.store, number) if lease and number not in missing else next(fresh)
            yield saved or next(self.workers.map(work, self._parts([number])))
        self.progress("Reading", stripes, stripes)

    def require_same_rows(self, store: Location, remedy: str) -> None:
        """Raise InputError if the input differs from the stripes that a store has taken in."""
        stripes = range(self.spec.geometry.stripes)
        for number, summary in zip(
            stripes,
            self.workers.map(partial(_ingest, self.spec, None), self._parts(stripes)),
            strict=True,
        ):
            saved = _saved_summary(store, number) or summary
            if saved["digests"].get(CARRIED) not in (None, summary["digests"].get(CARRIED)):
                # Parquet's bytes name the pyarrow that wrote them, so the stored rows are written afresh.
                again = carried_bytes(read_carried(store, number))
                saved["digests"][CARRIED] = xxhash.xxh3_64_hexdigest(again)
            for name in summary["digests"] | saved["digests"]:
                if saved["digests"].get(name) != summary["digests"].get(name):
                    start, stop = self.spec.geometry.span(number)
                    what = "the index or a carried column" if name == CARRIED else f"column {name!r}"
                    raise InputError(
                        f"The input has changed since {store} was written: {what} differs within rows "
                        f"{start + 1:,} to {stop:,}; {remedy}."
                    )

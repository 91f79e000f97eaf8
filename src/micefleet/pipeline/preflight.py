"""Look at the input, and check it against the settings and against what a store already holds."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from micefleet.cluster import Workers
from micefleet.diagnostics.convergence import AUTO_SWEEPS
from micefleet.errors import InputError, private
from micefleet.locations import Location
from micefleet.logs import narrated
from micefleet.pipeline.identifying import with_ids_carried
from micefleet.pipeline.ingestion import Ingestion, stripe_bytes
from micefleet.pipeline.publication import completed_tables
from micefleet.planning.choices import check_choices
from micefleet.planning.footprint import Footprint, cut, estimate
from micefleet.sampler.plan import Plan
from micefleet.schema import Schema
from micefleet.settings import Settings
from micefleet.store import sizes
from micefleet.store.layout import Prepared, RunSpec
from micefleet.store.migration import FIRST_RELEASE
from micefleet.tables import Source, open_source, profile
from micefleet.tables.lake.addresses import enclosing_table, locate
from micefleet.tables.sql import is_database
from micefleet.tasks import Progress

# Real draws compress a little worse than their stand-ins may.
_SPARE = 1.04


@dataclass(frozen=True)
class Inspection:
    schema: Schema
    plan: Plan
    footprint: Footprint


def silent(stage: str, done: int, total: int) -> None:
    pass


@narrated()
def inspect(table: Any, settings: Settings, workers: Workers) -> Inspection:
    """What a run would do. It reads the table and writes nothing."""
    ingestion = identify(open_input(table, settings, workers), settings, workers, silent)
    spec, prepared = ingestion.spec, ingestion.prepare(None)
    footprint = estimate(spec.schema, spec.geometry, settings, workers.capacity(), prepared.plan)
    return Inspection(
        spec.schema, prepared.plan, replace(footprint, store_bytes=_store_bytes(ingestion, prepared))
    )


def _store_bytes(ingestion: Ingestion, prepared: Prepared) -> int:
    spec, count = ingestion.spec, ingestion.spec.geometry.stripes
    tables = completed_tables(Location("unwritten://"), spec, prepared, spec.settings.m)
    numbers = {(2 * third + 1) * count // 6 for third in range(3)}
    parts = ((number, ingestion.source.part(*spec.geometry.span(number))) for number in sorted(numbers))
    measure = partial(stripe_bytes, spec, tables, prepared.plan)
    sweeps = spec.settings.sweeps if isinstance(spec.settings.sweeps, int) else AUTO_SWEEPS[0]
    stripes = sum(ingestion.workers.map(measure, parts)) * count // len(numbers)
    return round(_SPARE * stripes) + sizes.record_bytes(tables, prepared, sweeps)


def _location(table: Any) -> Location | None:
    return (
        locate(table) if isinstance(table, str | os.PathLike) and not is_database(os.fspath(table)) else None
    )


def _local_root(table: Any) -> Path | None:
    """The file or folder that a local path or glob begins with."""
    if not (location := _location(table)) or not location.is_local:
        return None
    return Path(location.url if Path(location.url).exists() else re.sub(r"[^/]*[*?\[].*", "", location.url))


def open_input(table: Any, settings: Settings, workers: Workers) -> Source:
    if (root := _local_root(table)) and root.exists():
        workers.require_visible([str(root)])
    source = open_source(table, settings, workers.map)
    workers.require_visible(source.local_paths)
    return source


def require_apart(table: Any, out: Location) -> None:
    if (location := _location(table)) and f"{out.url}/".startswith(f"{location.url}/"):
        raise InputError(
            f"The output {out} lies within the input, where it would be read as data; choose another output."
        )
    if not out.memory and (within := enclosing_table([out])):
        raise InputError(
            f"The output {out} lies within the {within.format.title()} table {within.root}, whose upkeep "
            "would delete it; choose another output."
        )
    if out.is_local and any(path.is_file() for path in (Path(out.url), *Path(out.url).parents)):
        raise InputError(f"The output {out} is a file, or lies within one; give a folder.")


def identify(
    source: Source, settings: Settings, workers: Workers, progress: Progress, known: RunSpec | None = None
) -> Ingestion:
    """Profile the input, unless its files are the very ones that `known` describes."""
    if known and source.stamp and source.stamp == known.stamp:
        schema = known.schema
    else:
        schema = profile(source, settings, workers.map)
        check_choices(schema, settings)
        schema = with_ids_carried(
            Ingestion(source, RunSpec(schema, cut(schema, settings), settings, "", None), workers, progress)
        )
    check_choices(schema, settings)
    geometry = known.geometry if known and known.schema.rows == schema.rows else cut(schema, settings)
    return Ingestion(
        source, RunSpec(schema, geometry, settings, source.describe(), source.stamp), workers, progress
    )


def require_same_settings(known: RunSpec, settings: Settings, store: Location, remedy: str) -> None:
    for path, old, new in _differences(known.settings.defining(), settings.defining()):
        raise InputError(
            f"{store} was made with other settings: {path} was {old} and is now {new}; {remedy}."
        )


def require_same_input(known: RunSpec, ingestion: Ingestion, store: Location, remedy: str) -> None:
    new = ingestion.spec
    if new.stamp and new.stamp == known.stamp:
        return
    with naming_release(known, store):
        for path, old, now in _differences(_outline(known.schema), _outline(new.schema)):
            old, now = map(private, (old, now)) if path.endswith((".levels", ".origin")) else (old, now)
            raise InputError(
                f"The input has changed since {store} was written: {path} was {old} and is now {now}; "
                f"{remedy}."
            )
        ingestion.require_same_rows(store, remedy)


@contextmanager
def naming_release(known: RunSpec, store: Location) -> Iterator[None]:
    """Where the rows differ from those of an earlier release's run, it may be the reading that changed."""
    try:
        yield
    except InputError as error:
        if known.release != FIRST_RELEASE:
            raise
        raise InputError(
            f"The input does not read as it did when micefleet {known.release} began {store}, which is left "
            "as it is. Blanks, padded labels, '?' and numbers held as text are read otherwise now, so a "
            f"table with any needs a new run. If it has none: {error.marked}"
        ) from None


def _outline(schema: Schema) -> dict[str, Any]:
    columns = {
        column.name: {"position": position} | vars(column) for position, column in enumerate(schema.columns)
    }
    keys = ("position", "kind", "dtype", "missing", "levels", "step", "origin")
    forms = schema.original.get("frame", {}).get("forms", {})
    return {
        "the number of rows": schema.rows,
        "the index's start, step and name": schema.original.get("range", [0, 1, None]),
        "columns": {name: {key: each[key] for key in keys} for name, each in columns.items()},
        "dtypes": {name: form.get("dtype") for name, form in forms.items()},
    }


def _differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, str, str]]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield path, *("not given" if value is None else repr(value)[:80] for value in (old, new))  # type: ignore[misc]

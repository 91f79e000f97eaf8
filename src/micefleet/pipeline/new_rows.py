"""Fill new rows from a finished run's models, into a store of their own."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from micefleet.cluster import Workers
from micefleet.errors import InputError, counted
from micefleet.locations import Location
from micefleet.notes import Note
from micefleet.pipeline import preflight
from micefleet.pipeline.batches import Batch, unseen_levels, without_model, without_unseen
from micefleet.pipeline.calendar_shift import calendar_shift
from micefleet.pipeline.claims import START_OVER, Claim
from micefleet.pipeline.ingestion import Ingestion
from micefleet.pipeline.models import Models
from micefleet.pipeline.publication import completed_tables, publish
from micefleet.pipeline.suitability import ModelsUnsuited, ModelsWarning, unsuited
from micefleet.planning.footprint import cut, readable
from micefleet.sampler.breaches import broken_note, count_breaches
from micefleet.sampler.groups import key_of
from micefleet.sampler.identities import grouped_identities, id_texts, row_identities
from micefleet.sampler.plan import Plan, describe_column
from micefleet.schema import Margin, Schema
from micefleet.settings.read_options import Reading
from micefleet.store import layout
from micefleet.store.completed import CompletedTables
from micefleet.store.layout import Prepared, RunSpec
from micefleet.store.observed import ObservedCells, read_carried
from micefleet.tables import conform
from micefleet.tasks import Progress


def apply(
    table: Any,
    models: Models,
    out: Location,
    workers: Workers,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
    check: Callable[[Schema], None] | None = None,
    read: Reading | None = None,
    strict: bool = False,
) -> None:
    """Leave a finished store at `out`. `check` sees the schema before anything is written.

    Models that do not suit the rows raise ModelsUnsuited if `strict`, and otherwise warn.
    """
    began, progress, m = time.monotonic(), progress or preflight.silent, len(models.chains)
    claim = Claim.on(out, table, overwrite)
    if not out.memory and out.url == models.url:
        raise InputError(
            f"{out} is the run that the models come from; choose another output for the new rows."
        )
    ingestion = _identify(table, models, read, workers, progress)
    spec = ingestion.spec
    if check:
        check(spec.schema)
    _require_models(models, {column.name: column.missing for column in spec.schema.modelled})
    if known := claim.known:
        manifest = layout.find_manifest(out)
        if known.models != models.digest or (manifest and manifest["m"] != m):
            raise InputError(f"{out} holds a run that was not filled from these models; {START_OVER}.")
        claim.require_same_settings(spec.settings)
        claim.require_same_input(ingestion)
        if manifest:
            return
    if out.memory and spec.geometry.stripes > 1:
        _require_room(spec, m, workers)

    # What another release left half done may have been read otherwise, and filled from other draws.
    with claim.held(workers, afresh=bool(known and known.release != spec.release)) as lease:
        spec.save(lease.store)
        margins, fingerprint, has_carried = ingestion.take_in(lease)
        try:
            # Only now are the cells that `reimpute` discards counted.
            _require_models(models, {name: margin.missing for name, margin in margins.items()})
            shift, cells = calendar_shift(models, margins), ObservedCells(out, spec.schema, spec.geometry)
            (causes,) = workers.map(partial(unsuited, models, cells, margins), [shift])
            remarks = _remarks(models, causes, shift)
            if causes and strict:
                raise ModelsUnsuited(_sentence(remarks[0]))
        except InputError:
            layout.erase(lease.store)
            raise
        outcome = {
            "m": m,
            "sweeps": 0,
            "convergence": {"converged": None},
            "placement": "stripes",
            "seconds": {"reading": time.monotonic() - began},
            **_describe(
                models,
                spec.schema,
                margins,
                _count_breaches(models.plan, lease.store, spec, workers),
                remarks,
            ),
        }
        margins = {name: _widened(own, models.margins[name]) for name, own in margins.items()}
        prepared = Prepared(margins, fingerprint, has_carried, plan_for_gaps(models.plan, margins))
        prepared.save(lease.store)
        tables = completed_tables(lease.store, spec, prepared, m)
        write = partial(_fill_stripe, models, tables, shift)
        publish(lease, spec, prepared, outcome, None, write, {}, workers, progress)
    if causes:
        warnings.warn(f"{_sentence(remarks[0])} Impute these rows afresh.", ModelsWarning, stacklevel=3)


def plan_for_gaps(plan: Plan, margins: Mapping[str, Margin]) -> Plan:
    """Of a plan for every column, the part that rows with these margins use."""
    used = (name for name in plan.steps if any(margins[each].missing for each in plan.filled_by(name)))
    return replace(plan, steps={name: plan.steps[name] for name in used})


def _identify(
    table: Any, models: Models, read: Reading | None, workers: Workers, progress: Progress
) -> Ingestion:
    trained = models.spec.settings
    settings = trained.model_copy(update={"fit_where": None, "read": read or trained.read.of_any_rows()})
    source = preflight.open_input(table, settings, workers)
    schema = conform(source, models.spec.schema, settings, workers.map)
    if respelt := _respelt(models.spec, schema):
        schema = conform(source, respelt, settings, workers.map)
    columns = {name: given for name, given in settings.columns.items() if name in schema}
    # Rows that do not learn from each other need no dealing, and one block keeps them in order.
    settings = settings.model_copy(update={"columns": columns, "block_rows": schema.rows})
    geometry = cut(schema, settings)
    if models.plan.grouping:
        # The rows of a group may stand anywhere, and are filled together.
        geometry = replace(geometry, rounds=schema.rows)
    spec = RunSpec(schema, geometry, settings, source.describe(), source.stamp, models.digest)
    return Ingestion(
        source,
        replace(spec, settings=settings.model_copy(update={"block_rows": None})),
        workers,
        progress,
    )


def _respelt(trained: RunSpec, new: Schema) -> Schema | None:
    """The trained schema without its padding, if an earlier release kept some that the new rows lack."""
    changed = {}
    for name in trained.read_otherwise:
        column = trained.schema[name]
        levels, unseen = list(column.levels), new[name].levels[len(column.levels) :]
        for code, label in enumerate(column.levels):
            if (trimmed := str(label).strip()) in unseen and trimmed not in levels:
                levels[code] = trimmed
                changed[name] = replace(column, levels=tuple(levels))
    columns = tuple(changed.get(column.name, column) for column in trained.schema.columns)
    return replace(trained.schema, columns=columns) if changed else None


def _require_models(models: Models, gaps: Mapping[str, int]) -> None:
    for name, note in without_model(models.plan).items():
        if gaps[name]:
            raise InputError(
                f"Column {name!r} has {counted(gaps[name], 'gap')} in the new rows, but no model. {note}"
            )


def _require_room(spec: RunSpec, m: int, workers: Workers) -> None:
    size = 8 * spec.schema.rows * sum(1 + m * bool(column.missing) for column in spec.schema.columns)
    if 2 * size > workers.capacity().memory_bytes:
        raise InputError(
            f"The results need {readable(size)}, too much to keep in memory; give a path as out."
        )


def _count_breaches(plan: Plan, store: Location, spec: RunSpec, workers: Workers) -> dict[str, int]:
    """By label, the new rows whose observed cells break a rule."""
    if not plan.relations:
        return {}
    rows = ObservedCells(store, spec.schema, spec.geometry).rows(workers.map)
    counts = rows.total(partial(count_breaches, plan.relations, plan.schema))
    return {relation.label: int(count) for relation, count in zip(plan.relations, counts, strict=True)}


def _describe(
    models: Models,
    schema: Schema,
    margins: Mapping[str, Margin],
    broken: Mapping[str, int],
    remarks: Sequence[Note],
) -> dict[str, Any]:
    methods = {each["column"]: str(each["method"] or "derive") for each in models.plan.describe()}
    methods |= dict.fromkeys(models.plan.grouping.unfilled if models.plan.grouping else (), "")
    columns, unseen = [], {}
    for column in schema.columns:
        name, notes = column.name, []
        missing = margins[name].missing if column.modelled else column.missing
        if column.categorical and (
            rows := int(margins[name].counts[unseen_levels(models, name, len(column.levels))].sum())
        ):
            unseen[name] = rows
            text = f"levels that training never saw were left as they are in {rows:,} rows"
            notes.append(Note("unseen_levels", text, {"rows": rows}))
        for relation in models.plan.relations:
            if relation.columns[0] == name and broken[relation.label]:
                notes.append(broken_note(relation.label, broken[relation.label]))
        method = methods[name] if column.modelled and missing else ""
        columns.append(describe_column(column, missing, method, notes))
    key = models.id_column if models.id_column and models.id_column in schema else None
    return {
        "notes": list(map(asdict, remarks)),
        "columns": columns,
        "applied": {"run": models.url, "models": models.digest, "id": key, "unseen": unseen},
    }


def _remarks(models: Models, causes: Mapping[str, str], shift: float) -> list[Note]:
    remarks = []
    if causes:
        listed = "; ".join(f"for {name!r}, {cause}" for name, cause in causes.items())
        remarks.append(
            Note("unsuited", f"the models do not suit these rows: {listed}", {"columns": [*causes]})
        )
    if days := round(shift / 86_400):
        way = "later" if days > 0 else "earlier"
        text = f"times are taken to be {counted(abs(days), 'day')} {way} than in training"
        remarks.append(Note("calendar_shift", text, {"days": days}))
    if names := models.spec.read_otherwise:
        text = (
            f"the models keep the levels that micefleet {models.spec.release} read, so blank, padded or '?' "
            f"ones may be drawn in {', '.join(map(repr, names))}; impute the training table again "
            "to be rid of them"
        )
        remarks.append(Note("read_otherwise", text, {"columns": names}))
    return remarks


def _sentence(note: Note) -> str:
    return f"{note.text[:1].upper()}{note.text[1:]}."


def _widened(own: Margin, trained: Margin) -> Margin:
    """A margin that allows for the imputed values, which come from the training rows' range and levels."""
    if not own.missing:
        return own
    counts = own.counts.copy()
    counts[: len(trained.counts)] = np.maximum(counts[: len(trained.counts)], trained.counts > 0)
    return replace(own if len(own.support) > 1 else trained, missing=own.missing, counts=counts)


def _fill_stripe(models: Models, tables: CompletedTables, shift: float, number: int) -> dict[str, int]:
    keyed = models.plan.grouping.keyed if models.plan.grouping else ()
    cells = ObservedCells(tables.store, tables.schema, tables.geometry)
    working = cells.working(number, [name for name in keyed if name in tables.schema])
    values = {column.name: working[column.name] for column in models.plan.table.modelled}
    gaps = {name: np.isnan(values[name]) for name in tables.masks}
    start, stop = tables.geometry.span(number)
    ids = None
    if models.id_column and models.id_column in tables.schema:
        ids = id_texts(read_carried(tables.store, number)[models.id_column])
    rows = np.flatnonzero(np.any([np.full(stop - start, bool(models.plan.grouping)), *gaps.values()], axis=0))
    keys = {key: working.get(key, np.full(stop - start, np.nan)) for key in map(key_of, keyed)}
    known = without_unseen(models, tables.schema, values).values()
    if keys:
        identities = grouped_identities(list(keys.values()), known)
    else:
        identities = row_identities(start, stop - start, ids, known).take(rows)
    chosen = {name: cells.take(rows) for name, cells in (values | keys).items()}
    batch = Batch.of(models, tables.schema, identities, chosen, shift)
    wanted = {name: mask.take(rows) for name, mask in gaps.items()}
    chains: list[Any] = [(_Filling(chain, batch, wanted), []) for chain in range(len(models.chains))]
    return tables.write_stripe(chains, True, number)


@dataclass(frozen=True)
class _Filling:
    """Stands where the writer expects a checkpoint, and draws the cells when they are asked for."""

    chain: int
    batch: Batch
    #: In the order of the writer's columns, the true gaps among the batch's rows.
    wanted: Mapping[str, np.ndarray]

    def stripe_cells(self, parts: Sequence[Any], stripe: int, counts: np.ndarray) -> Iterator[np.ndarray]:
        imputed = self.batch.fill(self.chain)
        for name, mask in self.wanted.items():
            yield imputed[name][mask[self.batch.rows.gaps[name]]] if name in imputed else np.empty(0)

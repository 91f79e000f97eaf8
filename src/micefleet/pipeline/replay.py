"""Draw a finished run's chains again: to check the store, or to look at one update."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import xxhash

from micefleet.cluster import Workers
from micefleet.cluster.placement import PlacedBlocks
from micefleet.cluster.revisit import revisit
from micefleet.errors import DamageError, StoreError
from micefleet.geometry import Geometry
from micefleet.locations import Location
from micefleet.methods import Record
from micefleet.numerics.blas import numeric_environment
from micefleet.pipeline.finished import Finished
from micefleet.pipeline.ingestion import CARRIED, summary_key
from micefleet.pipeline.publication import completed_tables
from micefleet.sampler.block import Current
from micefleet.sampler.chain import Chain
from micefleet.sampler.plan import Plan
from micefleet.sampler.shard import Fill, Shard, served_rows
from micefleet.store import integrity
from micefleet.store.arrays import Array
from micefleet.store.audit import log_arrays, read_audit
from micefleet.store.checkpoints import Checkpoint, Part
from micefleet.store.completed import CompletedTables
from micefleet.store.observed import carried_key
from micefleet.store.sealed import damaged, fetch, load_record


@dataclass(frozen=True)
class Verification:
    #: What is missing, damaged or altered, and where. Chains and rows count from 0.
    problems: list[str]
    #: What was checked, and anything that could not be.
    note: str

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(run: Finished, plan: Plan, chains: Sequence[int], workers: Workers) -> Verification:
    """The arrays and the audit log must agree with the checkpoints, and the checkpoints with a replay."""
    store, geometry = run.store, run.spec.geometry
    problems, records = list(_check_manifest(run)), {}
    logs: dict[int, list[Array]] = {}
    for chain in chains:
        try:
            records[chain] = Checkpoint(store, geometry, chain, run.sweeps).record()
        except DamageError as error:
            problems.append(f"Chain {chain}: {error.problem}.")
        else:
            logs[chain] = [array for array, _ in log_arrays(chain, records[chain]["log"]).values()]
    tables = completed_tables(store, run.spec, run.prepared, run.m)
    problems += integrity.check_metadata(tables, logs)
    saved = [
        (Checkpoint(store, geometry, chain, run.sweeps), each["parts"]) for chain, each in records.items()
    ]
    for found in workers.map(partial(_check_stripe, tables, saved), range(geometry.stripes)):
        problems += found

    replayed, reasons = 0, {}
    try:
        task = partial(_replay, store, run.spec.geometry, run.sweeps)
        outcomes = revisit(store, run.spec, plan, workers, list(records), task) if records else ()
        for chain, (found, reason) in zip(records, outcomes, strict=True):
            problems += found
            replayed += not reason
            reasons[chain] = reason
    except DamageError as error:
        problems.append(f"The chains cannot be replayed: {error.problem}.")
    for chain, record in records.items():
        if reasons.get(chain) != "":
            problems += integrity.check_log(store, chain, record["log"], "checkpoint")
    note = f"Replayed {replayed} of {run.m} chains up to sweep {run.sweeps}."
    if reason := next(filter(None, reasons.values()), ""):
        note += (
            f" {sum(map(bool, reasons.values()))} ran in another numeric environment ({reason}), where draws "
            "differ; their arrays and audit logs were checked against their checkpoints only."
        )
    return Verification(problems, note)


def _check_manifest(run: Finished) -> Iterator[str]:
    stated, settings = run.manifest.get("settings", {}), run.spec.settings
    defining = {key: value for key, value in stated.items() if key not in ("m", "sweeps")}
    if (defining, run.manifest.get("seed")) != (
        {"seed": settings.seed, **settings.defining()},
        settings.seed,
    ):
        yield "The settings in manifest.json differ from those in state/run.json."
    if run.manifest.get("input", {}).get("fingerprint") != run.prepared.fingerprint:
        yield "The input's fingerprint in manifest.json was altered."


def _check_stripe(
    tables: CompletedTables, chains: Sequence[tuple[Checkpoint, list[Part]]], number: int
) -> list[str]:
    problems = integrity.check_stripe(tables, chains, number)
    try:
        digest = load_record(tables.store, summary_key(number))["digests"].get(CARRIED)
        if digest and digest != xxhash.xxh3_64_hexdigest(fetch(tables.store, carried_key(number))):
            raise damaged(tables.store, carried_key(number), "was altered")
    except DamageError as error:
        start, stop = tables.geometry.span(number)
        problems.append(f"Rows {start} to {stop - 1}: {error.problem}.")
    return list(dict.fromkeys(problems))


def _other_environment(record: Record, hosts: Sequence[dict[str, str]]) -> str:
    """How the environments in which a chain ran differ from those of this process and its blocks' `hosts`."""
    # A method that rests on a library of its own notes the version in its draws.
    libraries: dict[str, str] = {}
    for draw in record["draws"].values():
        libraries |= draw["versions"]
    installed = {name: version(name) for name in libraries}
    differences = (
        f"{key} was {value} and is now {here.get(key)}"
        for here in (each | installed for each in (numeric_environment(), *hosts))
        for environment in (*record["environments"], libraries)
        for key, value in environment.items()
        if value != here.get(key)
    )
    return ", ".join(dict.fromkeys(differences))


def _replay(
    store: Location, geometry: Geometry, sweeps: int, chain: Chain, blocks: PlacedBlocks
) -> tuple[list[str], str]:
    """The problems, or why the chain cannot be replayed."""
    checkpoint = Checkpoint(store, geometry, chain.number, sweeps)
    record = checkpoint.record()
    if reason := _other_environment(record, blocks.environments()):
        return [], reason
    while chain.sweeps < sweeps:
        chain.sweep()
    # Timings are the one thing that a replay cannot repeat.
    log = chain.log.to_record() | {"seconds": record["log"]["seconds"]}
    problems = list(integrity.check_log(store, chain.number, log, "replay"))
    try:
        differing = blocks.visit(partial(_differing_columns, checkpoint, record["parts"]))
    except DamageError:
        # The check of the stripes has read the same pieces, and reported this.
        differing = []
    problems += (
        f"Chain {chain.number}, sweep {sweeps}, column {name!r}: the saved values differ from the replay."
        for name in dict.fromkeys(differing)
    )
    return problems, ""


def _differing_columns(checkpoint: Checkpoint, parts: list[Part], shard: Shard) -> list[str]:
    def digests() -> Iterator[tuple[str, int]]:
        for block in shard.blocks.values():
            for name, cells in block.imputed.items():
                yield name, xxhash.xxh3_64_intdigest(np.nan_to_num(cells, nan=np.inf).data)
            block.rest()

    replayed = list(digests())
    checkpoint.read_cells(parts, list(shard.blocks.values()))
    return [saved[0] for saved, drawn in zip(digests(), replayed, strict=True) if saved != drawn]


class ReplayedRows(NamedTuple):
    """Some rows of a block at one moment."""

    role: str
    #: Their places in the input.
    places: np.ndarray
    #: Working values: the predictors, then the target.
    values: dict[str, np.ndarray]


def reconstruct(
    run: Finished, plan: Plan, chain: int, sweep: int, name: str, wanted: range, workers: Workers
) -> list[ReplayedRows]:
    """The rows that one update was fitted on, and those that it drew."""
    task = partial(_reconstruct, sweep, name, wanted)
    ((found, checksums, hosts),) = revisit(run.store, run.spec, plan, workers, [chain], task)
    if checksums != read_audit(run.store, chain)["checksum"][: len(checksums)].tolist():
        record = Checkpoint(run.store, run.spec.geometry, chain, run.sweeps).record()
        if reason := _other_environment(record, hosts):
            raise StoreError(
                f"Chain {chain} ran in another numeric environment ({reason}), so its draws cannot be "
                "repeated here; use the environment in the manifest."
            )
        raise StoreError(f"The replay of chain {chain} differs from its audit log; run verify to see where.")
    return found


def _reconstruct(
    sweep: int, name: str, wanted: range, chain: Chain, blocks: PlacedBlocks
) -> tuple[list[ReplayedRows], list[int], list[dict[str, str]]]:
    plan = chain.plan
    while chain.sweeps < sweep - 1:
        chain.sweep()
    for step, repeat in chain.updates(sweep):
        chain.update(step, sweep, repeat)
        if step.name == name:
            break
    # The column's fill waits for the flush, so until then the blocks are as the fit saw them.
    fill = Fill(name, chain.draws[name], 0, completed=plan.steps[name].fits_completed and sweep > 0)
    found = blocks.visit(partial(_rows, "fitted", fill, wanted))
    chain.flush()
    found += blocks.visit(partial(_rows, "drawn", fill, wanted))
    return found, chain.log.to_record()["checksum"].tolist(), [numeric_environment(), *blocks.environments()]


def _rows(role: str, fill: Fill, wanted: range, shard: Shard) -> list[ReplayedRows]:
    used, found = shard.plan.design.fields_in(fill.draw.slots), []
    names = sorted(
        {source for field in used for source in field.sources}, key=shard.plan.schema.positions.__getitem__
    )
    for block in shard.blocks.values():
        if role == "fitted":
            rows = block.cases(fill.name, fill.draw.slots[:1], completed=fill.completed).rows
        else:
            rows = served_rows(block, shard.plan.steps[fill.name])
        places = block.observed.identities[rows]
        inside = (
            (wanted.start <= places) & (places < wanted.stop) & ((places - wanted.start) % wanted.step == 0)
        )
        current = Current(block, rows[inside])
        found.append(
            ReplayedRows(role, places[inside], {name: current[name] for name in (*names, fill.name)})
        )
        block.rest()
    return found

"""The one-time stage behind filling new rows: a model of every column, in every chain."""

import json
import logging
from dataclasses import dataclass, field, fields
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa
import xxhash

from micefleet.cluster import Workers
from micefleet.cluster.placement import PlacedBlocks
from micefleet.cluster.revisit import revisit
from micefleet.errors import DamageError, InputError, StoreError
from micefleet.locations import Location
from micefleet.methods import Record
from micefleet.pipeline.finished import Finished
from micefleet.sampler.chain import Chain
from micefleet.sampler.frozen import freeze
from micefleet.sampler.identities import id_texts
from micefleet.sampler.plan import Plan
from micefleet.sampler.shard import Fill, Shard
from micefleet.schema import Margin
from micefleet.store import plans
from micefleet.store.layout import FORMAT, RunSpec, plan_from_cells
from micefleet.store.observed import read_carried
from micefleet.store.sealed import load_record, overlapped, record_digest, save_record

# An id names a row or a few. A column with more rows than this to a value is a grouping.
_ROWS_PER_ID = 20
_log = logging.getLogger(__name__)


@dataclass
class Models:
    """All that filling new rows needs. Of the training rows it holds only donors' values."""

    #: Where the run is.
    url: str
    spec: RunSpec
    #: Names the fit that the models stand for, whichever release draws them.
    digest: str
    plan: Plan
    #: Of the training rows.
    margins: dict[str, Margin]
    #: The column that keys each row's random numbers.
    id_column: str | None
    #: What `freeze` gave for each chain.
    chains: list[Record] = field(default_factory=list)
    #: Whether workers can read the chains from the store.
    saved: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        if self.saved:
            return _on_worker, (self.url, self.digest, len(self.chains))
        return Models, tuple(getattr(self, each.name) for each in fields(self))


def _key(digest: str, part: str) -> str:
    return f"state/models/{digest}/{FORMAT}/{part}"


def _chain_parts(shared: Record, m: int) -> list[str]:
    """A chain's models are laid out by the plan, so they are only ever found beside the same one."""
    edition = record_digest(shared)
    return [f"{edition}-{chain}" for chain in range(m)]


@lru_cache(maxsize=1)
def _on_worker(url: str, digest: str, m: int) -> Models:
    store = Location(url)
    shared = load_record(store, _key(digest, "shared"))
    chains = [load_record(store, _key(digest, part)) for part in _chain_parts(shared, m)]
    return Models(url, RunSpec.load(store), digest, **plans.from_record(shared), chains=chains, saved=True)


def fit_digest(run: Finished) -> str:
    """Stores of new rows hold it, so it must come out the same in every later release."""
    spec = run.spec
    columns = [(each.name, each.dtype, each.levels) for each in spec.schema.columns]
    settings = {key: each for key, each in spec.settings.defining().items() if key not in spec.implied}
    defining = [spec.release, columns, run.prepared.fingerprint, settings, run.sweeps]
    return xxhash.xxh3_64_hexdigest(json.dumps(defining).encode())


def models_of(run: Finished, workers: Workers) -> Models:
    """Load the run's models, or else fit them and save them if the store allows."""
    run.require_chains()
    store, spec, digest = run.store, run.spec, fit_digest(run)
    writable = not store.memory

    def find(part: str) -> Record | None:
        try:
            return load_record(store, _key(digest, part))
        except DamageError:
            return None

    def keep(part: str, record: Record) -> Record:
        nonlocal writable
        try:
            if writable:
                save_record(store, _key(digest, part), record)
        except (InputError, StoreError) as error:
            writable = False
            _log.warning("The models for new rows are kept in memory only. %s", error)
        return record

    shared = find("shared") or keep("shared", _shared(run, workers))
    models, parts = Models(store.url, spec, digest, **plans.from_record(shared)), _chain_parts(shared, run.m)
    chains = dict(enumerate(overlapped(store, find, parts)))
    if missing := [chain for chain, record in chains.items() if record is None]:
        task = partial(_freeze, run.sweeps + 1)
        fitted = revisit(store, spec, models.plan, workers, missing, task, run.sweeps, own_plan=False)
        for chain, record in zip(missing, fitted, strict=True):
            chains[chain] = keep(parts[chain], record)
    models.chains, models.saved = list(chains.values()), writable
    return models


def _shared(run: Finished, workers: Workers) -> Record:
    margins = run.prepared.margins
    plan = plan_from_cells(run.store, margins, workers.map, run.prepared.plan)
    return plans.to_record({"plan": plan, "margins": margins, "id_column": _id_column(run)})


def _freeze(sweep: int, chain: Chain, blocks: PlacedBlocks) -> Record:
    return freeze(chain, sweep, lambda fill, group: dict(blocks.visit(partial(_donations, fill, group))))


def _donations(fill: Fill, group: range, shard: Shard) -> list[Any]:
    return list(shard.donations(fill, group).items())


def _id_column(run: Finished) -> str | None:
    """The carried column that best tells rows apart."""
    columns = [column for column in run.spec.schema.columns if not column.modelled]
    if not columns:
        return None
    carried, merits = read_carried(run.store, 0), {}
    for column in columns:
        if (texts := id_texts(carried[column.name])) is not None and column.notes[0].code != "free_text":
            distinct = len(texts.drop_null().unique())
            if distinct * _ROWS_PER_ID >= len(texts):
                merits[column.name] = not pa.types.is_temporal(carried[column.name].type), distinct
    return max(merits, key=merits.__getitem__, default=None)

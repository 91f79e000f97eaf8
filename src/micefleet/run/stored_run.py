"""A finished store, read lazily."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

lazy import pandas as pd

from micefleet.cluster import Workers, connect
from micefleet.cluster.thread_workers import ThreadWorkers
from micefleet.design.terms import Term
from micefleet.errors import DamageError, InputError, StoreError
from micefleet.grammar import Formula
from micefleet.locations import Location
from micefleet.methods import Record
from micefleet.numerics.blas import single_threaded_blas
from micefleet.pipeline import replay
from micefleet.pipeline.models import fit_digest
from micefleet.pipeline.new_rows import plan_for_gaps
from micefleet.pipeline.publication import completed_tables
from micefleet.planning.congeniality import ignores
from micefleet.sampler.groups import Grouping
from micefleet.sampler.plan import Plan
from micefleet.settings import Cluster
from micefleet.store.audit import read_audit
from micefleet.store.checkpoints import Checkpoint
from micefleet.store.completed import CompletedTables
from micefleet.store.layout import Prepared, RunSpec, find_manifest, plan_from_cells
from micefleet.tables import to_pandas
from micefleet.tasks import Mapper


class StoredRun:
    def __init__(self, store: Location, client: Any = None) -> None:
        manifest = find_manifest(store)
        if manifest is None:
            if RunSpec.find(store):
                raise InputError(
                    f"The run at {store} is unfinished; run the same command again to resume it."
                )
            raise InputError(f"There is no run at {store}; check the path.")
        self.store, self.client, self.manifest = store, client, manifest
        self.m: int = manifest["m"]
        self.sweeps: int = manifest["sweeps"]
        # Read now, so that they belong to the same run as the manifest.
        self.spec, self.prepared = RunSpec.load(store), Prepared.load(store, self._map)

    @cached_property
    def plan(self) -> Plan:
        if self.spec.models and not self.prepared.stores_plan and (trained := self._trained()):
            # New rows are too few to choose the predictors that the training rows chose.
            plan = plan_from_cells(
                trained.store, trained.prepared.margins, trained._map, trained.prepared.plan
            )
            return plan_for_gaps(plan, self.prepared.margins)
        return self.prepared.plan

    def _trained(self) -> StoredRun | None:
        """The run that filled these rows, if it is still where it was."""
        try:
            trained = StoredRun(Location.parse(self.manifest["applied"]["run"]), self.client)
        except InputError, StoreError:
            return None
        return trained if fit_digest(trained) == self.spec.models else None

    @cached_property
    def tables(self) -> CompletedTables:
        return completed_tables(self.store, self.spec, self.prepared, self.m)

    @property
    def grouping(self) -> Grouping | None:
        """A store with no plan has none, and is spared making one."""
        return self.prepared.plan.grouping if self.prepared.stores_plan else None

    def complete(self, imputation: int) -> pd.DataFrame:
        read = partial(self.tables.stripe, self.chain_number(imputation))
        return to_pandas(self.tables.schema, list(ThreadWorkers().map(read, range(self.tables.stripe_count))))

    def ignored_terms(self, formula: Formula, terms: list[Term]) -> list[str]:
        return [term.label for term in terms if ignores(self.plan, formula, term)]

    def verify(self, chain: int | None) -> replay.Verification:
        self.require_chains()
        chains = range(self.m) if chain is None else [self.chain_number(chain)]
        try:
            plan = self.plan
        except DamageError as error:
            # A store of format 1 has its plan made from the observed cells.
            return replay.Verification(
                [f"{error.problem}."], "Without the observed cells, nothing was checked."
            )
        with self.workers() as workers:
            return replay.verify(self, plan, chains, workers)

    def chain_number(self, chain: int) -> int:
        if chain not in range(self.m):
            raise InputError(
                f"There is no imputation {chain!r} among {self.m}; choose from 0 to {self.m - 1}."
            )
        return int(chain)

    def require_chains(self) -> None:
        if self.spec.models:
            raise InputError(
                f"{self.store} holds new rows, so it has no chains, audit log or models of its own; "
                f"ask the run that filled them, at {self.manifest['applied']['run']}."
            )

    def log(self, chain: int) -> Record:
        self.require_chains()
        return read_audit(self.store, self.chain_number(chain))

    def checkpoint(self, chain: int) -> Checkpoint:
        """A chain's state after its last sweep."""
        self.require_chains()
        return Checkpoint(self.store, self.spec.geometry, self.chain_number(chain), self.sweeps)

    @contextmanager
    def workers(self) -> Iterator[Workers]:
        if self.store.memory:
            with single_threaded_blas():
                yield ThreadWorkers()
            return
        with connect(Cluster.model_construct(), self.client) as workers:
            workers.require_visible([self.store.url] if self.store.is_local else [])
            yield workers

    @contextmanager
    def mapper(self) -> Iterator[Mapper]:
        with self.workers() as workers:
            yield workers.map

    def _map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        with self.mapper() as mapper:
            yield from mapper(function, items)

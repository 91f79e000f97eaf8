"""A finished store, read lazily."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from micefleet.cluster import Workers, connect
from micefleet.cluster.thread_workers import ThreadWorkers
from micefleet.errors import InputError
from micefleet.locations import Location
from micefleet.methods import Record
from micefleet.numerics.blas import single_threaded_blas
from micefleet.pipeline.publication import completed_tables
from micefleet.sampler.plan import Plan
from micefleet.settings import Cluster
from micefleet.store.audit import read_audit
from micefleet.store.checkpoints import Checkpoint
from micefleet.store.completed import CompletedTables
from micefleet.store.layout import Prepared, RunSpec, find_manifest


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
        self.spec, self.prepared = RunSpec.load(store), Prepared.load(store)

    @property
    def plan(self) -> Plan:
        return self.prepared.plan

    @cached_property
    def tables(self) -> CompletedTables:
        return completed_tables(self.store, self.spec, self.prepared, self.m)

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

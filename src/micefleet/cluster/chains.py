"""The task that takes one chain from its last checkpoint to a given sweep."""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from micefleet.cluster.machine import machine_cores
from micefleet.cluster.placement import Hosts, PlacedBlocks
from micefleet.cluster.thread_workers import ThreadHosts
from micefleet.cluster.worker_cache import Redealt, RunHandle, WorkerCache, open_cache
from micefleet.diagnostics.convergence import Traces, traces
from micefleet.errors import DamageError, StoreError
from micefleet.locations import Location
from micefleet.methods import Record
from micefleet.numerics.blas import numeric_environment
from micefleet.sampler.chain import Chain
from micefleet.store.checkpoints import Checkpoint, discard_damaged, saved_sweeps

# A chain works this many times as long as its last checkpoint took before it writes another.
_WORK_PER_CHECKPOINT = 20
_LEAST_SECONDS = 5.0


@dataclass(frozen=True)
class ChainWork:
    """Safe to run again after any failure."""

    handle: RunHandle
    chain: int
    sweeps: int
    #: A finished store to take the chain from, if this store has none of it yet.
    origin: Location | None = None

    def __call__(self) -> Traces:
        cache, worker = arrive(self.handle)
        with cache.occupied():
            while True:
                try:
                    checkpoint = self._latest(cache)
                    record = checkpoint.record() if checkpoint else None
                    if record and checkpoint == self._checkpoint(cache, self.sweeps):
                        return traces(record["log"], cache.plan)
                    self._advance(cache, worker, checkpoint, record)
                except Redealt:
                    continue
                except DamageError as error:
                    if not discard_damaged(self.handle.store, error):
                        raise

    def _checkpoint(self, cache: WorkerCache, sweep: int) -> Checkpoint:
        return Checkpoint(self.handle.store, cache.geometry, self.chain, sweep)

    def _latest(self, cache: WorkerCache) -> Checkpoint | None:
        for store in filter(None, [self.handle.store, self.origin]):
            if (sweep := saved_sweeps(store, self.chain).get(self.chain)) is not None:
                return Checkpoint(store, cache.geometry, self.chain, sweep)
        return None

    def _advance(
        self, cache: WorkerCache, worker: Any, start: Checkpoint | None, record: Record | None
    ) -> None:
        """Sweep to the goal, or to a checkpoint at which the workers have changed."""
        report: Callable[[int, int], None] = cache.on_sweep
        if worker:
            report = lambda *progress: worker.log_event(topic(self.handle), progress)  # noqa: E731
        blocks = PlacedBlocks(hosts_for(cache, worker), cache.plan.blocks, self.chain)
        try:
            if start and start.sweep > self.sweeps:
                raise StoreError(f"Chain {self.chain} of {start.store} is already past sweep {self.sweeps}.")
            blocks.open((start, record["parts"]) if start and record else None)
            chain, due = Chain(cache.plan, self.chain, blocks, record), time.monotonic() + _LEAST_SECONDS
            while True:
                if chain.sweeps < self.sweeps:
                    chain.sweep()
                    report(self.chain, chain.sweeps)
                if chain.sweeps == self.sweeps or time.monotonic() >= due:
                    began = time.monotonic()
                    record = self._save(cache, chain, blocks, record)
                    if chain.sweeps == self.sweeps or blocks.hosts.changed():
                        return
                    due = time.monotonic() + max(
                        _LEAST_SECONDS, _WORK_PER_CHECKPOINT * (time.monotonic() - began)
                    )
        finally:
            blocks.close()

    def _save(self, cache: WorkerCache, chain: Chain, blocks: PlacedBlocks, last: Record | None) -> Record:
        checkpoint = self._checkpoint(cache, chain.sweeps)
        environments = last["environments"] if last else []
        for environment in (numeric_environment(), *blocks.environments()):
            if environment not in environments:
                environments.append(environment)
        record = chain.to_record() | {"parts": blocks.save(checkpoint), "environments": environments}
        checkpoint.commit(record)
        return record


def arrive(handle: RunHandle) -> tuple[WorkerCache, Any]:
    """The run's cache in this process, and the Dask worker that runs this task, if one does."""
    worker = _dask_worker()
    return open_cache(handle, worker.local_directory if worker else tempfile.gettempdir()), worker


def hosts_for(cache: WorkerCache, worker: Any) -> Hosts:
    if cache.handle.footprint.placement == "whole":
        return ThreadHosts(cache, cache.handle.footprint.chain_threads)
    if worker is None:
        return ThreadHosts(cache, machine_cores())
    from micefleet.cluster.peers import PeerHosts

    return PeerHosts(worker, cache)


def topic(handle: RunHandle) -> str:
    return f"micefleet-{handle.token}"


def _dask_worker() -> Any:
    if "distributed" in sys.modules:
        with suppress(ValueError):
            return sys.modules["distributed"].get_worker()
    return None

"""The task that takes one chain from its last checkpoint to a given sweep."""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from micefleet.cluster.placement import Hosts, PlacedBlocks
from micefleet.cluster.residence import Job, Redealt, Residence, settle_in
from micefleet.cluster.threads import ThreadHosts, machine_cores
from micefleet.errors import DamageError, StoreError
from micefleet.inference.convergence import Traces, traces
from micefleet.locations import Location
from micefleet.methods import Record
from micefleet.numerics.threads import numeric_environment
from micefleet.sampler.chain import Chain
from micefleet.store.checkpoints import Checkpoint, discard_damaged, saved_sweeps

# A chain works this many times as long as its last checkpoint took before it writes another.
_WORK_PER_CHECKPOINT = 20
_LEAST_SECONDS = 5.0


@dataclass(frozen=True)
class ChainWork:
    """Safe to run again after any failure."""

    job: Job
    chain: int
    sweeps: int
    #: A finished store to take the chain from, if this store has none of it yet.
    origin: Location | None = None

    def __call__(self) -> Traces:
        residence, worker = arrive(self.job)
        with residence.occupied():
            while True:
                try:
                    checkpoint = self._latest(residence)
                    record = checkpoint.record() if checkpoint else None
                    if record and checkpoint == self._checkpoint(residence, self.sweeps):
                        return traces(record["log"], residence.plan)
                    self._advance(residence, worker, checkpoint, record)
                except Redealt:
                    continue
                except DamageError as error:
                    if not discard_damaged(self.job.store, error):
                        raise

    def _checkpoint(self, residence: Residence, sweep: int) -> Checkpoint:
        return Checkpoint(self.job.store, residence.geometry, self.chain, sweep)

    def _latest(self, residence: Residence) -> Checkpoint | None:
        for store in filter(None, [self.job.store, self.origin]):
            if (sweep := saved_sweeps(store, self.chain).get(self.chain)) is not None:
                return Checkpoint(store, residence.geometry, self.chain, sweep)
        return None

    def _advance(
        self, residence: Residence, worker: Any, start: Checkpoint | None, record: Record | None
    ) -> None:
        """Sweep to the goal, or to a checkpoint at which the workers have changed."""
        report: Callable[[int, int], None] = residence.on_sweep
        if worker:
            report = lambda *progress: worker.log_event(topic(self.job), progress)  # noqa: E731
        blocks = PlacedBlocks(hosts_for(residence, worker), residence.geometry.blocks, self.chain)
        try:
            if start and start.sweep > self.sweeps:
                raise StoreError(f"Chain {self.chain} of {start.store} is already past sweep {self.sweeps}.")
            blocks.open((start, record["parts"]) if start and record else None)
            chain, due = Chain(residence.plan, self.chain, blocks, record), time.monotonic() + _LEAST_SECONDS
            while True:
                if chain.sweeps < self.sweeps:
                    chain.sweep()
                    report(self.chain, chain.sweeps)
                if chain.sweeps == self.sweeps or time.monotonic() >= due:
                    began = time.monotonic()
                    record = self._save(residence, chain, blocks, record)
                    if chain.sweeps == self.sweeps or blocks.hosts.changed():
                        return
                    due = time.monotonic() + max(
                        _LEAST_SECONDS, _WORK_PER_CHECKPOINT * (time.monotonic() - began)
                    )
        finally:
            blocks.close()

    def _save(self, residence: Residence, chain: Chain, blocks: PlacedBlocks, last: Record | None) -> Record:
        checkpoint = self._checkpoint(residence, chain.sweeps)
        environments = last["environments"] if last else []
        if (environment := numeric_environment()) not in environments:
            environments.append(environment)
        record = chain.to_record() | {"parts": blocks.save(checkpoint), "environments": environments}
        checkpoint.commit(record)
        return record


def arrive(job: Job) -> tuple[Residence, Any]:
    """The job's residence in this process, and the Dask worker that runs this task, if one does."""
    worker = _dask_worker()
    return settle_in(job, worker.local_directory if worker else tempfile.gettempdir()), worker


def hosts_for(residence: Residence, worker: Any) -> Hosts:
    if residence.job.footprint.placement == "whole":
        return ThreadHosts(residence, 1)
    if worker is None:
        return ThreadHosts(residence, machine_cores())
    from micefleet.cluster.peers import PeerHosts

    return PeerHosts(worker, residence)


def topic(job: Job) -> str:
    return f"micefleet-{job.token}"


def _dask_worker() -> Any:
    if "distributed" in sys.modules:
        with suppress(ValueError):
            return sys.modules["distributed"].get_worker()
    return None

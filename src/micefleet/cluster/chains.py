"""The task that takes one chain from its last checkpoint to a given sweep."""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from micefleet.cluster.placement import Hosts, PlacedBlocks
from micefleet.cluster.residence import Job, Residence, Stopped, settle_in
from micefleet.cluster.threads import ThreadHosts, machine_cores
from micefleet.errors import DamageError
from micefleet.inference.convergence import Traces, traces
from micefleet.locations import Location
from micefleet.methods import Record
from micefleet.numerics.threads import numeric_environment
from micefleet.sampler.chain import Chain
from micefleet.store.checkpoints import Checkpoint, forget, saved_sweeps

# A chain works this many times as long as its last checkpoint took before it writes another.
_WORK_PER_CHECKPOINT = 20
_LEAST_SECONDS = 1.0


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
        while True:
            try:
                checkpoint = self._latest(residence)
                record = checkpoint.record() if checkpoint else None
                if not (
                    record
                    and checkpoint
                    and checkpoint.store == self.job.store
                    and checkpoint.sweep == self.sweeps
                ):
                    record = self._advance(residence, worker, checkpoint, record)
            except DamageError as error:
                if f"{self.job.store}/state/chains/" not in str(error):
                    raise
                # The observed data is whole, so the chain can be drawn again.
                forget(self.job.store, self.chain, sys.maxsize)
                continue
            if record["sweeps"] == self.sweeps:
                return traces(record["log"], residence.plan)

    def _latest(self, residence: Residence) -> Checkpoint | None:
        for store in filter(None, [self.job.store, self.origin]):
            if (sweep := saved_sweeps(store, self.chain).get(self.chain)) is not None:
                return Checkpoint(store, residence.geometry, self.chain, sweep)
        return None

    def _advance(
        self, residence: Residence, worker: Any, start: Checkpoint | None, record: Record | None
    ) -> Record:
        """Sweep to the goal, or to a checkpoint at which the workers have changed."""
        report: Callable[[int, int], None] = residence.on_sweep
        if worker:
            report = lambda *progress: worker.log_event(topic(self.job), progress)  # noqa: E731
        blocks = PlacedBlocks(hosts_for(residence, worker), residence.geometry.blocks)
        try:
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
                        return record
                    due = time.monotonic() + max(
                        _LEAST_SECONDS, _WORK_PER_CHECKPOINT * (time.monotonic() - began)
                    )
        finally:
            with suppress(Stopped):
                blocks.close()

    def _save(self, residence: Residence, chain: Chain, blocks: PlacedBlocks, last: Record | None) -> Record:
        checkpoint = Checkpoint(self.job.store, residence.geometry, self.chain, chain.sweeps)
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

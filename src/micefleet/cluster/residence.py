"""What one process holds for one run: the plan, observed blocks, and shards of chains.

All of it is a cache. The store is the truth, and whatever is lost is read from it again.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from micefleet.cluster.scratch import Scratch
from micefleet.errors import StoreError
from micefleet.locations import Location
from micefleet.numerics.threads import single_threaded_blas
from micefleet.planning.footprint import Footprint
from micefleet.planning.planner import Planner
from micefleet.planning.survey import Findings
from micefleet.sampler.block import Block, Memory, Observed, Space
from micefleet.sampler.plan import Plan
from micefleet.sampler.shard import Shard, settle
from micefleet.store.checkpoints import Checkpoint, Part
from micefleet.store.layout import Identity, Prepared
from micefleet.store.lease import Lease, LeaseLost
from micefleet.store.observed import ObservedCells

# A run whose lease has stood still this long has no client, and its memory is freed.
ABANDONED_SECONDS = 20.0
_BLOCKS_PER_FILE = 8


class BlocksLost(Exception):
    """A worker that held some of a chain's blocks is gone. The chain must go back to its checkpoint."""


class Stopped(Exception):
    """The run was cancelled."""


@dataclass(frozen=True)
class Job:
    """All that a worker needs to find its way into a run."""

    store: Location
    #: Names the run in caches. Of a run that writes, it is the token of its lease.
    token: str
    footprint: Footprint
    lease: Lease | None = None
    #: If given, every column gets a model, as filling new rows needs, and these are the survey's findings.
    every_column: Findings | None = None

    def check_lease(self) -> None:
        if self.lease:
            self.lease.check()


def make_plan(identity: Identity, prepared: Prepared, every_column: Findings | None = None) -> Plan:
    planner = Planner(identity.schema, prepared.margins, identity.settings, every_column is not None)
    return planner.plan(prepared.findings if every_column is None else every_column, identity.geometry.blocks)


class Residence:
    def __init__(self, job: Job, identity: Identity, plan: Plan, scratch_folder: str) -> None:
        self.job, self.plan, self.geometry, self._folder = job, plan, identity.geometry, scratch_folder
        self._cells = ObservedCells(job.store, identity.schema, identity.geometry)
        self._observed: dict[range, list[Observed]] = {}
        self._shards: dict[tuple[str, range], Shard] = {}
        self._loading: dict[range, threading.Lock] = {}
        self.stopped = threading.Event()
        self.on_sweep: Callable[[int, int], None] = lambda chain, sweep: None

    def check(self) -> None:
        if self.stopped.is_set():
            raise Stopped

    def stop(self) -> None:
        self.stopped.set()
        self._observed.clear()
        self._shards.clear()

    def serve(self, attempt: str, blocks: range, request: str, *arguments: Any) -> list[Any]:
        """Do one thing to the shard that holds `blocks` for one attempt at a chain."""
        self.check()
        if request == "open":
            self._open(attempt, blocks, *arguments)
            return []
        if request == "close":
            self._shards.pop((attempt, blocks), None)
            return []
        if (shard := self._shards.get((attempt, blocks))) is None:
            raise BlocksLost
        if request == "visit":
            return arguments[0](shard)
        if request == "save":
            self.job.check_lease()
            return arguments[0].write_cells(list(shard.blocks.values()))
        return shard.step(*arguments) if request == "step" else list(shard.donations(*arguments).items())

    def _open(
        self, attempt: str, blocks: range, resident: int, restore: tuple[Checkpoint, list[Part]] | None
    ) -> None:
        spaces = self._spaces(len(blocks), resident, 4 * self.plan.design.width)
        own = []
        for observed, space in zip(self.observed(blocks, resident), spaces, strict=True):
            own.append(Block(self.plan, observed, space))
            own[-1].rest()
        if restore:
            restore[0].read_cells(restore[1], own)
        for block in own:
            self.check()
            if not restore:
                settle(block)
            block.encode()
            block.rest()
        self._shards[attempt, blocks] = Shard(self.plan, own, self.check)

    def observed(self, blocks: range, resident: int) -> list[Observed]:
        with self._loading.setdefault(blocks, threading.Lock()):
            if blocks not in self._observed:
                # Blocks are shared out afresh when workers come or go, and the old share must make room.
                for stale in [
                    other
                    for other in list(self._observed)
                    if other.start < blocks.stop and blocks.start < other.stop
                ]:
                    self._observed.pop(stale, None)
                spaces = self._spaces(len(blocks), resident, 8 * len(self.plan.rules))
                self._observed[blocks] = self._cells.load(self.plan, blocks, spaces, self.check)
            self.check()
            return self._observed[blocks]

    def _spaces(self, count: int, resident: int, row_bytes: int) -> list[Space]:
        """The same blocks always stay in memory: under a cyclic scan that beats any eviction rule."""
        spaces: list[Space] = [Memory()] * min(count, resident)
        while len(spaces) < count:
            sharing = min(_BLOCKS_PER_FILE, count - len(spaces))
            spaces += [
                Scratch(self._folder, sharing * row_bytes * self.geometry.rows // self.geometry.blocks // 4)
            ] * sharing
        return spaces


_residences: dict[str, Residence] = {}
_moving_in = threading.Lock()


def settle_in(job: Job, scratch_folder: str, known: tuple[Identity, Plan] | None = None) -> Residence:
    """This process's residence for a run. Without `known` it is a worker's, and frees itself if abandoned."""
    with _moving_in:
        if job.token not in _residences:
            job.check_lease()
            identity = known[0] if known else Identity.load(job.store)
            plan = known[1] if known else make_plan(identity, Prepared.load(job.store), job.every_column)
            residence = _residences[job.token] = Residence(job, identity, plan, scratch_folder)
            if not known:
                single_threaded_blas()
                threading.Thread(
                    target=_watch, args=(residence,), name="micefleet-watch", daemon=True
                ).start()
        return _residences[job.token]


def release(token: str) -> None:
    if residence := _residences.pop(token, None):
        residence.stop()


def _watch(residence: Residence) -> None:
    lease, beat, changed = residence.job.lease, None, time.monotonic()
    while lease and not residence.stopped.wait(2) and time.monotonic() - changed < ABANDONED_SECONDS:
        try:
            latest = lease.check()
        except LeaseLost:
            break
        except StoreError:
            latest = None
        if latest is None or latest != beat:
            beat, changed = latest, time.monotonic()
    if lease:
        release(residence.job.token)

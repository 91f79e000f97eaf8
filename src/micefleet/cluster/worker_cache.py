"""What one process holds for one run: the plan, observed blocks, and shards of chains.

All of it is a cache. The store is the truth, and whatever is lost is read from it again.
"""

import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from micefleet.cluster.requests import CloseShard, OpenShard, Request, StepShard, VisitShard
from micefleet.cluster.scratch import Scratch, make_room
from micefleet.errors import InputError, StoreError
from micefleet.locations import Location
from micefleet.numerics.blas import single_threaded_blas
from micefleet.planning.footprint import Footprint
from micefleet.sampler.block import Block, Memory, Observed, Space
from micefleet.sampler.gap_products import GapProducts
from micefleet.sampler.plan import Plan
from micefleet.sampler.shard import Shard, fill_determined
from micefleet.store.checkpoints import Checkpoint, Part
from micefleet.store.layout import Prepared, RunSpec
from micefleet.store.lease import Lease, LeaseLost
from micefleet.store.observed import ObservedCells

# A run whose lease has stood still this long has no client, and its memory is freed.
ABANDONED_SECONDS = 20.0
# In a bucket it is written seldom, and a write may be throttled for a minute.
_BUCKET_PATIENCE = 6
STOPPING_SECONDS = 30.0
_BLOCKS_PER_FILE = 8


class BlocksLost(Exception):
    """A worker that held some of a chain's blocks is gone. The chain must go back to its checkpoint."""


class Redealt(BlocksLost):
    """Workers came or went, and another chain has shared out the blocks afresh."""


class Stopped(Exception):
    """The run was cancelled, or its client seemed to be gone."""


@dataclass(frozen=True)
class RunHandle:
    """All that a worker needs to find its way into a run."""

    store: Location
    #: Names the run in caches. Of a run that writes, it is the token of its lease.
    token: str
    footprint: Footprint
    lease: Lease | None = None
    #: The plan to follow, if it is not the store's own.
    plan: Plan | None = None

    def check_lease(self) -> None:
        if self.lease:
            self.lease.check()


class WorkerCache:
    def __init__(self, handle: RunHandle, spec: RunSpec, plan: Plan, scratch_folder: str) -> None:
        self.handle, self.plan, self.geometry, self._folder = handle, plan, spec.geometry, scratch_folder
        self._cells = ObservedCells(handle.store, spec.schema, spec.geometry)
        self._observed: dict[range, list[Observed]] = {}
        #: None while a shard is being opened.
        self._shards: dict[tuple[str, range], Shard | None] = {}
        self._share: Collection[range] | None = None
        self._busy, self._change = 0, threading.Condition()
        self._loading: dict[range, threading.Lock] = {}
        self.stopped = threading.Event()
        self.on_sweep: Callable[[int, int], None] = lambda chain, sweep: None
        self._blas_limits, self._this_thread = ExitStack(), threading.local()

    def check(self) -> None:
        if self.stopped.is_set():
            raise Stopped

    @contextmanager
    def occupied(self) -> Iterator[None]:
        with self._change:
            self.check()
            # Once for each thread, since a step can take less time than setting the limit.
            if not hasattr(self._this_thread, "limited"):
                self._blas_limits.enter_context(single_threaded_blas())
                self._this_thread.limited = True
            self._busy += 1
        try:
            yield
        except (BlocksLost, Stopped) as error:
            # Whoever keeps the error would keep the blocks too.
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            with self._change:
                self._busy -= 1
                self._change.notify_all()

    def stop(self) -> None:
        """Once this returns, the run no longer computes or writes here."""
        with self._change:
            self.stopped.set()
            self._change.wait_for(lambda: not self._busy, STOPPING_SECONDS)
        self._observed.clear()
        self._shards.clear()
        self._blas_limits.close()

    def keep_only(self, share: Collection[range]) -> None:
        """Blocks are shared out afresh when workers come or go, and the old share must make room."""
        self._share = share
        for blocks in [blocks for blocks in list(self._observed) if blocks not in share]:
            self._observed.pop(blocks, None)
        self._drop(lambda _, blocks: blocks not in share)

    def _drop(self, stale: Callable[[str, range], bool]) -> None:
        for key in [key for key in list(self._shards) if stale(*key)]:
            self._shards.pop(key, None)

    def _check_held(self, attempt: str, blocks: range) -> None:
        self.check()
        if (attempt, blocks) not in self._shards:
            raise Redealt if self._share is not None and blocks not in self._share else BlocksLost

    def serve(self, attempt: str, blocks: range, request: Request) -> list[Any]:
        """Do one thing to the shard that holds `blocks` for one attempt at a chain."""
        if isinstance(request, CloseShard):
            self._shards.pop((attempt, blocks), None)
            return []
        with self.occupied():
            match request:
                case OpenShard(resident, restore):
                    self._open(attempt, blocks, resident, restore)
                    return []
                case StepShard(fill, query):
                    return self._shard(attempt, blocks).step(fill, query)
                case VisitShard(function):
                    return function(self._shard(attempt, blocks))

    def _shard(self, attempt: str, blocks: range) -> Shard:
        self._check_held(attempt, blocks)
        if (shard := self._shards.get((attempt, blocks))) is None:
            raise BlocksLost
        return shard

    def _open(
        self, attempt: str, blocks: range, resident: int, restore: tuple[Checkpoint, list[Part]] | None
    ) -> None:
        chain, check = attempt.partition("/")[0], partial(self._check_held, attempt, blocks)
        self._drop(lambda other, _: other != attempt and other.partition("/")[0] == chain)
        self._shards[attempt, blocks] = None
        spaces = self._spaces(len(blocks), resident, self.plan.design.row_bytes)
        own = []
        for observed, space in zip(self.observed(blocks, resident), spaces, strict=True):
            own.append(Block(self.plan, observed, space))
            own[-1].rest()
        if restore:
            restore[0].read_cells(restore[1], own)
        for block in own:
            check()
            if not restore:
                fill_determined(block)
            block.encode()
            block.rest()
        check()
        self._shards[attempt, blocks] = Shard(self.plan, own, check)

    def observed(self, blocks: range, resident: int) -> list[Observed]:
        with self._loading.setdefault(blocks, threading.Lock()):
            if (observed := self._observed.get(blocks)) is None:
                spaces = self._spaces(len(blocks), resident, 8 * len(self.plan.rules))
                observed = self._cells.load(self.plan, blocks, spaces, self.check)
                for each in observed:
                    each.gap_products = GapProducts.of(
                        self.plan, len(each.identities), each.gaps, each.space.zeros
                    )
                    each.space.rest()
                if self._share is None or blocks in self._share:
                    self._observed[blocks] = observed
            return observed

    def _spaces(self, count: int, resident: int, row_bytes: int) -> list[Space]:
        """The same blocks always stay in memory: under a cyclic scan that beats any eviction rule."""
        spaces: list[Space] = [Memory()] * min(count, resident)
        while len(spaces) < count:
            sharing = min(_BLOCKS_PER_FILE, count - len(spaces))
            spaces += [
                Scratch(self._folder, sharing * row_bytes * self.geometry.rows // self.plan.blocks // 4)
            ] * sharing
        return spaces


#: By token and scratch folder, since several Dask workers can share a process.
_caches: dict[tuple[str, str], WorkerCache] = {}
_opening = threading.Lock()


def open_cache(
    handle: RunHandle, scratch_folder: str, known: tuple[RunSpec, Plan] | None = None
) -> WorkerCache:
    """This process's cache for a run. Without `known` it is a worker's, and frees itself if abandoned."""
    with _opening:
        if (handle.token, scratch_folder) not in _caches:
            handle.check_lease()
            spec = known[0] if known else RunSpec.load(handle.store)
            plan = known[1] if known else handle.plan or Prepared.load(handle.store).plan
            cache = _caches[handle.token, scratch_folder] = WorkerCache(handle, spec, plan, scratch_folder)
            if not (known and handle.footprint.small):
                make_room()
            if not known:
                threading.Thread(target=_watch, args=(cache,), name="micefleet-watch", daemon=True).start()
        return cache_of(handle.token, scratch_folder)


def cache_of(token: str, scratch_folder: str) -> WorkerCache:
    if (cache := _caches.get((token, scratch_folder))) is None:
        raise BlocksLost
    return cache


def release(token: str) -> None:
    leaving = [_caches.pop(key, None) for key in list(_caches) if key[0] == token]
    for cache in filter(None, leaving):
        cache.stop()


def _watch(cache: WorkerCache) -> None:
    if not (lease := cache.handle.lease):
        return
    beat, changed = None, time.monotonic()
    patience = 1 if lease.folder.is_local else _BUCKET_PATIENCE
    with suppress(LeaseLost, InputError):
        while time.monotonic() - changed < patience * ABANDONED_SECONDS:
            if cache.stopped.wait(2):
                return
            try:
                latest = lease.check()
            except LeaseLost:
                raise
            except StoreError:
                # With storage out of reach, nothing is known of the client.
                latest = None
            if latest is None or latest != beat:
                beat, changed = latest, time.monotonic()
    release(cache.handle.token)
    make_room()

"""Shards on Dask workers, called directly from the worker that runs the chain.

A task for each worker and step would make the scheduler the limit, at about a millisecond a task. So
steps travel over the workers' own connections, TLS included, and fan out as a tree that adds up the
answers on the way back. The scheduler is asked only who is alive.
"""

import asyncio
import pickle
from collections.abc import Awaitable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from distributed import Worker

from micefleet.cluster import dask_internals
from micefleet.cluster.requests import CloseShard, OpenShard, Request, StepShard
from micefleet.cluster.worker_cache import BlocksLost, RunHandle, WorkerCache, cache_of, open_cache
from micefleet.numerics.sums import merge_subtrees
from micefleet.sampler.shard import even_ranges

_FAN_OUT = 8
_PATIENCE_SECONDS = 1.0
#: A worker's address, and a run of blocks for each of its threads.
Share = tuple[str, Sequence[range]]


@dataclass(frozen=True)
class _Message:
    token: str
    attempt: str
    request: Request
    #: Only to open a shard, since a handle can hold a large plan.
    handle: RunHandle | None


@cache
def _threads(count: int) -> ThreadPoolExecutor:
    # Not the worker's own threads, which the chains that wait for these steps may all occupy.
    return ThreadPoolExecutor(count, "micefleet")


async def _serve(worker: Worker, ranges: Sequence[range], pickled: bytes) -> list[Any]:
    message: _Message = pickle.loads(pickled)
    if message.handle:
        (await asyncio.to_thread(open_cache, message.handle, worker.local_directory)).keep_only(ranges)
    serve, attempt, request = (
        cache_of(message.token, worker.local_directory).serve,
        message.attempt,
        message.request,
    )
    if isinstance(request, CloseShard):
        return [entry for blocks in ranges for entry in serve(attempt, blocks, request)]
    threads = _threads(dask_internals.thread_count(worker))
    return await _joined(
        asyncio.wrap_future(threads.submit(serve, attempt, blocks, request)) for blocks in ranges
    )


async def _joined(calls: Iterable[Awaitable[list[Any]]]) -> list[Any]:
    return [entry for answer in await asyncio.gather(*calls) for entry in answer]


async def _call(worker: Worker, shares: Sequence[Share], message: bytes, adding: bool) -> list[Any]:
    """Ask the first of each branch, which asks the rest of it."""

    async def ask(branch: Sequence[Share]) -> list[Any]:
        if len(branch) == 1 and branch[0][0] == worker.address:
            return await _serve(worker, branch[0][1], message)
        try:
            reply = await dask_internals.ask_peer(
                worker, branch[0][0], pickle.dumps((branch, message, adding))
            )
        except OSError as error:
            raise BlocksLost from error
        failure, answer = pickle.loads(reply)
        if failure:
            raise failure
        return answer

    head = 1 if shares[0][0] == worker.address else 0
    rest = even_ranges(len(shares) - head, min(_FAN_OUT, len(shares) - head)) if len(shares) > head else []
    branches = [shares[:1]] * head + [shares[head + part.start : head + part.stop] for part in rest]
    answers = await _joined(map(ask, branches))
    return merge_subtrees(answers) if adding else answers


def _listen(dask_worker: Worker) -> None:
    async def handle(order: bytes) -> bytes:
        try:
            return pickle.dumps((None, await _call(dask_worker, *pickle.loads(order))))
        except Exception as error:
            return pickle.dumps((error, None))

    dask_internals.answer_peers(dask_worker, handle)


class PeerHosts:
    def __init__(self, worker: Worker, cache: WorkerCache) -> None:
        self.worker, self.cache = worker, cache
        self.members = self._wait(self._alive())
        self.addresses = sorted(self.members)
        #: Used on each worker.
        self.threads = max(1, min(*self.members.values(), cache.plan.blocks // len(self.members)))
        self._wait(self._introduce())

    def __len__(self) -> int:
        return len(self.addresses) * self.threads

    def resident_blocks(self) -> int:
        return self.cache.handle.footprint.resident_blocks // self.threads

    def changed(self) -> bool:
        return self._wait(self._alive()) != self.members

    def call(self, attempt: str, ranges: Sequence[range], request: Request) -> list[Any]:
        handle = self.cache.handle
        message = pickle.dumps(
            _Message(handle.token, attempt, request, handle if isinstance(request, OpenShard) else None)
        )
        dealt = (ranges[first : first + self.threads] for first in range(0, len(ranges), self.threads))
        shares: list[Share] = list(zip(self.addresses, dealt, strict=False))
        if isinstance(request, CloseShard):
            return self._wait(self._close(shares, message))
        return self._wait(self._watched(_call(self.worker, shares, message, isinstance(request, StepShard))))

    async def _close(self, shares: list[Share], message: bytes) -> list[Any]:
        """One by one, so that a dead worker keeps no other from freeing its memory."""

        async def close_living() -> None:
            alive = await self._alive()
            calls = (_call(self.worker, [share], message, False) for share in shares if share[0] in alive)
            await asyncio.gather(*calls, return_exceptions=True)

        with suppress(OSError):
            await asyncio.wait_for(close_living(), 5 * _PATIENCE_SECONDS)
        return []

    async def _introduce(self) -> None:
        calls = (dask_internals.run_on_peer(self.worker, address, _listen) for address in self.addresses)
        await self._watched(asyncio.gather(*calls))

    async def _alive(self) -> dict[str, int]:
        if not (threads := await dask_internals.living_workers(self.worker)):
            raise BlocksLost
        return threads

    async def _watched(self, work: Any) -> Any:
        """A worker that vanished without closing its connections would keep a call waiting for minutes."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=_PATIENCE_SECONDS))[0]:
                self.cache.check()
                if not set(self.addresses) <= set(await self._alive()):
                    raise BlocksLost
            return task.result()
        finally:
            task.cancel()

    def _wait(self, coroutine: Any) -> Any:
        future = asyncio.run_coroutine_threadsafe(coroutine, dask_internals.event_loop(self.worker))
        # A worker that closes shares its loop, and this thread must not keep its process alive.
        while not wait([future], _PATIENCE_SECONDS).done:
            if dask_internals.is_closing(self.worker):
                raise BlocksLost
        try:
            return future.result()
        except OSError as error:
            raise BlocksLost from error

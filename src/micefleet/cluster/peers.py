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
from functools import cache
from typing import Any

from distributed import Worker

from micefleet.cluster.worker_cache import BlocksLost, WorkerCache, cache_of, open_cache
from micefleet.numerics.sums import merge_subtrees
from micefleet.sampler.shard import even_ranges

_FAN_OUT = 8
_PATIENCE_SECONDS = 1.0
#: A worker's address, and a run of blocks for each of its threads.
Stop = tuple[str, Sequence[range]]


@cache
def _threads(count: int) -> ThreadPoolExecutor:
    # Not the worker's own threads, which the chains that wait for these steps may all occupy.
    return ThreadPoolExecutor(count, "micefleet")


async def _serve(worker: Worker, share: Sequence[range], message: bytes) -> list[Any]:
    handle, attempt, request, arguments = pickle.loads(message)
    if request == "open":
        (await asyncio.to_thread(open_cache, handle, worker.local_directory)).keep_only(share)
    serve = cache_of(handle, worker.local_directory).serve
    if request == "close":
        return [entry for blocks in share for entry in serve(attempt, blocks, request)]
    threads = _threads(worker.state.nthreads)
    return await _joined(
        asyncio.wrap_future(threads.submit(serve, attempt, blocks, request, *arguments)) for blocks in share
    )


async def _joined(calls: Iterable[Awaitable[list[Any]]]) -> list[Any]:
    return [entry for answer in await asyncio.gather(*calls) for entry in answer]


async def _call(worker: Worker, stops: Sequence[Stop], message: bytes, adding: bool) -> list[Any]:
    """Ask the first of each branch, which asks the rest of it."""

    async def ask(branch: Sequence[Stop]) -> list[Any]:
        if len(branch) == 1 and branch[0][0] == worker.address:
            return await _serve(worker, branch[0][1], message)
        try:
            reply = await worker.rpc(branch[0][0]).micefleet(order=pickle.dumps((branch, message, adding)))
        except OSError as error:
            raise BlocksLost from error
        failure, answer = pickle.loads(reply)
        if failure:
            raise failure
        return answer

    head = 1 if stops[0][0] == worker.address else 0
    rest = even_ranges(len(stops) - head, min(_FAN_OUT, len(stops) - head)) if len(stops) > head else []
    branches = [stops[:1]] * head + [stops[head + part.start : head + part.stop] for part in rest]
    answers = await _joined(map(ask, branches))
    return merge_subtrees(answers) if adding else answers


def _listen(dask_worker: Worker) -> None:
    async def handle(order: bytes) -> bytes:
        try:
            return pickle.dumps((None, await _call(dask_worker, *pickle.loads(order))))
        except Exception as error:
            return pickle.dumps((error, None))

    dask_worker.handlers["micefleet"] = handle


class PeerHosts:
    def __init__(self, worker: Worker, cache: WorkerCache) -> None:
        self.worker, self.cache = worker, cache
        self.members = self._wait(self._alive())
        self.addresses = sorted(self.members)
        #: Used on each worker.
        self.threads = max(1, min(*self.members.values(), cache.geometry.blocks // len(self.members)))
        self._wait(self._introduce())

    def __len__(self) -> int:
        return len(self.addresses) * self.threads

    def resident_blocks(self) -> int:
        return self.cache.handle.footprint.resident_blocks // self.threads

    def changed(self) -> bool:
        return self._wait(self._alive()) != self.members

    def call(self, attempt: str, ranges: Sequence[range], request: str, *arguments: Any) -> list[Any]:
        message = pickle.dumps((self.cache.handle, attempt, request, arguments))
        shares = (ranges[first : first + self.threads] for first in range(0, len(ranges), self.threads))
        stops: list[Stop] = list(zip(self.addresses, shares, strict=False))
        if request == "close":
            return self._wait(self._close(stops, message))
        return self._wait(self._watched(_call(self.worker, stops, message, request == "step")))

    async def _close(self, stops: list[Stop], message: bytes) -> list[Any]:
        """One by one, so that a dead worker keeps no other from freeing its memory."""

        async def close_living() -> None:
            alive = await self._alive()
            calls = (_call(self.worker, [stop], message, False) for stop in stops if stop[0] in alive)
            await asyncio.gather(*calls, return_exceptions=True)

        with suppress(OSError):
            await asyncio.wait_for(close_living(), 5 * _PATIENCE_SECONDS)
        return []

    async def _introduce(self) -> None:
        function = pickle.dumps(_listen)
        await self._watched(
            asyncio.gather(*(self.worker.rpc(address).run(function=function) for address in self.addresses))
        )

    async def _alive(self) -> dict[str, int]:
        if not (threads := await self.worker.scheduler.ncores()):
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
        future = asyncio.run_coroutine_threadsafe(coroutine, self.worker.loop.asyncio_loop)  # type: ignore[attr-defined]
        # A worker that closes stops its loop, and this thread must not keep its process alive.
        while not wait([future], _PATIENCE_SECONDS).done:
            if self.worker.status.name in ("closing", "closed"):
                raise BlocksLost
        try:
            return future.result()
        except OSError as error:
            raise BlocksLost from error

"""Shards on Dask workers, called directly from the worker that runs the chain.

A task for each worker and step would make the scheduler the limit, at about a millisecond a task. So
steps travel over the workers' own connections, TLS included, and fan out as a tree that adds up the
answers on the way back. The scheduler is asked only who is alive.
"""

import asyncio
import pickle
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

from distributed import Worker

from micefleet.cluster.residence import BlocksLost, Job, Residence, settle_in
from micefleet.numerics.sums import merge_subtrees
from micefleet.sampler.shard import even_ranges

_FAN_OUT = 8
_PATIENCE_SECONDS = 1.0
Stop = tuple[str, range]


@cache
def _threads(count: int) -> ThreadPoolExecutor:
    # Not the worker's own threads, which the chains that wait for these steps may all occupy.
    return ThreadPoolExecutor(count, "micefleet")


def _serve(worker: Worker, blocks: range, message: bytes) -> list[Any]:
    job, attempt, request, arguments = pickle.loads(message)
    return settle_in(job, worker.local_directory).serve(attempt, blocks, request, *arguments)


async def _call(worker: Worker, stops: Sequence[Stop], message: bytes, adding: bool) -> list[Any]:
    """Ask the first of each branch, which asks the rest of it."""

    async def ask(branch: Sequence[Stop]) -> list[Any]:
        if len(branch) == 1 and branch[0][0] == worker.address:
            threads = _threads(worker.state.nthreads)
            return await asyncio.wrap_future(threads.submit(_serve, worker, branch[0][1], message))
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
    answers = [entry for answer in await asyncio.gather(*map(ask, branches)) for entry in answer]
    return merge_subtrees(answers) if adding else answers


def _listen(dask_worker: Worker) -> None:
    async def handle(order: bytes) -> bytes:
        try:
            return pickle.dumps((None, await _call(dask_worker, *pickle.loads(order))))
        except Exception as error:
            return pickle.dumps((error, None))

    dask_worker.handlers["micefleet"] = handle


class PeerHosts:
    def __init__(self, worker: Worker, residence: Residence) -> None:
        self.worker, self.residence = worker, residence
        self.addresses = self._wait(self._alive())
        self._wait(self._introduce())

    def __len__(self) -> int:
        return len(self.addresses)

    def resident_blocks(self) -> int:
        return self.residence.job.footprint.resident_blocks

    def changed(self) -> bool:
        return self._wait(self._alive()) != self.addresses

    def call(self, attempt: str, ranges: Sequence[range], request: str, *arguments: Any) -> list[Any]:
        job: Job = self.residence.job
        message, stops = (
            pickle.dumps((job, attempt, request, arguments)),
            list(zip(self.addresses, ranges, strict=False)),
        )
        if request == "close":
            return self._wait(self._close(stops, message))
        return self._wait(self._watched(_call(self.worker, stops, message, request == "step")))

    async def _close(self, stops: list[Stop], message: bytes) -> list[Any]:
        """One by one, so that a dead worker keeps no other from freeing its memory."""
        alive = await self._alive()
        calls = [
            asyncio.ensure_future(_call(self.worker, [stop], message, False))
            for stop in stops
            if stop[0] in alive
        ]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 5 * _PATIENCE_SECONDS)
        return []

    async def _introduce(self) -> None:
        function = pickle.dumps(_listen)
        await self._watched(
            asyncio.gather(*(self.worker.rpc(address).run(function=function) for address in self.addresses))
        )

    async def _alive(self) -> list[str]:
        return sorted(await self.worker.scheduler.ncores())

    async def _watched(self, work: Any) -> Any:
        """A worker that vanished without closing its connections would keep a call waiting for minutes."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=_PATIENCE_SECONDS))[0]:
                self.residence.check()
                if not set(self.addresses) <= set(await self._alive()):
                    raise BlocksLost
            return task.result()
        finally:
            task.cancel()

    def _wait(self, coroutine: Any) -> Any:
        try:
            return asyncio.run_coroutine_threadsafe(coroutine, self.worker.loop.asyncio_loop).result()  # type: ignore[attr-defined]
        except OSError as error:
            raise BlocksLost from error

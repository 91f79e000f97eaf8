"""This process's threads as workers. The kernels release the interpreter's lock."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from queue import SimpleQueue
from typing import Any

from micefleet.cluster.machine import machine_cores, machine_memory, machine_scratch
from micefleet.cluster.requests import Request
from micefleet.cluster.worker_cache import RunHandle, WorkerCache, open_cache, release
from micefleet.numerics.blas import single_threaded_blas
from micefleet.planning.footprint import Capacity
from micefleet.sampler.plan import Plan
from micefleet.store.layout import RunSpec
from micefleet.tasks import Pending


def _cancel(futures: Sequence[Any]) -> None:
    for future in futures:
        future.cancel()


def outcome(pending: Pending) -> tuple[Any, BaseException | None]:
    """The result or the error, for a thread to hand to another."""
    try:
        return pending.result(), None
    except BaseException as error:
        return None, error


def in_order(
    submit: Callable[[Any], Any],
    items: Iterable[Any],
    ahead: Callable[[], int],
    stop: Callable[[Sequence[Any]], None] = _cancel,
    result_of: Callable[[Any], Any] = lambda future: future.result(),
) -> Iterator[Any]:
    """The results of futures, with only a few submitted beyond the one awaited."""
    futures: deque[Any] = deque()

    def first() -> Any:
        result = result_of(futures[0])
        futures.popleft()
        return result

    try:
        for item in items:
            futures.append(submit(item))
            if len(futures) > ahead():
                yield first()
        while futures:
            yield first()
    finally:
        stop(list(futures))


class ThreadWorkers:
    client = None

    def __init__(self) -> None:
        self.threads = machine_cores()

    def map[Result](self, function: Callable[[Any], Result], items: Iterable[Any], /) -> Iterator[Result]:
        items, function = iter(items), single_threaded_blas()(function)
        if len(first := list(islice(items, 2))) < 2:
            yield from map(function, first)
            return
        items = chain(iter(first), items)
        del first
        with ThreadPoolExecutor(self.threads, "micefleet") as pool:
            yield from in_order(lambda item: pool.submit(function, item), items, lambda: 2 * self.threads)

    def capacity(self) -> Capacity:
        return Capacity(1, self.threads, machine_memory(), machine_scratch(tempfile.gettempdir()))

    def require_visible(self, paths: Sequence[str]) -> None:
        pass

    def submit(self, work: Callable[[], Any]) -> Pending:
        return _Deferred(work)

    def next_of[Result](self, results: SimpleQueue[Result]) -> Result:
        return results.get()

    def is_loss(self, error: BaseException) -> bool:
        return False

    @contextmanager
    def hosting(
        self, handle: RunHandle, known: tuple[RunSpec, Plan], on_sweep: Callable[[int, int], None]
    ) -> Iterator[None]:
        open_cache(handle, tempfile.gettempdir(), known).on_sweep = on_sweep
        try:
            yield
        finally:
            release(handle.token)


@dataclass(frozen=True)
class _Deferred:
    """Runs in whichever thread waits for it."""

    result: Callable[[], Any]


class ThreadHosts:
    """Shards in this process: all served by the calling thread, or one to a thread."""

    def __init__(self, cache: WorkerCache, count: int) -> None:
        self.cache, self.count = cache, count
        self._pool = ThreadPoolExecutor(count, "micefleet")

    def __len__(self) -> int:
        return self.count

    def resident_blocks(self) -> int:
        return self.cache.handle.footprint.resident_blocks // self.count

    def call(self, attempt: str, ranges: Sequence[range], request: Request) -> list[Any]:
        others = [self._pool.submit(self.cache.serve, attempt, own, request) for own in ranges[1:]]
        try:
            first = self.cache.serve(attempt, ranges[0], request)
        finally:
            if others:
                wait(others)
        return first + [entry for future in others for entry in future.result()]

    def changed(self) -> bool:
        return False

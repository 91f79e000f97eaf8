"""A Dask cluster as workers."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any
from uuid import uuid4

import dask
import psutil
import pyarrow as pa
from distributed import Client, KilledWorker, Worker, get_worker

import micefleet.tls  # noqa: F401
from micefleet.cluster.adaptive import Hold, await_expected, await_worker
from micefleet.cluster.chains import topic
from micefleet.cluster.dask_internals import have_ended, is_connected, memory_limit, thread_count
from micefleet.cluster.local import local_cluster, silenced
from micefleet.cluster.machine import machine_cores, machine_memory, machine_scratch
from micefleet.cluster.scratch import make_room, trim_allocators
from micefleet.cluster.thread_workers import in_order, outcome
from micefleet.cluster.worker_cache import STOPPING_SECONDS, BlocksLost, RunHandle, Stopped, release
from micefleet.errors import InputError, StoreError
from micefleet.locations import without_secrets
from micefleet.numerics.blas import single_threaded_blas
from micefleet.planning.footprint import Capacity
from micefleet.sampler.plan import Plan
from micefleet.settings import Cluster
from micefleet.store.layout import RunSpec
from micefleet.tasks import Pending
from micefleet.version import __version__

_LOOK_SECONDS = 1.0
# About the most that a task takes to decode and deal a stripe.
_TASK_BYTES = 300_000_000
_TIGHT_BYTES = 4_000_000_000
_LOST = "The Dask scheduler was lost; run again to resume."
# Stripes of a table in the client's memory have no other way to the workers.
_LARGE_TASKS = {"distributed.admin.large-graph-warning-threshold": "1TB"}


def _capacity(dask_worker: Worker) -> tuple[int, int, int]:
    memory = memory_limit(dask_worker) or psutil.virtual_memory().total
    return thread_count(dask_worker), int(memory), machine_scratch(dask_worker.local_directory)


def _version() -> str:
    return __version__


async def _halt(keys: Sequence[str], token: str | None, dask_worker: Worker) -> None:
    """Wait for cancelled tasks to end, since Dask lets those that have begun run on."""
    deadline = time.monotonic() + STOPPING_SECONDS
    while time.monotonic() < deadline:
        ended = have_ended(dask_worker, keys)
        if token:
            await asyncio.to_thread(release, token)
        if ended:
            break
        await asyncio.sleep(0.02)
    make_room()


def _with_room[Result](function: Callable[[Any], Result], item: Any) -> Result:
    limit = memory_limit(get_worker())
    if limit and limit < _TIGHT_BYTES:
        # Arrow's own allocator keeps hundreds of megabytes that only the thread that took them can return.
        pa.set_memory_pool(pa.system_memory_pool())
    # Decoded pieces of the input go last, since neighbouring stripes would each decode them again.
    for free in (trim_allocators, make_room):
        if limit and limit - psutil.Process().memory_info().rss < max(0.4 * limit, _TASK_BYTES):
            free()
    with single_threaded_blas():
        return function(item)


def _unseen(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if not Path(path).exists()]


class DaskWorkers:
    def __init__(self, client: Client, wait_seconds: float = math.inf) -> None:
        self.client, self._wait_seconds, self._hold = client, wait_seconds, Hold(client)
        self._submitted: list[Any] = []

    def close(self) -> None:
        self._hold.release()

    def _require_worker(self) -> None:
        self._hold.take()
        await_worker(self.client, self._wait_seconds)

    def _submit(self, function: Callable[..., Any], *arguments: Any, name: str) -> Any:
        # Inside a partial, Dask does not search the arguments for keys and collections of its own.
        with dask.config.set(_LARGE_TASKS):
            return self.client.submit(partial(function, *arguments), key=f"{name}-{uuid4().hex}", pure=False)

    def map[Result](self, function: Callable[[Any], Result], items: Iterable[Any], /) -> Iterator[Result]:
        name = getattr(getattr(function, "func", function), "__name__", "micefleet").strip("_")
        # Counted again each second, so that the backlog keeps an adaptive cluster growing.
        threads = lru_cache(1)(lambda moment: max(sum(self.client.nthreads().values()), 1))
        with self._cluster_errors():
            self._require_worker()
            yield from in_order(
                lambda item: self._submit(_with_room, function, item, name=name),
                items,
                lambda: 2 * threads(time.monotonic() // _LOOK_SECONDS),
                self._stop,
                self._result,
            )

    def _result(self, future: Any) -> Any:
        """Dask's own timeout would cut a long transfer short."""
        ended: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        threading.Thread(target=lambda: ended.put(outcome(future)), daemon=True).start()
        result, error = self.next_of(ended)
        if error:
            raise error
        return result

    def next_of[Result](self, results: SimpleQueue[Result]) -> Result:
        while True:
            with suppress(Empty):
                return results.get(timeout=_LOOK_SECONDS)
            with self._cluster_errors():
                await_worker(self.client, math.inf, lambda: not results.empty())

    def _stop(self, futures: Sequence[Any], token: str | None = None) -> None:
        """Cancel these, and return once no worker computes or writes for them."""
        keys = [future.key for future in futures if not future.done()]
        if (keys or token) and is_connected(self.client):
            with suppress(OSError, RuntimeError):
                self.client.cancel(futures)
                self.client.run(_halt, keys, token, on_error="ignore", callback_timeout=STOPPING_SECONDS + 5)

    def submit(self, work: Callable[[], Any]) -> Pending:
        with self._cluster_errors():
            future = self._submit(work, name="chain")
        self._submitted = [*(other for other in self._submitted if not other.done()), future]
        return future

    def _on_each(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """The answers of the workers that are alive."""
        for _ in range(3):
            with self._cluster_errors():
                self._require_worker()
                answers = self.client.run(function, *arguments, on_error="return").values()
            for answer in answers:
                if isinstance(answer, InputError):
                    raise answer
                if isinstance(answer, ImportError):
                    raise InputError(
                        f"A Dask worker cannot import micefleet ({answer}); install the same release there."
                    )
            if alive := [answer for answer in answers if not isinstance(answer, Exception)]:
                return alive
        raise StoreError("The Dask cluster has no working worker; start some, then run again.")

    def capacity(self) -> Capacity:
        with self._cluster_errors():
            self._require_worker()
            await_expected(self.client)
        for version in set(self._on_each(_version)) - {__version__}:
            raise InputError(
                f"A Dask worker has micefleet {version}, not {__version__}; install the same release."
            )
        each = self._on_each(_capacity)
        return Capacity(len(each), *map(min, zip(*each, strict=True)))

    def require_visible(self, paths: Sequence[str]) -> None:
        for unseen in self._on_each(_unseen, paths) if paths else ():
            if unseen:
                raise InputError(
                    f"The Dask workers cannot see the local path {unseen[0]}; "
                    "use object storage, or a disk that all of them mount."
                )

    def is_loss(self, error: BaseException) -> bool:
        if not is_connected(self.client):
            raise StoreError(_LOST) from None
        return isinstance(error, BlocksLost | Stopped | KilledWorker | CancelledError | OSError)

    @contextmanager
    def _cluster_errors(self) -> Iterator[None]:
        try:
            yield
        except KilledWorker:
            raise StoreError(
                "Dask workers kept dying on one task; give them more memory, then run again to resume."
            ) from None
        except InputError, StoreError:
            raise
        except CancelledError:
            raise StoreError(_LOST) from None
        except Exception:
            if not is_connected(self.client):
                raise StoreError(_LOST) from None
            raise

    @contextmanager
    def hosting(
        self, handle: RunHandle, known: tuple[RunSpec, Plan], on_sweep: Callable[[int, int], None]
    ) -> Iterator[None]:
        with self._cluster_errors():
            self.client.subscribe_topic(topic(handle), lambda event: on_sweep(*event[1]))
            # A whole chain is a task, which Dask counts by itself.
            (self._hold.release if handle.footprint.placement == "whole" else self._hold.take)()
        try:
            yield
        finally:
            submitted, self._submitted = self._submitted, []
            self._stop(submitted, handle.token)
            if is_connected(self.client):
                self.client.unsubscribe_topic(topic(handle))


@contextmanager
def dask_client(cluster: Cluster) -> Iterator[Client]:
    """A client for the named scheduler, or for a cluster of processes on loopback."""
    if cluster.scheduler:
        try:
            client = Client(cluster.scheduler, set_as_default=False)
        except (OSError, ValueError) as error:
            raise StoreError(
                f"Cannot reach the Dask scheduler at {cluster.scheduler}: {without_secrets(str(error))}"
            ) from None
        with silenced(), client:
            yield client
        return
    count = cluster.workers or machine_cores()
    with (
        local_cluster(count, int(cluster.memory_limit or machine_memory() // count)) as local,
        Client(local, set_as_default=False) as client,
    ):
        yield client

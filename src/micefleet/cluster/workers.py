"""One interface to threads and to Dask."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from queue import SimpleQueue
from typing import Any, Protocol

from micefleet.cluster.thread_workers import ThreadWorkers
from micefleet.cluster.worker_cache import RunHandle
from micefleet.errors import InputError
from micefleet.numerics.blas import single_threaded_blas
from micefleet.planning.footprint import Capacity
from micefleet.sampler.plan import Plan
from micefleet.settings import Cluster
from micefleet.store.layout import RunSpec
from micefleet.tasks import Pending


class Workers(Protocol):
    #: A `distributed.Client`, or None for this process's threads.
    client: Any

    def map[Result](self, function: Callable[[Any], Result], items: Iterable[Any], /) -> Iterator[Result]: ...

    def submit(self, work: Callable[[], Any]) -> Pending: ...

    def next_of[Result](self, results: SimpleQueue[Result]) -> Result:
        """Wait for what submitted work will put there, and log it if no worker is left to do so."""

    def capacity(self) -> Capacity: ...

    def require_visible(self, paths: Sequence[str]) -> None:
        """Raise InputError unless every worker sees these local paths."""

    def is_loss(self, error: BaseException) -> bool:
        """Whether work failed only because a worker went away."""

    def hosting(
        self, handle: RunHandle, known: tuple[RunSpec, Plan], on_sweep: Callable[[int, int], None]
    ) -> AbstractContextManager[None]:
        """While chains run. Leaving it stops them, and frees their memory and disk."""


def current_client() -> Any:
    # Nobody can have a client without having imported the library, which is slow to load.
    if "distributed" in sys.modules:
        with suppress(ValueError):
            return sys.modules["distributed"].default_client()
    return None


@contextmanager
def connect(cluster: Cluster, client: Any = None, worker_wait_seconds: float = 600) -> Iterator[Workers]:
    """The given client, else what `cluster` names or starts, else the current client, else threads.

    New work waits `worker_wait_seconds` for a cluster with no worker, then raises NoWorkers. Work that is
    under way waits for as long as it takes.
    """
    local = cluster.workers or cluster.memory_limit
    if cluster.scheduler and local:
        raise InputError(
            "workers and memory_limit start a cluster here, but a scheduler is named too; "
            "give one or the other."
        )
    if client is None and not (cluster.scheduler or local):
        client = current_client()
        if client is None:
            with single_threaded_blas():
                yield ThreadWorkers()
            return
    from micefleet.cluster.dask_workers import DaskWorkers, dask_client

    with ExitStack() as stack:
        if client is None:
            client = stack.enter_context(dask_client(cluster))
        yield stack.enter_context(closing(DaskWorkers(client, worker_wait_seconds)))

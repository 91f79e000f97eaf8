"""A Dask cluster as workers."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import dask
import psutil
from distributed import Client, KilledWorker, LocalCluster, Worker

from micefleet.cluster.chains import topic
from micefleet.cluster.residence import BlocksLost, Job, release
from micefleet.cluster.threads import in_order
from micefleet.errors import InputError, StoreError
from micefleet.locations import without_secrets
from micefleet.planning.footprint import Capacity
from micefleet.sampler.plan import Plan
from micefleet.settings import Cluster
from micefleet.store.layout import Identity
from micefleet.tasks import Pending, Result

_WORKER_WAIT_SECONDS = 600


def _capacity(dask_worker: Worker) -> tuple[int, int, int]:
    memory = dask_worker.memory_manager.memory_limit or psutil.virtual_memory().total
    return dask_worker.state.nthreads, int(memory), shutil.disk_usage(dask_worker.local_directory).free


def _unseen(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if not Path(path).exists()]


class DaskWorkers:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._submitted: list[Any] = []

    def _submit(self, function: Callable[..., Any], *arguments: Any, name: str) -> Any:
        # Inside a partial, Dask does not search the arguments for keys and collections of its own.
        return self.client.submit(partial(function, *arguments), key=f"{name}-{uuid4().hex}", pure=False)

    def map(self, function: Callable[[Any], Result], items: Iterable[Any], /) -> Iterator[Result]:
        name = getattr(getattr(function, "func", function), "__name__", "micefleet").strip("_")
        ahead = 2 * max(sum(self.client.nthreads().values()), 1)
        with self._cluster_errors():
            yield from in_order(lambda item: self._submit(function, item, name=name), items, ahead)

    def submit(self, work: Callable[[], Any]) -> Pending:
        self._submitted.append(self._submit(work, name="chain"))
        return self._submitted[-1]

    def _on_each(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """The answers of the workers that are alive."""
        for _ in range(3):
            try:
                self.client.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
            except TimeoutError:
                break
            answers = self.client.run(function, *arguments, on_error="return").values()
            for answer in answers:
                if isinstance(answer, ImportError):
                    raise InputError(
                        f"A Dask worker cannot import micefleet ({answer}); install the same release there."
                    )
            if alive := [answer for answer in answers if not isinstance(answer, Exception)]:
                return alive
        raise StoreError("The Dask cluster has no working worker; start some, then run again.")

    def capacity(self) -> Capacity:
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
        if isinstance(error, BlocksLost | KilledWorker | CancelledError | OSError):
            with self._cluster_errors():
                self.client.nthreads()
            return True
        return False

    @contextmanager
    def _cluster_errors(self) -> Iterator[None]:
        try:
            yield
        except KilledWorker:
            raise StoreError(
                "Dask workers kept dying on one task; give them more memory, then run again to resume."
            ) from None
        except Exception as error:
            if isinstance(error, CancelledError | OSError | RuntimeError) and self.client.status != "running":
                raise StoreError("The Dask scheduler was lost; run again to resume.") from None
            raise

    @contextmanager
    def hosting(
        self, job: Job, known: tuple[Identity, Plan], on_sweep: Callable[[int, int], None]
    ) -> Iterator[None]:
        self.client.subscribe_topic(topic(job), lambda event: on_sweep(*event[1]))
        try:
            yield
        finally:
            submitted, self._submitted = self._submitted, []
            if self.client.status == "running":
                with suppress(OSError):
                    self.client.cancel(submitted)
                    self.client.unsubscribe_topic(topic(job))
                    self.client.run(release, job.token, on_error="ignore")


@contextmanager
def dask_client(cluster: Cluster, cores: int) -> Iterator[Client]:
    """A client for the named scheduler, or for a cluster of processes on loopback."""
    if cluster.scheduler:
        try:
            client = Client(cluster.scheduler, set_as_default=False)
        except (OSError, ValueError) as error:
            raise StoreError(
                f"Cannot reach the Dask scheduler at {cluster.scheduler}: {without_secrets(str(error))}"
            ) from None
        with client:
            yield client
        return
    # Dask's default makes the allocator hand every large array back to the kernel, and fault it in again.
    environment = {
        "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 64 << 20,
        "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 16 << 20,
    }
    with (
        dask.config.set(environment | {"distributed.worker.profile.enabled": False}),
        LocalCluster(
            n_workers=cluster.workers or cores,
            threads_per_worker=1,
            memory_limit=int(
                cluster.memory_limit or psutil.virtual_memory().available // (cluster.workers or cores)
            ),
            host="127.0.0.1",
            dashboard_address=None,
            worker_dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.ERROR,
        ) as local,
        Client(local, set_as_default=False) as client,
    ):
        yield client

"""What a run tells a Dask cluster that sizes itself by counting tasks."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from uuid import uuid4

from distributed import Client, SchedulerPlugin

from micefleet.cluster.dask_internals import is_connected
from micefleet.errors import InputError, NoWorkers

_LOG = logging.getLogger("micefleet")
_LOG_SECONDS = 60.0
_POLL_SECONDS = 0.2
_EXPECTED_VARIABLE, _STARTING_SECONDS = "MICEFLEET_EXPECTED_WORKERS", 300.0


def await_worker(client: Client, seconds: float, needless: Callable[[], bool] = bool) -> None:
    """Return once the cluster has a worker. Meanwhile a task that does nothing makes it start one."""
    if needless() or client.nthreads():
        return
    placeholder = client.submit(int, key=f"micefleet-needs-a-worker-{uuid4().hex}")
    began, lines = time.monotonic(), 0
    try:
        while not (needless() or client.nthreads()):
            waited = time.monotonic() - began
            if waited >= lines * _LOG_SECONDS:
                lines = int(waited // _LOG_SECONDS) + 1
                _LOG.warning(
                    "Waiting for a Dask worker: the cluster has had none for %d s.",
                    waited,
                    extra={"worker_wait_seconds": waited},
                )
            if waited >= seconds:
                raise NoWorkers(
                    f"The Dask cluster had no worker for {waited:,.0f} s; start some, then run again."
                )
            time.sleep(_POLL_SECONDS)
    finally:
        placeholder.release()


def await_expected(client: Client) -> None:
    """A plan for the first worker alone could refuse a table that fits those that are starting."""
    if not (text := os.environ.get(_EXPECTED_VARIABLE, "").strip() or "0").isdecimal():
        raise InputError(f"{_EXPECTED_VARIABLE} is {text!r}; give a whole number of workers.")
    deadline = time.monotonic() + _STARTING_SECONDS
    if (present := len(client.nthreads())) < int(text):
        _LOG.info("Waiting for %s Dask workers, of which %d are there.", text, present)
    while len(client.nthreads()) < int(text) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


class Hold:
    """While it is on, the scheduler offers no worker for retirement. It cannot see the blocks they hold."""

    def __init__(self, client: Client) -> None:
        self._client, self._name, self._on = client, f"micefleet-hold-{uuid4().hex}", False

    def take(self) -> None:
        owner, name = self._client.id, self._name

        # A local class is sent whole, so the scheduler imports nothing for it.
        class Plugin(SchedulerPlugin):
            def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
                return []

            def remove_client(self, scheduler: Any, client: str) -> None:
                if client == owner:
                    scheduler.remove_plugin(name)

        if not self._on:
            self._on = True
            self._client.register_plugin(Plugin(), name=name)

    def release(self) -> None:
        if self._on and is_connected(self._client):
            self._on = False
            with suppress(OSError, ValueError):
                self._client.unregister_scheduler_plugin(self._name)

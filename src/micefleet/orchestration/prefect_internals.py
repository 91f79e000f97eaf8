"""Every use of what Prefect and prefect-dask do not promise. pyproject.toml bounds their versions for it."""

from datetime import datetime
from typing import Any

from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.runner import Runner

_SHUTDOWN = "Runner is shutting down."


def cancelled_by_shutdown(state: Any) -> bool:
    """Whether a run was cancelled because its runner was told to stop. Prefect says so only in words."""
    return state.message == _SHUTDOWN


def last_poll(runner: Runner) -> datetime | None:
    return runner.last_polled


def send_queued_logs_and_events(seconds: float) -> None:
    APILogWorker.drain_all(timeout=seconds)
    EventsWorker.drain_all(timeout=seconds)


def server_app(scheduling: bool) -> Any:
    """`prefect server start` has no way to leave out what a single run does not need."""
    from prefect.server.api.server import create_app

    return create_app(ephemeral=not scheduling, final=True)


def submit_task(client: Any, task: Any, parameters: dict[str, Any], key: str) -> Any:
    """A Prefect task on a `PrefectDaskClient`. `DaskTaskRunner` keeps one connection for a whole flow."""
    from prefect_dask.task_runners import PrefectDaskFuture

    future = client.submit(task, parameters=parameters, key=key, pure=False, return_type="state")
    return PrefectDaskFuture(future.task_run_id, future)

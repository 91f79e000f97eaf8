"""A job as a Prefect flow: a task for each step of the night, and one on Dask for each chain."""

import datetime
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from uuid import uuid4

import prefect
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run as this_run
from prefect_dask import PrefectDaskClient

from micefleet.cluster import Workers, connect
from micefleet.cluster.chains import ChainWork
from micefleet.cluster.dask_internals import connection_of
from micefleet.cluster.thread_workers import machine_cores
from micefleet.errors import InputError, QualityError, StoreError, listed
from micefleet.logs import narrated
from micefleet.orchestration import alerts, artifacts, calendar, gates, history
from micefleet.orchestration.jobs import require_runnable
from micefleet.orchestration.ledger import Ledger
from micefleet.orchestration.night import Night
from micefleet.orchestration.prefect_internals import cancelled_by_shutdown, submit_task
from micefleet.orchestration.worker_watch import WorkerWatch
from micefleet.pipeline.fleet import SubmitChain
from micefleet.run import Run
from micefleet.settings import Cluster
from micefleet.settings.environment import with_environment
from micefleet.settings.job import Job
from micefleet.tasks import Pending, Progress

_CHAIN_RETRY_SECONDS = [1.0, 5.0]


def job_flow(job: Job) -> prefect.Flow[..., None]:
    """The flow for a job. The job is built in, so that no parameter can make it read or write elsewhere."""
    require_runnable(job)

    def nightly(date: datetime.date | None = None, overwrite: bool = False) -> None:
        """Impute one date's input, and publish it if it passes the gates.

        Args:
            date: The date to do. By default it follows from the scheduled time.
            overwrite: Withdraw what is there and start again.
        """
        run_nights(job, _date(job, date), overwrite)

    interrupted: Any = partial(alert_interruption, job)
    return prefect.Flow(
        nightly,
        name=history.FLOW_NAME,
        flow_run_name=lambda: history.run_name(job, _date(job, this_run.parameters.get("date"))),
        persist_result=False,
        retries=0,
        timeout_seconds=job.deadline_seconds,
        on_crashed=[interrupted],
        on_cancellation=[interrupted],
    )


def run_nights(job: Job, date: datetime.date, overwrite: bool) -> None:
    """A night, and then those that were withdrawn because they had been filled from its models."""
    deadline, log = time.monotonic() + job.deadline_seconds, prefect.get_run_logger().info
    _run_night(night := Night(job, date, overwrite, log), deadline)
    failures = []
    for later in night.ledger.awaiting(date):
        log(f"Redoing {later}, which was filled from the models of {date}")
        try:
            _run_night(Night(job, later, True, log), deadline)
        except Exception as error:
            failures.append(error)
            night.ledger.await_fit(later, None)
    if failures:
        raise failures[0]


def _run_night(night: Night, deadline: float) -> None:
    job, began = night.job, time.monotonic()
    alert = partial(alerts.send_for, job, night.date, this_run.id)
    retries = {"retries": job.retries.times, "retry_delay_seconds": job.retries.delay_seconds}
    watch = WorkerWatch(60 * job.alerts.no_workers_minutes, night.log, partial(alert, "no-workers"))
    try:
        if job.wait:
            _task("wait-for-input")(_LocalCall(night.wait_for_input))
        _task("night", retry_condition_fn=_may_pass, **retries)(_LocalCall(_attempt, night, watch))
    except BaseException as error:
        # The flow's time limit arrives as a cancellation. Its clock started a moment before this one.
        if not isinstance(error, Exception) and time.monotonic() > deadline - 1:
            cause = "the Dask cluster had no workers" if watch.is_waiting else "it was still at work"
            kind = "deadline-passed"
            message = f"{night.date} is not published: after {job.deadline_seconds / 60:g} minutes, {cause}."
        elif isinstance(error, Exception):
            kind, message = alerts.explain(error)
        else:
            raise
        alert(kind, message + _withdrawn_with(night))
        _record(job, night.date, False, night, began)
        raise
    if night.readings:
        _record(job, night.date, True, night, began)
    if warnings := gates.breaches(night.gates, "warn"):
        prefect.get_run_logger().warning("Published with warnings: %s", warnings)
    if warnings := gates.breaches(night.alerting, "warn"):
        alert("gate-warning", f"{night.date} is published, with warnings: {warnings}; see {night.results}.")


def _withdrawn_with(night: Night) -> str:
    with suppress(InputError, StoreError):
        if dates := night.ledger.awaiting(night.date):
            return f" The nights that it filled are withdrawn until it is: {listed(map(str, dates))}."
    return ""


def _record(
    job: Job, date: datetime.date, succeeded: bool, night: Night | None = None, began: float = 0
) -> None:
    figures: dict[str, Any] = {}
    if night:
        figures = {
            "seconds": time.monotonic() - began,
            "gates": {gate.name: gate.passed for gate in night.gates},
        }
        figures |= {"rows": night.readings["rows"]} if night.readings else {}
    # If storage is what failed, the age of the last success shows it.
    with suppress(InputError, StoreError):
        Ledger(job.name, str(job.output)).record_run(date, succeeded, **figures)


def _attempt(night: Night, watch: WorkerWatch) -> None:
    """Each try connects afresh, since the fault before it may have been a lost scheduler."""
    with (
        narrated(write=night.log) as lines,
        night.alone() as lease,
        connect(on_dask(night.job.cluster), worker_wait_seconds=math.inf) as workers,
        watch.over(workers.client),
    ):
        _task("impute")(_LocalCall(_impute, night, workers, lines))
        if night.is_current():
            night.log(f"{night.out} is already published")
            return
        run, fitted = Run(night.out, workers.client), Run(night.fitted, workers.client)
        _task("pool")(_LocalCall(night.pool, run))
        _task("report")(_LocalCall(night.report, fitted))
        try:
            _task("check")(_LocalCall(night.judge, workers, fitted))
        finally:
            artifacts.show_results(night)
        lease.check()
        if night.job.exports:
            _task("export")(_LocalCall(night.export, run))
        lease.check()
        _task("publish")(_LocalCall(night.publish, run))


def on_dask(cluster: Cluster) -> Cluster:
    """Chains are Prefect tasks on Dask, so with no cluster named, one is started."""
    cluster = with_environment(cluster)
    if cluster.scheduler or cluster.workers:
        return cluster
    return cluster.model_copy(update={"workers": machine_cores()})


def _impute(night: Night, workers: Workers, lines: Progress) -> None:
    with artifacts.progress_bar(night, lines) as progress, _chain_tasks(workers) as submit_chain:
        night.impute(workers, progress, submit_chain)


@contextmanager
def _chain_tasks(workers: Workers) -> Iterator[SubmitChain]:
    """Closing this client cancels the chains that still wait. The pipeline stops those that run."""
    with PrefectDaskClient(**connection_of(workers.client), set_as_default=False) as client:

        def submit(work: ChainWork) -> Pending:
            name = f"chain-{work.chain}-to-sweep-{work.sweeps}"
            retries = {"retries": len(_CHAIN_RETRY_SECONDS), "retry_delay_seconds": _CHAIN_RETRY_SECONDS}
            task = _task("chain", task_run_name=name, retry_condition_fn=_storage_faltered, **retries)
            return submit_task(client, task, {"work": partial(work)}, f"chain-{uuid4().hex}")

        yield submit


class _LocalCall(partial[Any]):
    """Prefect sends a task's parameters along with its subtasks. These hold connections, and stay here."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("a step of the flow",)


def _call(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except InputError as error:
        raise alerts.without_cells(error) from None


def _task(name: str, **options: Any) -> prefect.Task[..., Any]:
    """Work is passed as a callable, which Prefect neither copies, hashes nor stores."""
    defaults: dict[str, Any] = {
        "task_run_name": name,
        "retries": 0,
        "cache_policy": NO_CACHE,
        "persist_result": False,
    }
    return prefect.Task(_call, name=name, **(defaults | options))


def _may_pass(task: Any, task_run: Any, state: Any) -> bool:
    return not isinstance(state.result(raise_on_failure=False), InputError | QualityError)


def _storage_faltered(task: Any, task_run: Any, state: Any) -> bool:
    """Not its subclasses, which mean a stopped run or damage. The pipeline resubmits after a lost worker."""
    return type(state.result(raise_on_failure=False)) is StoreError


def _date(job: Job, given: Any, scheduled: datetime.datetime | None = None) -> datetime.date:
    if given:
        return datetime.date.fromisoformat(str(given))
    return calendar.date_of(job, scheduled or this_run.scheduled_start_time)


def alert_interruption(job: Job, flow: Any, flow_run: Any, state: Any) -> None:
    date = _date(job, flow_run.parameters.get("date"), flow_run.expected_start_time)
    if cancelled_by_shutdown(state):
        kind, message = "run-cancelled", "The service was stopped; the run resumes when it starts again."
    elif state.is_crashed():
        kind, message = "run-crashed", f"The run's process was stopped or died; run {date} again to resume."
    else:
        kind, message = "run-cancelled", f"The run was cancelled; run {date} again to resume."
    alerts.send_for(job, date, flow_run.id, kind, message)
    _record(job, date, False)

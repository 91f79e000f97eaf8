"""Run jobs on their schedules, until told to stop."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import takewhile
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from cronsim import CronSim
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.states import Crashed, Scheduled

from micefleet.errors import InputError, StoreError
from micefleet.orchestration.calendar import date_of
from micefleet.orchestration.flow import alert_interruption, job_flow
from micefleet.orchestration.ledger import Ledger
from micefleet.orchestration.monitoring import endpoint, metrics
from micefleet.orchestration.prefect_internals import cancelled_by_shutdown, last_poll
from micefleet.orchestration.server import prefect_server
from micefleet.settings.job import Job

_SILENCE = timedelta(minutes=5)
_RESUME_WITHIN = timedelta(days=7)
# A run that has begun this often may be what brings the service down.
_MOST_STARTS = 5
log = logging.getLogger("micefleet")


def serve(
    jobs: Sequence[Job], health_address: tuple[str, int] | None = None, faulty: Sequence[str] = ()
) -> None:
    """`faulty` names the jobs that could not be loaded, for the metrics."""
    runners: list[Runner] = []

    def is_healthy() -> bool:
        polled = last_poll(runners[0]) if runners else None
        return polled is not None and datetime.now(UTC) - polled < _SILENCE

    with ExitStack() as stack:
        if health_address:
            stack.enter_context(endpoint(health_address, is_healthy, partial(metrics, jobs, faulty)))
        stack.enter_context(prefect_server(jobs, scheduling=True))
        # A pause would outlast a restart, and the nights that fall in it would never be run.
        runner = Runner("micefleet", pause_on_shutdown=False)
        for job in jobs:
            schedule = Cron(job.schedule.cron, timezone=job.schedule.timezone) if job.schedule else None
            deployment: Any = runner.add_flow(job_flow(job), name=job.name, schedule=schedule)
            _resume_interrupted(job, deployment)
            _catch_up(job, deployment)
            when = f"at {job.schedule.cron} ({job.schedule.timezone})" if job.schedule else "on request"
            log.info("Serving %s %s", job.name, when)
        runners.append(runner)
        asyncio.run(runner.start())


def _resume_interrupted(job: Job, deployment: UUID) -> None:
    """Schedule again what the last service was doing when it stopped or died. Each run keeps its date."""
    now = datetime.now(UTC)
    states = ["PENDING", "RUNNING", "CANCELLING", "CANCELLED"]
    with get_client(sync_client=True) as client:
        for run in _runs_since(client, deployment, now - _RESUME_WITHIN, state={"type": {"any_": states}}):
            if not run.state or not (
                run.state.is_pending() or run.state.is_running() or cancelled_by_shutdown(run.state)
            ):
                continue
            if run.run_count < _MOST_STARTS:
                log.info("Resuming %s, which was interrupted", run.name)
                client.set_flow_run_state(run.id, Scheduled(scheduled_time=now, name="Resuming"), force=True)
            else:
                state: Any = Crashed(message=f"Interrupted {run.run_count} times.")
                client.set_flow_run_state(run.id, state, force=True)
                alert_interruption(job, None, run, state)


def _catch_up(job: Job, deployment: UUID) -> None:
    """Schedule the nights that fell due while Prefect's server was down: it plans only a few runs ahead."""
    try:
        finished = Ledger(job.name, str(job.output)).last_run().get("finished")
    except InputError, StoreError:
        return
    if not (job.schedule and finished):
        return
    now = datetime.now(UTC)
    since = max(datetime.fromtimestamp(finished, UTC), now - _RESUME_WITHIN)
    firings = CronSim(job.schedule.cron, since.astimezone(ZoneInfo(job.schedule.timezone)))
    due = {date_of(job, moment): moment for moment in takewhile(lambda moment: moment < now, firings)}
    with get_client(sync_client=True) as client:
        served = client.read_deployment(deployment)
        # Nights that someone paused are not owed.
        if served.paused or not all(each.active for each in served.schedules):
            return
        for run in _runs_since(client, deployment, since):
            due.pop(date_of(job, run.expected_start_time), None)
        for date, moment in due.items():
            log.info("Catching up on %s %s", job.name, date)
            client.create_flow_run_from_deployment(deployment, state=Scheduled(scheduled_time=moment))


def _runs_since(client: Any, deployment: UUID, since: datetime, **more: Any) -> list[Any]:
    return client.read_flow_runs(
        deployment_filter=DeploymentFilter.model_validate({"id": {"any_": [deployment]}}),
        flow_run_filter=FlowRunFilter.model_validate({"expected_start_time": {"after_": since}, **more}),
    )

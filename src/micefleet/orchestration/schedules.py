"""Run jobs on their schedules, until told to stop."""

import asyncio
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.states import Crashed, Scheduled

from micefleet.errors import InputError
from micefleet.orchestration.flow import alert_interruption, job_flow
from micefleet.orchestration.prefect_internals import cancelled_by_shutdown, last_poll
from micefleet.orchestration.server import prefect_server
from micefleet.settings.job import Job

_SILENCE = timedelta(minutes=5)
_RESUME_WITHIN = timedelta(days=7)
# A run that has begun this often may be what brings the service down.
_MOST_STARTS = 5
log = logging.getLogger("micefleet")


def serve(jobs: Sequence[Job], health_address: tuple[str, int] | None = None) -> None:
    with ExitStack() as stack:
        runners: list[Runner] = []
        if health_address:
            stack.enter_context(_health_endpoint(health_address, runners))
        stack.enter_context(prefect_server(jobs, scheduling=True))
        # A pause would outlast a restart, and the nights that fall in it would never be run.
        runner = Runner("micefleet", pause_on_shutdown=False)
        for job in jobs:
            schedule = Cron(job.schedule.cron, timezone=job.schedule.timezone) if job.schedule else None
            deployment: Any = runner.add_flow(job_flow(job), name=job.name, schedule=schedule)
            _resume_interrupted(job, deployment)
            when = f"at {job.schedule.cron} ({job.schedule.timezone})" if job.schedule else "on request"
            log.info("Serving %s %s", job.name, when)
        runners.append(runner)
        asyncio.run(runner.start())


def _resume_interrupted(job: Job, deployment: UUID) -> None:
    """Schedule again what the last service was doing when it stopped or died. Each run keeps its date."""
    now = datetime.now(UTC)
    states = ["PENDING", "RUNNING", "CANCELLING", "CANCELLED"]
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(
            deployment_filter=DeploymentFilter.model_validate({"id": {"any_": [deployment]}}),
            flow_run_filter=FlowRunFilter.model_validate(
                {"state": {"type": {"any_": states}}, "expected_start_time": {"after_": now - _RESUME_WITHIN}}
            ),
        ):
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


@contextmanager
def _health_endpoint(address: tuple[str, int], runners: list[Runner]) -> Iterator[None]:
    """Not Prefect's own endpoint, beside which anyone could POST /shutdown."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            polled = last_poll(runners[0]) if runners else None
            healthy = polled is not None and datetime.now(UTC) - polled < _SILENCE
            self.send_response(404 if self.path != "/health" else 200 if healthy else 503)
            self.end_headers()

        def log_message(self, format: str, *arguments: Any) -> None:
            pass

    try:
        server = ThreadingHTTPServer(address, Handler)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {address[0]}:{address[1]} ({error.strerror}); choose another."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()

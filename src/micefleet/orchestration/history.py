"""A night's entry among Prefect's flow runs. Only its client is loaded, and only when it is needed."""

import datetime
from typing import Any

from micefleet.errors import StoreError
from micefleet.settings.job import Job

FLOW_NAME = "micefleet"


def run_name(job: Job, date: datetime.date) -> str:
    return f"{job.name}-{date}"


def link_to(run_id: Any) -> str | None:
    """The run's page, unless the address holds a password."""
    if not run_id:
        return None
    from prefect.settings import get_current_settings

    pages = get_current_settings().ui_url
    return f"{pages}/runs/flow-run/{run_id}" if pages and "@" not in pages else None


def add_failed_run(job: Job, date: datetime.date, message: str) -> str:
    """For a night that was refused before its flow began. Returns the run's id."""
    from httpx import HTTPError
    from prefect.client.orchestration import get_client

    run = {
        "name": run_name(job, date),
        "parameters": {"date": date.isoformat()},
        "state": {"type": "FAILED", "message": message},
    }
    try:
        with get_client(sync_client=True) as client:
            if client.api_healthcheck() is None:
                run["flow_id"] = str(client.create_flow_from_name(FLOW_NAME))
                return client.request("POST", "/flow_runs/", json=run).json()["id"]
    except HTTPError:
        pass
    raise StoreError("The Prefect server did not record the run.")

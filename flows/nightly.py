"""The nightly flow as a Prefect entry point, for teams that deploy to their own work pool:

    prefect deploy flows/nightly.py:nightly --name visits --pool POOL

Copy this file beside your job, and give the deployment the job's own schedule. Without a work pool,
`micefleet serve flows/jobs/visits.yaml` runs the same flow.
"""

from pathlib import Path

from micefleet.orchestration.flow import job_flow
from micefleet.settings.job import load_job

nightly = job_flow(load_job(Path(__file__).parent / "jobs" / "visits.yaml"))

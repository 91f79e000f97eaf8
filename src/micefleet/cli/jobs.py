"""The commands that run the Prefect flow. The job is checked before Prefect is loaded."""

import os
from argparse import Namespace
from importlib.resources import files

from micefleet.errors import InputError
from micefleet.orchestration import calendar
from micefleet.orchestration.night import require_runnable
from micefleet.settings.job import Job, load_job


def run(options: Namespace) -> None:
    job = _prepared(options.job)
    if options.until and not options.date:
        raise InputError("--until ends a range of dates; give its start with --date.")
    dates = calendar.backfill_dates(job, options.date, options.until) if options.until else None

    from micefleet.orchestration import backfill

    if dates:
        backfill.backfill(job, dates, options.overwrite)
    else:
        backfill.run_once(job, options.date, options.overwrite)


def serve(options: Namespace) -> None:
    jobs = [_prepared(path) for path in options.jobs]
    for position, job in enumerate(jobs):
        for other in jobs[:position]:
            if job.name == other.name or job.output == other.output:
                shared = f"the name {job.name!r}" if job.name == other.name else f"the output {job.output}"
                raise InputError(f"Two jobs have {shared}; give each its own.")
        if (variable := job.alerts.webhook_env) and not os.environ.get(variable, "").strip():
            raise InputError(f"Job {job.name!r} could not alert anyone: set {variable} to the webhook's URL.")

    from micefleet.orchestration import schedules

    schedules.serve(jobs, (options.health_host, options.health_port) if options.health_port else None)


def _prepared(path: str) -> Job:
    job = load_job(path)
    require_runnable(job)
    # Through the environment, so that the process of each scheduled run logs in the same way.
    os.environ.setdefault(
        "PREFECT_LOGGING_SETTINGS_PATH", str(files("micefleet.orchestration") / "logging.yml")
    )
    return job

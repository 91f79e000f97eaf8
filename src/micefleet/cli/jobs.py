"""The commands that take job files. A job is checked before Prefect is loaded."""

import datetime
import logging
import os
from argparse import Namespace
from importlib.resources import files
from pathlib import Path

from micefleet import pipeline
from micefleet.cli import display
from micefleet.cluster import connect
from micefleet.errors import InputError, listed
from micefleet.orchestration import calendar, retention, shortcuts
from micefleet.orchestration.contract import check_input
from micefleet.orchestration.jobs import load_jobs, require_known_columns, require_runnable
from micefleet.settings.environment import with_environment
from micefleet.settings.job import Job, for_date, load_job, slug

log = logging.getLogger("micefleet")


def run(options: Namespace) -> None:
    require_runnable(job := load_job(options.job))
    if options.until and not options.date:
        raise InputError("--until ends a range of dates; give its start with --date.")
    dates = calendar.backfill_dates(job, options.date, options.until) if options.until else None
    date = options.date or calendar.date_of(job, datetime.datetime.now(datetime.UTC))
    if not dates and shortcuts.is_settled(job, date, options.overwrite):
        return
    _log_as_we_do()

    from micefleet.orchestration import backfill

    if dates:
        backfill.backfill(job, dates, options.overwrite)
    else:
        backfill.run_once(job, date, options.overwrite)


def serve(options: Namespace) -> None:
    loaded = load_jobs(options.jobs)
    for path, job in loaded.items():
        if isinstance(job, Job) and (name := job.alerts.webhook_env) and not os.environ.get(name, "").strip():
            loaded[path] = InputError(
                f"Job {job.name!r} could not alert anyone: set {name} to the webhook's URL."
            )
    jobs, faults = [each for each in loaded.values() if isinstance(each, Job)], _faults(loaded)
    if not jobs:
        raise InputError(" ".join(faults.values()))
    for fault in faults.values():
        log.error("A job is not served. %s", fault)
    _log_as_we_do()

    from micefleet.orchestration import schedules

    address = (options.health_host, options.health_port) if options.health_port else None
    schedules.serve(jobs, address, [slug(Path(path).stem) for path in faults])


def check(options: Namespace) -> None:
    loaded = load_jobs(options.jobs)
    for path, job in loaded.items():
        if isinstance(job, Job):
            try:
                require_known_columns(job)
                if options.date:
                    _check_night(job, options.date)
                display.show(f"{path}: sound")
            except InputError as error:
                loaded[path] = error
    if faults := _faults(loaded):
        raise InputError("\n".join(faults.values()))


def _check_night(job: Job, date: datetime.date) -> None:
    with connect(with_environment(job.cluster)) as workers:
        schema = pipeline.inspect(for_date(str(job.input), date), job.imputation(date), workers).schema
    check_input(job, schema)
    columns = dict.fromkeys(schema.positions, "any")
    contract = job.contract.model_copy(update={"columns": columns, "allow_new_columns": False})
    require_known_columns(job.model_copy(update={"contract": contract}))


def prune(options: Namespace) -> None:
    require_runnable(job := load_job(options.job))
    days = job.keep_days if options.keep_days is None else options.keep_days
    if days is None or days < 1:
        raise InputError("Say how many days to keep, 1 or more: give --keep-days, or keep_days in the job.")
    today = options.today or calendar.date_of(job, datetime.datetime.now(datetime.UTC))
    before, deleted = today - datetime.timedelta(min(days - 1, today.toordinal() - 1)), 0
    for date, needed_by in retention.prune(job, before, options.dry_run):
        deleted += not needed_by
        done = "would be deleted" if options.dry_run else "deleted"
        display.show(
            f"{date}: " + (f"kept, since its models filled {listed(needed_by)}" if needed_by else done)
        )
    if not deleted:
        display.show(f"There is nothing to delete before {before}.")


def _faults(loaded: dict[str, Job | InputError]) -> dict[str, str]:
    return {path: f"{path}: {error}" for path, error in loaded.items() if isinstance(error, InputError)}


def _log_as_we_do() -> None:
    """Through the environment, so that the process of each scheduled run logs in the same way."""
    os.environ.setdefault(
        "PREFECT_LOGGING_SETTINGS_PATH", str(files("micefleet.orchestration") / "logging.yml")
    )

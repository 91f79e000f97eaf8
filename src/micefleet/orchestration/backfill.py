"""Run a job's flow now: once, or for each date of a backfill."""

import datetime
from collections.abc import Sequence

from prefect.exceptions import TerminationSignal

from micefleet.cluster import connect
from micefleet.cluster.dask_internals import connection_of
from micefleet.errors import InputError, QualityError, StoreError
from micefleet.logs import EXPLAINED
from micefleet.orchestration.flow import job_flow, on_dask
from micefleet.orchestration.server import prefect_server
from micefleet.settings import Cluster
from micefleet.settings.job import Job


def run_once(job: Job, date: datetime.date | None = None, overwrite: bool = False) -> None:
    with prefect_server([job]):
        _run(job, date, overwrite)


def backfill(job: Job, dates: Sequence[datetime.date], overwrite: bool = False) -> None:
    """Oldest first, on one cluster. No date waits for its input, or stops the rest by failing."""
    failures: dict[datetime.date, Exception] = {}
    with prefect_server([job]), connect(on_dask(job.cluster)) as workers:
        shared = Cluster(scheduler=connection_of(workers.client)["address"], placement=job.cluster.placement)
        wait = job.wait and job.wait.model_copy(update={"timeout_minutes": 0})
        for date in dates:
            try:
                _run(job.model_copy(update={"cluster": shared, "wait": wait}), date, overwrite)
            except Exception as error:
                failures[date] = error
    if failures:
        first = next(iter(failures.values()))
        kinds = [
            kind for kind in (InputError, QualityError) if all(isinstance(e, kind) for e in failures.values())
        ]
        cause = first if isinstance(first, EXPLAINED) else repr(first)
        listed = ", ".join(map(str, failures))
        raise (*kinds, StoreError)[0](
            f"{len(failures)} of {len(dates)} dates failed ({listed}). The first: {cause}"
        )


def _run(job: Job, date: datetime.date | None, overwrite: bool) -> None:
    try:
        job_flow(job)(date, overwrite)
    except TerminationSignal:
        raise KeyboardInterrupt from None

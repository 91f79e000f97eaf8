"""Answers for one night that need neither a flow nor Dask, which take many seconds to start."""

import datetime
import logging
import os
from contextlib import suppress

from micefleet.cluster.thread_workers import ThreadWorkers
from micefleet.errors import InputError, StoreError
from micefleet.orchestration import alerts, history
from micefleet.orchestration.contract import check_input
from micefleet.orchestration.night import Night
from micefleet.pipeline.preflight import open_input
from micefleet.settings.job import Job
from micefleet.store.layout import RunSpec
from micefleet.tables import profile
from micefleet.tables.sql import is_database

# A larger table takes longer to look at than Prefect does to start.
_FEW_CELLS = 5_000_000
log = logging.getLogger("micefleet")


def is_settled(job: Job, date: datetime.date, overwrite: bool) -> bool:
    """Whether the night is published and has nothing left to do. Raises InputError if it is refused."""
    night = Night(job, date, overwrite, log.info)
    # A query would have to be run to tell, and a fault of storage or of Prefect is the flow's to handle.
    with suppress(StoreError):
        if is_database(night.input):
            return False
        if night.partition.entry() and not overwrite:
            return _is_published(night)
        if not (job.wait or job.alerts.blocks):
            _refuse_if_unusable(night)
    return False


def _is_published(night: Night) -> bool:
    with suppress(InputError), night.alone():
        spec, entry = RunSpec.load(night.out), night.partition.entry()
        stamp = open_input(night.input, night.job.imputation(night.date), ThreadWorkers()).stamp
        check_input(night.job, spec.schema)
        unchanged = stamp and stamp == spec.stamp and entry and entry["settings"] == night.settings_digest()
        if unchanged and not night.ledger.awaiting(night.date) and night.is_current():
            log.info("%s is already published", night.out)
            return True
    return False


def _refuse_if_unusable(night: Night) -> None:
    job, workers = night.job, ThreadWorkers()
    try:
        source = open_input(night.input, settings := job.imputation(night.date), workers)
        # Earlier models read a night in their own way.
        if source.rows * len(source.layout) <= _FEW_CELLS and night.latest_fit() == night.out:
            check_input(job, profile(source, settings, workers.map))
    except InputError as error:
        kind, message = alerts.explain(error)
        run_id = (
            history.add_failed_run(job, night.date, message) if os.environ.get("PREFECT_API_URL") else None
        )
        alerts.send_for(job, night.date, run_id, kind, message)
        with suppress(InputError, StoreError):
            night.ledger.record_run(night.date, False)
        raise alerts.without_cells(error) from None

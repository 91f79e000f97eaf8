"""Deleting the nights that are past their retention period."""

import datetime
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from micefleet.errors import InputError
from micefleet.orchestration.ledger import Ledger, turn
from micefleet.orchestration.partitions import EXPORTING, Partition
from micefleet.settings.job import Job, for_date
from micefleet.store import layout
from micefleet.store.lease import hold
from micefleet.tables.exports import is_table_format, remove_export

_EARLIEST = datetime.date(1970, 1, 1)
_RESULTS = ("results/pooled.json", "results/checks.json", "results/report.html", EXPORTING)


def prune(job: Job, before: datetime.date, dry_run: bool) -> Iterator[tuple[datetime.date, list[str]]]:
    """Delete the nights before a date, newest first. Yields each, and any later ones that keep it."""
    ledger = Ledger(job.name, str(job.output))
    for date in _dates(job, ledger, before):
        partition = Partition(job, date)
        entry = partition.entry()
        # Several dates can share a folder, and other jobs a root.
        if entry and (entry.get("job") != job.name or entry["date"] >= str(before)):
            continue
        later = ledger.filled_from(partition.out.url, date)
        needed_by = [night["date"] for night in later if night["date"] >= str(before)]
        if not dry_run and not needed_by:
            _delete(partition)
        yield date, needed_by


def _dates(job: Job, ledger: Ledger, before: datetime.date) -> list[datetime.date]:
    """Those that have a store, published or not, or are still in the ledger."""
    if ledger.root is None:
        raise InputError(f"Job {job.name!r} has no {{date}} in its output, so it has no nights to prune.")
    keys = (entry.key for entry in ledger.root.entries())
    stores = {
        found[1] for key in keys if (found := re.fullmatch(r"(.*)/(state/run\.json|results/[^/]+)", key))
    }
    template = str(job.output).rstrip("/")
    below = template[template.rfind("/", 0, template.index("{")) + 1 :]
    days = (_EARLIEST + datetime.timedelta(day) for day in range((before - _EARLIEST).days + 366))
    last_day = {for_date(below, day): day for day in days}
    dates = {day for name, day in last_day.items() if name in stores and day < before}
    listed = (datetime.date.fromisoformat(night["date"]) for night in ledger.before(before, 10**6))
    return sorted(dates.union(listed), reverse=True)


def _delete(partition: Partition) -> None:
    """The store goes last, so that a night that was left half deleted is found again."""
    out = partition.out
    with turn(out / "results"):
        exports = partition.written()
        partition.withdraw()
        partition.ledger.record(partition.date, None)
        partition.ledger.await_fit(partition.date, None)
        for folder, format in exports:
            if not is_table_format(format):
                remove_export(folder, format)
        out.delete(_RESULTS)
        if layout.is_claimed(out):
            with hold(out) as lease:
                layout.erase(lease.store)
    for folder in (out / "results", out, *(folder for folder, _ in exports)):
        if folder.is_local:
            with suppress(OSError):
                Path(folder.url).rmdir()

"""Waiting until a night's input is whole."""

import datetime
import re
import time
from collections.abc import Callable
from pathlib import Path

from micefleet.errors import InputError, StoreError
from micefleet.locations import Location
from micefleet.settings.job import Job, Wait, for_date
from micefleet.tables.lake.addresses import enclosing_table, is_catalog, locate
from micefleet.tables.lake.reading import NoRows
from micefleet.tables.readers import check_input


class InputLate(StoreError):
    pass


def is_full_path(marker: str) -> bool:
    return "://" in marker or Path(marker).is_absolute()


def marker_path(table: str, marker: str) -> str:
    """A bare marker lies in the input's folder: the input itself, unless that is a file or a glob."""
    if is_full_path(marker):
        return marker
    folder = re.sub(r"[^/]*([*?\[].*|\.[A-Za-z]\w*)$", "", table, count=1)
    return f"{folder.rstrip('/') or '.'}/{marker}"


def await_input(job: Job, wait: Wait, date: datetime.date, log: Callable[[str], None]) -> None:
    table, marker = for_date(str(job.input), date), for_date(wait.marker, date)
    path, deadline = marker_path(table, marker), time.monotonic() + 60 * wait.timeout_minutes
    folder, _, name = path.rpartition("/")
    if is_catalog(locate(path)) and wait.marker != Wait().marker:
        raise InputError(f"The catalog's table {table} has no folder; give wait.marker in full.")
    awaited = ""
    while True:
        cause, missing = "finish the input", f"the marker {path}"
        try:
            # A table's rows arrive in one commit, and no writer leaves a marker for it.
            if wait.marker == Wait().marker and enclosing_table([locate(table)]):
                missing = f"the rows of {table}"
                check_input(table, job.imputation(date).read, reach=True)
                return
            if Location.parse(folder + "/").find(name) is not None:
                return
        except NoRows:
            pass
        except StoreError as error:
            cause = f"mend the storage ({error})"
        if awaited != missing:
            log(f"Waiting for {(awaited := missing)}")
        if (left := deadline - time.monotonic()) <= 0:
            raise InputLate(
                f"T{missing[1:]} did not appear within {wait.timeout_minutes:g} minutes; "
                f"{cause}, then run {date} again."
            )
        time.sleep(min(wait.poll_seconds, left))

"""Which nights a job has published, and the pointer to the latest."""

import datetime
import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from micefleet.locations import Location
from micefleet.settings.job import DATE_FIELD
from micefleet.store.lease import Lease, LeaseBusy, hold

Entry = dict[str, Any]
_LONGEST_REFIT = 366


def put_json(folder: Location, key: str, content: Any) -> None:
    folder.put(key, json.dumps(content, indent=1, allow_nan=False).encode())


def find_json(folder: Location, key: str) -> Entry | None:
    """None also for a file that is not ours, such as an empty `_SUCCESS` from Spark."""
    try:
        content = json.loads(folder.find(key) or "null")
    except ValueError:
        return None
    return content if isinstance(content, dict) else None


@contextmanager
def turn(folder: Location, on_wait: Callable[[], None] = lambda: None) -> Iterator[Lease]:
    """Hold a folder's lease, once whoever has it is done."""
    with ExitStack() as stack:
        lease, waited = None, False
        while lease is None:
            try:
                lease = stack.enter_context(hold(folder))
            except LeaseBusy:
                if not waited:
                    on_wait()
                waited = True
                time.sleep(0.2)
        yield lease


class Ledger:
    """Kept beside the dated folders, under names that Hive, Spark and Arrow skip.

    An output without a date has no nights, so its ledger holds only how the last run ended.
    """

    def __init__(self, name: str, output: str) -> None:
        field = DATE_FIELD.search(output)
        self._root = Location.parse(output[: field.start()].rpartition("/")[0] + "/") if field else None
        self._history, self._pointer = f"_history/{name}", f"_latest/{name}.json"
        self._awaiting, self._last_run = f"_withdrawn/{name}", f"_runs/{name}.json"
        self._home = self._root or Location.parse(output)

    @property
    def root(self) -> Location | None:
        return self._root

    def latest(self) -> Entry | None:
        return find_json(self._root, self._pointer) if self._root else None

    def before(self, date: datetime.date, count: int) -> list[Entry]:
        """The latest published nights before a date, newest first."""
        keys = [key for key in self._keys() if key < self._key(date)][::-1][:count]
        return [entry for key in keys if self._root and (entry := find_json(self._root, key))]

    def record(self, date: datetime.date, entry: Entry | None) -> None:
        """Enter a night, or with None withdraw it. The pointer follows the newest night there is."""
        if self._root is None:
            return
        with turn(self._root / self._history):
            if entry:
                put_json(self._root, self._key(date), entry)
            else:
                self._root.delete([self._key(date)])
            newest = next(iter(self.before(datetime.date.max, 1)), None)
            if newest is None:
                self._root.delete([self._pointer])
            elif newest != self.latest():
                put_json(self._root, self._pointer, newest)

    def filled_from(self, fit: str, date: datetime.date) -> list[Entry]:
        """The later nights that were filled from the models at `fit`, the fit of `date`."""
        later = [key for key in self._keys() if key > self._key(date)][:_LONGEST_REFIT]
        entries = (find_json(self._home, key) for key in later)
        return [entry for entry in entries if entry and entry["models"] == fit]

    def await_fit(self, date: datetime.date, fit: datetime.date | None) -> None:
        """Note that a night is to be redone once that of `fit` is published, or with None that it is not."""
        key = f"{self._awaiting}/{date}.json"
        if fit:
            put_json(self._home, key, {"date": str(date), "fit": str(fit)})
        elif self._root:
            self._root.delete([key])

    def awaiting(self, fit: datetime.date) -> list[datetime.date]:
        notes = [find_json(self._home, each.key) for each in self._home.entries(self._awaiting)]
        return [
            datetime.date.fromisoformat(each["date"]) for each in notes if each and each["fit"] == str(fit)
        ]

    def last_run(self) -> Entry:
        return find_json(self._home, self._last_run) or {}

    def record_run(self, date: datetime.date, succeeded: bool, **figures: Any) -> None:
        """How the latest run ended, for the metrics."""
        now, before = time.time(), self.last_run()
        success = now if succeeded else before.get("last_success")
        outcome = {"date": str(date), "finished": now, "succeeded": succeeded, "last_success": success}
        put_json(self._home, self._last_run, outcome | figures)

    def _key(self, date: datetime.date) -> str:
        return f"{self._history}/{date}.json"

    def _keys(self) -> list[str]:
        entries = self._root.entries(self._history) if self._root else []
        return [entry.key for entry in entries if entry.key.endswith(".json")]

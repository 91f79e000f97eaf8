"""What a night has put before its readers: its store's marker, its exports and its place in the ledger."""

import datetime

from micefleet.locations import Location
from micefleet.orchestration.ledger import Entry, Ledger, find_json, put_json
from micefleet.settings.job import Job, for_date
from micefleet.tables.exports import destination_of, is_table_format, remove_export

SUCCESS = "_SUCCESS"
#: In a night's store once its exports are begun: a table's partition is then the night's own to delete.
EXPORTING = "results/exporting"


class Partition:
    def __init__(self, job: Job, date: datetime.date) -> None:
        self.job, self.date, self.ledger = job, date, Ledger(job.name, str(job.output))
        self.out = Location.parse(for_date(str(job.output), date))
        #: Each with its format.
        self.exports = [
            (destination_of(for_date(each.to, date), each.format), each.format) for each in job.exports
        ]

    def entry(self) -> Entry | None:
        """None unless the night is published."""
        return find_json(self.out, SUCCESS)

    def publish(self, entry: Entry) -> None:
        folders = [folder for folder, format in self.exports if not is_table_format(format)]
        for folder in (*folders, self.out):
            put_json(folder, SUCCESS, entry)
        self.ledger.record(self.date, entry)
        self.ledger.await_fit(self.date, None)

    def written(self) -> list[tuple[Location, str]]:
        """The job's exports, and any others that the night was published with."""
        entry = self.entry() or {}
        formats = entry.get("formats") or ["parquet"] * len(entry.get("exports", ()))
        earlier = zip(entry.get("exports", ()), formats, strict=True)
        return list(dict(self.exports + [(destination_of(*each), each[1]) for each in earlier]).items())

    def withdraw(self) -> None:
        """And the nights that were filled from this one's models. Those go first, lest a crash leave them."""
        for entry in self.ledger.filled_from(self.out.url, self.date):
            later = Partition(self.job, datetime.date.fromisoformat(entry["date"]))
            self.ledger.await_fit(later.date, self.date)
            later.withdraw()
        published = self.entry()
        for folder, format in self.written():
            if not is_table_format(format):
                unmark(folder)
            elif published or self.out.find(EXPORTING) is not None:
                # A table has no marker, so its readers would go on seeing the rows.
                remove_export(folder, format)
        if published:
            self.ledger.record(self.date, None)
        unmark(self.out)


def unmark(folder: Location) -> None:
    if "digest" in (find_json(folder, SUCCESS) or {}):
        folder.delete([SUCCESS])

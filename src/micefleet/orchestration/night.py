"""The steps of one job on one date, as plain methods."""

import datetime
import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import xxhash

from micefleet import pipeline
from micefleet.cluster import Workers
from micefleet.errors import InputError, QualityError, StoreError
from micefleet.locations import Location
from micefleet.orchestration import checks
from micefleet.orchestration.ledger import Entry, Ledger, find_json, put_json, turn
from micefleet.pipeline.fleet import SubmitChain
from micefleet.records import to_records
from micefleet.run import Run
from micefleet.run.stored_run import StoredRun
from micefleet.schema import Schema
from micefleet.settings.job import Job, for_date
from micefleet.store.layout import MANIFEST, RunSpec, find_manifest
from micefleet.store.lease import Lease
from micefleet.tasks import Progress
from micefleet.version import __version__

SUCCESS = "_SUCCESS"


class InputLate(StoreError):
    pass


def require_runnable(job: Job) -> None:
    for key in ("input", "output"):
        if getattr(job, key) is None:
            raise InputError(f"Job {job.name!r} has no {key}; add `{key}: PATH` to its file.")
    for target in (job.input, job.output, *(export.to for export in job.exports)):
        Location.parse(str(target))
    if job.pool and job.m < 2:
        raise InputError(f"Job {job.name!r} pools analyses, which needs at least 2 imputations; raise m.")


def marker_path(table: str, marker: str) -> str:
    """A bare marker lies in the input's folder: the input itself, unless that is a file or a glob."""
    if "://" in marker or Path(marker).is_absolute():
        return marker
    folder = re.sub(r"[^/]*([*?\[].*|\.[A-Za-z]\w*)$", "", table, count=1)
    return f"{folder.rstrip('/') or '.'}/{marker}"


def _read_otherwise(night: Entry) -> list[str]:
    """The columns in which an earlier night's labels and gaps are not those that tonight's reading gives."""
    with suppress(StoreError):
        if spec := RunSpec.find(Location.parse(night["output"])):
            return spec.read_otherwise
    return []


def _rates(night: Entry) -> dict[str, float]:
    unlike = _read_otherwise(night)
    return {name: rate for name, rate in night["missing_rates"].items() if name not in unlike}


class Night:
    def __init__(self, job: Job, date: datetime.date, overwrite: bool, log: Callable[[str], None]) -> None:
        require_runnable(job)
        self.job, self.date, self.overwrite, self.log = job, date, overwrite, log
        self.input = for_date(str(job.input), date)
        self.out = Location.parse(for_date(str(job.output), date))
        self.results = self.out / "results"
        #: The store whose chains stand behind this night's values: its own, or an earlier night's.
        self.fitted = self.out
        self.ledger = Ledger(job.name, str(job.output))
        self.pooled: dict[str, list[dict[str, Any]]] = {}
        self.findings: list[dict[str, Any]] = []
        self.gates: list[checks.Gate] = []

    def wait_for_input(self) -> None:
        if (wait := self.job.wait) is None or (not self.overwrite and self._published()):
            return
        path = marker_path(self.input, for_date(wait.marker, self.date))
        folder, _, name = path.rpartition("/")
        deadline, location = time.monotonic() + 60 * wait.timeout_minutes, Location.parse(folder + "/")
        self.log(f"Waiting for {path}")
        while True:
            cause = "finish the input"
            try:
                if location.find(name) is not None:
                    return
            except StoreError as error:
                cause = f"mend the storage ({error})"
            if (left := deadline - time.monotonic()) <= 0:
                raise InputLate(
                    f"The marker {path} did not appear within {wait.timeout_minutes:g} minutes; "
                    f"{cause}, then run {self.date} again."
                )
            time.sleep(min(wait.poll_seconds, left))

    @contextmanager
    def alone(self) -> Iterator[Lease]:
        """Keep other runs of this night waiting, whichever Prefect server they belong to."""
        try:
            with turn(
                self.results, lambda: self.log("Another run is doing this date; waiting for it")
            ) as lease:
                yield lease
        finally:
            if self.out.is_local:
                with suppress(OSError):
                    Path(self.results.url).rmdir()
                    Path(self.out.url).rmdir()

    def impute(self, workers: Workers, progress: Progress, submit_chain: SubmitChain | None = None) -> None:
        def check(schema: Schema) -> None:
            checks.check_contract(self.job.contract, schema)
            checks.check_levels(self.job, schema)
            if self.overwrite:
                self._withdraw()

        def advanced(stage: str, done: int, total: int) -> None:
            # The old run is gone by now, so a further try resumes the new one.
            self.overwrite &= stage != "Imputing"
            progress(stage, done, total)

        overwrite = self.overwrite or self._left_half_filled()
        options: dict[str, Any] = {"overwrite": overwrite, "progress": advanced, "check": check}
        self.fitted = self._fitted_run()
        if self.fitted == self.out:
            pipeline.impute(
                self.input, self.out, self.job.imputation(), workers, submit_chain=submit_chain, **options
            )
        else:
            self.log(f"Filling from the models of {self.fitted}")
            models = pipeline.models_of(StoredRun(self.fitted, workers.client), workers)
            pipeline.apply(self.input, models, self.out, workers, **options)

    def _left_half_filled(self) -> bool:
        """Whether another release had begun to fill this night from earlier models. That is done again."""
        begun = RunSpec.find(self.out)
        return bool(begun and begun.models and begun.release != __version__ and not find_manifest(self.out))

    def _fitted_run(self) -> Location:
        """Where this night's models are. A night that has begun keeps to its choice."""
        if not self.overwrite and (begun := RunSpec.find(self.out)):
            if not begun.models:
                return self.out
            if manifest := find_manifest(self.out):
                return Location.parse(manifest["applied"]["run"])
        for night in self.ledger.before(self.date, self.job.refit_days - 1):
            age = (self.date - datetime.date.fromisoformat(night["date"])).days
            if night["models"] == night["output"] and age < self.job.refit_days:
                serves = night["settings"] == self._settings() and not _read_otherwise(night)
                return Location.parse(night["output"]) if serves else self.out
        return self.out

    def is_current(self) -> bool:
        """Whether this very store is published, under these analyses, gates and exports."""
        entry = self._published()
        if current := bool(entry and entry.get("digest") == self._digest()):
            # A run may have died between the marker and the pointer.
            self.ledger.record(self.date, entry)
        return current

    def pool(self, run: Run) -> None:
        self.pooled = {
            name: to_records(run.pool(**each.model_dump())) for name, each in self.job.pool.items()
        }
        put_json(self.results, "pooled.json", self.pooled)

    def report(self, fitted: Run) -> None:
        self.results.put("report.html", fitted.report().encode())

    def judge(self, run: Run, fitted: Run) -> None:
        diagnostics, rates = fitted.diagnostics(), checks.missing_rates(run.schema)
        earlier = self.ledger.before(self.date, self.job.checks.missing_rate_jump.nights)
        self.gates = checks.judge(self.job, diagnostics, self.pooled, rates, list(map(_rates, earlier)))
        self.findings = [
            {"column": f.column, "code": f.code, "message": f.message} for f in diagnostics.findings
        ]
        evidence = {"gates": list(map(asdict, self.gates)), "findings": self.findings, "missing_rates": rates}
        put_json(self.results, "checks.json", evidence)
        if failed := checks.breaches(self.gates, "fail"):
            self._withdraw()
            raise QualityError(f"{self.date} is not published, since it failed {failed}; see {self.results}.")

    def export(self, run: Run) -> None:
        for export, folder in zip(self.job.exports, self._exports(), strict=True):
            self._unmark(folder)
            run.export(folder.url, format=export.format, overwrite=True)

    def publish(self, run: Run) -> None:
        entry = {
            "job": self.job.name,
            "date": self.date.isoformat(),
            "output": self.out.url,
            "models": self.fitted.url,
            "exports": [folder.url for folder in self._exports()],
            "rows": run.schema.rows,
            "m": run.m,
            "missing_rates": checks.missing_rates(run.schema),
            "settings": self._settings(),
            "digest": self._digest(),
        }
        for folder in (*self._exports(), self.out):
            put_json(folder, SUCCESS, entry)
        self.ledger.record(self.date, entry)
        self.log(f"Published {self.out}")

    def _exports(self) -> list[Location]:
        return [Location.parse(for_date(export.to, self.date)) for export in self.job.exports]

    def _published(self) -> Entry | None:
        return find_json(self.out, SUCCESS)

    def _withdraw(self) -> None:
        if self._published():
            self.ledger.record(self.date, None)
        for folder in (*self._exports(), self.out):
            self._unmark(folder)

    def _unmark(self, folder: Location) -> None:
        if "digest" in (find_json(folder, SUCCESS) or {}):
            folder.delete([SUCCESS])

    def _settings(self) -> str:
        fitting = json.dumps([self.job.defining(), self.job.m, self.job.sweeps], sort_keys=True)
        return xxhash.xxh3_128_hexdigest(fitting.encode())

    def _digest(self) -> str:
        publishing = self.job.model_dump(mode="json", include={"name", "pool", "checks", "exports"})
        # A setting that is not given must not make a night that an earlier release published look stale.
        publishing["pool"] = {
            name: each.model_dump(mode="json", exclude_none=True) for name, each in self.job.pool.items()
        }
        return xxhash.xxh3_128_hexdigest(bytes(self.out.get(MANIFEST)) + json.dumps(publishing).encode())

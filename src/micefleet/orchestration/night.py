"""The steps of one job on one date, as plain methods."""

import datetime
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import xxhash

from micefleet import pipeline
from micefleet.cluster import Workers
from micefleet.errors import DamageError, InputError, QualityError, StoreError
from micefleet.locations import Location
from micefleet.orchestration import gates, readings
from micefleet.orchestration.arrival import await_input
from micefleet.orchestration.contract import ContractBroken, check_input
from micefleet.orchestration.jobs import require_runnable
from micefleet.orchestration.ledger import Entry, put_json, turn
from micefleet.orchestration.partitions import EXPORTING, Partition, unmark
from micefleet.pipeline.fleet import SubmitChain
from micefleet.pooling.rubin import PoolingWarning
from micefleet.records import to_records
from micefleet.run import Run
from micefleet.run.stored_run import StoredRun
from micefleet.schema import Schema
from micefleet.settings.job import Job, for_date
from micefleet.store.layout import MANIFEST, RunSpec
from micefleet.store.lease import Lease
from micefleet.tables.exports import is_table_format
from micefleet.tasks import Progress

#: These are part of every night's digest. Any other setting of a gate or an export is, only if it is given.
_ALWAYS_DIGESTED = {"convergence", "findings", "missing_information", "missing_rate_jump", "to", "format"}


def _read_otherwise(night: Entry) -> list[str]:
    """The columns in which an earlier night's labels and gaps are not those that tonight's reading gives."""
    with suppress(StoreError):
        if spec := RunSpec.find(Location.parse(night["output"])):
            return spec.read_otherwise
    return []


def _comparable(night: Entry) -> Entry:
    unlike = _read_otherwise(night)
    return night | {
        "missing_rates": {n: rate for n, rate in night["missing_rates"].items() if n not in unlike}
    }


class Night:
    def __init__(self, job: Job, date: datetime.date, overwrite: bool, log: Callable[[str], None]) -> None:
        require_runnable(job)
        self.job, self.date, self.overwrite, self.log = job, date, overwrite, log
        self.input, self.partition = for_date(str(job.input), date), Partition(job, date)
        self.out, self.ledger = self.partition.out, self.partition.ledger
        self.results = self.out / "results"
        #: The store whose chains stand behind this night's values: its own, or an earlier night's.
        self.fitted = self.out
        self.pooled: dict[str, list[dict[str, Any]]] = {}
        self.findings: list[dict[str, Any]] = []
        self.readings: Entry = {}
        self.gates: list[gates.Gate] = []
        #: Those of the gates whose breach would be news.
        self.alerting: list[gates.Gate] = []

    def wait_for_input(self) -> None:
        if self.job.wait and (self.overwrite or not self.partition.entry()):
            await_input(self.job, self.job.wait, self.date, self.log)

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
        begun, published = RunSpec.find(self.out), self.partition.entry()

        def check(schema: Schema) -> None:
            check_input(self.job, schema)
            # A store that someone deleted may have left exports, and nights that it filled.
            if self.overwrite or not begun:
                self.partition.withdraw()

        def advanced(stage: str, done: int, total: int) -> None:
            # The old run is gone by now, so a further try resumes the new one.
            self.overwrite &= stage != "Imputing"
            progress(stage, done, total)

        options: dict[str, Any] = {"progress": advanced, "check": check}
        # Filling is quick, and its models may have been replaced since.
        self.overwrite |= bool(begun and begun.models and not published)
        self.fitted = Location.parse(published["models"]) if published else self.out
        if self.overwrite or not begun:
            self.fitted = self.latest_fit()
        if self.fitted == self.out or not self._fill(workers, options):
            self.fitted, settings = self.out, self.job.imputation(self.date)
            options |= {"overwrite": self.overwrite, "submit_chain": submit_chain}
            pipeline.impute(self.input, self.out, settings, workers, **options)

    def _fill(self, workers: Workers, options: dict[str, Any]) -> bool:
        """Whether the models of an earlier night have served. If not, the night needs a fit of its own."""
        self.log(f"Filling from the models of {self.fitted}")
        kept = not self.overwrite and self.partition.entry()
        try:
            models = pipeline.models_of(StoredRun(self.fitted, workers.client), workers)
        except InputError, DamageError:
            if kept and self.is_current():
                return True
            cause = f"The fit at {self.fitted} is gone or damaged."
        else:
            try:
                options = options | {"overwrite": self.overwrite, "read": self.job.imputation(self.date).read}
                pipeline.apply(self.input, models, self.out, workers, strict=not kept, **options)
                return True
            except InputError as error:
                if kept or isinstance(error, ContractBroken):
                    raise
                cause = error.redacted
        self.log(f"{cause} So this night is fitted afresh.")
        self.overwrite = True
        return False

    def latest_fit(self) -> Location:
        """The night whose models may serve, or else this one."""
        for night in self.ledger.before(self.date, self.job.refit_days - 1):
            age = (self.date - datetime.date.fromisoformat(night["date"])).days
            if night["models"] == night["output"] and age < self.job.refit_days:
                serves = night["settings"] == self.settings_digest() and not _read_otherwise(night)
                return Location.parse(night["output"]) if serves else self.out
        return self.out

    def is_current(self) -> bool:
        """Whether this very store is published, under these analyses, gates and exports."""
        entry = self.partition.entry()
        if current := bool(entry and entry.get("digest") == self._digest()):
            # A run may have died between the marker and the pointer.
            self.ledger.record(self.date, entry)
        return current

    def pool(self, run: Run) -> None:
        for name, analysis in self.job.pool.items():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", PoolingWarning)
                terms = to_records(
                    run.pool(analysis.formula, **analysis.arguments)
                    if analysis.formula
                    else run.means(analysis.means, **analysis.arguments)
                )
            if said := " ".join(str(each.message) for each in caught if each.category is PoolingWarning):
                self.log(f"Analysis {name!r}: {said}")
            self.pooled[name] = [term | {"warning": said} for term in terms] if said else terms
        put_json(self.results, "pooled.json", self.pooled)

    def report(self, fitted: Run) -> None:
        remarks = [
            f"Analysis {n!r}: {terms[0]['warning']}"
            for n, terms in self.pooled.items()
            if terms and "warning" in terms[0]
        ]
        if self.fitted != self.out:
            remarks.append(f"This report is of the fit at {self.fitted}, whose models filled {self.date}.")
        self.results.put("report.html", fitted.report(remarks=remarks).encode())

    def judge(self, workers: Workers, fitted: Run) -> None:
        checks, run, diagnostics = self.job.checks, StoredRun(self.out, workers.client), fitted.diagnostics()
        schema, key = run.spec.schema, checks.unique_key
        self.readings = {
            "models": self.fitted.url,
            "rows": schema.rows,
            "missing_rates": readings.missing_rates(schema),
            "unfilled": [
                column.name
                for column in schema.columns
                if column.missing and column.reason and column.notes[0].code in ("unobserved", "untrained")
            ],
            "distributions": readings.distributions(run),
            "repeats": readings.repeats(run, key.columns, workers.map)
            if key.action != "off"
            else {"share": 0},
        }
        nights = max(gate.nights for gate in (checks.missing_rate_jump, checks.row_jump, checks.drift))
        earlier = list(map(_comparable, self.ledger.before(self.date, nights)))
        self.gates = gates.judge(self.job, diagnostics, self.pooled, self.readings, earlier)
        self.alerting = gates.news(self.gates, earlier[0] if earlier else {})
        self.findings = [
            {"column": f.column, "code": f.code, "message": f.message} for f in diagnostics.findings
        ]
        evidence = {"gates": list(map(asdict, self.gates)), "findings": self.findings}
        put_json(self.results, "checks.json", evidence | {"missing_rates": self.readings["missing_rates"]})
        if failed := gates.breaches(self.gates, "fail"):
            self.partition.withdraw()
            raise QualityError(f"{self.date} is not published, since it failed {failed}; see {self.results}.")

    def export(self, run: Run) -> None:
        """Tables go last, since their commits are seen at once."""
        exports = list(zip(self.job.exports, self.partition.exports, strict=True))
        for export, (folder, format) in sorted(exports, key=lambda each: is_table_format(each[0].format)):
            if is_table_format(format):
                self.out.put(EXPORTING, b"")
            else:
                unmark(folder)
            run.export(folder.url, format, overwrite=True, layout=export.layout, key=export.key)

    def publish(self, run: Run) -> None:
        entry = {
            "job": self.job.name,
            "date": self.date.isoformat(),
            "output": self.out.url,
            "exports": [folder.url for folder, _ in self.partition.exports],
            "formats": [format for _, format in self.partition.exports],
            "m": run.m,
            "settings": self.settings_digest(),
            "digest": self._digest(),
            "signs": gates.lasting_signs(self.gates),
        }
        self.partition.publish(entry | self.readings)
        self.log(f"Published {self.out}")

    def settings_digest(self) -> str:
        fitting = json.dumps([self.job.defining(), self.job.m, self.job.sweeps], sort_keys=True)
        return xxhash.xxh3_128_hexdigest(fitting.encode())

    def _digest(self) -> str:
        """A setting that is not given must not make a night that an earlier release published look stale."""

        def given(settings: Any) -> dict[str, Any]:
            return settings.model_dump(mode="json", include=_ALWAYS_DIGESTED | settings.model_fields_set)

        publishing = {
            "name": self.job.name,
            "pool": {
                name: each.model_dump(mode="json", exclude_none=True) for name, each in self.job.pool.items()
            },
            "checks": given(self.job.checks),
            "exports": list(map(given, self.job.exports)),
        }
        return xxhash.xxh3_128_hexdigest(bytes(self.out.get(MANIFEST)) + json.dumps(publishing).encode())

"""`job.yaml`: the imputation settings, and what the nightly flow does around them."""

import datetime
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from micefleet import grammar
from micefleet.errors import suggestion
from micefleet.limits import MAX_COLUMNS
from micefleet.settings.imputation import ExpressionText, FormulaText, Name, Settings, as_list
from micefleet.settings.job_file import read_yaml
from micefleet.settings.strict import StrictModel, validate

DATE_FIELD = re.compile(r"\{date(?::((?:%[YymdjGV]|[^{}%])+))?\}")
#: Lower case and dashes, which Prefect's artifact keys and Kubernetes names both accept.
_SLUG = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


def for_date(template: str, date: datetime.date) -> str:
    return DATE_FIELD.sub(lambda field: date.strftime(field[1] or "%Y-%m-%d"), template)


def is_dated(template: str) -> bool:
    return bool(DATE_FIELD.search(template))


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:63].strip("-") or "job"


def _template(text: str) -> str:
    if unknown := re.search(r"\{[^{}]*\}?|\}", DATE_FIELD.sub("", text)):
        raise ValueError(f"{unknown[0]!r} is not a date field; write {{date}} or {{date:%Y/%m/%d}}")
    return text


def _plain_name(text: str) -> str:
    if not re.fullmatch(_SLUG, text):
        raise ValueError(f"a name takes lower-case letters, digits and dashes, such as {slug(text)!r}")
    return text


Template = Annotated[str, Field(min_length=1), AfterValidator(_template)]
Action = Literal["fail", "warn", "off"]
ColumnType = Literal["number", "text", "boolean", "datetime", "other", "any"]
Family = Literal["gaussian", "binomial", "poisson", "ordinal", "multinomial", "cox"]


class Schedule(StrictModel):
    """When `micefleet serve` runs the job."""

    cron: str
    """Minute, hour, day of month, month and day of week, such as "0 2 * * *"."""
    timezone: str = "UTC"
    """The time zone of the schedule and its dates, such as Europe/Amsterdam."""
    days_back: Annotated[int, Field(ge=0, le=366)] = 0
    """How many days a run's date lies before its scheduled time. With 1, tonight's run does yesterday."""

    @field_validator("cron")
    @classmethod
    def _five_fields(cls, cron: str) -> str:
        if len(cron.split()) != 5:
            raise ValueError(f'{cron!r} does not have five fields; write, for example, "0 2 * * *"')
        try:
            CronSim(cron, datetime.datetime.now())
        except CronSimError as error:
            raise ValueError(f"{cron!r} is not a cron schedule ({str(error).lower()})") from None
        return " ".join(cron.split())

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except KeyError, ValueError, OSError:
            remedy = suggestion(name, sorted(available_timezones()))
            raise ValueError(f"there is no time zone {name!r}; {remedy}") from None
        return name


class Wait(StrictModel):
    """A file whose arrival says that the input is whole."""

    marker: Template = "_SUCCESS"
    """A name in the input's folder, or a full path or URL. A Delta or Iceberg partition needs none."""
    timeout_minutes: Annotated[float, Field(ge=0, le=7 * 24 * 60)] = 120
    """How long to wait before the run fails."""
    poll_seconds: Annotated[float, Field(gt=0, le=3600)] = 15
    """How often to look."""


class Contract(StrictModel):
    """What the input must look like. Values outside a column's declared `levels` are always refused."""

    columns: Annotated[dict[Name, ColumnType], Field(max_length=MAX_COLUMNS)] = Field(default_factory=dict)
    """Every column that must be there, with its type."""
    allow_new_columns: bool = False
    """Whether the input may hold columns beyond those listed."""
    min_rows: Annotated[int, Field(ge=1)] = 1
    """The fewest rows to accept."""


class Pooled(StrictModel):
    """An analysis to do on every completed table and pool: a `formula`, or `means`."""

    formula: FormulaText | None = None
    """The model, such as "sbp ~ age + pain"."""
    means: Annotated[tuple[Name, ...], BeforeValidator(as_list), Field(min_length=1)] | None = None
    """The columns or conditions to summarise."""
    by: Annotated[tuple[Name, ...], BeforeValidator(as_list)] | None = None
    """For means, the columns that form groups."""
    quantiles: tuple[Annotated[float, Field(ge=0, le=1)], ...] | None = None
    """For means, such as [0.25, 0.5, 0.75]."""
    where: ExpressionText | None = None
    """The rows to analyse."""
    survey: bool | None = None
    """False to ignore the job's survey design."""
    family: Family = "gaussian"
    """The kind of outcome."""
    robust: bool = False
    """Whether to use sandwich standard errors."""
    groups: Annotated[tuple[Name, ...], BeforeValidator(as_list)] | None = None
    """The column to make standard errors cluster-robust by. By default the run's; an empty list for none."""
    exponentiate: bool = False
    """Whether to report odds, rate or hazard ratios."""

    @model_validator(mode="after")
    def _of_one_kind(self) -> Self:
        if bool(self.formula) == bool(self.means):
            raise ValueError("give either a formula or means")
        foreign = {"by", "quantiles"} if self.formula else {"family", "robust", "exponentiate"}
        if stray := sorted(foreign & self.arguments.keys()):
            raise ValueError(
                f"{stray[0]} does not apply to {'a formula' if self.formula else 'means'}; remove it"
            )
        if self.formula:
            grammar.check_formula(grammar.parse_formula(self.formula), self.family)
        return self

    @property
    def arguments(self) -> dict[str, Any]:
        """Those that follow the formula or the columns."""
        return self.model_dump(exclude_defaults=True, exclude={"formula", "means"})


class _Gate(StrictModel):
    action: Action = "warn"
    """Whether a breach stops publication, only alerts, or is ignored."""

    @model_validator(mode="before")
    @classmethod
    def _action_alone(cls, given: Any) -> Any:
        return {"action": given} if isinstance(given, str) else given

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> Any:
        return {"anyOf": [handler(core_schema), {"enum": list(get_args(Action))}]}


class MissingInformation(_Gate):
    """The fraction of missing information in the pooled analyses."""

    max: Annotated[float, Field(ge=0, le=1)] = 0.7
    """The greatest fraction to accept for any term."""


class MissingRateJump(_Gate):
    """Each column's share of gaps, against earlier nights."""

    max: Annotated[float, Field(ge=0, le=1)] = 0.1
    """How far the share may lie outside its range over those nights. 0.1 is ten percentage points."""
    nights: Annotated[int, Field(ge=1, le=366)] = 7
    """How many of the latest published nights to compare with."""


class UniqueKey(_Gate):
    """Rows that repeat."""

    action: Action = "fail"
    """Whether a breach stops publication, only alerts, or is ignored."""
    columns: Annotated[tuple[Name, ...], BeforeValidator(as_list)] = ()
    """The columns that no two rows may share. With none, whole rows may repeat only as they did before."""


class RowJump(_Gate):
    """The number of rows, against earlier nights."""

    max: Annotated[float, Field(ge=0)] = 0.5
    """How far it may lie outside its range over those nights. 0.5 is a factor of 1.5, up or down."""
    nights: Annotated[int, Field(ge=1, le=366)] = 7
    """How many of the latest published nights to compare with."""


class Drift(_Gate):
    """Each column's observed values, against earlier nights."""

    max: Annotated[float, Field(ge=0, le=1)] = 0.25
    """The greatest share of the values that may have moved, beyond chance, from the most similar night."""
    nights: Annotated[int, Field(ge=1, le=366)] = 7
    """How many of the latest published nights to compare with."""


class Checks(StrictModel):
    """Quality gates between a finished run and its publication."""

    convergence: Action | None = None
    """What to do if the chains have not converged. By default fail, or warn if `sweeps` is a number."""
    findings: Action = "warn"
    """What to do if the diagnostics find warning signs."""
    missing_information: MissingInformation = Field(default_factory=MissingInformation)
    missing_rate_jump: MissingRateJump = Field(default_factory=MissingRateJump)
    unfilled: Action = "fail"
    """What to do if a column keeps its gaps because it has no observed value."""
    analysis: Action = "warn"
    """What to do if pooling warns of an analysis, as of a term that imputation ignored."""
    unique_key: UniqueKey = Field(default_factory=UniqueKey)
    row_jump: RowJump = Field(default_factory=RowJump)
    drift: Drift = Field(default_factory=Drift)


class Export(StrictModel):
    """A copy of the completed tables, partitioned by imputation."""

    to: Template
    """The folder to write, or a table's partition such as TABLE/date={date}/."""
    format: Literal["parquet", "csv", "delta", "iceberg"] = "parquet"
    """The kind of file or table."""
    layout: Literal["tables", "flags", "cells", "mice"] = "tables"
    """The completed tables, those with flags, the imputed cells alone, or the long form of R's mice."""
    key: Annotated[tuple[Name, ...], BeforeValidator(as_list)] | None = None
    """For flags and cells, the columns that identify a row. By default its number is added."""


class Alerts(StrictModel):
    """Who hears of a night that failed, or that was published with warnings."""

    webhook_env: str | None = None
    """The environment variable that holds a webhook's URL. The URL is a secret, so it stays out of here."""
    blocks: tuple[Annotated[str, Field(pattern=r"^[a-z0-9-]+/[a-z0-9-]+$")], ...] = ()
    """Prefect notification blocks, each as TYPE/NAME, such as slack-webhook/on-call."""
    no_workers_minutes: Annotated[float, Field(gt=0)] = 10
    """How long a night may wait for Dask workers before it alerts. It goes on waiting until its deadline."""

    @field_validator("webhook_env")
    @classmethod
    def _variable_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise ValueError("give the name of an environment variable that holds the URL, not the URL")
        return name


class Retries(StrictModel):
    """How often to try again after a fault that is not the input's. Each try resumes the last."""

    times: Annotated[int, Field(ge=0, le=100)] = 2
    """Further tries after the first."""
    delay_seconds: Annotated[float, Field(ge=0, le=86_400)] = 30
    """The pause before each."""


class Job(Settings):
    """A micefleet job."""

    name: Annotated[str, AfterValidator(_plain_name)] = "job"
    """The job's name in Prefect and in alerts. By default, the file's name."""
    input: Template | None = None
    """The table: files, a Delta or Iceberg table, or a database. {date} stands for the run's date."""
    output: Template | None = None
    """The folder for the run's store and results. {date} stands for the run's date."""
    schedule: Schedule | None = None
    wait: Wait | None = None
    deadline_minutes: Annotated[float, Field(gt=0, le=30 * 24 * 60)] | None = None
    """How long a run may take in all. By default twelve hours more than it may wait for its input."""
    keep_days: Annotated[int, Field(ge=1)] | None = None
    """The retention period that `micefleet prune` applies."""
    contract: Contract = Field(default_factory=Contract)
    refit_days: Annotated[int, Field(ge=1, le=366)] = 1
    """Fit afresh when the latest fit is this many days old. Nights between are filled from its models."""
    pool: dict[Name, Pooled] = Field(default_factory=dict)
    """Analyses to pool, by a name of your choice."""
    checks: Checks = Field(default_factory=Checks)
    exports: tuple[Export, ...] = ()
    """Copies to write once the gates have passed."""
    alerts: Alerts = Field(default_factory=Alerts)
    retries: Retries = Field(default_factory=Retries)

    @field_validator("m", mode="before")
    @classmethod
    def _unquoted(cls, m: Any) -> Any:
        """Templates often write numbers in quotes."""
        return int(m) if isinstance(m, str) and m.isdecimal() else m

    @model_validator(mode="after")
    def _nights_stay_apart(self) -> Self:
        written = [self.output, *(export.to for export in self.exports)] if self.output else []
        folders = [target.rstrip("/") + "/" for target in written]
        templates = [self.input, self.read.table, self.read.query, *self.read.where.values(), *written]
        dated = self.refit_days > 1 or any(is_dated(str(each)) for each in templates)
        for target, folder in zip(written, folders, strict=True):
            if dated and not is_dated(target):
                raise ValueError(f"every night would write to {target}; put {{date}} in it")
            if self.input and folder.startswith(self.input.rstrip("/") + "/"):
                raise ValueError(f"{target} would be read back as input; write outside {self.input}")
            if folders.count(folder) > 1:
                raise ValueError(f"{target} is written twice; give the output and each export its own folder")
        return self

    @property
    def deadline_seconds(self) -> float:
        return 60 * (self.deadline_minutes or 12 * 60 + (self.wait.timeout_minutes if self.wait else 0))

    def imputation(self, date: datetime.date | None = None) -> Settings:
        """The settings that the plain API takes. A date goes wherever `read` has {date}."""

        def dated(value: Any) -> Any:
            return for_date(value, date) if date and isinstance(value, str) else value

        where = {name: dated(value) for name, value in self.read.where.items()}
        rows = {"where": where, "table": dated(self.read.table), "query": dated(self.read.query)}
        given = {name: getattr(self, name) for name in Settings.model_fields}
        given["read"] = self.read.model_copy(update=rows)
        return Settings.model_construct(**given)


def load_job(path: str | os.PathLike[str]) -> Job:
    """Read and check a job file. Relative paths in it start from the file's folder."""
    file = Path(path).expanduser().absolute()
    given = {key: value for key, value in read_yaml(file).items() if value is not None}

    def anchored(target: Any) -> Any:
        if not isinstance(target, str) or not target or "://" in target:
            return target
        return os.path.normpath(file.parent / Path(target).expanduser()) + "/" * target.endswith("/")

    given |= {key: anchored(given[key]) for key in ("input", "output") if key in given}
    if isinstance(given.get("exports"), list):
        given["exports"] = [
            {**export, "to": anchored(export["to"])}
            if isinstance(export, dict) and "to" in export
            else export
            for export in given["exports"]
        ]
    return validate(Job, {"name": slug(file.stem), **given})


def job_schema() -> dict[str, Any]:
    """The JSON Schema of a job file, for editors."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Job.model_json_schema()}

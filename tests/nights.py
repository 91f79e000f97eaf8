"""A job over dated folders of clinic visits, for tests of the flow."""

import datetime
import json
from pathlib import Path

from micefleet.cluster.thread_workers import ThreadWorkers
from micefleet.demo import clinic_table
from micefleet.orchestration.night import Night
from micefleet.run import Run
from micefleet.settings.job import load_job
from micefleet.settings.job_file import to_yaml

ROWS = 600


def write_job(folder, name="visits", **overrides):
    job = {
        "input": "in/date={date}/",
        "output": "out/date={date}/",
        "m": 2,
        "sweeps": 4,
        "columns": {"pain": {"kind": "ordinal", "levels": ["none", "mild", "moderate", "severe"]}},
        "pool": {"pressure": {"formula": "sbp ~ age + pain"}},
        "checks": {
            "convergence": "off",
            "findings": "off",
            "missing_information": "off",
            "missing_rate_jump": "fail",
        },
        "exports": [{"to": "exported/date={date}/"}],
        "retries": {"times": 1, "delay_seconds": 0},
    }
    path = Path(folder) / f"{name}.yaml"
    path.write_text(to_yaml(job | overrides))
    return path


def deliver(folder, date, table=None):
    """Write a night's input, and then its marker."""
    table = clinic_table(ROWS, seed=int(str(date)[-2:])) if table is None else table
    partition = Path(folder) / "in" / f"date={date}"
    partition.mkdir(parents=True, exist_ok=True)
    table.to_parquet(partition / "part-0.parquet")
    (partition / "_SUCCESS").touch()
    return table


def gappy_table():
    table = clinic_table(ROWS, seed=9)
    table.loc[: ROWS // 2, "bmi"] = None
    return table


def latest(folder, name="visits"):
    pointer = Path(folder) / "out" / "_latest" / f"{name}.json"
    return json.loads(pointer.read_text())["date"] if pointer.exists() else None


def files(folder):
    """Every file's time of writing."""
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*") if path.is_file()}


def night_of(folder, day, overwrite=False, **overrides):
    return Night(load_job(write_job(folder, **overrides)), datetime.date(2027, 1, day), overwrite, print)


def do(folder, day, overwrite=False, **overrides):
    """A night's steps on threads, without Prefect."""
    night = night_of(folder, day, overwrite, **overrides)
    with night.alone():
        night.impute(ThreadWorkers(), lambda *_: None)
        if not night.is_current():
            run = Run(night.out)
            night.pool(run)
            night.report(Run(night.fitted))
            night.judge(ThreadWorkers(), Run(night.fitted))
            night.export(run)
            night.publish(run)
    return night


def markers(folder, day):
    return sorted(path.parts[-3] for path in folder.glob(f"[oe]*/date=2027-01-0{day}/_SUCCESS"))

"""Write `RELEASE.tar.xz`: small stores of the installed release, with their inputs and what it made of them.

Run it once for a release, with that release's interpreter, and never write the archive again.
`0.1.0.tar.xz` is from commit 39e17ac, which found no shapes, rules or groups, and so has no run `found`.
"""

import datetime
import json
import os
import shutil
import tempfile
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import micefleet
from micefleet.cluster import chains
from micefleet.demo import FORMULA, clinic_table
from micefleet.locations import Location
from micefleet.orchestration.night import Night
from micefleet.settings import validate
from micefleet.settings.job import Job
from micefleet.store.layout import Prepared

PLAIN = {"m": 2, "sweeps": 3, "block_rows": 100}
RULES = {
    "m": 2,
    "sweeps": 3,
    "seed": 5,
    "analysis": {"formula": "sbp ~ bs(bmi, df=4) + age * smoker"},
    "columns": {
        "bmi": {"bounds": [15, 60]},
        "packs": {"only_where": "smoker == 'yes'"},
        "excess": {"derive": "bmi - 25"},
    },
}
JOB = {
    "name": "visits",
    "input": "in/{date}.parquet",
    "output": "out/{date}",
    "m": 2,
    "sweeps": 3,
    "refit_days": 7,
    "pool": {"pressure": {"formula": FORMULA}},
    "checks": {"missing_rate_jump": {"action": "fail", "max": 0.15}},
    "exports": [{"to": "exported/{date}"}],
}
FORMULAS = [FORMULA, "sbp ~ bs(bmi, df=4) + age * smoker", "bmi ~ age * pain + clinic"]


class Crash(BaseException):
    pass


def ruled_table(rows, seed):
    """Beyond the clinic's: a gated and a derived column, 70 levels, an outlier, and gaps past every donor."""
    table, random = clinic_table(rows, seed), np.random.default_rng(seed)
    towns = pd.Series([f"town {number % 70}" for number in range(rows)])
    table["town"] = towns.mask(random.random(rows) < 0.1).astype("category")
    packs = pd.Series(random.gamma(4, 3, rows).round(1))
    table["packs"] = packs.where((table.smoker == "yes") & (random.random(rows) < 0.8))
    table["excess"] = table.bmi - 25
    table["dose"] = (table.age + random.normal(0, 1, rows)).round(1).where(table.age < 75)
    table["income"] = np.where(np.arange(rows) == 7, 1e12, random.normal(40, 9, rows).round(1))
    return table


def untidy_table(rows, seed):
    """Labels padded as a warehouse pads them, and blanks for gaps."""
    table = clinic_table(rows, seed)
    blank = np.arange(rows) % 3 == 0
    return table.assign(
        smoker=table.smoker.astype("string").str.ljust(5),
        clinic=table.clinic.astype("string").mask(blank, ""),
    )


def lifelike_table(rows, seed):
    """Beyond the clinic's: patients' visits in time, a curve, a spike and an exact sum."""
    table, random = clinic_table(rows, seed), np.random.default_rng(seed)
    patient, visit = np.divmod(np.arange(rows), 6)
    drift = random.normal(size=(rows // 6, 6)).cumsum(axis=1).ravel() + random.normal(0, 3, rows)[patient]
    fee = random.normal(60 - (table.age - 50) ** 2 / 30, 2).round()
    drugs = (random.lognormal(3, 0.5, rows) * (random.random(rows) < 0.6)).round()
    more = pd.DataFrame({"score": drift.round(2), "fee": fee, "drugs": drugs, "bill": fee + drugs})
    ids = {"patient": [f"p{seed}-{number}" for number in patient], "visit": visit}
    return table.join(more.mask(random.random(more.shape) < 0.15)).assign(**ids)


def keep_results(name, run, fitted=True):
    folder = Path("expected", name)
    folder.mkdir(parents=True)
    pd.concat(map(run.complete, range(run.m))).to_parquet(folder / "completed.parquet")
    pooled = {formula: run.pool(formula) for formula in FORMULAS}
    said = {
        "summary": run.summary(),
        "pooled": {key: each[["estimate", "std_error"]].to_dict("split") for key, each in pooled.items()},
        "ignored_terms": {key: each.attrs["ignored_terms"] for key, each in pooled.items()},
    }
    if fitted:
        (folder / "audit.csv").write_text(run.audit(start=True).to_csv())
        said["findings"] = [[each.column, each.code] for each in run.diagnostics().findings]
    (folder / "said.json").write_text(json.dumps(said))


def crash_at(stage, done):
    def progress(*now):
        if now[0] == stage and now[1] >= done:
            raise Crash

    return progress


def write_runs():
    tables = {"clinic": clinic_table(200), "ruled": ruled_table(350, 0), "untidy": untidy_table(200, 0)}
    new = {"clinic": clinic_table(80, 1), "ruled": ruled_table(140, 1), "untidy": untidy_table(80, 1)}
    tables["lifelike"], new["lifelike"] = lifelike_table(600, 0), lifelike_table(60, 1)
    for name, table in tables.items():
        table.to_parquet(f"{name}.parquet")
        new[name].to_parquet(f"{name}-new.parquet")
    commands = {
        "plain": ["clinic", PLAIN],
        "rules": ["ruled", RULES],
        "selected": ["clinic", PLAIN | {"max_predictors": 2}],
        "untidy": ["untidy", PLAIN],
        "found": ["lifelike", {"m": 2, "sweeps": 3}],
    }
    for name, (table, settings) in commands.items():
        run = micefleet.impute(f"{table}.parquet", name, **settings)
        keep_results(name, run)
        keep_results(f"{name}-applied", run.apply(f"{table}-new.parquet", f"{name}-applied"), fitted=False)
    with suppress(Crash):
        micefleet.open("plain").apply("clinic-new.parquet", "half-applied", progress=crash_at("Writing", 1))

    with patch.object(Prepared, "save", side_effect=Crash), suppress(Crash):
        micefleet.impute("clinic.parquet", "unplanned", **PLAIN)
    commands["unplanned"] = commands["plain"]
    for name, command, moment in [
        ("unstarted", commands["plain"], ("Imputing", 0)),
        ("midway", commands["rules"], ("Imputing", 5)),
        ("midway-auto", ["clinic", PLAIN | {"sweeps": "auto"}], ("Imputing", 14)),
        ("midway-found", commands["found"], ("Imputing", 5)),
        ("unwritten", commands["plain"], ("Writing", 1)),
    ]:
        commands[name] = command
        with patch.multiple(chains, _LEAST_SECONDS=0, _WORK_PER_CHECKPOINT=0), suppress(Crash):
            micefleet.impute(f"{command[0]}.parquet", name, progress=crash_at(*moment), **command[1])
    Path("commands.json").write_text(json.dumps(commands | {"job": JOB}))


def write_nights(make_table):
    """A fit and a night filled from it, both published, and a third night that is half written."""
    from micefleet.cluster import connect
    from micefleet.settings import Cluster

    Path("in").mkdir()
    for day in (1, 2, 3, 4):
        make_table(200, day).to_parquet(f"in/2027-01-0{day}.parquet")
    for day in (1, 2, 3):
        night = Night(validate(Job, JOB), datetime.date(2027, 1, day), False, print)
        with suppress(Crash), connect(Cluster()) as workers:
            night.impute(workers, crash_at("Writing", 1 if day == 3 else 2))
            run = micefleet.Run(night.out)
            night.pool(run)
            night.judge(workers, micefleet.Run(night.fitted))
            night.export(run)
            night.publish(run)


@contextmanager
def within(folder):
    """Work in a folder, and record paths relative to it, so that the stores serve wherever they are."""
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    put, prefix = Location.put, f"{folder}/".encode()

    def put_relative(store, key, content):
        put(store, key, content.replace(prefix, b"") if key.endswith((".json", "_SUCCESS")) else content)

    with patch.object(Location, "put", put_relative):
        yield


if __name__ == "__main__":
    warnings.simplefilter("ignore", micefleet.PoolingWarning)
    archive = Path(__file__).resolve().parent / micefleet.__version__
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary).resolve()
        with within(root):
            write_runs()
        for job, make_table in {"nights": clinic_table, "untidy-nights": untidy_table}.items():
            with within(root / job):
                write_nights(make_table)
        os.chdir(archive.parent)
        shutil.make_archive(str(archive), "xztar", root)

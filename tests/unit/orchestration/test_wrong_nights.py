"""Nights that would be wrong if they were published as they come."""

import datetime
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from deltalake import write_deltalake

import micefleet
from micefleet.cli import main
from micefleet.demo import clinic_table
from micefleet.errors import InputError, QualityError
from micefleet.orchestration.arrival import InputLate
from micefleet.orchestration.gates import breaches
from tests.nights import ROWS, deliver, do, files, latest, markers, night_of, write_job

WEEKLY = {"refit_days": 7, "checks": {"convergence": "off", "findings": "off"}}


def second_night(folder, table, first=None, **overrides):
    deliver(folder, "2027-01-01", first)
    deliver(folder, "2027-01-02", table)
    do(folder, 1, **WEEKLY | overrides)
    return do(folder, 2, **WEEKLY | overrides)


def imputed(night, table, name):
    return micefleet.open(night.out.url).complete(0)[name][table[name].isna()]


def test_a_change_of_units_is_refitted_and_reported(tmp_path):
    table = clinic_table(ROWS, seed=2).eval("sbp = sbp * 100")
    night = second_night(tmp_path, table)
    assert night.fitted == night.out
    usual = micefleet.impute(clinic_table(ROWS, seed=2), m=1).complete(0).sbp[table.sbp.isna()]
    assert imputed(night, table, "sbp").mean() == pytest.approx(100 * usual.mean(), rel=0.05)
    assert "the values of 'sbp' have moved" in breaches(night.alerting, "warn")


def test_an_ordinary_night_is_filled_without_a_word(tmp_path):
    night = second_night(tmp_path, None)
    assert night.fitted != night.out
    assert breaches(night.gates, "warn") == ""


def test_an_empty_column_is_not_published(tmp_path):
    deliver(tmp_path, "2027-01-01", clinic_table(ROWS).assign(bmi=np.nan))
    with pytest.raises(QualityError, match=r"unfilled \('bmi': no observed value"):
        do(tmp_path, 1)
    assert latest(tmp_path) is None


@pytest.mark.parametrize(
    "first", [clinic_table(ROWS).assign(bmi=np.nan), clinic_table(ROWS).drop(columns="bmi")]
)
def test_a_column_with_no_model_is_refitted(tmp_path, first):
    table = clinic_table(ROWS, seed=2)
    night = second_night(tmp_path, table, first, checks=WEEKLY["checks"] | {"unfilled": "warn"})
    assert imputed(night, table, "bmi").mean() == pytest.approx(table.bmi.mean(), rel=0.1)


def test_a_deleted_fit_is_replaced_and_its_nights_stay(tmp_path):
    second_night(tmp_path, None)
    shutil.rmtree(tmp_path / "out/date=2027-01-01")
    written = files(tmp_path / "out/date=2027-01-02")
    do(tmp_path, 2, **WEEKLY)
    assert files(tmp_path / "out/date=2027-01-02") == written
    deliver(tmp_path, "2027-01-03")
    night = do(tmp_path, 3, **WEEKLY)
    assert (night.fitted, latest(tmp_path)) == (night.out, "2027-01-03")


def test_overwriting_a_fit_withdraws_the_nights_that_it_filled(tmp_path):
    second_night(tmp_path, None)
    before = micefleet.open(tmp_path / "out/date=2027-01-02").complete(0)
    deliver(tmp_path, "2027-01-01", clinic_table(ROWS, seed=30))
    fit = do(tmp_path, 1, overwrite=True, **WEEKLY)
    assert (markers(tmp_path, 2), latest(tmp_path)) == ([], "2027-01-01")
    assert fit.ledger.awaiting(fit.date) == [datetime.date(2027, 1, 2)]
    do(tmp_path, 2, **WEEKLY)
    assert not micefleet.open(tmp_path / "out/date=2027-01-02").complete(0).equals(before)
    assert (markers(tmp_path, 2), fit.ledger.awaiting(fit.date)) == (["exported", "out"], [])


def test_doubled_rows_fail_on_a_first_night(tmp_path):
    deliver(tmp_path, "2027-01-01", pd.concat([clinic_table(ROWS)] * 2, ignore_index=True))
    with pytest.raises(QualityError, match=r"unique_key \(every row is there 2 times"):
        do(tmp_path, 1)


def test_a_file_delivered_twice_fails(tmp_path):
    table = clinic_table(ROWS, seed=2)
    with pytest.raises(QualityError, match=r"unique_key \(25.0% of the rows repeat another"):
        second_night(tmp_path, pd.concat([table, table[: ROWS // 3]], ignore_index=True))


def test_a_table_of_few_distinct_rows_may_repeat_them(tmp_path):
    first, second = (clinic_table(n, seed=n)[["clinic", "smoker", "pain"]] for n in (ROWS, 2 * ROWS))
    night = second_night(tmp_path, second, first, pool={})
    assert breaches(night.gates, "warn").startswith("row_jump (1,200 rows against 600 to 600 before)")


def test_a_declared_key_must_be_unique(tmp_path):
    table = clinic_table(ROWS, seed=2)
    table.loc[7, "patient"] = table.patient[3]
    with pytest.raises(QualityError, match="1 row with the 'patient' of another"):
        second_night(tmp_path, table, checks=WEEKLY["checks"] | {"unique_key": {"columns": "patient"}})


def test_a_warning_about_an_analysis_reaches_every_reader_and_alerts_once(tmp_path):
    job = WEEKLY | {"pool": {"main": {"formula": "sbp ~ age * bmi"}}}
    for day in (1, 2):
        deliver(tmp_path, f"2027-01-0{day}")
    first, second = do(tmp_path, 1, **job), do(tmp_path, 2, **job)
    for name in ("pooled.json", "checks.json", "report.html"):
        assert b"Imputation ignored age:bmi" in second.results.find(name)
    assert "Imputation ignored age:bmi" in breaches(first.alerting, "warn")
    assert "analysis" not in breaches(second.alerting, "warn")


def test_prune_keeps_a_fit_while_a_kept_night_depends_on_it(tmp_path, capsys):
    job = WEEKLY | {"refit_days": 3}
    for day in range(1, 6):
        deliver(tmp_path, f"2027-01-0{day}")
        do(tmp_path, day, **job)
    (tmp_path / "out/date=2027-01-02/notes.txt").write_text("ours")

    def prune(days, *flags):
        assert (
            main(["prune", str(write_job(tmp_path, **job, keep_days=days)), "--today", "2027-01-05", *flags])
            == 0
        )
        return sorted(
            {path.relative_to(tmp_path).parts[1][-1] for path in tmp_path.glob("[oe]*/date=*/**/*.*t")}
        )

    assert prune(1, "--dry-run") == list("12345")
    capsys.readouterr()
    prune(3)
    assert capsys.readouterr().out.splitlines() == [
        "2027-01-02: deleted",
        "2027-01-01: kept, since its models filled 2027-01-03",
    ]
    assert prune(2) == list("245")
    assert list(files(tmp_path / "out/date=2027-01-02")) == [tmp_path / "out/date=2027-01-02/notes.txt"]
    assert not (tmp_path / "out/date=2027-01-01").exists()
    assert [path.stem[-1] for path in sorted((tmp_path / "out/_history").rglob("*.json"))] == ["4", "5"]
    assert json.loads((tmp_path / "out/_latest/visits.json").read_text())["date"] == "2027-01-05"


def test_prune_takes_a_night_that_failed(tmp_path):
    deliver(tmp_path, "2027-01-01", clinic_table(ROWS).assign(bmi=np.nan))
    with pytest.raises(QualityError):
        do(tmp_path, 1)
    assert main(["prune", str(write_job(tmp_path)), "--keep-days", "1", "--today", "2027-01-02"]) == 0
    assert files(tmp_path / "out") == {}


def test_check_names_each_faulty_file_and_writes_nothing(tmp_path, capsys):
    deliver(tmp_path, "2027-01-01")
    sound = write_job(tmp_path)
    typo = write_job(tmp_path, "typo", output="o/{date}", pool={"main": {"formula": "sbp ~ agee"}})
    method = write_job(tmp_path, "method", output="p/{date}", methods={"continuous": "pnm"})
    before = files(tmp_path)
    assert main(["check", str(sound), "--date", "2027-01-01"]) == 0
    assert main(["check", *map(str, (sound, typo, method)), "--date", "2027-01-01"]) == 2
    said = capsys.readouterr().err
    assert f"{typo}: " in said and "did you mean 'age'?" in said
    assert f"{method}: There is no method 'pnm'" in said
    assert files(tmp_path) == before


def test_a_date_in_where_chooses_the_nights_rows_and_is_waited_for(tmp_path):
    def append(day):
        write_deltalake(
            tmp_path / "lake",
            clinic_table(300 + day, seed=day)
            .assign(day=f"2027010{day}")
            .astype({"pain": object, "smoker": object, "clinic": object}),
            mode="append",
        )

    job = {"input": "lake", "read": {"where": {"day": "{date:%Y%m%d}"}}, "wait": {"timeout_minutes": 0}}
    append(1)
    with pytest.raises(InputLate, match=r"The rows of .*lake did not appear"):
        night_of(tmp_path, 2, **job).wait_for_input()
    append(2)
    night_of(tmp_path, 2, **job).wait_for_input()
    assert do(tmp_path, 2, **job).readings["rows"] == 302


def test_a_job_on_a_database_takes_the_date_and_needs_a_marker_in_full(tmp_path):
    job = {"input": "postgresql://127.0.0.1/shop", "read": {"query": "select '{}' where day = '{date}'"}}
    night = night_of(tmp_path, 2, **job)
    assert night.job.imputation(night.date).read.query == "select '{}' where day = '2027-01-02'"
    with pytest.raises(InputError, match=r"give wait\.marker in full"):
        night_of(tmp_path, 2, wait={}, **job)
    with pytest.raises(InputError, match="every night would write to"):
        night_of(tmp_path, 2, output="out", exports=[], **job)

"""A night's steps on threads, without Prefect."""

import json
import threading

import pandas as pd
import pytest

import micefleet
from micefleet.demo import clinic_table
from micefleet.errors import InputError, QualityError
from micefleet.orchestration.arrival import InputLate, marker_path
from tests.nights import ROWS, deliver, do, files, gappy_table, latest, markers, night_of


@pytest.mark.parametrize(
    ("table", "marker", "path"),
    [
        ("s3://lake/date=2027-01-01/", "_SUCCESS", "s3://lake/date=2027-01-01/_SUCCESS"),
        ("s3://lake/v1.2", "_SUCCESS", "s3://lake/v1.2/_SUCCESS"),
        ("s3://my.lake/visits.parquet/", "done", "s3://my.lake/visits.parquet/done"),
        ("/data/visits.csv.gz", "visits.done", "/data/visits.done"),
        ("/data/site=*/part-*.parquet", "_SUCCESS", "/data/_SUCCESS"),
        ("/data/visits", "s3://flags/done", "s3://flags/done"),
    ],
)
def test_where_the_marker_is(table, marker, path):
    assert marker_path(table, marker) == path


def test_the_wait_ends_with_the_marker_or_the_time_limit(tmp_path):
    with pytest.raises(InputLate, match="date=2027-01-01/_SUCCESS did not appear"):
        night_of(tmp_path, 1, wait={"timeout_minutes": 0.001}).wait_for_input()
    threading.Timer(0.2, deliver, (tmp_path, "2027-01-01")).start()
    night_of(tmp_path, 1, wait={"timeout_minutes": 2, "poll_seconds": 0.05}).wait_for_input()
    assert (tmp_path / "in/date=2027-01-01/_SUCCESS").exists()


def test_a_rerun_does_nothing_but_mend_the_pointer(tmp_path):
    deliver(tmp_path, "2027-01-01")
    do(tmp_path, 1)
    written = files(tmp_path / "out/date=2027-01-01") | files(tmp_path / "exported")
    (tmp_path / "out/_latest/visits.json").unlink()
    do(tmp_path, 1)
    assert files(tmp_path / "out/date=2027-01-01") | files(tmp_path / "exported") == written
    assert latest(tmp_path) == "2027-01-01"


def test_a_changed_job_is_published_again(tmp_path):
    deliver(tmp_path, "2027-01-01")
    do(tmp_path, 1)
    do(tmp_path, 1, m=3, pool={"other": {"formula": "bmi ~ age"}})
    assert len(pd.read_parquet(tmp_path / "exported/date=2027-01-01")) == 3 * ROWS
    assert list(json.loads((tmp_path / "out/date=2027-01-01/results/pooled.json").read_text())) == ["other"]


def test_a_broken_contract_writes_nothing(tmp_path):
    deliver(tmp_path, "2027-01-01")
    with pytest.raises(InputError, match="min_rows"):
        do(tmp_path, 1, contract={"min_rows": ROWS + 1})
    assert not (tmp_path / "out/date=2027-01-01").exists()


def test_a_failed_gate_keeps_evidence_and_a_corrected_night_needs_overwrite(tmp_path):
    deliver(tmp_path, "2027-01-01")
    deliver(tmp_path, "2027-01-02", gappy_table())
    do(tmp_path, 1)
    with pytest.raises(QualityError, match=r"missing_rate_jump.*'bmi'"):
        do(tmp_path, 2)
    evidence = json.loads((tmp_path / "out/date=2027-01-02/results/checks.json").read_text())
    assert [gate["name"] for gate in evidence["gates"] if not gate["passed"]] == ["missing_rate_jump"]
    assert (markers(tmp_path, 2), latest(tmp_path)) == ([], "2027-01-01")
    assert not (tmp_path / "exported/date=2027-01-02").exists()

    deliver(tmp_path, "2027-01-02")
    with pytest.raises(InputError, match="input has changed"):
        do(tmp_path, 2)
    do(tmp_path, 2, overwrite=True)
    assert (markers(tmp_path, 2), latest(tmp_path)) == (["exported", "out"], "2027-01-02")


def test_overwrite_withdraws_a_night_only_once_its_input_is_accepted(tmp_path):
    for day in (1, 2):
        deliver(tmp_path, f"2027-01-0{day}")
        do(tmp_path, day)
    deliver(tmp_path, "2027-01-02", gappy_table())
    with pytest.raises(InputError):
        do(tmp_path, 2, overwrite=True, contract={"min_rows": ROWS + 1})
    assert (markers(tmp_path, 2), latest(tmp_path)) == (["exported", "out"], "2027-01-02")
    with pytest.raises(QualityError):
        do(tmp_path, 2, overwrite=True)
    assert (markers(tmp_path, 2), latest(tmp_path)) == ([], "2027-01-01")


def test_an_export_spares_other_peoples_files(tmp_path):
    deliver(tmp_path, "2027-01-01")
    theirs = tmp_path / "exported/date=2027-01-01/_SUCCESS"
    theirs.parent.mkdir(parents=True)
    theirs.touch()
    with pytest.raises(InputError, match="holds other files"):
        do(tmp_path, 1)
    assert (theirs.read_bytes(), latest(tmp_path)) == (b"", None)


def test_nights_between_refits_use_the_last_fit(tmp_path):
    tables = {day: deliver(tmp_path, f"2027-01-0{day}") for day in range(1, 6)}
    sources = [do(tmp_path, day, refit_days=3).fitted.url[-1] for day in (1, 2, 3, 4, 2)]
    assert sources == ["1", "1", "1", "4", "1"]
    expected = micefleet.open(tmp_path / "out/date=2027-01-01").apply(tables[2]).complete(1)
    assert micefleet.open(tmp_path / "out/date=2027-01-02").complete(1).bmi.equals(expected.bmi)
    assert do(tmp_path, 5, refit_days=3, seed=1).fitted.url[-1] == "5"


@pytest.mark.parametrize("refit_days", [1, 7])
def test_an_unknown_level_is_refused_on_any_night(tmp_path, refit_days):
    deliver(tmp_path, "2027-01-01")
    do(tmp_path, 1, refit_days=refit_days)
    table = clinic_table(ROWS).astype({"pain": object})
    deliver(tmp_path, "2027-01-02", table.replace({"pain": {"severe": "unbearable"}}))
    with pytest.raises(InputError, match=r"'pain'.*declared levels"):
        do(tmp_path, 2, refit_days=refit_days)

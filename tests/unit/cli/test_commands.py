import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

import micefleet
from micefleet.cli.arguments import build_parser
from micefleet.demo import FORMULA, TRUTH, clinic_table
from micefleet.settings.job import load_job
from tests.nights import files
from tests.runs import VISITS, visits_table

TABLE = clinic_table(400)
SHORT = ("-m", 2, "--sweeps", 3)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("input") / "clinic.parquet"
    TABLE.to_parquet(path)
    return path


@pytest.fixture(scope="module")
def store(table, tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "run"
    micefleet.impute(table, path, m=2, sweeps=3)
    return path


def test_impute_equals_the_api_and_a_rerun_does_nothing(micefleet_command, table, store):
    result = micefleet_command("impute", table, "out", *SHORT)
    assert "2 imputations of 400 rows" in result.out
    assert "Imputing: 0 of 6" in result.err
    pd.testing.assert_frame_equal(micefleet.open("out").complete(1), micefleet.open(store).complete(1))
    written = files("out")
    micefleet_command("impute", table, "out", *SHORT)
    assert "seed" in micefleet_command("impute", table, "out", *SHORT, "--seed", 1, code=2).err
    assert files("out") == written
    micefleet_command("impute", table, "out", *SHORT, "--seed", 1, "--overwrite")
    assert not micefleet.open("out").complete(1).equals(micefleet.open(store).complete(1))


def test_from_continues_a_run(micefleet_command, table, store):
    micefleet_command("impute", table, "longer", "-m", 2, "--sweeps", 5, "--from", store)
    expected = micefleet.impute(table, m=2, sweeps=5).complete(0)
    pd.testing.assert_frame_equal(micefleet.open("longer").complete(0), expected)


def test_inspect_drafts_a_job_that_changes_no_result(micefleet_command, table, store):
    assert re.search(
        r"pain +ordinal +\d+ +[\d.]+ +polr", micefleet_command("inspect", table, "--write", "j.yaml").out
    )
    job = load_job("j.yaml")
    assert (job.input, job.contract.columns["patient"]) == (str(table), "text")
    assert job.columns["smoker"].levels == ("no", "yes")
    micefleet_command("impute", table, "out", "--config", "j.yaml", *SHORT)
    pd.testing.assert_frame_equal(micefleet.open("out").complete(1), micefleet.open(store).complete(1))
    assert "already exists" in micefleet_command("inspect", table, "--write", "j.yaml", code=2).err


def test_the_drafts_suggestions_are_valid(micefleet_command, table):
    shutil.copytree(table.parent, "date=2027-01-01")
    found = json.loads(micefleet_command("inspect", "date=2027-01-01", "--write", "j.yaml", "--json").out)
    assert {
        column["column"]: column["missing"] for column in found["columns"]
    } == TABLE.isna().sum().to_dict()
    Path("j.yaml").write_text(re.sub(r"(?m)^# (?!Remove)", "", Path("j.yaml").read_text()))
    job = load_job("j.yaml")
    assert job.input.endswith("/date={date}")
    assert job.schedule.days_back == 1


def test_pool_prints_the_apis_numbers(micefleet_command, store):
    expected = micefleet.open(store).pool("smoker ~ age", "binomial", robust=True, exponentiate=True)
    flags = ["--family", "binomial", "--robust", "--exponentiate"]
    terms = json.loads(micefleet_command("pool", store, "smoker ~ age", *flags, "--json").out)
    assert [(term["term"], term["estimate"], term["ci_low"]) for term in terms] == list(
        expected[["estimate", "ci_low"]].itertuples()
    )
    assert f"{expected.estimate['age']:.4g}" in micefleet_command("pool", store, "smoker ~ age", *flags).out


def test_pool_says_what_its_errors_are_clustered_by(micefleet_command):
    run = micefleet.impute(visits_table(), "visits", m=2, sweeps=1, **VISITS)
    for flags, groups in ([], None), (["--groups", "patient"], "patient"), (["--no-groups"], []):
        expected = run.pool("y ~ x", groups=groups)
        terms = json.loads(micefleet_command("pool", "visits", "y ~ x", *flags, "--json").out)
        assert [term["std_error"] for term in terms] == list(expected.std_error)
        assert ("groups" in terms[0]) == (groups != [])
    assert "cluster-robust by 'clinic'" in micefleet_command("pool", "visits", "y ~ x").out


def test_export_never_replaces_unasked(micefleet_command, store):
    micefleet_command("export", store, "copy")
    assert pd.read_parquet("copy").groupby("imputation", observed=True).size().tolist() == [400, 400]
    micefleet_command("export", store, "copy", "--format", "csv", code=2)
    micefleet_command("export", store, "copy", "--format", "csv", "--overwrite")
    assert {path.suffix for path in files("copy")} == {".csv"}


def test_audit_lists_filters_and_reconstructs(micefleet_command, store):
    assert len(micefleet_command("audit", store).out.splitlines()) == 1 + 2 * 3 * 4
    one = ("audit", store, "--chain", 1, "--sweep", 2, "--column", "bmi", "--json")
    (update,) = json.loads(micefleet_command(*one).out)
    assert (update["rows_fitted"], update["method"]) == (TABLE.bmi.count(), "pmm")
    assert len(json.loads(micefleet_command(*one, "--rows").out)) == len(TABLE)
    assert "400 rows" in micefleet_command(*one[:-1], "--rows").out


def test_verify_exits_3_on_an_altered_store(micefleet_command, store):
    micefleet_command("verify", store)
    shutil.copytree(store, "altered")
    chunk = min(Path("altered/completed/bmi").glob("c.*"))
    chunk.write_bytes(chunk.read_bytes()[::-1])
    assert "bmi" in micefleet_command("verify", "altered", code=3).out


def test_report_writes_a_page(micefleet_command, store):
    micefleet_command("report", store)
    assert "smoker" in Path("report.html").read_text(encoding="utf-8")


def test_apply_fills_new_rows(micefleet_command, store):
    clinic_table(50, seed=1).to_parquet("new.parquet")
    micefleet_command("apply", store, "new.parquet", "filled")
    assert micefleet.open("filled").complete(0).notna().sum().tolist() == [50] * 7


def test_evaluate_scores_columns(micefleet_command, table):
    scores = json.loads(micefleet_command("evaluate", table, *SHORT, "--share", 0.2, "--json").out)
    assert {"bmi", "pain"} <= {score["column"] for score in scores}


def test_the_demo_prints_estimates_near_the_truth(micefleet_command):
    out = micefleet_command("demo").out
    assert FORMULA in out
    for term, truth in TRUTH.items():
        _, estimate, error = map(
            float, re.search(rf"(?m)^{re.escape(term)} +(\S+) +(\S+) +(\S+)", out).groups()
        )
        assert abs(estimate - truth) < 3.5 * error


def test_the_demo_table_can_be_saved(micefleet_command):
    micefleet_command("demo", "--write", "data/clinic.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("data/clinic.parquet"), clinic_table())
    micefleet_command("demo", "--write", "data/clinic.parquet", code=2)


REFUSALS = {
    "": "required: COMMAND",
    "impute TABLE": "required: OUT",
    "impute absent.csv out": "absent.csv does not exist",
    "impute empty.parquet out": "empty",
    "impute infinite.parquet out": "'bmi' has an infinite value",
    "impute TABLE out -m 0": "Bad setting m",
    "impute TABLE out --sweeps many": "neither a whole number nor auto",
    "impute TABLE out --method norm": "NAME=VALUE",
    "impute TABLE out --method binary=polr2": "polr2",
    "impute TABLE out --set columns.pain.method=logreg": "logreg does not suit",
    "impute TABLE out --set columns.bim.kind=id": "did you mean 'bmi'",
    "impute TABLE out --set sed=1": "did you mean 'seed'",
    "impute TABLE out --set m=[": "--set m",
    "impute TABLE out --memory-limit lots": "memory_limit",
    "impute TABLE out --workers 2 --scheduler 127.0.0.1:0": "one or the other",
    "impute TABLE out --config absent.yaml": "no such file",
    "pool out y~x": "out",
    "pool STORE sbp~weight": "'weight'",
    "audit STORE --rows": "--chain, --sweep and --column",
    "run partial.yaml": "has no output",
    "run job.yaml --date 01/02/2027": "not a date such as",
    "run job.yaml --until 2027-01-01": "--date",
    "serve job.yaml": "set HOOK",
    "check quiet.yaml quiet.yaml": "Two jobs have the name 'quiet'",
}


@pytest.mark.parametrize(("line", "cause"), REFUSALS.items())
def test_bad_input_gets_one_sentence_and_no_store(micefleet_command, table, store, line, cause):
    TABLE[:0].to_parquet("empty.parquet")
    TABLE.fillna({"bmi": float("inf")}).to_parquet("infinite.parquet")
    Path("partial.yaml").write_text("input: in")
    Path("quiet.yaml").write_text("input: in\noutput: out")
    Path("job.yaml").write_text("input: in\noutput: out\nalerts: {webhook_env: HOOK}")
    result = micefleet_command(
        *({"TABLE": table, "STORE": store}.get(word, word) for word in line.split()), code=2
    )
    (sentence,) = result.err.splitlines()
    assert cause in sentence
    assert not Path("out").exists()


def test_logs_and_errors_can_be_json(micefleet_command, monkeypatch, table):
    monkeypatch.setenv("MICEFLEET_LOG_FORMAT", "json")
    lines = (
        micefleet_command("impute", table, "out", *SHORT).err
        + micefleet_command("pool", "no", "y~x", code=2).err
    )
    assert {json.loads(line)["level"] for line in lines.splitlines()} == {"INFO", "ERROR"}


def test_the_manual_has_every_command_and_flag():
    manual = (Path(__file__).parents[3] / "docs" / "commands.md").read_text()
    for name, command in build_parser()._subparsers._group_actions[0].choices.items():
        assert f"micefleet {name}" in manual
        assert [flag for flag in re.findall(r"--[a-z-]+", command.format_usage()) if flag not in manual] == []

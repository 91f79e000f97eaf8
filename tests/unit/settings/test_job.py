import datetime
import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from micefleet import InputError
from micefleet.limits import MAX_SETTINGS_BYTES
from micefleet.settings import Settings
from micefleet.settings.job import for_date, job_schema, load_job
from micefleet.settings.job_file import parse_yaml, read_yaml, to_yaml

FLOWS = Path(__file__).parents[3] / "flows"
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(9)
)


@pytest.fixture
def load(tmp_path):
    def load(content, name="job.yaml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_job(tmp_path / name)

    return load


def test_published_schema_is_current():
    published = json.loads((FLOWS / "job.schema.json").read_text())
    assert published == job_schema(), "Run `python -m flows.write_schema`."


@pytest.mark.parametrize("path", sorted(FLOWS.glob("jobs/*.yaml")), ids=lambda path: path.name)
def test_examples_load_and_meet_the_schema(path):
    assert load_job(path).name == path.stem
    jsonschema.validate(read_yaml(path), job_schema())


def test_schema_rejects_typos_and_takes_a_bare_action():
    jsonschema.validate({"checks": {"missing_rate_jump": "fail"}}, job_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"checks": {"convergense": "fail"}}, job_schema())


def test_levels_stay_as_they_were_written(load):
    job = load("columns:\n  a: {levels: [no, Yes, off, NULL, None, 007, 1:30, 1e3, 2, 2.5, true]}")
    assert job.columns["a"].levels == ("no", "Yes", "off", "NULL", "None", "007", "1:30", "1e3", 2, 2.5, True)


def test_any_key_names_a_column(load):
    assert list(load("columns: {true: {}, 1.10: {}, null: {}, no: {}}").columns) == [
        "true",
        "1.10",
        "null",
        "no",
    ]


def test_yes_and_off_work_where_they_are_meant(load):
    job = load("contract: {allow_new_columns: yes}\nchecks: {findings: off, missing_rate_jump: off}")
    assert job.contract.allow_new_columns is True
    assert (job.checks.findings, job.checks.missing_rate_jump.action) == ("off", "off")


def test_anchors_and_merges_work(load):
    job = load("columns:\n  a: &rating {kind: ordinal, levels: [lo, hi]}\n  b: {<<: *rating, kind: binary}")
    assert (job.columns["b"].kind, job.columns["b"].levels) == ("binary", ("lo", "hi"))


def test_empty_sections_and_windows_files_load(load):
    assert load("m: 3\r\ncolumns:\r\nexports:\r\n".encode("utf-8-sig")).m == 3
    assert load("m: '3'\n".encode("utf-16")).m == 3


def test_written_yaml_reads_back_the_same():
    settings = {
        "levels": ["no", "1e+5", "1.5e3", "-.5", "007", "null", "2027-01-01", "a: b", "é", 1e-7, 3, True]
    }
    assert parse_yaml(to_yaml(settings).encode(), "it") == settings


def test_paths_start_from_the_job_file(load, tmp_path):
    job = load("input: in/{date}/\noutput: s3://lake/{date}\nexports: [{to: '../{date}'}]", "Night Job.yml")
    assert (job.name, job.input, job.output) == ("night-job", f"{tmp_path}/in/{{date}}/", "s3://lake/{date}")
    assert job.exports[0].to == f"{tmp_path.parent}/{{date}}"


def test_dates_fill_templates():
    assert for_date("a/{date:%Y/%m}/d={date}", datetime.date(2027, 1, 2)) == "a/2027/01/d=2027-01-02"


def test_imputation_settings_hold_nothing_of_the_flow(load):
    assert load("m: 3\nseed: 4\ninput: a\nschedule: {cron: 0 2 * * *}").imputation() == Settings(m=3, seed=4)


REFUSALS = {
    "m: 3\nm: 4": "'m' is given again on line 2",
    "columns:\n  a: {kind: id, kind: count}": "'kind' is given again on line 2",
    "sweps: 3": "did you mean 'sweeps'",
    "m: [": "as YAML",
    "columns:\n\ta: {}": "line 2 is indented with a tab",
    "": "holds no settings",
    "- m": "holds no settings",
    "m: !!python/object/apply:os.getpid []": "has a YAML tag",
    "m: &a [*a]": "names no finished anchor",
    "output: {date}/x": "put the path in quotes",
    "m:\xa03\nseed: 1": "line 1 has a no-break space",
    "```yaml\nm: 3": "Markdown fence",
    "columns: {a: {bounds: [2027-13-45, null]}}": "month",
    "input: 'a/{day}'": "'{day}' is not a date field",
    "input: 'a/{date.__class__}'": "is not a date field",
    "input: in/{date}\noutput: out": "every night would write",
    "input: in\noutput: out/{date}\nexports: [{to: copy}]": "every night would write",
    "input: in\noutput: in/out": "read back as input",
    "input: in\noutput: out\nexports: [{to: out/}]": "written twice",
    "schedule: {cron: daily}": "five fields",
    "schedule: {cron: 61 2 * * *}": "bad minute",
    "schedule: {cron: 0 2 * * *, timezone: Europe/Amsterdm}": "did you mean 'Europe/Amsterdam'",
    "schedule: {cron: 0 2 * * *, timezone: ../x}": "no time zone",
    "name: My Job": "such as 'my-job'",
    "pool: {a: {formula: \"y ~ __import__('os')\"}}": "pool.a.formula",
    "checks: {missing_information: stop}": "checks.missing_information.action",
}


@pytest.mark.parametrize(("content", "cause"), REFUSALS.items())
def test_bad_jobs_get_one_sentence(load, content, cause):
    with pytest.raises(InputError) as refusal:
        load(content)
    assert cause in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (BOMB, "past the limit of 4,000,000 bytes"),
        ("#" * (MAX_SETTINGS_BYTES + 1), "past the limit of 4,000,000 bytes"),
        ("[" * 100, "nested past the limit"),
        ("[" * 1_000_000, "nest"),
        ("name: caf\xe9".encode("cp1252"), "save it as UTF-8"),
    ],
    ids=["aliases", "size", "depth", "great depth", "encoding"],
)
def test_files_past_the_limits_are_refused(load, content, cause):
    with pytest.raises(InputError, match=cause):
        load(content)


def test_a_webhook_url_is_refused_and_not_repeated(load):
    with pytest.raises(InputError, match="not the URL") as refusal:
        load("alerts: {webhook_env: 'http://127.0.0.1/dummy-token'}")
    assert "dummy-token" not in str(refusal.value)


def test_reading_a_job_loads_no_prefect():
    code = "import sys, micefleet.settings.job; sys.exit('prefect' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

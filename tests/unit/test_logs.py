import json
import logging
import time

import pytest

import micefleet
from micefleet import InputError, logs
from micefleet.demo import clinic_table
from micefleet.logs import Handler, ProgressLines
from micefleet.pipeline import ingestion
from micefleet.planning.planner import make_plan


def emit(message, error=None):
    details = error and (type(error), error, None)
    Handler().handle(logging.LogRecord("micefleet", logging.ERROR, "", 0, message, (), details))


def test_json_logs_are_one_object_a_line(monkeypatch, capsys):
    monkeypatch.setenv("MICEFLEET_LOG_FORMAT", "json")
    emit("two\nlines", KeyError("x"))
    (line,) = capsys.readouterr().err.splitlines()
    assert (
        json.loads(line).items()
        >= {"level": "ERROR", "message": "two\nlines", "exception": "KeyError: 'x'"}.items()
    )


def test_plain_logs_hold_no_control_characters_or_explained_tracebacks(capsys):
    emit("column \x1b[2J")
    emit("passing through", InputError("bad"))
    assert capsys.readouterr().err.endswith(" Error: column \\x1b[2J\n")


def test_progress_lines_are_few_and_give_the_time_left():
    lines, times = [], iter([0, 0, 20, 22, 40])
    report = ProgressLines(lines.append, clock=lambda: next(times))
    for done in (10, 11, 30):
        report("Imputing", done, 100)
    report.repeat()
    report("Writing", 0, 4)
    report("Writing", 4, 4)
    report.repeat()
    assert lines == [
        "Imputing: 10 of 100",
        "Imputing: 30 of 100, about 70 s left",
        "Writing: 0 of 4",
        "Still at work after 40 s",
    ]


@pytest.mark.parametrize(
    ("level", "options", "heard"),
    [
        (logging.NOTSET, {}, True),
        (logging.WARNING, {}, False),
        (logging.NOTSET, {"progress": lambda *_: None}, False),
    ],
)
def test_a_script_hears_from_a_long_run_unless_it_asks_not_to(
    monkeypatch, capsys, caplog, level, options, heard
):
    def slow_plan(*arguments):
        time.sleep(0.3)
        return make_plan(*arguments)

    monkeypatch.setattr(logs, "_PROGRESS_SECONDS", 0.05)
    monkeypatch.setattr(ingestion, "make_plan", slow_plan)
    caplog.set_level(level, "micefleet")
    micefleet.impute(clinic_table(100), m=1, sweeps=1, **options)
    assert ("micefleet: Still at work" in capsys.readouterr().err) == heard

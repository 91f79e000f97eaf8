import json
import logging

from micefleet import InputError
from micefleet.logs import Handler, ProgressLines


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
    lines, times = [], iter([0, 1, 20, 21, 22])
    report = ProgressLines(lines.append, lambda: next(times))
    for done in (10, 11, 30, 31):
        report("Imputing", done, 100)
    report("Writing", 0, 4)
    assert lines == ["Imputing: 10 of 100", "Imputing: 30 of 100, about 70 s left", "Writing: 0 of 4"]

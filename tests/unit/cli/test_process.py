"""The command as a process: what it loads, how it looks on a terminal, and how it stops."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from micefleet.demo import clinic_table
from tests.faults import ctrl_c_heard
from tests.services import Process, clean_environment

COMMAND = [sys.executable, "-m", "micefleet"]


@pytest.fixture
def impute(tmp_path):
    clinic_table(400).to_parquet(tmp_path / "clinic.parquet")
    return ["impute", str(tmp_path / "clinic.parquet"), str(tmp_path / "out"), "-m", "2"]


def packages_loaded_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "micefleet", *arguments]
    result = subprocess.run(command, env=clean_environment(), capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_help_loads_nothing_heavy():
    loaded = packages_loaded_by("--help")
    assert "argparse" in loaded
    assert not loaded & {"numpy", "pydantic", "pyarrow", "yaml", "rich", "prefect"}


@pytest.mark.parametrize("as_text", [False, True])
def test_impute_loads_only_what_it_needs(impute, tmp_path, as_text):
    if as_text:
        impute[1] = str(tmp_path / "clinic.csv")
        clinic_table(400).assign(seen="3 Jan 2027").to_csv(impute[1], index=False, na_rep="NA")
    loaded = packages_loaded_by(*impute)
    assert "pyarrow" in loaded
    assert not loaded & {"pandas", "prefect", "distributed", "dask", "rich"}


def test_a_terminal_gets_a_bar_with_the_time_left(impute):
    reader, writer = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, *impute], stderr=writer, env=clean_environment({"TERM": "xterm"})
    ) as process:
        os.close(writer)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(reader, 4096):
                shown += chunk
    os.close(reader)
    assert process.returncode == 0
    assert all(word in shown for word in (b"Imputing", b"%", b"left"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_unwinds(impute, tmp_path, stop):
    with ctrl_c_heard(), Process([*COMMAND, *impute, "--sweeps", 10_000]) as process:
        process.wait_until(lambda: "Imputing" in process.log, "the chains had started")
        os.kill(process.pid, stop)
        assert process.popen.wait(120) == 1
        assert process.log.endswith("Stopped; run the same command again to resume.\n")
        assert "Traceback" not in process.log
    assert not list(tmp_path.glob("out/state/lease/*"))

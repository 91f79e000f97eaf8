"""Wall time and peak memory, of whole processes and of calls."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.report import WORK
from tests.services import clean_environment

MICEFLEET = str(Path(sys.executable).with_name("micefleet"))
STORE = WORK / "run.zarr"
SAMPLE_SECONDS = 0.05
SAMPLES_PER_SCAN = 10
"""Finding child processes reads all of /proc, which would take CPU from the contestant."""


@dataclass
class Usage:
    seconds: float
    peak_mb: float
    """The greatest resident memory of all processes together."""
    main_mb: float
    children_mb: list[float]
    output: str
    cpu_seconds: float


def _children_cpu():
    times = os.times()
    return times.children_user + times.children_system


def watch(command, *, code=0, **environment):
    """Run a command to its end, sampling the memory of it and its descendants."""
    peaks, total, samples = {}, 0.0, 0
    with tempfile.TemporaryFile("w+") as log:
        start, spent = time.perf_counter(), _children_cpu()
        main = psutil.Popen(
            [str(word) for word in command], stdout=log, stderr=log, env=clean_environment(environment)
        )
        family = [main]
        while True:
            with contextlib.suppress(psutil.TimeoutExpired):
                ended = main.wait(SAMPLE_SECONDS)
                break
            if samples % SAMPLES_PER_SCAN == 0:
                family = [main, *main.children(recursive=True)]
            samples += 1
            now = {}
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    now[process.pid] = process.memory_info().rss / 1e6
            total = max(total, sum(now.values()))
            peaks |= {pid: max(mb, peaks.get(pid, 0)) for pid, mb in now.items()}
        seconds = time.perf_counter() - start
        log.seek(0)
        output = log.read()
    if ended != code:
        print(output[-4000:], file=sys.stderr)
        raise subprocess.CalledProcessError(ended, main.args)
    return Usage(
        seconds, total, peaks.pop(main.pid, 0), list(peaks.values()), output, _children_cpu() - spent
    )


def median_run(run, repeats):
    """The run of median time among several."""
    return sorted((run() for _ in range(repeats)), key=lambda usage: usage.seconds)[repeats // 2]


def seconds(call, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def emptied(path):
    shutil.rmtree(path, ignore_errors=True)
    return path


def job_file(**settings):
    path = WORK / "job.yaml"
    path.write_text(json.dumps(settings, default=str))
    return path


def impute(table, m, sweeps, *flags, repeats=1, settings=None, **environment):
    """Time `micefleet impute` as a whole process. The last run stays in STORE."""
    config = ["--config", job_file(**settings)] if settings else []
    command = [MICEFLEET, "impute", table, STORE, "-m", m, "--sweeps", sweeps, *flags, *config]

    def run():
        emptied(STORE)
        return watch(command, **environment)

    return median_run(run, repeats)

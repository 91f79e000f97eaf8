"""The memory that a run is predicted to need, against the peak of a process that does it."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import micefleet
from tests.services import clean_environment

# VmHWM, unlike getrusage, does not start from the peak of the parent.
SCRIPT = """
import json, pathlib, re, sys
import micefleet
from micefleet.cluster import thread_workers
from micefleet.pipeline import fleet

assert callable(thread_workers.machine_cores)
thread_workers.machine_cores = lambda: 2
predicted, run = [], fleet.Fleet.run
fleet.Fleet.run = lambda self, *a: predicted.append(self.handle.footprint.memory_bytes) or run(self, *a)
micefleet.impute(sys.argv[1], sys.argv[2], m=2, sweeps=1, methods={"continuous": "pmm"})
peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
print(json.dumps([predicted[0], peak]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_prediction_is_close_to_the_peak(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((1_000_000, 20)) + rng.standard_normal((1_000_000, 1))
    table = pd.DataFrame(np.where(rng.random(values.shape) < 0.2, np.nan, values)).add_prefix("x")
    table.to_parquet(tmp_path / "table.parquet", row_group_size=100_000, use_dictionary=False)
    # Compiling kernels takes memory of its own, once.
    micefleet.impute(table[:70_000], m=1, sweeps=1, methods={"continuous": "pmm"})
    command = [sys.executable, "-c", SCRIPT, tmp_path / "table.parquet", tmp_path / "out"]
    predicted, peak = json.loads(subprocess.check_output(command, env=clean_environment()))
    # Runs are planned to fill 0.7 of a worker's limit, and Dask pauses a worker at 0.8.
    assert 0.6 < peak / predicted < 0.8 / 0.7

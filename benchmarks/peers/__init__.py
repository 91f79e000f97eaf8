"""Runs other imputers, each on one thread, in its own environment and process."""

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow.dataset

from benchmarks.measure import watch
from benchmarks.tables import SCORED_ROWS

R_MICE = "R mice"
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


@dataclass
class PeerRun:
    name: str
    """With its version."""
    setup_seconds: float
    sweep_seconds: float
    """For all chains and sweeps, net of set-up."""
    peak_mb: float
    completed: list[pd.DataFrame]
    """The first `kept_rows` of each completed table."""


def first_rows(path, rows):
    return pyarrow.dataset.dataset(path).head(rows).to_pandas()


def available(peer, options):
    return bool(shutil.which(options.rscript) if peer == R_MICE else options.peers)


def run_peer(peer, table, options, m=1, sweeps=1, method="pmm", repeats=1, kept_rows=SCORED_ROWS):
    """Impute a DataFrame with a peer. `method` is R mice's for numbers, and `repeats` is for R alone."""
    labelled = table.select_dtypes("category").dtypes
    levels = {
        name: {"levels": list(dtype.categories), "ordered": dtype.ordered} for name, dtype in labelled.items()
    }
    spec = {"peer": peer, "m": m, "sweeps": sweeps, "method": method, "repeats": repeats}
    with tempfile.TemporaryDirectory() as name:
        folder, here = Path(name), Path(__file__)
        (folder / "spec.json").write_text(json.dumps(spec | {"factors": levels, "kept_rows": kept_rows}))
        if peer == R_MICE:
            table.to_csv(folder / "table.csv", index=False)
            usage = watch([options.rscript, here.with_name("run.R"), folder], **ONE_THREAD)
        else:
            table.to_parquet(folder / "table.parquet")
            usage = watch([options.peers, here.with_name("run.py"), folder], **ONE_THREAD)
        result = json.loads((folder / "result.json").read_text())
        completed = [
            pd.read_csv(
                folder / f"{i}.csv",
                dtype=dict.fromkeys(levels, str),
                keep_default_na=False,
                na_values=["NA", ""],
            )
            for i in range(m)
        ]
    return PeerRun(f"{peer} {result['version']}", result["setup"], result["sweeps"], usage.peak_mb, completed)

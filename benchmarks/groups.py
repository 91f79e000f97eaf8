"""Rows in groups: how a run grows with them, what it needs past memory, and a sweep beside R's 2l.pan."""

import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import micefleet
from benchmarks import measure, peers, scaling
from benchmarks.report import WORK, Figure, parser_for, run_parts

COLUMNS, MISSING, PIECE_ROWS = 10, 0.15, 500_000
GROUP_ROWS = 10
TIMED_SWEEPS = 20
SETTINGS = {"groups": "id"}


def pieces(ids, groups):
    """For each array of ids, its rows. Half of each column's variance lies between the groups."""
    rng = np.random.default_rng(0)

    def correlated(rows):
        return 0.5 * (
            rng.standard_normal((rows, 1), np.float32) + rng.standard_normal((rows, COLUMNS), np.float32)
        )

    effects = correlated(groups)
    for own in ids:
        values = (effects[own] + correlated(len(own))).astype(float)
        values[rng.random(values.shape) < MISSING] = np.nan
        yield pd.DataFrame(values).add_prefix("x").assign(id=own)


def scattered(rows):
    """The path of a table that is made once. Each group's rows lie all over it: the hardest order."""
    path, groups = WORK / "tables" / f"groups-{rows}.parquet", max(rows // GROUP_ROWS, 1)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        ids = np.random.default_rng(1).permutation(rows) % groups
        tables = map(pa.Table.from_pandas, pieces(np.array_split(ids, -(-rows // PIECE_ROWS)), groups))
        draft, first = path.with_suffix(".draft.parquet"), next(tables)
        with pq.ParquetWriter(draft, first.schema, use_dictionary=False) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)
        draft.rename(path)
    return path


def timed(options, rows, *flags):
    """As `scaling.timed`."""
    rows = round(rows * options.scale)
    usage = measure.impute(
        scattered(rows), options.m, options.sweeps, *flags, repeats=options.repeats, settings=SETTINGS
    )
    measure.emptied(measure.STORE)
    run = " ".join(map(str, ["-m", options.m, "--sweeps", options.sweeps, *flags]))
    row = {"run": run, "rows": rows, "groups": rows // GROUP_ROWS}
    return usage, row | {"seconds": usage.seconds, "peak MB": usage.peak_mb}


def growth(options):
    return scaling.growth(options, timed)


def memory(options):
    return scaling.memory(options, timed)


def intraclass_correlation(table):
    """The mean over the columns. It shows that a contestant used the groups: the truth is 0.5."""
    groups = table.groupby("id")
    return float((1 - groups.var().mean() / table.drop(columns="id").var()).mean())


def pan(options):
    """CPU seconds on all threads, net of set-up."""
    rows, groups = round(100_000 * options.scale), round(5_000 * options.scale)
    (table,) = pieces([np.arange(rows) * groups // rows + 1], groups + 1)

    def spent(sweeps):
        began = time.process_time()
        run = micefleet.impute(table, m=1, sweeps=sweeps, **SETTINGS)
        return time.process_time() - began, run

    def described(name, seconds, completed):
        row = {"imputer": name, "rows": rows, "groups": groups, "CPU seconds a sweep": seconds}
        return row | {"intraclass correlation": intraclass_correlation(completed)}

    run = spent(TIMED_SWEEPS)[1]
    ours = statistics.median((spent(1 + TIMED_SWEEPS)[0] - spent(1)[0]) / TIMED_SWEEPS for _ in range(3))
    yield described("micefleet", ours, run.complete(0))
    if not peers.available(peers.R_MICE, options):
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table.to_csv(folder / "table.csv", index=False)
        measure.watch([options.rscript, Path(peers.__file__).with_name("pan.R"), folder], **peers.ONE_THREAD)
        result, completed = (
            json.loads((folder / "result.json").read_text()),
            pd.read_csv(folder / "completed.csv"),
        )
    row = described(f"R mice {result['version']}, 2l.pan", result["sweep"], completed)
    yield row | {"against micefleet": Figure(result["sweep"] / ours, "x", at_least=500)}


if __name__ == "__main__":
    parts = {part.__name__: part for part in (growth, memory, pan)}
    parser = parser_for(__doc__, parts)
    parser.add_argument("-m", type=int, default=4)
    parser.add_argument("--sweeps", type=int, default=10)
    parser.set_defaults(repeats=1)
    run_parts("groups", parts, parser)

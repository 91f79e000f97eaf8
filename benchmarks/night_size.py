"""A store's size and a run's peak memory, against the source's size and what `inspect` predicts.

`night` is a shop's orders for one day. Each of the other tables has one kind of column.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.report import Figure, parser_for, run_parts
from tests.services import clean_environment

ROWS = 400_000
# VmHWM, unlike getrusage, does not start from the peak of the parent.
_RUN = """
import json, pathlib, re, sys
import micefleet
micefleet.impute(sys.argv[1], sys.argv[2], **json.loads(sys.argv[3]))
print(1024 * int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]))
"""


def table(name, rows):
    rng = np.random.default_rng(0)
    shared = rng.standard_normal(rows)

    def signal():
        return 0.6 * shared + 0.8 * rng.standard_normal(rows)

    def gappy(values, share=0.15):
        return pd.Series(values).mask(rng.random(rows) < share)

    def labels(count):
        codes = np.digitize(signal(), np.linspace(-1.5, 1.5, count - 1))
        return pd.Categorical.from_codes(codes, [f"level {code}" for code in range(count)])

    def moments(unit, spread):
        return (np.datetime64("2026-03-01") + (spread * signal()).astype(f"m8[{unit}]")).astype("M8[us]")

    def tokens():
        return [f"{number:016x}" for number in rng.integers(0, 2**63, rows).tolist()]

    def night():
        return {
            "order_id": [f"ORD-{number:09}" for number in range(7_000_000, 7_000_000 + rows)],
            "session": tokens(),
            "placed": np.datetime64("2026-03-01", "us")
            + np.sort(rng.integers(0, 86_400, rows)).astype("m8[s]"),
            "channel": labels(3),
            "region": gappy(labels(8), 0.05),
            "member": gappy(signal() > 0.3, 0.1).astype("boolean"),
            "items": rng.poisson(np.exp(0.7 + 0.3 * signal())) + 1,
            "age": gappy(np.rint(44 + 12 * signal()).clip(18, 95), 0.2).astype("Int64"),
            "amount": gappy(np.exp(3.2 + 0.7 * signal()).round(2), 0.1),
            "discount": gappy((0.1 * signal()).clip(0, 0.5).round(2)),
            "weight": gappy(np.exp(0.5 * signal()).round(1)),
            "distance": gappy(np.exp(2.5 + 0.6 * signal()).round(1), 0.25),
            "rating": gappy(np.rint(3.8 + signal()).clip(1, 5), 0.4),
        }

    def groups():
        member = np.arange(rows) // 10
        effect = rng.standard_normal(rows)[member]
        return {"patient": member} | {f"x{at}": gappy((effect + signal()).round(2)) for at in range(5)}

    columns = {
        "night": night,
        "floats": lambda: {f"x{at}": gappy(signal()) for at in range(12)},
        "rounded": lambda: {f"x{at}": gappy((50 + 9 * signal()).round(at % 3)) for at in range(12)},
        "categories": lambda: {f"c{at}": gappy(labels(2 + at % 4)) for at in range(8)},
        "ids": lambda: {f"id{at}": tokens() for at in range(3)} | {"x": signal(), "y": gappy(signal())},
        "dates": lambda: {f"d{at}": gappy(moments(*[("D", 300), ("s", 1e6)][at % 2])) for at in range(6)},
        "groups": groups,
    }
    return pd.DataFrame(columns[name]())


NAMES = ("night", "floats", "rounded", "categories", "ids", "dates", "groups")


def stored_bytes(store):
    sizes = Counter()
    for path in filter(Path.is_file, store.rglob("*")):
        parts = path.relative_to(store).parts
        sizes[parts[parts[0] == "state"]] += path.stat().st_size
    return sizes


def predicted(source, **settings):
    from micefleet import pipeline
    from micefleet.cluster import connect
    from micefleet.settings import Settings

    with connect((checked := Settings(**settings)).cluster) as workers:
        return pipeline.inspect(source, checked, workers).footprint


def peak_bytes(source, store, **settings):
    """Of a new process that makes the store."""
    command = [sys.executable, "-c", _RUN, source, store, json.dumps(settings)]
    return int(subprocess.check_output(command, env=clean_environment()))


def measure(name, options):
    with tempfile.TemporaryDirectory() as folder:
        source, store, settings = Path(folder, "in.parquet"), Path(folder, "out"), {"m": 5, "sweeps": 2}
        table(name, int(ROWS * options.scale)).to_parquet(source)
        footprint, peak = predicted(source, **settings), peak_bytes(source, store, **settings)
        sizes = stored_bytes(store)
        yield {
            "source MB": source.stat().st_size / 1e6,
            "store MB": sizes.total() / 1e6,
            "store / source": sizes.total() / source.stat().st_size,
            **{part: sizes[part] / 1e6 for part in ("completed", "masks", "carried", "observed", "chains")},
            "predicted / store": Figure(footprint.store_bytes / sizes.total(), "", 0.75, 1.25),
            "peak MB": peak / 1e6,
            "predicted / peak": Figure(footprint.memory_bytes / peak, "", 0.75, 1.25),
        }


if __name__ == "__main__":
    parts = {name: partial(measure, name) for name in NAMES}
    run_parts("night-size", parts, parser_for(__doc__, parts))

"""The contestants. Each yields, for every replicate, the completed columns as arrays of shape (m, rows)."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import micefleet
from benchmarks.report import WORK
from benchmarks.validity.cells import M, as_arrays
from benchmarks.validity.two_levels import SLOPES

DRAWS = WORK / "draws"
SCRIPTS = {"mice": "impute.R", "miceforest": "impute_miceforest.py"}
BATCH = 500
COUNT_METHODS = ("poisson", "negbin")


def with_micefleet(cell, replicates):
    columns = {
        name: {"method": method} | ({"kind": "count"} if method in COUNT_METHODS else {})
        for name, method in cell.methods.items()
    }
    for seed in replicates:
        run = micefleet.impute(
            cell.draw(seed), m=M, sweeps=cell.sweeps, seed=seed, columns=columns, **cell.settings
        )
        tables = [as_arrays(run.complete(i)) for i in range(M)]
        yield {name: np.array([table[name] for table in tables]) for name in tables[0]}


def with_peer(cell, replicates, peer, interpreter):
    """A peer's draws are slow to make and never change, so each batch of them is kept on disk."""
    for start in range(0, len(replicates), BATCH):
        batch = replicates[start : start + BATCH]
        tables = [cell.draw(seed) for seed in batch]
        kept = DRAWS / peer / f"{cell.name}-{batch.start}-{batch.stop}"
        if not kept.exists():
            _run_script([interpreter, Path(__file__).with_name(SCRIPTS[peer])], cell, batch, tables, kept)
        with kept.open("rb") as draws:
            for table in tables:
                columns = {name: np.tile(values, (M, 1)) for name, values in as_arrays(table).items()}
                for i in range(M):
                    for values in columns.values():
                        gaps = np.isnan(values[i])
                        values[i, gaps] = np.fromfile(draws, count=gaps.sum())
                yield columns


def _run_script(command, cell, seeds, tables, target):
    methods = {name: own if cell.r_method == "same" else cell.r_method for name, own in cell.methods.items()}
    columns = {
        name: {
            "levels": len(getattr(dtype, "categories", ())),
            "ordered": getattr(dtype, "ordered", False),
            "method": methods.get(name, ""),
        }
        for name, dtype in tables[0].dtypes.items()
    }
    spec = {"rows": cell.rows, "m": M, "sweeps": cell.sweeps, "columns": columns, "replicates": list(seeds)}
    spec["slope"] = SLOPES in cell.estimands
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        paths = [Path(folder, name) for name in ("spec.json", "tables", "draws")]
        paths[0].write_text(json.dumps(spec))
        np.array([list(as_arrays(table).values()) for table in tables]).tofile(paths[1])
        subprocess.run([*command, *paths], check=True)
        paths[2].rename(target)

"""The audit log as a DataFrame."""

import json
from collections.abc import Iterator
from typing import Any

import pandas as pd

from micefleet.run.stored_run import StoredRun
from micefleet.sampler.log import VECTORS, unpack_vectors, worded

_COLUMNS = (
    *("chain", "sweep", "column", "method", "predictors", "rows_fitted", "fitted", "drawn"),
    *("cells", "mean", "sd", "min", "max", "shares", "checksum", "fallback", "seconds"),
)
_FOUND = ("shapes", "rules")


def audit_frame(
    run: StoredRun, chain: int | None, sweep: int | None, column: str | None, start: bool
) -> pd.DataFrame:
    name = None if column is None else str(column)
    if name is not None and name not in run.spec.schema:
        # A rule's own step, or else refused.
        run.plan.column(name)
    entries = [
        entry
        for number in (range(run.m) if chain is None else [chain])
        for entry in _entries(run, number, sweep, name, start)
    ]
    found = [key for key in _FOUND if any(each[key] for each in entries)]
    return pd.DataFrame(entries, columns=[*_COLUMNS, *found])


def _entries(
    run: StoredRun, chain: int, sweep: int | None, column: str | None, start: bool
) -> Iterator[dict[str, Any]]:
    log, schema = run.log(chain), run.spec.schema
    vectors = {name: unpack_vectors(log, name) for name in VECTORS}
    for place, (made_in, number) in enumerate(zip(log["sweep"].tolist(), log["model"].tolist(), strict=True)):
        model = log["models"][number]
        name = model["column"]
        if column not in (None, name) or not (made_in > 0 or start if sweep is None else made_in == sweep):
            continue
        labels = {
            "fitted": model["parameters"],
            "drawn": model["parameters"],
            "shares": (schema[name] if name in schema else run.plan.column(name)).levels,
        }
        events = json.loads(log["events"][place] or "{}")
        yield {
            "chain": chain,
            "sweep": made_in,
            **{key: model[key] for key in ("column", "method", "predictors")},
            **{
                key: log[key][place].item()
                for key in ("rows_fitted", "cells", "mean", "sd", "min", "max", "seconds")
            },
            **{key: dict(zip(labels[key], vectors[key][place].tolist(), strict=False)) for key in VECTORS},
            **{key: model.get(key, []) for key in _FOUND},
            "checksum": f"{log['checksum'][place]:016x}",
            "fallback": "; ".join(f"{code}: {worded(code, event)}" for code, event in events.items()),
        }

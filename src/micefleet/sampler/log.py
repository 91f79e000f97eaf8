"""The audit log of one chain: an entry for every update."""

import json
from collections import defaultdict
from typing import Any

import numpy as np

from micefleet.methods import Draw, Record, method_named
from micefleet.sampler.plan import Plan, Step
from micefleet.sampler.shard import Filled

SCALARS = {
    "sweep": "int32",
    "model": "int32",
    "rows_fitted": "int64",
    "cells": "int64",
    "mean": "float64",
    "sd": "float64",
    "min": "float64",
    "max": "float64",
    "checksum": "uint64",
    "seconds": "float64",
}
#: Of varying length, so saved end to end beside `NAME_length`.
VECTORS = ("fitted", "drawn", "shares")
TALLIES = {
    "beyond_donors": "cells were predicted well beyond every donor",
    "rules_unmet": "cells had no value that meets every bound and gate",
}


def worded(code: str, event: str | int) -> str:
    """An event is a fit's reason in words, or a count of cells."""
    return event if isinstance(event, str) else f"{event} {TALLIES.get(code, 'cells')}"


class AuditLog:
    def __init__(self, saved: Record | None = None) -> None:
        #: The column, method, predictors and parameter names, which many entries share.
        self.models: list[dict[str, Any]] = saved["models"] if saved else []
        self.entries: defaultdict[str, list[Any]] = defaultdict(list)
        self._numbers: dict[object, int] = {}
        if saved:
            self.entries.update(
                {name: saved[name].tolist() for name in SCALARS}, events=list(saved["events"])
            )
            self.entries.update({name: unpack_vectors(saved, name) for name in VECTORS})

    def add(self, sweep: int, plan: Plan, step: Step, draw: Draw, filled: Filled, seconds: float) -> None:
        method, cells, target, design = method_named(draw.method), filled.cells, step.target, plan.design
        mean = filled.total / cells if cells else np.nan
        variance = max(filled.squares - cells * mean**2, 0) / (cells - 1) if cells > 1 else np.nan
        events = {**draw.events, **dict(sorted(filled.tally.items()))}
        entry = {
            "sweep": sweep,
            "model": self._model(plan, step, draw),
            "rows_fitted": draw.rows,
            "cells": cells,
            "mean": target.centre + mean,
            "sd": variance**0.5,
            "min": filled.extremes.low if cells else np.nan,
            "max": filled.extremes.high if cells else np.nan,
            "checksum": filled.checksum % 2**64,
            "seconds": seconds,
            "events": json.dumps(events) if events else "",
            "fitted": method.in_own_units(draw.fitted, target, design, draw),
            "drawn": method.in_own_units(draw.drawn, target, design, draw),
            "shares": np.empty(0) if filled.level_counts is None else filled.level_counts / max(cells, 1),
        }
        for name, value in entry.items():
            self.entries[name].append(value)

    def _model(self, plan: Plan, step: Step, draw: Draw) -> int:
        target, design = step.target, plan.design
        key = (
            target.column.name,
            draw.method,
            draw.slots.tobytes(),
            draw.codes.tobytes(),
            len(draw.drawn),
        )
        if key not in self._numbers:
            model = {
                "column": target.column.name,
                "method": draw.method,
                "predictors": [design.names[slot] for slot in draw.slots[1:]],
                "parameters": method_named(draw.method).parameter_names(target, design, draw),
            }
            if labels := [each.label for each in plan.relations if set(each.columns) & set(step.rewrites)]:
                model["rules"] = labels
            for note in plan.notes.get(step.name, ()):
                if note.code == "shapes":
                    model["shapes"] = note.values["labels"]
            if model not in self.models:
                self.models.append(model)
            self._numbers[key] = self.models.index(model)
        return self._numbers[key]

    def to_record(self) -> Record:
        record: Record = {name: np.array(self.entries[name], dtype) for name, dtype in SCALARS.items()}
        for name in VECTORS:
            record[name] = np.concatenate([np.empty(0), *self.entries[name]])
            record[f"{name}_length"] = np.array([len(vector) for vector in self.entries[name]], np.int32)
        return record | {"events": self.entries["events"], "models": self.models}


def unpack_vectors(record: Record, name: str) -> list[np.ndarray]:
    return np.split(record[name], record[f"{name}_length"].cumsum())[:-1]

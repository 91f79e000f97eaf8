"""The audit log as Zarr arrays: a group for each chain, and an entry for each update."""

import json
from typing import Any

import numpy as np

from micefleet.locations import Location
from micefleet.methods import Record
from micefleet.sampler.log import SCALARS, VECTORS
from micefleet.store.arrays import TEXT, Array, read_vector, write_vector


def log_arrays(chain: int, log: Record) -> dict[str, tuple[Array, Any]]:
    """By name, each array and its values."""
    models = log["models"]
    columns = {
        **log,
        **{name: [models[number][name] for number in log["model"]] for name in ("column", "method")},
        "models": [json.dumps(model) for model in models],
    }
    dimensions = {"models": "model_number"} | {name: f"{name}_entry" for name in VECTORS}

    def array(name: str, values: Any) -> Array:
        dtype = values.dtype.name if isinstance(values, np.ndarray) else TEXT
        shape = {dimensions.get(name, "update"): len(values)}
        return Array(f"audit/{chain}/{name}", dtype, shape, max(len(values), 1))

    return {name: (array(name, values), values) for name, values in columns.items()}


def write_audit(store: Location, chain: int, log: Record, existing: bool) -> list[Array]:
    """Write the chunks of a chain's log unless they are there already, and return its arrays."""
    arrays = log_arrays(chain, log)
    for array, values in () if existing else arrays.values():
        write_vector(store, array, values)
    return [array for array, _ in arrays.values()]


def read_audit(store: Location, chain: int) -> Record:
    """A chain's log, in the form of `AuditLog.to_record`."""
    names = [*SCALARS, *VECTORS, *(f"{name}_length" for name in VECTORS), "events", "models"]
    log: Record = {name: read_vector(store, f"audit/{chain}/{name}") for name in names}
    return log | {"models": [json.loads(model) for model in log["models"]]}

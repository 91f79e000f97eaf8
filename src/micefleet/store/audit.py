"""The audit log as Zarr arrays: a group for each chain, and an entry for each update."""

import json
from typing import Any

import numpy as np

from micefleet.locations import Location
from micefleet.methods import Record
from micefleet.sampler.log import SCALARS, VECTORS
from micefleet.store.arrays import TEXT, Array, Metadata, group, read_vector, write_metadata


def log_arrays(log: Record) -> dict[str, tuple[str, Any]]:
    """By name, each array's dimension and values."""
    models = log["models"]
    columns: dict[str, tuple[str, Any]] = {
        name: (f"{name}_entry" if name in VECTORS else "update", values) for name, values in log.items()
    }
    columns |= {
        name: ("update", [models[number][name] for number in log["model"]]) for name in ("column", "method")
    }
    return columns | {"models": ("model_number", [json.dumps(model) for model in models])}


def write_audit(store: Location, chain: int, log: Record, existing: bool) -> dict[str, Metadata]:
    """Write a chain's log unless it is there already, and return the metadata of its nodes."""
    path = f"audit/{chain}"
    nodes = {path: group(chain=chain)}
    for name, (dimension, values) in log_arrays(log).items():
        size = len(values)
        dtype = values.dtype.name if isinstance(values, np.ndarray) else TEXT
        array = Array(f"{path}/{name}", dtype, {dimension: size}, max(size, 1))
        nodes[array.path] = array.metadata()
        if size and not existing:
            array.write(store, values, 0)
    for node, metadata in () if existing else nodes.items():
        write_metadata(store, node, metadata)
    return nodes


def read_audit(store: Location, chain: int) -> Record:
    """A chain's log, in the form of `AuditLog.to_record`."""
    names = [*SCALARS, *VECTORS, *(f"{name}_length" for name in VECTORS), "events", "models"]
    log: Record = {name: read_vector(store, f"audit/{chain}/{name}") for name in names}
    return log | {"models": [json.loads(model) for model in log["models"]]}

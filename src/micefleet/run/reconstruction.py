"""The rows behind one update, as a DataFrame."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from micefleet import tables
from micefleet.errors import InputError
from micefleet.pipeline import replay
from micefleet.pipeline.replay import ReplayedRows
from micefleet.run.stored_run import StoredRun
from micefleet.schema import Schema, Stripe
from micefleet.tables import arrays


def reconstruct(stored: StoredRun, chain: int, sweep: int, name: str, rows: range | None) -> pd.DataFrame:
    stored.require_chains()
    schema, chain = stored.spec.schema, stored.chain_number(chain)
    if schema[name].name not in stored.plan.steps:
        raise InputError(
            f"Column {name!r} is complete, derived or carried, so it has no updates; see the audit log."
        )
    if sweep not in range(stored.sweeps + 1):
        raise InputError(f"There is no sweep {sweep!r}; choose from 0, the start, to {stored.sweeps}.")
    wanted = range(schema.rows) if rows is None else rows
    if not isinstance(wanted, range) or wanted.step < 0:
        raise InputError("rows must be a rising range of input rows, such as range(1000, 2000).")
    with stored.workers() as workers:
        found = replay.reconstruct(stored, stored.plan, chain, int(sweep), name, wanted, workers)
    return _frame(schema, found)


def _frame(schema: Schema, found: list[ReplayedRows]) -> pd.DataFrame:
    places = np.concatenate([each.places for each in found])
    working = {name: np.concatenate([each.values[name] for each in found]) for name in found[0].values}
    stripe = Stripe(
        0,
        len(places),
        {name: schema[name].to_stored(values) for name, values in working.items()},
        {name: np.isnan(values) for name, values in working.items()},
    )
    types = arrays.schema_from_text(schema.original["types"])
    chosen = arrays.schema_to_text(pa.schema([types.field(name) for name in working]))
    frame = tables.to_arrow(replace(schema, original={"types": chosen}), stripe).to_pandas()
    label = "role"
    while label in working:
        label += "_"
    frame.insert(0, label, np.repeat([each.role for each in found], [len(each.places) for each in found]))
    return frame.set_axis(places).rename_axis("row").sort_index(kind="stable")

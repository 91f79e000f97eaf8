"""Checking a run by drawing it again."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from micefleet import tables
from micefleet.errors import InputError
from micefleet.pipeline import replay
from micefleet.pipeline.replay import ReplayedRows, Verification
from micefleet.run.stored import StoredRun
from micefleet.schema import Schema, Stripe
from micefleet.tables import arrays

if TYPE_CHECKING:
    import pandas as pd


class Replaying:
    """A mixin for `Run`."""

    _stored: StoredRun

    def verify(self, chain: int | None = None) -> Verification:
        """Replay every chain, or one, from the stored observed cells, and compare the store with it.

        It takes about as long as the run did, and writes nothing.

        Returns
        -------
        Verification
            `ok`; `problems`, each with its chain, sweep, column or rows; and a `note` on what was checked.
        """
        stored = self._stored
        stored.require_chains()
        chains = range(stored.m) if chain is None else [stored.chain_number(chain)]
        with stored.workers() as workers:
            return replay.verify(stored, stored.plan, chains, workers)

    def reconstruct(self, chain: int, sweep: int, column: str, rows: range | None = None) -> "pd.DataFrame":
        """What one update of the audit log saw and did, found by replaying the chain up to it.

        Parameters
        ----------
        chain, sweep, column
            The update. Sweep 0 is the draw of starting values.
        rows
            Give only these input rows, counted from 0. The result must fit in memory.

        Returns
        -------
        DataFrame
            Indexed by input row: `role` ("fitted" or "drawn"), the columns that the model read as they
            stood at that moment, and last the column itself.
        """
        stored, name = self._stored, str(column)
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


def _frame(schema: Schema, found: list[ReplayedRows]) -> "pd.DataFrame":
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

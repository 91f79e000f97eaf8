"""A completed table as a Dask DataFrame, with a partition for each stripe."""

from functools import partial
from typing import Any

import dask
import dask.dataframe as dd
import pandas as pd
from dask.dataframe.utils import clear_known_categories

from micefleet import tables
from micefleet.run.stored_run import StoredRun
from micefleet.schema import Stripe
from micefleet.store.completed import CompletedTables


def dask_frame(run: StoredRun, imputation: int) -> Any:
    number, completed = run.chain_number(imputation), run.tables
    # Dask would otherwise change the dtype of text columns.
    with dask.config.set({"dataframe.convert-string": False}):
        if completed.store.memory:
            return dd.from_pandas(run.complete(number), npartitions=completed.stripe_count, sort=False)
        first = completed.stripe(number, 0)
        carried = None if first.carried is None else first.carried[:0]
        empty = Stripe(0, 0, {name: each[:0] for name, each in first.values.items()}, {}, carried)
        meta = tables.to_pandas(completed.schema, [empty])
        carried_places = [completed.schema.positions[c.name] for c in completed.schema.columns if c.reason]
        meta = clear_known_categories(
            meta,
            list(meta.select_dtypes("category").columns.intersection(meta.columns[carried_places])),
            index=False,
        )
        read = partial(_read_frame, completed, number, run.manifest["finished"])
        return dd.from_map(
            read, range(completed.stripe_count), meta=meta, enforce_metadata=False, label="micefleet"
        )


def _read_frame(completed: CompletedTables, imputation: int, version: str, stripe: int) -> pd.DataFrame:
    """`version` only makes Dask see a store that was written again as a new one."""
    return tables.to_pandas(completed.schema, [completed.stripe(imputation, stripe)])

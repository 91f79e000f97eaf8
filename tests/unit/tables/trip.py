"""A table's way through the layer and back, with gaps kept or filled from observed cells."""

import io
import json
import pickle
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq

from micefleet import tables
from micefleet.schema import Schema
from micefleet.settings import Settings, validate


def read(table, stripe_rows=1000, trained=None, **given):
    """The schema and stripes, after the journeys that they make in a real run."""
    settings = validate(Settings, given)
    source = tables.open_source(table, settings, map)
    if trained:
        schema = tables.conform(source, trained, settings, map)
    else:
        schema = tables.profile(source, settings, map)
    schema = Schema.from_json(json.loads(json.dumps(schema.to_json(), allow_nan=False)))
    stripes = []
    for start in range(0, source.rows, stripe_rows):
        part = pickle.loads(pickle.dumps(source.part(start, min(start + stripe_rows, source.rows))))
        stripe = tables.read_stripe(part, schema, settings)
        if stripe.carried is not None:
            pq.write_table(stripe.carried, saved := io.BytesIO())
            stripe.carried = pq.ParquetFile(saved).read()
        stripes.append(stripe)
    return schema, stripes


def schema_of(table, **given):
    return read(table, **given)[0]


def kinds_of(table, **given):
    return {column.name: column.kind for column in schema_of(table, **given).columns}


def back(table, **given):
    return tables.to_pandas(*read(table, **given))


def filled(stripe):
    values = {name: cells.copy() for name, cells in stripe.values.items()}
    for name, gaps in stripe.gaps.items():
        values[name][gaps] = values[name][np.argmin(gaps)]
    return replace(stripe, values=values, gaps={})


class Completed:
    """Stands for a run's tables, with every gap filled from an observed cell."""

    def __init__(self, schema, stripes, m=2):
        self.schema, self.stripes, self.m, self.stripe_count = schema, stripes, m, len(stripes)
        self.masks = {name: None for stripe in stripes for name in stripe.gaps}

    def stripe(self, imputation, number):
        return filled(self.stripes[number])

    def mask(self, name, number):
        stripe = self.stripes[number]
        return stripe.gaps.get(name, np.zeros(stripe.stop - stripe.start, bool))

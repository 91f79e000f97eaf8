"""From rows of the input to the arrays that the sampler works on."""

from functools import lru_cache

import numpy as np
import pyarrow as pa
from pyarrow import types

from micefleet.errors import InputError
from micefleet.schema import Column, Schema, Stripe
from micefleet.settings import ColumnSettings, Settings
from micefleet.tables import arrays, values
from micefleet.tables.source import Part

saved_layout = lru_cache(maxsize=8)(arrays.schema_from_text)


def read_stripe(part: Part, schema: Schema, settings: Settings) -> Stripe:
    layout = saved_layout(schema.original["layout"])
    table = part.read(layout, schema.original.get("spellings", {}))
    stripe = Stripe(part.start, part.stop, {}, {})
    carried = {}
    for name, cells in zip(table.column_names, table.columns, strict=True):
        if name in schema and (column := schema[name]).modelled:
            read = _codes if column.categorical else _numbers
            stripe.values[name], gaps = read(cells, column, settings.column(name))
            if gaps.any():
                stripe.gaps[name] = gaps
            if types.is_decimal(cells.type) and not column.categorical:
                carried[exact_copy_name(name)] = arrays.single(cells)
        else:
            # Without dictionaries, which depend on how the files were split.
            carried[name] = arrays.single(cells.cast(arrays.plain_type(cells.type)))
    if carried:
        stripe.carried = arrays.table_of(carried)
    return stripe


def exact_copy_name(name: str) -> str:
    """Decimals are carried too, since they can have more digits than a float."""
    return f"__exact__{name}"


def _numbers(
    cells: pa.ChunkedArray, column: Column, options: ColumnSettings
) -> tuple[np.ndarray, np.ndarray]:
    stored = np.empty(len(cells), column.dtype)
    if column.missing and arrays.stored_dtype(arrays.plain_type(cells.type)) is None:
        gaps = np.ones(len(cells), bool)
    else:
        gaps, start = np.empty(len(cells), bool), 0
        for chunk in cells.chunks if cells.num_chunks < 8 else [arrays.single(cells)]:
            rows = slice(start, start := start + len(chunk))
            found, gaps[rows] = values.numbers(chunk, options)
            # In `conform`, a column with nothing observed can have any type.
            if not gaps[rows].all():
                stored[rows] = found
    stored[np.flatnonzero(gaps)] = column.gap_value
    return stored, gaps


def _codes(cells: pa.ChunkedArray, column: Column, options: ColumnSettings) -> tuple[np.ndarray, np.ndarray]:
    positions, labels = values.labels(arrays.single(cells), options)
    code_of = {None: -1} | {label: code for code, label in enumerate(column.levels)}
    codes = np.array([code_of.get(label, -2) for label in labels], column.dtype).take(positions)
    if codes.min(initial=0) == -2:
        raise InputError(f"Column {column.name!r} changed while the table was being read; run again.")
    return codes, codes < 0

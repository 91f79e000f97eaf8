"""From stripes back to tables with the input's names, types and index."""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyarrow import types
lazy import pandas as pd

from micefleet.schema import Column, Schema, Stripe
from micefleet.tables import arrays
from micefleet.tables.stripes import exact_copy_name, saved_layout


def to_arrow(schema: Schema, stripe: Stripe) -> pa.Table:
    """The stripe's rows with the input's Arrow types. Index levels are columns."""
    layout = saved_layout(schema.original["types"])
    columns = []
    for field in layout:
        name = field.name
        if stripe.start == stripe.stop and name not in stripe.values:
            columns.append(pa.nulls(0, field.type))
        elif name in schema and schema[name].modelled:
            restore = _labels if schema[name].categorical else _numbers
            columns.append(restore(schema[name], stripe, field.type))
        else:
            assert stripe.carried is not None
            columns.append(arrays.cast(arrays.single(stripe.carried[name]), field.type))
    if noted := schema.original.get("pandas_metadata"):
        layout = layout.with_metadata({"pandas": json.dumps(noted)})
    return pa.Table.from_arrays(columns, schema=layout)


def to_pandas(schema: Schema, stripes: Sequence[Stripe]) -> pd.DataFrame:
    """Consecutive stripes as one DataFrame with the input's index, labels and dtypes."""
    from micefleet.tables import frames

    table = arrays.stack([to_arrow(schema, stripe) for stripe in stripes])
    first, step, name = schema.original.get("range", (0, 1, None))
    rows = pd.RangeIndex(first + step * stripes[0].start, first + step * stripes[-1].stop, step, name=name)
    if "frame" in schema.original:
        frame = frames.frame_from_arrow(table, schema.original["frame"], rows)
    else:
        frame = table.to_pandas(use_threads=table.num_rows > 100_000)
        if frame.shape[1] == table.num_columns:
            frame.index = rows
    # The same dtype for every stripe, whether or not it has one of the gaps that stay.
    for name in schema.original["gappy"]:
        cells, position = table[name], schema.positions[name]
        if types.is_integer(cells.type) or types.is_boolean(cells.type):
            dtype = frame.dtypes.iloc[position]
            if isinstance(dtype, np.dtype) and not (dtype.kind == "O" and "frame" in schema.original):
                frame.isetitem(position, frames.nullable(cells).array)
    return frame


def _labels(column: Column, stripe: Stripe, arrow_type: pa.DataType) -> pa.Array:
    labels = (
        pa.array(column.levels).cast(arrays.plain_type(arrow_type))
        if column.levels
        else pa.nulls(0, arrays.plain_type(arrow_type))
    )
    codes = arrays.from_numpy(stripe.values[column.name], stripe.gaps.get(column.name))
    if not types.is_dictionary(arrow_type):
        return labels.take(codes)
    codes = codes.cast(arrow_type.index_type)
    return pa.DictionaryArray.from_arrays(codes, labels, ordered=arrow_type.ordered, safe=False)


def _numbers(column: Column, stripe: Stripe, arrow_type: pa.DataType) -> pa.Array:
    stored, gaps = stripe.values[column.name], stripe.gaps.get(column.name)
    if not len(stored):
        return pa.nulls(0, arrow_type)
    if types.is_decimal(arrow_type):
        return _decimals(column, stripe, arrow_type)
    if types.is_time(arrow_type):
        ticks = stored.view(np.int64).clip(0, round(arrays.SECONDS_PER_DAY / column.unit) - int(column.step))
        return arrays.from_numpy(ticks.astype(f"i{arrow_type.byte_width}"), gaps).view(arrow_type)
    array = arrays.from_numpy(stored, gaps)
    return array if array.type == arrow_type else array.cast(arrow_type, safe=False)


def _decimals(column: Column, stripe: Stripe, arrow_type: pa.DataType) -> pa.Array:
    """Observed cells from their exact copy, and imputed ones rounded to the type's scale and range."""
    import pyarrow.compute as pc

    stored = stripe.values[column.name]
    largest = 10.0 ** (arrow_type.precision - arrow_type.scale) * (
        1 - max(1e-14, 10.0**-arrow_type.precision)
    )
    drawn = arrays.from_numpy(np.nan_to_num(stored).clip(-largest, largest), stripe.gaps.get(column.name))
    drawn = drawn.cast(arrow_type, safe=False)
    if stripe.carried is None or exact_copy_name(column.name) not in stripe.carried.column_names:
        return drawn
    exact = arrays.single(stripe.carried[exact_copy_name(column.name)]).cast(arrow_type)
    return pc.if_else((arrays.to_numpy(exact) == stored) & ~arrays.nulls_of(exact), exact, drawn)

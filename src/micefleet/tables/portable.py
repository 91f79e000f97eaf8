"""Tables as Parquet and CSV that other programs read: Spark takes fewer types than Arrow has."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from micefleet.errors import InputError
from micefleet.tables import arrays
from micefleet.tables.parquet import without_dtypes

#: Signed numbers are left alone: a spreadsheet does not run them.
_FORMULA, _NUMBER = r"^(\s*[=+\-@]|[\t\r])", r"^[+-]?[\d.]+([eE][+-]?\d+)?$"
_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_SIGNED = {pa.uint8(): pa.int16(), pa.uint16(): pa.int32(), pa.uint32(): pa.int64()}


def portable_type(kind: pa.DataType, lake: bool) -> pa.DataType:
    """The nearest type that Spark reads from Parquet or, with `lake`, that Delta and Iceberg have too."""
    if isinstance(kind, pa.BaseExtensionType):
        # Only Arrow's own extensions become types of Parquet.
        keep = not lake and not kind.extension_name.startswith("arrow.")
        return kind if keep else portable_type(kind.storage_type, lake)
    if types.is_dictionary(kind):
        values = portable_type(kind.value_type, lake)
        return kind if values == kind.value_type and not lake else values
    if types.is_struct(kind):
        return pa.struct([each.with_type(portable_type(each.type, lake)) for each in kind])
    if types.is_map(kind):
        return pa.map_(portable_type(kind.key_type, lake), portable_type(kind.item_type, lake))
    if types.is_nested(kind):
        values = portable_type(kind.value_type, lake)
        return kind if values == kind.value_type and not lake else pa.list_(values)
    if types.is_timestamp(kind) and (lake or kind.unit == "ns"):
        return pa.timestamp("us", kind.tz and ("UTC" if lake else kind.tz))
    if types.is_time(kind) or (types.is_decimal(kind) and kind.precision > 38):
        return pa.string()
    if types.is_float16(kind):
        return pa.float32()
    return _lake_type(kind) if lake else kind


def _lake_type(kind: pa.DataType) -> pa.DataType:
    if types.is_unsigned_integer(kind):
        return _SIGNED.get(kind, pa.decimal128(20))
    if types.is_decimal(kind):
        return pa.decimal128(kind.precision, kind.scale)
    if types.is_duration(kind):
        return pa.float64()
    if types.is_date(kind):
        return pa.date32()
    if "binary" in str(kind):
        return pa.binary()
    return pa.string() if arrays.is_text(kind) else kind


def portable(table: pa.Table, lake: bool) -> pa.Table:
    import pyarrow.compute as pc

    changed = set()
    for position, (field, column) in enumerate(zip(table.schema, table.columns, strict=True)):
        if (kind := portable_type(field.type, lake)) == field.type:
            continue
        cells = arrays.single(column).cast(arrays.plain_type(field.type))
        if types.is_duration(cells.type):
            cells = pc.divide(cells.view(pa.int64()).cast(kind, safe=False), _PER_SECOND[cells.type.unit])
        elif has_nanoseconds(cells.type):
            cells = pc.subtract(cells, nanoseconds(cells).cast(pa.int64()).view(pa.duration("ns")))
        try:
            table = table.set_column(position, field.name, cells.cast(kind))
        except pa.ArrowInvalid, pa.ArrowNotImplementedError:
            raise InputError(
                f"Column {field.name!r} is {field.type}, and Spark reads no type that holds its values; "
                "export as CSV."
            ) from None
        changed.add(field.name)
    if changed and (noted := (table.schema.metadata or {}).get(b"pandas")):
        return table.replace_schema_metadata(
            {"pandas": json.dumps(without_dtypes(json.loads(noted), changed))}
        )
    return table


def has_nanoseconds(kind: pa.DataType) -> bool:
    return types.is_timestamp(plain := arrays.plain_type(kind)) and plain.unit == "ns"


def nanoseconds(times: pa.Array | pa.ChunkedArray) -> pa.Array:
    """What is left of each time beyond its microseconds."""
    times = arrays.single(times).cast(arrays.plain_type(times.type))
    return arrays.from_numpy((arrays.to_numpy(times).view("i8") % 1000).astype("i2"), arrays.nulls_of(times))


def as_parquet(table: pa.Table) -> memoryview:
    sink = pa.BufferOutputStream()
    # Trying a dictionary on measurements takes most of the writer's time, and saves nothing.
    repeating = [f.name for f in table.schema if not types.is_floating(f.type)]
    pq.write_table(table, sink, use_dictionary=repeating)
    return memoryview(sink.getvalue()).cast("B")


def as_csv(table: pa.Table) -> memoryview:
    from pyarrow import csv

    sink, names = pa.BufferOutputStream(), _inert(pa.array(table.column_names)).to_pylist()
    csv.write_csv(pa.table([_for_csv(arrays.single(column)) for column in table.columns], names), sink)
    return memoryview(sink.getvalue()).cast("B")


def _for_csv(array: pa.Array) -> pa.Array:
    if types.is_dictionary(array.type):
        return _for_csv(array.dictionary).take(array.indices)
    if types.is_duration(array.type):
        return pa.array(array.to_pandas().astype("string"))
    if arrays.is_text(array.type):
        return _inert(array)
    if (
        arrays.stored_dtype(array.type) is not None
        or types.is_boolean(array.type)
        or types.is_null(array.type)
    ):
        return array
    return _inert(pa.array([_as_text(cell) for cell in array.to_pylist()], pa.string()))


def _as_text(cell: object) -> str | None:
    if isinstance(cell, bytes):
        return cell.hex()
    if isinstance(cell, list | dict):
        return json.dumps(cell, default=_as_text, ensure_ascii=False)
    return None if cell is None else str(cell)


def _inert(texts: pa.Array) -> pa.Array:
    """An apostrophe before text that a spreadsheet would run as a formula."""
    import pyarrow.compute as pc

    risky = pc.match_substring_regex(texts, _FORMULA)
    if not pc.any(risky).as_py():
        return texts
    risky = pc.and_not(risky, pc.match_substring_regex(texts, _NUMBER))
    return pc.if_else(risky, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)

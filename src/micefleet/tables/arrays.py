"""Between Arrow and NumPy by way of buffers, since pyarrow's own conversions import pandas."""

import base64
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

SECONDS_PER_DAY = 86_400


def plain_type(arrow_type: pa.DataType) -> pa.DataType:
    return arrow_type.value_type if types.is_dictionary(arrow_type) else arrow_type


def is_text(arrow_type: pa.DataType) -> bool:
    return (
        types.is_string(arrow_type) or types.is_large_string(arrow_type) or types.is_string_view(arrow_type)
    )


def stored_dtype(arrow_type: pa.DataType) -> np.dtype | None:
    """The dtype that holds a column of numbers or times; None for any other column."""
    if types.is_integer(arrow_type):
        return np.dtype(f"{'i' if types.is_signed_integer(arrow_type) else 'u'}{arrow_type.byte_width}")
    if types.is_floating(arrow_type):
        return np.dtype(f"f{max(4, arrow_type.byte_width)}")
    if types.is_decimal(arrow_type):
        return np.dtype(np.float64)
    if types.is_date(arrow_type):
        return np.dtype("M8[s]")
    if types.is_timestamp(arrow_type):
        return np.dtype(f"M8[{arrow_type.unit}]")
    if types.is_duration(arrow_type) or types.is_time(arrow_type):
        return np.dtype(f"m8[{arrow_type.unit}]")
    return None


def is_storable(arrow_type: pa.DataType) -> bool:
    """Whether Parquet, in which carried columns are kept, has a form for this type."""
    try:
        pq.ParquetWriter(pa.BufferOutputStream(), pa.schema([("cells", arrow_type)])).close()
    except pa.ArrowException:
        return False
    return True


def single(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    if column.num_chunks == 0:
        return pa.nulls(0, column.type)
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def cast(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Like `Array.cast`, but also to dictionaries, and from a column of nulls of any type."""
    if array.type == target:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), target)
    if not types.is_dictionary(target):
        return array.cast(target)
    encoded = array.dictionary_encode()
    indices, labels = encoded.indices.cast(target.index_type), encoded.dictionary.cast(target.value_type)
    return pa.DictionaryArray.from_arrays(indices, labels, ordered=target.ordered, safe=False)


def nulls_of(array: pa.Array) -> np.ndarray:
    if array.null_count in (0, len(array)):
        return np.full(len(array), array.null_count > 0)
    return ~_bits(array, 0)


def trues_of(array: pa.Array) -> np.ndarray:
    """Where a boolean array is true, and not null."""
    return _bits(array, 1) & ~nulls_of(array) if len(array) else np.zeros(0, bool)


def _bits(array: pa.Array, buffer: int) -> np.ndarray:
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)[array.offset // 8 :][: len(array) // 8 + 2]
    return np.unpackbits(packed, bitorder="little")[array.offset % 8 :][: len(array)].view(bool)


def to_numpy(array: pa.Array) -> np.ndarray:
    """Numbers or times in their stored dtype, with anything at all in place of nulls. May be read-only."""
    dtype = stored_dtype(array.type)
    assert dtype is not None
    if array.null_count == len(array):
        return np.zeros(len(array), dtype)
    if types.is_decimal(array.type):
        # By way of text, because the direct cast can miss the nearest float.
        array = array.cast(pa.string()).cast(pa.float64())
    elif types.is_float16(array.type):
        array = array.cast(pa.float32())
    elif types.is_date(array.type):
        array = array.cast(pa.timestamp("s"))
    elif types.is_time32(array.type):
        array = array.view(pa.int32()).cast(pa.int64())
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def from_numpy(values: np.ndarray, gaps: np.ndarray | None = None) -> pa.Array:
    """Numbers or times as Arrow's nearest type, sharing their memory."""
    validity = None if gaps is None else pa.py_buffer(np.packbits(~gaps, bitorder="little"))
    content = pa.py_buffer(np.ascontiguousarray(values).view(np.uint8))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, content])


def from_texts(texts: Iterable[str]) -> pa.Array:
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(encoded), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


def chosen(array: pa.Array, rows: np.ndarray) -> pa.Array:
    """`array[rows]`, for positions or a mask."""
    return array.take(from_numpy(np.flatnonzero(rows) if rows.dtype == bool else rows))


def table_of(columns: dict[str, pa.Array]) -> pa.Table:
    return pa.Table.from_arrays(list(columns.values()), names=list(columns))


def stack(tables: Sequence[pa.Table]) -> pa.Table:
    return tables[0] if len(tables) == 1 else pa.concat_tables(tables)


def to_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def from_bytes(content: bytes) -> pa.Table:
    return pa.ipc.open_stream(content).read_all()


def schema_to_text(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def schema_from_text(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))

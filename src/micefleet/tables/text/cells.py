"""Text cells to typed values.

A piece is first *settled*: a column of plain numbers or ISO times is converted at once, and any other
becomes a dictionary, so that the work on its spellings is done once for each distinct cell.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from micefleet.schema import Spellings
from micefleet.tables import arrays
from micefleet.tables.text.dates import parse_dates

#: What programs write for a gap. These are gaps in text columns too.
_MACHINE_MARKS = r"NULL NaN nan <NA> NaT \N . ? #N/A #NULL! #DIV/0! #VALUE! #NUM! #REF! #NAME?"
MACHINE_MARKS = tuple(_MACHINE_MARKS.split())
#: Gaps among numbers and dates, and perhaps among text.
NA_MARKS = ("NA", "N/A", "n/a")
_OTHER_MARKS = "na Na N/a n.a. N.A. null Null NAN Nan -nan None - -- .. \u2013 \u2014"
GAP_MARKS = (*MACHINE_MARKS, *NA_MARKS, *_OTHER_MARKS.split())
TEXT = pa.dictionary(pa.int32(), pa.string())
TYPES = {
    "empty": pa.float64(),
    "integer": pa.int64(),
    "unsigned": pa.uint64(),
    "fraction": pa.float64(),
    "boolean": pa.bool_(),
    "time": pa.timestamp("us"),
    "zoned": pa.timestamp("us", "UTC"),
    "fine time": pa.timestamp("ns"),
    "fine zoned": pa.timestamp("ns", "UTC"),
    "text": TEXT,
    "varied text": pa.string(),
}
_PROBE = 40
_PLAIN = (
    (pa.int64(), re.compile(r"-?\d{1,18}")),
    (TYPES["time"], re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.]+)?")),
    (TYPES["zoned"], re.compile(r"\d{4}-\d\d-\d\d[T ][\d:.]+(Z|[-+][\d:]+)")),
)
_FRACTION = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?")
_SHOWS_DECIMAL_POINT = re.compile(r"-?(0|\d{4,})\.\d+|-?\d+\.(\d\d?|\d{4,})")


def without_blank_rows(table: pa.Table, nulls_are_blank: bool) -> pa.Table:
    """A row of dashes, such as a rule below the header, is blank too."""
    blank = None
    for column in map(arrays.single, table.columns):
        found = column if blank is None else arrays.chosen(column, blank)
        empty = arrays.nulls_of(found) & nulls_are_blank
        if types.is_string(found.type):
            empty |= among(pc.utf8_trim(found, " \t\u00a0-"), [""])
        blank = np.flatnonzero(empty) if blank is None else blank[empty]
        if not len(blank):
            return table
    kept = np.delete(np.arange(table.num_rows), blank)  # type: ignore[arg-type]
    return table.take(arrays.from_numpy(kept)).replace_schema_metadata({"blank": str(len(table) - len(kept))})


def blank_rows(table: pa.Table) -> int:
    """How many were left out of this table."""
    return int((table.schema.metadata or {}).get(b"blank", 0))


def settle(table: pa.Table, coded: frozenset[str], as_text: frozenset[str] = frozenset()) -> pa.Table:
    """A converted column notes in its metadata which gap marks it had.

    In the `coded` columns 250.10 may differ from 250.1, so their fractions stay text.
    """
    fields, columns = [], []
    for name, column in zip(table.column_names, table.columns, strict=True):
        array, marks = arrays.single(column), None
        if types.is_string(array.type):
            plain = None if name in as_text else _plain(array, fractions=name not in coded)
            array, marks = plain or (array.dictionary_encode(), None)
        fields.append(pa.field(name, array.type, metadata={"marks": json.dumps(marks)} if marks else None))
        columns.append(array)
    return pa.Table.from_arrays(columns, schema=pa.schema(fields, table.schema.metadata))


def are_fractions(cells: list[str]) -> bool:
    """Whether these are all plain numbers, and the point in one of them cannot be a thousands mark."""
    return all(map(_FRACTION.fullmatch, cells)) and any(map(_SHOWS_DECIMAL_POINT.fullmatch, cells))


def _plain(texts: pa.Array, fractions: bool = True) -> tuple[pa.Array, dict[str, int]] | None:
    probe = [c for c in texts[: 50 * _PROBE].drop_null()[:_PROBE].to_pylist() if c and c not in GAP_MARKS]
    target = next((kind for kind, pattern in _PLAIN if all(map(pattern.fullmatch, probe))), None)
    target = pa.float64() if fractions and are_fractions(probe) else target
    if not probe or target is None:
        return None
    offsets = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, 4 * texts.offset)
    content, lengths = np.frombuffer(texts.buffers()[2], np.uint8), np.diff(offsets)
    first, second = content.take(offsets[:-1], mode="clip"), content.take(offsets[:-1] + 1, mode="clip")
    if ((first == ord("0")) & (second != ord(".")) & (lengths > 1)).any():
        return None
    marks: dict[str, int] = {}
    last = content.take(offsets[1:] - 1, mode="clip")
    gaps = lengths == 0
    if len(odd := np.flatnonzero((last - np.uint8(ord("0")) > 9) & ~gaps)):
        marked = odd[among(arrays.chosen(texts, odd), GAP_MARKS)]
        counted = arrays.chosen(texts, marked).value_counts().to_pylist()
        marks, gaps[marked] = {each["values"]: each["counts"] for each in counted}, True
    validity = pa.py_buffer(np.packbits(~(gaps | arrays.nulls_of(texts)), bitorder="little"))
    texts = pa.StringArray.from_buffers(len(texts), pa.py_buffer(offsets), texts.buffers()[2], validity)
    try:
        return texts.cast(target), marks
    except pa.ArrowInvalid:
        return None


def settled_wrongly(table: pa.Table, spellings: Spellings) -> frozenset[str]:
    """The columns that were converted in this piece to a type that the whole table does not bear out."""
    known = (field for field in table.schema if field.name in spellings)
    return frozenset(field.name for field in known if not _fits(field.type, spellings[field.name]))


def _fits(found: pa.DataType, spelling: dict[str, Any]) -> bool:
    widened = found == pa.int64() and spelling["type"] in ("fraction", "unsigned", "empty")
    return widened or found in (pa.string(), TEXT, TYPES[spelling["type"]])


def decode(table: pa.Table, spellings: Spellings) -> pa.Table:
    decoded = dict(zip(table.column_names, table.columns, strict=True))
    for name, cells in decoded.items():
        if name in spellings:
            # Joining is worth a copy only for text that is yet to be settled.
            chunks = [arrays.single(cells)] if types.is_string(cells.type) else cells.chunks
            decoded[name] = pa.chunked_array([_decode(chunk, spellings[name]) for chunk in chunks])
    return arrays.table_of(decoded)


def encoded(texts: pa.Array) -> pa.Array:
    plain = texts.cast(pa.large_string()) if types.is_string_view(texts.type) else texts
    return plain.dictionary_encode().cast(TEXT)


def among(texts: pa.Array, listed: Iterable[str]) -> np.ndarray:
    return arrays.trues_of(pc.is_in(texts, arrays.from_texts(listed)))


def _without(array: pa.Array, gaps: pa.Array) -> pa.Array:
    return pc.if_else(gaps, pa.nulls(1, array.type)[0], array)


def _decode(array: pa.Array, spelling: dict[str, Any]) -> pa.Array:
    target, gaps = TYPES.get(spelling["type"], array.type), spelling["gaps"]
    if spelling["type"] == "own":
        return without_codes(array, gaps)
    is_text = target in (TEXT, pa.string())
    if spelling["type"] == "empty" or (
        array.null_count == len(array) and not types.is_dictionary(array.type)
    ):
        return pa.nulls(len(array), target)
    if types.is_string(array.type):
        plain, _ = (None if is_text else _plain(array)) or (None, {})
        array = plain if plain is not None and _fits(plain.type, spelling) else array
    if arrays.is_text(arrays.plain_type(array.type)):
        array = encoded(array)
        marks = ["", *gaps, *(() if is_text else GAP_MARKS)]
        texts = pc.utf8_trim_whitespace(array.dictionary)
        texts = _without(texts, pc.is_in(texts, arrays.from_texts(marks)))
        if target == pa.string():
            return texts.take(array.indices)
        if target == TEXT:
            if variants := spelling["labels"]:
                places = pc.index_in(texts, arrays.from_texts(variants))
                texts = pc.coalesce(arrays.from_texts(variants.values()).take(places), texts)
            if texts.equals(array.dictionary):
                return array
            labels = texts.dictionary_encode()
            indices = labels.indices.take(array.indices)
            return pa.DictionaryArray.from_arrays(indices, labels.dictionary, safe=False)
        array = _convert(texts, target, spelling).take(array.indices)
    return without_codes(array.cast(target, safe=False), () if types.is_boolean(target) else gaps)


def without_codes(array: pa.Array, codes: Iterable[str]) -> pa.Array:
    """Numbers or times, less those that stand for a gap."""
    for code in codes:
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            array = _without(array, pc.equal(array, arrays.from_texts([code]).cast(array.type)[0]))
    return array


def _convert(texts: pa.Array, target: pa.DataType, spelling: dict[str, Any]) -> pa.Array:
    if types.is_boolean(target):
        return pc.match_like(texts, "true", ignore_case=True)
    if types.is_timestamp(target):
        dates = parse_dates(texts, spelling["day_first"], spelling["date_format"])
        ticks = 1000 * dates.microseconds + dates.nanoseconds if target.unit == "ns" else dates.microseconds
        return arrays.from_numpy(ticks, ~dates.valid).view(target)
    grouping = "," if spelling["decimal"] == "." else "."
    bare = pc.replace_substring_regex(texts, f"^\\+|[{grouping} '\u2019\u00a0\u202f]", "")
    return pc.replace_substring(pc.replace_substring(bare, ",", "."), "\u2212", "-").cast(target)

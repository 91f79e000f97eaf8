"""JSON lines. Only a full reading tells their types, so the client keeps a copy on its disk."""

import codecs
from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa
from pyarrow import json, types

from micefleet.tables.files import File, partition_types, with_partition
from micefleet.tables.source import Source, common_layout
from micefleet.tables.spool import Spool, SpooledPiece

_BLOCK_BYTES = 32_000_000
_TIMES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]


def open_json(name: str, files: list[File]) -> Source:
    spool, pieces = Spool(), []
    for file in files:
        with file.read_as("JSON lines", remedy="give each line one object, and each field one type"):
            pieces += [spool.keep(with_partition(_parsed(block), file), file.key) for block in _blocks(file)]
    layout, folders = common_layout([piece.schema for piece in pieces]), partition_types(files)
    kinds = [
        folders.get(f.name) or (_as_times(f.name, pieces) if f.type == pa.string() else f.type)
        for f in layout
    ]
    return Source(name, [*pieces], pa.schema(zip(layout.names, kinds, strict=True)))


def _blocks(file: File) -> Iterator[bytes]:
    stream = file.unpacked()
    held = stream.read(_BLOCK_BYTES).removeprefix(codecs.BOM_UTF8)
    while held:
        more = stream.read(_BLOCK_BYTES)
        end = held.rfind(b"\n") + 1 if more else len(held)
        if (block := held[:end]).strip():
            yield block
        held = held[end:] + more


def _parsed(block: bytes) -> pa.Table:
    """With times left as text: Arrow would drop their zones, and judge them by this block alone."""
    whole = json.ReadOptions(block_size=len(block) + 1)
    table = json.read_json(pa.BufferReader(block), whole)
    if times := [(field.name, pa.string()) for field in table.schema if types.is_timestamp(field.type)]:
        as_text = json.ParseOptions(explicit_schema=pa.schema(times))
        table = json.read_json(pa.BufferReader(block), whole, as_text).select(table.column_names)
    table.validate(full=True)
    return table


def _as_times(name: str, pieces: list[SpooledPiece]) -> pa.DataType:
    """The type of time that all of a column's text is, or else text."""
    for kind in _TIMES:
        with suppress(pa.ArrowInvalid):
            for piece in pieces:
                if name in piece.schema.names:
                    piece.read(0, piece.rows, {}, True)[name].cast(kind)
            return kind
    return pa.string()

"""Parquet files, alone or in folders."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from micefleet.schema import Spellings
from micefleet.tables import arrays
from micefleet.tables.cache import BUDGET_BYTES, CACHE
from micefleet.tables.files import File, with_folders, with_partition
from micefleet.tables.source import Piece, Source, check_names, common_layout
from micefleet.tasks import Mapper

_FILES_PER_TASK = 64
_SMALL_PIECE_BYTES = 16_000_000
_WINDOW_BYTES = 64_000_000
# As nanoseconds, a timestamp from Spark such as 9999-12-31 would wrap round.
_open = partial(pq.ParquetFile, coerce_int96_timestamp_unit="us")


@dataclass(frozen=True)
class ParquetPiece:
    """Whole row groups, or a window of one that is too large to hold."""

    file: File
    groups: tuple[int, ...]
    rows: int
    #: Of a window: its number, and the rows in a full one.
    window: tuple[int, int] | None = None
    #: Whether the whole table fits the cache, so that it need be decoded only once.
    small_table: bool = False

    @property
    def file_name(self) -> str:
        return self.file.key

    def cut(self, start: int, stop: int) -> tuple[Piece, int, int]:
        return self, start, stop

    def read(self, start: int, stop: int, spellings: Spellings, again: bool) -> pa.Table:
        taking = 0 if again and self.small_table else stop - start
        return CACHE.recall(self, self._decode, taking).slice(start, stop - start)

    def _decode(self) -> pa.Table:
        with self.file.read_as("Parquet"):
            if self.window is None:
                threads = self.rows > 300_000
                return with_partition(
                    reader_of(self.file).read_row_groups(self.groups, use_threads=threads), self.file
                )
            number, rows = self.window
            with CACHE.cursor((self.file, self.groups), number, lambda: self._windows(rows)) as cursor:
                while cursor.position <= number:
                    window = next(cursor.stream)
                    cursor.position += 1
            return with_partition(window, self.file)

    def _windows(self, rows: int) -> Iterator[pa.Table]:
        reader = _open(self.file.open(), buffer_size=1 << 20, pre_buffer=False)
        # Batches end early where a dictionary changes.
        held = reader.schema_arrow.empty_table()
        for batch in reader.iter_batches(rows, self.groups, use_threads=False):
            held = pa.concat_tables([held, pa.Table.from_batches([batch])])
            if held.num_rows >= rows:
                yield held.slice(0, rows)
                held = held.slice(rows)
        yield held


@lru_cache(maxsize=4)
def _footer(file: File) -> pq.FileMetaData:
    return pq.ParquetFile(file.open()).metadata


def reader_of(file: File) -> pq.ParquetFile:
    footer = _footer(file) if file.size > _SMALL_PIECE_BYTES else None
    return _open(file.open(), metadata=footer, pre_buffer=not file.folder.is_local)


def _description(file: File) -> tuple[pq.FileMetaData, pa.Schema]:
    with file.read_as("Parquet"):
        reader = reader_of(file)
        return reader.metadata, reader.schema_arrow


def _has_rows(footer: pq.FileMetaData) -> bool:
    """By the row groups, since some writers leave the file's own count at 0."""
    return any(footer.row_group(number).num_rows for number in range(footer.num_row_groups))


def open_parquet(name: str, files: list[File], mapper: Mapper) -> Source:
    batches = [files[first : first + _FILES_PER_TASK] for first in range(0, len(files), _FILES_PER_TASK)]
    pieces: list[ParquetPiece] = []
    schemas: list[pa.Schema] = []
    size = 0
    for found_pieces, found_schemas, found_size in mapper(survey, batches):
        pieces += found_pieces
        schemas += [schema for schema in found_schemas if schema not in schemas]
        size += found_size
    if len(schemas) > 1:
        schemas = [schema for found in mapper(_observed_schemas, batches) for schema in found]
    layout, small = with_folders(common_layout(schemas), files), size <= BUDGET_BYTES
    source = Source(name, [replace(piece, small_table=small) for piece in pieces], layout)
    adopt_pandas_metadata(source, schemas)
    return source


def adopt_pandas_metadata(source: Source, schemas: list[pa.Schema]) -> None:
    """Take the index and dtypes from what pandas noted when it wrote the table."""
    described = next((schema for schema in schemas if b"pandas" in (schema.metadata or {})), None)
    patchy = {name for name in source.layout.names if any(name not in schema.names for schema in schemas)}
    # pandas stores an unnamed index only in those files where it is not a range.
    source.layout = pa.schema(
        [f for f in source.layout if not (f.name in patchy and f.name.startswith("__index_level_"))]
    )
    if described is None:
        return
    widened = {
        f.name
        for f in described
        if f.name in source.layout.names
        and arrays.plain_type(f.type) != arrays.plain_type(source.layout.field(f.name).type)
    }
    noted = without_dtypes(json.loads(described.metadata[b"pandas"]), widened)
    for level in noted["index_columns"]:
        if isinstance(level, dict):
            if len(range(level["start"], level["stop"], level["step"])) == source.rows:
                source.original["range"] = [level["start"], level["step"], level["name"]]
        elif level in source.layout.names:
            source.index.append(level)
    source.chosen_orders = {
        c.get("field_name") for c in noted["columns"] if c["pandas_type"] == "categorical"
    }
    source.original["pandas_metadata"] = {**noted, "index_columns": source.index}


def without_dtypes(noted: dict[str, Any], names: set[str]) -> dict[str, Any]:
    """pandas' note, silent on the dtypes of columns that no longer have the type it saw."""
    columns = [{**c, "numpy_type": "object"} if c.get("field_name") in names else c for c in noted["columns"]]
    return {**noted, "columns": columns}


def survey(files: list[File]) -> tuple[list[ParquetPiece], list[pa.Schema], int]:
    """The files' pieces, their distinct schemas, and about how many bytes they decode to."""
    pieces: list[ParquetPiece] = []
    schemas: list[pa.Schema] = []
    total = 0
    for file in files:
        footer, schema = _description(file)
        if _has_rows(footer) and schema not in schemas:
            check_names(schema.names, str(file))
            schemas.append(schema)
        held = _SMALL_PIECE_BYTES
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            rows, size = group.num_rows, max(group.total_byte_size, 8 * group.num_rows * group.num_columns)
            total += size
            if size > BUDGET_BYTES:
                full = max(1, rows * _WINDOW_BYTES // size)
                for window, first in enumerate(range(0, rows, full)):
                    pieces.append(ParquetPiece(file, (number,), min(full, rows - first), (window, full)))
            elif held + size < _SMALL_PIECE_BYTES:
                pieces[-1] = ParquetPiece(file, (*pieces[-1].groups, number), pieces[-1].rows + rows)
                size += held
            else:
                pieces.append(ParquetPiece(file, (number,), rows))
            held = size
    return pieces, schemas, total


def _observed_schemas(files: list[File]) -> list[pa.Schema]:
    """Distinct schemas, with no type for a column that is all null, since its writer had to guess one."""
    schemas: list[pa.Schema] = []
    for file in files:
        footer, schema = _description(file)
        groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        for leaf in range(footer.num_columns):
            counts = [group.column(leaf).statistics for group in groups]
            empty = all(count and count.has_null_count and not count.num_values for count in counts)
            position = schema.get_field_index(footer.schema.column(leaf).path)
            if empty and position >= 0:
                schema = schema.set(position, schema[position].with_type(pa.null()))
        if _has_rows(footer) and schema not in schemas:
            schemas.append(schema)
    return schemas

"""Choosing the reader for whatever the user passed as a table."""

import os
import re
from typing import Any

import pyarrow as pa
import xxhash

from micefleet.errors import InputError
from micefleet.locations import Location
from micefleet.settings import Settings
from micefleet.settings.read_options import Reading
from micefleet.tables.files import File, find_files
from micefleet.tables.lake import reading as lake
from micefleet.tables.lake.addresses import Address, enclosing_table, locate
from micefleet.tables.parquet import adopt_pandas_metadata, open_parquet
from micefleet.tables.source import HeldPiece, Source, check_names, common_layout
from micefleet.tables.sql import check_database, is_database, open_database
from micefleet.tasks import Mapper

#: How files with no suffix begin.
_BEGINNINGS = {"parquet": rb"PAR1", "orc": rb"ORC[^ -~]", "json": rb'\s*\[?\s*\{\s*"'}
#: Formats that have no reader here, by the ends of their names and by their first bytes.
_UNREAD = {"Avro": (r"\.avro$", rb"Obj\x01"), "Arrow IPC": (r"\.(feather|arrow)$", rb"ARROW1")}
#: The ends of the names of files that lie beside data. Redshift writes PREFIXmanifest.
_NOTES = (".md", ".yaml", ".yml", ".log", "readme", "readme.txt", "manifest", "manifest.json")


def check_input(path: str | os.PathLike[str], reading: Reading, reach: bool = False) -> Location | None:
    """Refuses an address, or settings, that cannot be read. Returns where it points, unless to a database.

    With `reach`, it also lists the files, reads the table's metadata or has the query planned, and refuses
    an input that is not there. It never reads a row.
    """
    if is_database(text := os.fspath(path)):
        if not (reading.table or reading.query):
            raise InputError(f"{text} is a database; say what to read with read.table or read.query.")
        if reach:
            check_database(text, reading)
        return None
    if reading.table or reading.query:
        raise InputError(
            "read.table and read.query need a database as the input, such as postgresql://HOST/NAME."
        )
    location = locate(text)
    if reach and (table := _table_at(location, reading)):
        lake.plan(table, location, reading.where)
    elif reach:
        find_files(path)
    return location


def open_source(table: Any, settings: Settings, mapper: Mapper) -> Source:
    """Find the rows of a frame, an Arrow table, files, a Delta or Iceberg table, or a database."""
    reading = settings.read
    if not isinstance(table, str | os.PathLike):
        if reading != reading.of_any_rows():
            raise InputError(
                "read.where, read.table and read.query do not apply to a table in memory; leave them out."
            )
        source = _open_frame(table)
    elif not (location := check_input(table, reading)):
        source = open_database(os.fspath(table), reading)
    elif found := _table_at(location, reading):
        source = lake.open_table(found, location, reading.where, mapper)
    else:
        source = _open_files(table, settings, mapper)
    if not source.rows or len(source.layout) == len(source.index):
        lacking = "columns" if source.rows else "rows"
        raise InputError(f"The table is empty: {source.name} has no {lacking}; check the input.")
    check_names([name for name in source.layout.names if name not in source.index], "The table")
    return source


def _table_at(location: Location, reading: Reading) -> Address | None:
    table = enclosing_table([location])
    if reading.format in ("delta", "iceberg") and not (table and table.format == reading.format):
        raise InputError(
            f"There is no {reading.format.title()} table at {location}; check the path and read.format."
        )
    if reading.where and not table:
        raise InputError(
            f"There is no Delta or Iceberg table at {location}, so read.where does not apply; check the "
            "path, or choose files by their folder."
        )
    return table


def _open_frame(table: Any) -> Source:
    classes = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(table).__mro__}
    if ("pandas", "DataFrame") in classes:
        from micefleet.tables.frames import open_pandas

        return open_pandas(table)
    if ("dask", "DataFrame") in classes:
        from micefleet.tables.dask_frames import open_dask

        return open_dask(table)
    if ("polars", "LazyFrame") in classes:
        return _open_frame(table.collect())
    if ("polars", "DataFrame") in classes:
        return _open_arrow(table.to_arrow(), "Polars DataFrame")
    if isinstance(table, pa.Table | pa.RecordBatch):
        return _open_arrow(pa.table(table), "Arrow table")
    raise InputError(f"Cannot impute a {type(table).__name__}; pass a DataFrame, an Arrow table or a path.")


def _open_arrow(table: pa.Table, name: str) -> Source:
    check_names(table.column_names, "The table")
    source = Source(name, [HeldPiece(table)], common_layout([table.schema]))
    adopt_pandas_metadata(source, [table.schema])
    return source


def _open_files(path: str | os.PathLike[str], settings: Settings, mapper: Mapper) -> Source:
    name = str(Location.parse(path))
    files = [file for file in find_files(path) if file.size]
    if not files:
        raise InputError(f"The table is empty: {name} holds no bytes; check the export that wrote it.")
    format_name, files = _of_one_format(name, files, settings.read.format)
    if format_name == "parquet":
        source = open_parquet(name, files, mapper)
    elif format_name in ("csv", "excel"):
        from micefleet.tables.text.text_files import open_text

        source = open_text(name, files, format_name, settings, mapper)
    elif format_name == "json":
        from micefleet.tables.json_lines import open_json

        source = open_json(name, files)
    elif format_name == "orc":
        from micefleet.tables.orc import open_orc

        source = open_orc(name, files, mapper)
    else:
        from micefleet.tables.labelled_files import open_labelled

        source = open_labelled(name, files, format_name, settings.read)
    source.stamp = xxhash.xxh3_128_hexdigest(repr([(f.key, f.size, f.version) for f in files]).encode())
    if files[0].folder.is_local and format_name in ("parquet", "csv", "orc"):
        source.local_paths = sorted({str(files[0]), str(files[-1])})
    return source


def _of_one_format(name: str, files: list[File], wanted: str | None) -> tuple[str, list[File]]:
    """The format, and the files that have it. Hive and Athena write data files with no suffix."""
    for notes in (_NOTES, () if wanted == "json" else ".json"):
        files = [file for file in files if not file.key.lower().endswith(notes)] or files
    formats = sorted({file.format for file in files if file.format})
    if wanted:
        return wanted, [file for file in files if file.format in (wanted, None)] or files
    if len(formats) > 1:
        raise InputError(
            f"{name} mixes {' and '.join(formats)} files; choose some with a glob or read.format."
        )
    if formats:
        return formats[0], files
    with files[0].read_as("a table"):
        head = files[0].unpacked().read(64)
    for known, beginning in _BEGINNINGS.items():
        if re.match(beginning, head):
            return known, files
    for unread, (ending, beginning) in _UNREAD.items():
        if re.search(ending, files[0].key.lower()) or re.match(beginning, head):
            raise InputError(
                f"{files[0]} is {unread}, which micefleet does not read; save the table as Parquet, or "
                "load it and pass the DataFrame."
            )
    raise InputError(
        f"Cannot tell the format of {files[0]} from its name; set read.format, for example to csv."
    )

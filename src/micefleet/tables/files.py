"""Finding the files behind a path, folder or glob, and opening them wherever they are."""

import glob
import io
import lzma
import os
import re
import socket
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import obstore
import pyarrow as pa

from micefleet.errors import InputError, private
from micefleet.locations import Entry, Location
from micefleet.tables.lake.addresses import children, enclosing_table

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz", ".zip": "zip"}
_FORMATS = {
    suffix: name
    for name, suffixes in {
        "parquet": ".parquet .parq .pq",
        "csv": ".csv .tsv .tab .psv .txt .dat",
        "json": ".json .jsonl .ndjson",
        "orc": ".orc",
        "excel": ".xlsx .xlsm .xlsb .xls .ods",
        "stata": ".dta",
        "spss": ".sav .zsav",
        "sas": ".sas7bdat .xpt",
    }.items()
    for suffix in suffixes.split()
}
_WILDCARD = re.compile(r"[*?\[]")
_FETCH_WHOLE_BYTES = 1 << 20


@dataclass(frozen=True)
class File:
    folder: Location
    key: str
    size: int
    version: str
    #: Keeps one reading's cached pieces from serving the next, since a coarse clock can hide a change.
    listing: int = field(default_factory=time.monotonic_ns)
    #: The machine that listed the file.
    host: str = field(default_factory=socket.gethostname)

    def __str__(self) -> str:
        return f"{self.folder.url.rstrip('/')}/{self.key}"

    @property
    def compression(self) -> str | None:
        return _COMPRESSIONS.get(PurePosixPath(self.key).suffix.lower())

    @property
    def format(self) -> str | None:
        name = PurePosixPath(self.key.lower())
        return _FORMATS.get((name.with_suffix("") if self.compression else name).suffix)

    @property
    def partition(self) -> dict[str, str | None]:
        """The values that Hive-style folder names give to every row."""
        pairs = (folder.split("=", 1) for folder in self.key.split("/")[:-1] if "=" in folder)
        # DuckDB writes NULL for a gap. Spark, Hive, pandas and Polars, known by their file names, do not.
        hive_style = re.match("part|[0-9a-f]{6}", self.key.rpartition("/")[2])
        gaps = ("__HIVE_DEFAULT_PARTITION__",) if hive_style else ("__HIVE_DEFAULT_PARTITION__", "NULL")
        return {unquote(k): None if v in gaps else unquote(v) for k, v in pairs}

    def open(self) -> pa.NativeFile:
        if self.folder.is_local:
            try:
                return pa.OSFile(str(self))
            except OSError as error:
                raise InputError(f"Cannot open {self}: {os.strerror(error.errno or 0)}.") from None
        if self.size <= _FETCH_WHOLE_BYTES:
            return pa.BufferReader(self.fetch(0, self.size))
        return pa.PythonFile(_RemoteFile(self), "r")

    def unpacked(self) -> Any:
        """A stream of the content, without its compression."""
        if self.compression == "zip":
            archive = zipfile.ZipFile(self.open())
            members = [n for n in archive.namelist() if not n.startswith("__MACOSX") and n[-1] != "/"]
            if len(members) != 1:
                raise InputError(f"{self} holds {len(members)} files rather than one; unpack it.")
            return archive.open(members[0])
        if self.compression == "xz":
            return lzma.LZMAFile(self.open())
        return pa.CompressedInputStream(self.open(), self.compression) if self.compression else self.open()

    def fetch(self, start: int, stop: int) -> bytes:
        """Bytes of an object, from the version that was listed."""
        with self.folder._reaching(self.key) as (store, path):
            reply = obstore.get(store, path, options={"range": (start, stop)})
            found, content = _object_entry(self.key, reply.meta), bytes(reply.bytes())
        self._require_same(found)
        return content

    def _require_same(self, found: Entry | None) -> None:
        def telling(version: str) -> str:
            if not self.folder.is_local:
                # Azure quotes an ETag in a reply, and not in a listing.
                return version.strip('"')
            # Each machine's mount can number the inodes in its own way.
            return version if self.host == socket.gethostname() else version.rpartition("-")[0]

        if not found or (found.size, telling(found.version)) != (self.size, telling(self.version)):
            raise InputError(
                f"{self} changed or vanished while the table was being read; run again once it is written."
            ) from None

    @contextmanager
    def read_as(
        self, format_name: str, *errors: type[Exception], remedy: str = "repair it or set read.format"
    ) -> Iterator[None]:
        """Surrounds every read: refuses a file that has changed, and words a reader's complaints."""
        errors += InputError, OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile
        errors += pa.ArrowInvalid, pa.ArrowNotImplementedError
        try:
            yield
        except errors as error:
            self._require_same(_entry(self.folder, self.key))
            if isinstance(error, InputError):
                raise
            cause = str(error).partition("\n")[0][:200].rstrip(".")
            raise InputError(f"Cannot read {self} as {format_name} ({private(cause)}); {remedy}.") from None
        if self.folder.is_local:
            # After the read, so that a file that is written over in place is noticed too.
            self._require_same(_entry(self.folder, self.key))


class _RemoteFile(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        self._position = self._file.size if size < 0 else min(start + size, self._file.size)
        return self._file.fetch(start, self._position) if self._position > start else b""


def find_files(path: str | os.PathLike[str]) -> list[File]:
    """The files that `path` names, with part-2 before part-10. Marker and hidden files are left out."""
    if not os.fspath(path):
        raise InputError("The input path is empty; name a file, folder or glob.")
    location = Location.parse(path)
    if location.is_local and (link := Path(path)).is_symlink() and link.is_file():
        # The link's own name tells the format.
        location = Location.parse(link.parent) / link.name
    parent, _, name = location.url.rpartition("/")
    if not parent.endswith(":/") and (file := file_at(Location(parent or "/"), name)):
        return [file]
    segments = location.url.split("/")
    fixed = next((n for n, segment in enumerate(segments) if _is_pattern(segments[: n + 1])), len(segments))
    folder, pattern = Location("/".join(segments[:fixed]) or "/"), segments[fixed:]
    found = [
        File(folder, entry.key, entry.size, entry.version)
        for entry in _entries(folder, pattern)
        if not any(_is_hidden(segment) for segment in entry.key.split("/"))
    ]
    if not found:
        raise InputError(f"The input {location} does not exist or holds no files; check the path.")
    if table := enclosing_table(
        {folder / file.key.rpartition("/")[0] for file in found if "/" in file.key}, folder
    ):
        raise InputError(
            f"{location} takes in the {table.format.title()} table {table.root}, whose files include deleted "
            "rows; give that table's own path."
        )
    return sorted(found, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.key))


def file_at(folder: Location, key: str) -> File | None:
    return File(folder, key, entry.size, entry.version) if (entry := _entry(folder, key)) else None


def _is_pattern(segments: list[str]) -> bool:
    return bool(_WILDCARD.search(segments[-1])) and not Path("/".join(segments)).exists()


def _is_hidden(name: str) -> bool:
    return (name.startswith((".", "_", "~$")) and "=" not in name) or name.endswith(("_$folder$", ".crc"))


def _entry(folder: Location, key: str) -> Entry | None:
    if folder.is_local:
        path = Path(folder.url, key)
        try:
            status = path.stat()
        except OSError, ValueError:
            return None
        return Entry(key, status.st_size, f"{status.st_mtime_ns}-{status.st_ino}") if path.is_file() else None
    try:
        with folder._reaching(key) as (store, path_in_store):
            found = obstore.head(store, path_in_store)
    except FileNotFoundError:
        return None
    return _object_entry(key, found)


def _object_entry(key: str, found: Any) -> Entry:
    return Entry(key, found["size"], found["e_tag"] or str(found["last_modified"]))


def _entries(folder: Location, pattern: list[str]) -> list[Entry]:
    if folder.is_local:
        patterns = ["/".join(pattern), "/".join([*pattern, "**"])]
        keys = {key for each in patterns for key in glob.glob(each, root_dir=folder.url, recursive=True)}  # noqa: PTH207
        return [entry for key in keys if (entry := _entry(folder, key))]
    return _matching_objects(folder, pattern)


def _matching_objects(folder: Location, pattern: list[str]) -> list[Entry]:
    """Lists only the folders that the pattern can reach."""
    if not pattern or pattern[0] == "**":
        try:
            return [entry for entry in folder.entries() if _matches(entry.key.split("/"), pattern)]
        except FileNotFoundError:
            return []
    folders, files = children(folder)
    found = [entry for entry in files if _matches([entry.key], pattern)]
    for name in folders:
        if fnmatchcase(name, pattern[0]):
            found += [
                replace(e, key=f"{name}/{e.key}") for e in _matching_objects(folder / name, pattern[1:])
            ]
    return found


def _matches(segments: list[str], pattern: list[str]) -> bool:
    """Whether the pattern names this file, or a folder above it."""
    if not pattern or not segments:
        return not pattern
    if pattern[0] == "**":
        return _matches(segments, pattern[1:]) or _matches(segments[1:], pattern)
    return fnmatchcase(segments[0], pattern[0]) and _matches(segments[1:], pattern[1:])


def partition_types(files: list[File]) -> dict[str, pa.DataType]:
    """Folder names hold integers if all are written as such, and text otherwise."""
    integer: dict[str, bool] = {}
    for file in files:
        for name, value in file.partition.items():
            whole = value is None or bool(re.fullmatch(r"0|-?[1-9]\d{0,17}", value))
            integer[name] = integer.get(name, True) and whole
    return {name: pa.int64() if whole else pa.string() for name, whole in integer.items()}


def with_folders(layout: pa.Schema, files: list[File]) -> pa.Schema:
    """The layout with the columns that only folder names give."""
    return pa.schema([*layout, *(c for c in partition_types(files).items() if c[0] not in layout.names)])


def with_partition(table: pa.Table, file: File) -> pa.Table:
    """The table with the columns that its folder names stand for, as text."""
    for name, value in file.partition.items():
        if name not in table.column_names:
            table = table.append_column(name, pa.repeat(pa.scalar(value, pa.string()), table.num_rows))
    return table

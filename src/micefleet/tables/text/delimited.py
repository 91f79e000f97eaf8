"""CSV files, cut into pieces that workers parse on their own."""

import codecs
import csv
import io
import lzma
import re
import threading
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import dropwhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from micefleet.errors import InputError
from micefleet.settings.reading import Reading
from micefleet.tables.cache import CACHE
from micefleet.tables.files import File, with_partition
from micefleet.tables.source import Piece, Spellings
from micefleet.tables.text import cells
from micefleet.tables.text.header import column_names, find_header

PIECE_BYTES = 8_000_000
_SMALL_BYTES = 200_000
_HEAD_BYTES = 1_000_000
_SNIFFING = threading.Lock()


@dataclass(frozen=True)
class Dialect:
    encoding: str
    separator: str
    names: tuple[str, ...]
    #: The file's bytes up to its first row of data.
    heading: bytes
    #: A space follows each separator.
    spaced: bool
    #: As R writes: text is quoted, and a bare NA is a gap.
    bare_na: bool


@dataclass(frozen=True)
class CsvPiece:
    file: File
    dialect: Dialect
    #: Offsets into the file's text, as UTF-8.
    first_byte: int
    end_byte: int
    rows: int = 0

    @property
    def file_name(self) -> str:
        return self.file.key

    def cut(self, start: int, stop: int) -> tuple[Piece, int, int]:
        return self, start, stop

    @property
    def size(self) -> int:
        return self.end_byte - self.first_byte

    @property
    def small(self) -> bool:
        return self.size < _SMALL_BYTES

    def read(self, start: int, stop: int, spellings: Spellings, again: bool) -> pa.Table:
        taking = 0 if again else stop - start
        table = self.parsed(frozenset(), taking)
        if spellings and (misread := cells.settled_wrongly(table, spellings)):
            table = self.parsed(misread, taking)
        return table.slice(start, stop - start)

    def parsed(self, as_text: frozenset[str] = frozenset(), taking: int = 0) -> pa.Table:
        """Settled, unless the piece is so small that it is better settled along with its neighbours."""

        def load() -> pa.Table:
            return self._parse() if self.small else cells.settle(self._parse(), as_text)

        return CACHE.recall((replace(self, rows=0), as_text), load, taking)

    def _content(self) -> Any:
        file, encoding = self.file, self.dialect.encoding
        if not file.compression and encoding == "utf-8":
            (stream := file.open()).seek(self.first_byte)
            return stream.read(self.size)
        with CACHE.cursor((file, encoding), self.first_byte, lambda: _stream(file, encoding)) as cursor:
            while cursor.position < self.first_byte:
                skipped = min(PIECE_BYTES, self.first_byte - cursor.position)
                cursor.stream.read(skipped)
                cursor.position += skipped
            cursor.position = self.end_byte
            return cursor.stream.read(self.size)

    def _parse(self) -> pa.Table:
        dialect, ragged = self.dialect, []

        def judge(row: Any) -> str:
            if row.text.replace(dialect.separator, "").strip():
                ragged.append(row)
            return "skip"

        with _reading(self.file, dialect.encoding):
            content = self._content()
            if dialect.spaced:
                content = _unspaced(content, dialect.separator)
            if not content.isascii():
                content.decode()
            table = arrow_csv.read_csv(
                pa.BufferReader(content),
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=len(content) + 1, column_names=dialect.names
                ),
                arrow_csv.ParseOptions(
                    delimiter=dialect.separator, newlines_in_values=True, invalid_row_handler=judge
                ),
                arrow_csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(dialect.names, pa.string()),
                    null_values=["NA" if dialect.bare_na else ""],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=not dialect.bare_na,
                ),
            )
        if ragged:
            raise InputError(
                f"{self.file} has {len(dialect.names)} column names but {ragged[0].actual_columns} cells in "
                f"the line {ragged[0].text[:80]!r}; correct it, or set read.separator or read.header_row."
            )
        last = (table.column(-1)[-1].as_py() or "") if table.num_rows else ""
        if re.search("[\r\n]", last) and not content.rstrip().endswith(b'"'):
            raise InputError(f"{self.file} has a quote that is never closed, before {last[:40]!r}; close it.")
        return with_partition(cells.without_blank_rows(table, nulls_are_blank=not dialect.bare_na), self.file)


def _unspaced(content: bytes, separator: str) -> bytes:
    """Arrow cannot see a quote behind a space."""
    rows = csv.reader(io.StringIO(content.decode(), newline=""), delimiter=separator, skipinitialspace=True)
    csv.writer(written := io.StringIO(), delimiter=separator).writerows(rows)
    return written.getvalue().encode()


@contextmanager
def _reading(file: File, encoding: str) -> Iterator[None]:
    with file.read_as("CSV", lzma.LZMAError, zipfile.BadZipFile, csv.Error):
        try:
            yield
        except UnicodeError:
            raise InputError(
                f"{file} is not {encoding} text; set read.encoding, for example to cp1252 or utf-16."
            ) from None


def _stream(file: File, encoding: str) -> Any:
    """The file's text, as UTF-8."""
    stream: Any = file.open()
    if file.compression == "zip":
        archive = zipfile.ZipFile(stream)
        members = [name for name in archive.namelist() if not name.startswith("__MACOSX") and name[-1] != "/"]
        if len(members) != 1:
            raise InputError(f"{file} holds {len(members)} files rather than one; unpack it.")
        stream = archive.open(members[0])
    elif file.compression == "xz":
        stream = lzma.LZMAFile(stream)  # noqa: SIM115
    elif file.compression:
        stream = pa.CompressedInputStream(stream, file.compression)
    if encoding == "utf-8":
        return stream
    return pa.transcoding_input_stream(pa.input_stream(stream), encoding, "utf-8")


def cut_files(reading: Reading, files: list[File]) -> list[CsvPiece]:
    """Pieces of each file, their rows not yet counted. A file with no rows has one empty piece."""
    encoding = codecs.lookup(reading.encoding).name.removesuffix("-sig")
    pieces: list[CsvPiece] = []
    for file in files:
        with _reading(file, encoding):
            stream = _stream(file, encoding)
            head = stream.read(_HEAD_BYTES)
            if len(files) > 1 and not head.strip():
                continue
            # Files that begin alike were written alike.
            alike = pieces and pieces[-1].size and head.startswith(pieces[-1].dialect.heading)
            dialect = pieces[-1].dialect if alike else _dialect(head, reading, encoding, str(file))
            spans = _spans(stream, head[len(dialect.heading) :], len(dialect.heading))
            pieces += [CsvPiece(file, dialect, *span) for span in spans]
    return pieces


def _spans(stream: Any, held: bytes, start: int) -> Iterator[tuple[int, int]]:
    """Ranges of bytes that end at a line end outside quotes."""
    while more := stream.read(PIECE_BYTES):
        held += more
        if len(more) == PIECE_BYTES and (end := _last_row_end(held)):
            yield start, start + end
            start, held = start + end, held[end:]
    yield start, start + len(held)


def _last_row_end(content: bytes) -> int:
    line_end = b"\n" if b"\n" in content else b"\r"
    end = last = content.rfind(line_end) + 1
    quotes = int(np.count_nonzero(np.frombuffer(content, np.uint8, end) == ord('"')))
    while quotes % 2 and end:
        earlier = content.rfind(line_end, 0, end - 1) + 1
        quotes, end = quotes - content.count(b'"', earlier, end), earlier
    # Quotes that never pair up, as in 5'11", are ordinary characters.
    return end or last


def _dialect(head: bytes, reading: Reading, encoding: str, where: str) -> Dialect:
    header_row = reading.header_row
    lines = head.splitlines(keepends=True)
    lines = lines[: -1 if len(head) == _HEAD_BYTES and len(lines) > 1 else None][: (header_row or 0) + 200]
    texts = [line.decode("utf-8-sig") for line in lines]
    if any("\0" in text for text in texts[:1]):
        raise UnicodeError
    if not "".join(texts).strip():
        raise InputError(f"The table is empty: {where} has no rows; check the input.")
    separator = reading.separator or _sniff(texts[(header_row or 1) - 1 :] or texts, where)
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=separator != " ")
    rows, line_counts = [], []
    for row in reader:
        rows.append(row)
        line_counts.append(reader.line_num)
    position = find_header(rows, header_row, where)
    header, body = rows[position], "".join(texts[line_counts[position] :])
    width = len(header)
    header_line = texts[line_counts[position] - 1]
    unquoted = re.sub('"[^"]*"', "", header_line).replace(separator, " ").strip()
    if not reading.separator and re.search("[,;\t|]" if width == 1 else r";|\S\t\S", unquoted):
        raise _unknown_separator(where)
    words = {len(row[0].split()) for row in rows[position:] if row} if width == 1 else {1}
    if not reading.separator and min(words) > 1 and len(words) <= 2:
        raise _unknown_separator(where)
    # A separator can trail the header alone, or the data alone.
    for usual, _ in Counter(len(row) for row in rows[position + 1 :] if len(row) > 1).most_common(1):
        if not any(cell.strip() for row in rows[position:] for cell in row[min(usual, width) :]):
            width = usual
    edge = f"(?:^|$|[\r\n{re.escape(separator)}])"
    quotes_text = (header_line.count('"') >= 2 * len(header) and '"' in body) or '"NA"' in body
    return Dialect(
        encoding,
        separator,
        tuple(column_names(header, width, where)),
        b"".join(lines[: line_counts[position]]),
        spaced=header_line.count(f"{separator} ") >= max(1, len(header) - 1),
        bare_na=quotes_text and bool(re.search(rf"{edge}(NA|-?\d[\d.]*){edge}", body)),
    )


@cache
def _duckdb() -> Any:
    import duckdb

    return duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})


def _sniff(lines: list[str], where: str) -> str:
    import duckdb

    # DuckDB judges by the first line, which must not be a plain title, and wants no quote left open.
    rows = [
        line.rstrip("\r\n") + "\n" for line in dropwhile(lambda line: not set(line) & set(",;\t|"), lines)
    ]
    sample = "".join(rows[:50] or "a\n").encode()
    options = "all_varchar=true, quote='\"', escape='\"', comment='', ignore_errors=true, strict_mode=false"
    with TemporaryDirectory() as folder, _SNIFFING:
        (file := Path(folder, "sample.csv")).write_bytes(sample[: _last_row_end(sample)])
        path = str(file).replace("'", "''")
        try:
            return _duckdb().execute(f"SELECT Delimiter FROM sniff_csv('{path}', {options})").fetchone()[0]
        except duckdb.Error:
            raise _unknown_separator(where) from None


def _unknown_separator(where: str) -> InputError:
    return InputError(f"Cannot tell what separates the cells of {where}; set read.separator.")

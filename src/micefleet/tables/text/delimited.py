"""CSV files, cut into pieces that workers parse on their own."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from micefleet.errors import InputError, private
from micefleet.schema import Spellings
from micefleet.settings.read_options import Quoting, Reading
from micefleet.tables.cache import CACHE
from micefleet.tables.files import File, with_partition
from micefleet.tables.source import Piece
from micefleet.tables.text import cells, quotes
from micefleet.tables.text.dialect import Dialect, find_dialect

PIECE_BYTES = 8_000_000
_SMALL_BYTES = 200_000
_HEAD_BYTES = 1_000_000


@dataclass(frozen=True)
class CsvPiece:
    file: File
    dialect: Dialect
    #: Offsets into the file's text, as UTF-8.
    first_byte: int
    end_byte: int
    rows: int = 0
    #: See `cells.settle`.
    coded: frozenset[str] = frozenset()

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
            if self.small:
                return self._parse(frozenset())
            return cells.settle(
                self._parse(self.dialect.fractions - as_text - self.coded), self.coded, as_text
            )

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

    def _parse(self, fractions: frozenset[str]) -> pa.Table:
        dialect, ragged = self.dialect, []

        def judge(row: Any) -> str:
            if row.text.replace(dialect.separator, "").strip():
                ragged.append(row)
            return "skip"

        with _reading(self.file, dialect.encoding):
            content = quotes.escaped(written := self._content(), dialect.quoting)
            if dialect.spaced:
                content = _unspaced(content, dialect.separator)
            if not content.isascii():
                content.decode()
            # With no NA to tell apart, empty cells can be the reader's gaps.
            dialect = replace(dialect, bare_na=dialect.bare_na and _holds_na(content))
            table = _read_cells(content, dialect, judge, fractions)
        last = str(table.column(-1)[-1].as_py()) if table.num_rows else ""
        if dialect.spaced or re.search("[\r\n]", last) or quotes.may_hide_rows(content, table.num_rows):
            quotes.check_quotes(written, dialect.separator, dialect.spaced, dialect.quoting, str(self.file))
        if ragged:
            raise quotes.CellsError(
                f"{self.file} has {table.num_columns} columns but {ragged[0].actual_columns} cells in the "
                f"line {private(repr(ragged[0].text[:80]))}; "
                "correct it, or set read.separator or read.header_row.",
                written,
            )
        return with_partition(cells.without_blank_rows(table, nulls_are_blank=not dialect.bare_na), self.file)


def _holds_na(content: bytes) -> bool:
    """Several times faster than a search of the bytes, and other threads can run meanwhile."""
    codes = np.frombuffer(content, np.uint8)
    return bool((codes[np.flatnonzero(codes[:-1] == ord("N")) + 1] == ord("A")).any())


def _read_cells(content: bytes, dialect: Dialect, judge: Any, fractions: frozenset[str]) -> pa.Table:
    names, quoted = dialect.header.names, dialect.quoting != "none"
    reading = arrow_csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names)
    parsing = arrow_csv.ParseOptions(newlines_in_values=True, invalid_row_handler=judge)
    parsing.delimiter = dialect.separator
    parsing.quote_char, parsing.escape_char = quoted and '"', dialect.quoting != "doubled" and "\\"
    converting = arrow_csv.ConvertOptions(
        check_utf8=False,
        column_types={name: pa.float64() if name in fractions else pa.string() for name in names},
        null_values=["NA"] if dialect.bare_na else [""] if quoted else ["", '""'],
        strings_can_be_null=True,
        quoted_strings_can_be_null=not dialect.bare_na,
    )
    with suppress(pa.ArrowInvalid) if fractions else nullcontext():
        table = arrow_csv.read_csv(pa.BufferReader(content), reading, parsing, converting)
        if not any(pc.any(pc.is_nan(table[name])).as_py() for name in fractions):
            return table
    # A word among the fractions must be seen as text to be judged, even one that spells NaN.
    return _read_cells(content, dialect, judge, frozenset())


def _unspaced(content: bytes, separator: str) -> bytes:
    """Arrow cannot see a quote behind a space."""
    rows = csv.reader(io.StringIO(content.decode(), newline=""), delimiter=separator, skipinitialspace=True)
    csv.writer(written := io.StringIO(), delimiter=separator).writerows(rows)
    return written.getvalue().encode()


@contextmanager
def _reading(file: File, encoding: str) -> Iterator[None]:
    with file.read_as("CSV", csv.Error):
        try:
            yield
        except UnicodeError:
            raise InputError(
                f"{file} is not {encoding} text; set read.encoding, for example to cp1252 or utf-16."
            ) from None


def _stream(file: File, encoding: str) -> Any:
    """The file's text, as UTF-8."""
    if encoding == "utf-8":
        return file.unpacked()
    return pa.transcoding_input_stream(pa.input_stream(file.unpacked()), encoding, "utf-8")


def cut_files(reading: Reading, files: list[File]) -> list[CsvPiece]:
    """Pieces of each file, their rows not yet counted. A file with no rows has one empty piece."""
    pieces: list[CsvPiece] = []
    for file in files:
        with _reading(file, reading.codec):
            stream = _stream(file, reading.codec)
            head = stream.read(_HEAD_BYTES)
            if len(files) > 1 and not head.strip():
                continue
            # Files that begin alike were written alike.
            alike = pieces and pieces[-1].size and head.startswith(pieces[-1].dialect.heading)
            whole = len(head) < _HEAD_BYTES
            dialect = pieces[-1].dialect if alike else find_dialect(head, whole, reading, file)
            spans = _spans(stream, head[len(dialect.heading) :], len(dialect.heading), dialect.quoting)
            pieces += [CsvPiece(file, dialect, *span) for span in spans]
    return pieces


def _spans(stream: Any, held: bytes, start: int, quoting: Quoting) -> Iterator[tuple[int, int]]:
    """Ranges of bytes that end at a line end outside quotes."""
    while more := stream.read(PIECE_BYTES):
        held += more
        if len(more) == PIECE_BYTES and (end := quotes.last_row_end(quotes.masked(held, quoting))):
            yield start, start + end
            start, held = start + end, held[end:]
    yield start, start + len(held)

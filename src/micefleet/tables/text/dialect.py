"""How a CSV file was written, from its first rows."""

import csv
import re
import threading
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import dropwhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from micefleet.errors import InputError
from micefleet.settings.read_options import Reading
from micefleet.tables.text import cells
from micefleet.tables.text.header import column_names, find_header
from micefleet.tables.text.quotes import last_row_end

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
    #: Columns that begin with nothing but fractions and gaps. The reader converts them faster than we can.
    fractions: frozenset[str]


def find_dialect(head: bytes, whole: bool, reading: Reading, encoding: str, where: str) -> Dialect:
    """`head` is the file's first bytes, and `whole` says whether it has no more."""
    header_row = reading.header_row
    lines = head.splitlines(keepends=True)
    lines = lines[: -1 if not whole and len(lines) > 1 else None][: (header_row or 0) + 200]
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
    rival = re.compile("[,;\t|]" if width == 1 else r";|\S\t\S")
    if (
        not reading.separator
        and rival.search(unquoted)
        and (width == 1 or rival.search(body.lstrip().partition("\n")[0]))
    ):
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
    bare_na = quotes_text and bool(re.search(rf"{edge}(NA|-?\d[\d.]*){edge}", body))
    names, gaps = tuple(column_names(header, width, where)), ("", "NA" if bare_na else "")
    columns = zip(
        names, zip(*(row for row in rows[position + 1 :] if len(row) == width), strict=True), strict=False
    )
    return Dialect(
        encoding,
        separator,
        names,
        b"".join(lines[: line_counts[position]]),
        spaced=header_line.count(f"{separator} ") >= max(1, len(header) - 1),
        bare_na=bare_na,
        fractions=frozenset(
            name
            for name, first in columns
            if cells.are_fractions([cell for cell in first if cell not in gaps])
        ),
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
        (file := Path(folder, "sample.csv")).write_bytes(sample[: last_row_end(sample)])
        path = str(file).replace("'", "''")
        try:
            return _duckdb().execute(f"SELECT Delimiter FROM sniff_csv('{path}', {options})").fetchone()[0]
        except duckdb.Error:
            raise _unknown_separator(where) from None


def _unknown_separator(where: str) -> InputError:
    return InputError(f"Cannot tell what separates the cells of {where}; set read.separator.")

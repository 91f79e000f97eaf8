"""How a CSV file was written, from its first rows."""

import csv
import re
from dataclasses import dataclass
from itertools import dropwhile, takewhile

from micefleet.errors import InputError
from micefleet.settings.read_options import Quoting, Reading
from micefleet.tables.files import File
from micefleet.tables.text import cells, quotes
from micefleet.tables.text.header import Header, find_header


@dataclass(frozen=True)
class Dialect:
    encoding: str
    separator: str
    quoting: Quoting
    header: Header
    #: The file's bytes up to its first row of data.
    heading: bytes
    #: A space follows each separator.
    spaced: bool
    #: As R writes: text is quoted, and a bare NA is a gap.
    bare_na: bool
    #: Columns that begin with nothing but fractions and gaps. The reader converts them faster than we can.
    fractions: frozenset[str]


def find_dialect(head: bytes, whole: bool, reading: Reading, file: File) -> Dialect:
    """`head` is the file's first bytes, and `whole` says whether it has no more."""
    lines = head.splitlines(keepends=True)
    lines = lines[: -1 if not whole and len(lines) > 1 else None][: (reading.header_row or 0) + 200]
    if b"\0" in b"".join(lines[:1]):
        raise UnicodeError
    has_header = reading.header_row != 0
    quoting = reading.quoting or quotes.likely_quoting(head, file.key, has_header)
    below_title = quotes.masked(b"".join(lines[(reading.header_row or 1) - 1 :]), quoting)
    unquoted = re.sub(b'"[^"]*"', b"_", below_title).splitlines()
    separator = reading.separator or _separator(unquoted, has_header, file)
    texts = [line.decode("utf-8-sig") for line in quotes.escaped(b"".join(lines), quoting).splitlines(True)]
    reader = csv.reader(
        texts,
        delimiter=separator,
        skipinitialspace=separator != " ",
        escapechar=None if quoting == "doubled" else "\\",
        quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL,
    )
    ends = [(row, reader.line_num) for row in reader]
    header = find_header(rows := [row for row, _ in ends], reading, str(file))
    end, width = ends[header.rows - 1][1] if header.rows else 0, len(header.names)
    first_row, first_line, body = rows[max(header.rows - 1, 0)], texts[max(end - 1, 0)], "".join(texts[end:])
    words = {len(row[0].split()) for row in rows[max(header.rows - 1, 0) :] if row} if width == 1 else {1}
    if not reading.separator and min(words) > 1 and len(words) <= 2:
        raise _unknown_separator(file)
    # Less any empty cell that a trailing separator makes.
    named = len(first_row) - (first_row[-1:] == [""])
    edge = f"(?:^|$|[\r\n{re.escape(separator)}])"
    quotes_text = (first_line.count('"') >= 2 * named and '"' in body) or '"NA"' in body
    bare_na = quotes_text and bool(re.search(rf"{edge}(NA|-?\d[\d.]*){edge}", body))
    spaced = re.sub('"[^"]*"', "_", first_line).count(f"{separator} ") >= max(1, named - 1)
    columns = zip(*(row for row in rows[header.rows :] if len(row) == width), strict=True)
    fractions = frozenset(
        name
        for name, first in zip(header.names, columns, strict=False)
        if cells.are_fractions([cell for cell in first if cell not in ("", "NA" * bare_na)])
    )
    heading, spaced = b"".join(lines[:end]), spaced and quoting == "doubled"
    return Dialect(reading.codec, separator, quoting, header, heading, spaced, bare_na, fractions)


def _separator(lines: list[bytes], has_header: bool, file: File) -> str:
    """The mark that occurs equally often in the most lines. A comma if none divides the table."""
    lines, scores = [line for line in lines if line.strip(b" ") and not line.startswith(b"# ")], {}
    for mark in ",;\t|":
        counts = list(dropwhile(lambda count: not count, (line.count(ord(mark)) for line in lines)))
        if len(counts) >= min(2, len(lines) or 1) and 2 * counts.count(0) <= len(counts):
            usual = max(filter(None, counts), key=counts.count)
            scores[mark] = counts.count(usual), len(list(takewhile(usual.__eq__, reversed(counts))))
    best = [mark for mark, score in scores.items() if score == max(scores.values())] or [","]
    # Names and numbers hold commas far more often than tabs or bars.
    best = [mark for mark in best if mark in ("\t|" if has_header else "\t")] or best
    if len(best) > 1:
        raise _unknown_separator(file)
    return best[0]


def _unknown_separator(file: File) -> InputError:
    return InputError(f"Cannot tell what separates the cells of {file}; set read.separator.")

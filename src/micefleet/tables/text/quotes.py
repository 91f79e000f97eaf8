"""Quotes and backslashes, which decide where the cells and rows of a CSV file end."""

import re

import numpy as np

from micefleet.errors import InputError, private
from micefleet.settings.read_options import Quoting

_MASKED = {"doubled": (), "backslash": (rb"\\", rb"\""), "none": (rb"\\", rb"\,", b"\\\n", b"\\\r", b'"')}
_ESCAPES: dict[Quoting, bytes] = {"backslash": rb'\\"', "none": rb"\\[,;|\t\r\n]", "doubled": rb"\\"}


class CellsError(InputError):
    """The cells cannot be told apart. They might be under the `quotings` whose escapes the text holds."""

    def __init__(self, message: str, content: bytes = b"") -> None:
        super().__init__(message)
        self.quotings = [quoting for quoting, escape in _ESCAPES.items() if re.search(escape, content)]


def likely_quoting(head: bytes, file_name: str, has_header: bool) -> Quoting:
    """Spark and Snowflake write no header by default, and are known by their escapes and file names."""
    if not has_header and re.search(r"part-\d+-.*c\d{3}\.", file_name):
        return "backslash"
    unloaded = not has_header and (re.search(rb"\\(N\b|,)", head) or re.search(r"_\d+_\d+_\d+\.", file_name))
    if unloaded and not re.search(rb'(?m)(?<![^\n,;|\t])"[^"]+"(?![^\r\n,;|\t])', head):
        return "none"
    return "backslash" if re.search(rb'\\"\w', head) else "doubled"


def escaped(content: bytes, quoting: Quoting) -> bytes:
    """A reader takes every backslash for an escape, so double those that stand for themselves."""
    if quoting == "backslash" and b"\\" in content:
        return re.sub(rb'(?s)("(?:[^"\\]++|\\.)*+")|(\\)', rb"\1\2\2", content)
    if quoting == "none":
        return rb"\\".join(part.replace(rb"\N", rb"\\N") for part in content.split(rb"\\"))
    return content


def masked(content: bytes, quoting: Quoting) -> bytes:
    """Text of the same length, in which no escape looks like a quote or the end of a cell."""
    for escape in _MASKED[quoting]:
        content = content.replace(escape, b"_" * len(escape))
    return content


def _line_end(content: bytes) -> bytes:
    return b"\n" if b"\n" in content else b"\r"


def last_row_end(content: bytes) -> int:
    line_end = _line_end(content)
    end = last = content.rfind(line_end) + 1
    quotes = int(np.count_nonzero(np.frombuffer(content, np.uint8, end) == ord('"')))
    while quotes % 2 and end:
        earlier = content.rfind(line_end, 0, end - 1) + 1
        quotes, end = quotes - content.count(b'"', earlier, end), earlier
    # Quotes that never pair up, as in 5'11", are ordinary characters.
    return end or last


def may_hide_rows(content: bytes, rows: int) -> bool:
    """Whether the reader, which found `rows`, can have been misled by a quote."""
    lines = 1 + np.count_nonzero(np.frombuffer(content, np.uint8)[:-1] == ord(_line_end(content)))
    return bool(lines > rows) or b"\\" in content


def check_quotes(content: bytes, separator: str, spaced: bool, quoting: Quoting, where: str) -> None:
    """The reader would let a stray quote swallow every row up to the next one."""
    ends = re.escape(separator) + r"\r\n"
    opening, padding = ' *+"' if spaced else '"', " *+" if separator != " " else ""
    closed = f'{opening}(?:[^"]++|"")*+"{padding}'
    # Within one line, as in: "Big" Jim
    begins_quoted = rf'{opening}[^"\\\r\n]*+"(?!")[^{ends}]*+'
    cells = rf"(?:(?:{closed}|{begins_quoted}|(?!{opening})[^{ends}]*+)(?:[{ends}]|\Z))*+"
    plain = masked(content, quoting)
    if b'"' in plain and (sound := re.match(cells.encode(), plain)) and (rest := content[sound.end() :]):
        line = rest.splitlines()[0].decode()[:40]
        raise CellsError(
            f"{where} has a quote that is never closed, at {private(repr(line))}; close or remove it.",
            content,
        )

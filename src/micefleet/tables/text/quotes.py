"""Quoted cells, which decide where the rows of a CSV file end."""

import re

import numpy as np

from micefleet.errors import InputError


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


def check_quotes(content: bytes, separator: str, spaced: bool, where: str) -> None:
    """The reader would let a stray quote swallow every row up to the next one."""
    ends = re.escape(separator) + r"\r\n"
    opening, padding = ' *+"' if spaced else '"', " *+" if separator != " " else ""
    closed = f'{opening}(?:[^"]++|"")*+"{padding}'
    # Within one line, as in: "Big" Jim
    begins_quoted = rf'{opening}[^"\\\r\n]*+"(?!")[^{ends}]*+'
    cells = rf"(?:(?:{closed}|{begins_quoted}|(?!{opening})[^{ends}]*+)(?:[{ends}]|\Z))*+"
    if (sound := re.match(cells.encode(), content)) and (rest := content[sound.end() :]):
        line = rest.splitlines()[0].decode()
        if '\\"' in line:
            raise InputError(
                f"{where} escapes quotes with a backslash, as in {line[:40]!r}; write it with quotes "
                "doubled (in Spark, set the option escape to a quote), or as Parquet."
            )
        raise InputError(
            f"{where} has a quote that is never closed, at {line[:40]!r}; close it or remove it."
        )

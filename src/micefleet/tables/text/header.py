"""Finding the column names among the first rows of a file or sheet."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from micefleet.errors import InputError, counted
from micefleet.settings.read_options import Reading
from micefleet.tables.source import check_names
from micefleet.tables.text.cells import GAP_MARKS

UNNAMED = "Unnamed: "
_SHAPE = re.compile(
    r"(?i)(?P<number>[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?|true|false)|(?P<date>\d+[-/:]\w+[-/:]\d.*)"
)


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    #: How many rows lie above the data, and how many of them were found to be a title.
    rows: int
    titles: int = 0
    #: Nothing shows that the names are not a row of data.
    doubtful: bool = False


def find_header(rows: list[list[str]], reading: Reading, where: str) -> Header:
    filled = [any(map(str.strip, row)) for row in rows]
    if not any(filled):
        raise InputError(f"The table is empty: {where} has no rows; check the input.")
    if (end := reading.header_row) is None:
        end = _first_full_row(rows, where)
    elif end > len(rows):
        raise InputError(f"{where} has no row {end}; correct read.header_row.")
    body = [row for row, has_cells in zip(rows[end:], filled[end:], strict=True) if has_cells][:200]
    usual = Counter(map(len, body)).most_common(1)[0][0] if body else 0
    header = rows[end - 1] if end else [f"column_{number + 1}" for number in range(usual)]
    # A separator can trail the header alone, or the data alone.
    if usual > 1 and not any(c.strip() for row in (header, *body) for c in row[min(usual, len(header)) :]):
        header = [*header, *[""] * usual][:usual]
    names = reading.names or [cell.strip() or f"{UNNAMED}{number}" for number, cell in enumerate(header)]
    if len(names) != len(header):
        raise InputError(
            f"{where} has {counted(len(header), 'column')}, not {len(names)}; correct read.names."
        )
    found = reading.header_row is None
    doubtful = found and _may_be_data(header, body, f"Row {end} of {where}")
    check_names(list(names), where)
    return Header(tuple(names), end, found * sum(filled[: end - 1]), doubtful)


def _first_full_row(rows: list[list[str]], where: str) -> int:
    """The number of the first row that is fuller than a title would be."""
    filled = [{column for column, cell in enumerate(row) if cell.strip()} for row in rows[:60]]
    used = set().union(*filled)
    for number, (row, columns) in enumerate(zip(rows, filled, strict=False), 1):
        comment = bool(row) and row[0].startswith("# ") and len(columns) < len(used)
        # pandas and R leave the first name empty.
        if not comment and columns and (2 * len(columns) > len(used) or columns == used - {0}):
            return number
    raise InputError(f"Cannot find the column names of {where}; set read.header_row.")


def _shape(cell: str) -> str:
    return str(found.lastgroup) if (found := _SHAPE.fullmatch(cell)) else "word"


def _may_be_data(header: list[str], body: list[list[str]], where: str) -> bool:
    """Names differ from the cells below them, as a word does from numbers. Refuses a row that does not."""
    columns = zip_longest(header, *(row for row in body if row != header or len(row) == 1), fillvalue="")
    numbers, recurring, differs, dated = [], [], False, False
    for name, *cells in (map(str.strip, column) for column in columns if column[0].strip()):
        shapes = [_shape(cell) for cell in cells[:30] if cell and cell not in GAP_MARKS]
        shape, usual = _shape(name), max(shapes, key=shapes.count, default="word")
        numbers += [name] * (shape == "number")
        recurring.append(name in cells)
        differs |= usual not in ("word", shape) and name not in (*cells, *GAP_MARKS)
        dated |= shape == usual == "date"
    # Years, and numbers that count up, can name columns.
    whole = [int(name) for name in numbers if name.isdecimal() and len(name) < 10]
    steps = {after - before for before, after in pairwise(whole)}
    counting = len(steps) == 1 and min(steps) > 0 and (len(whole) > 2 or steps == {1})
    odd_numbers = numbers and not (whole and (counting or all(1900 <= year <= 2100 for year in whole)))
    recurs = 2 * sum(recurring) > len(recurring) and not (counting and len(whole) > 2)
    if any(re.search(r"\d[.,]\d", name) for name in numbers) or (
        not differs and (odd_numbers or dated or recurs)
    ):
        raise InputError(
            f"{where} looks like data, not column names; set read.header_row to 0 if there is no header, "
            "or else to the number of its row."
        )
    return bool(numbers) or not differs

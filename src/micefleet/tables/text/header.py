"""Finding the column names among the first rows of a file or sheet."""

import re

from micefleet.errors import InputError
from micefleet.tables.source import check_names

UNNAMED = "Unnamed: "


def find_header(rows: list[list[str]], header_row: int | None, where: str) -> int:
    """The position of the header: the first row that is fuller than a title would be."""
    if header_row:
        if header_row > len(rows):
            raise InputError(f"{where} has no row {header_row}; correct read.header_row.")
        return header_row - 1
    filled = [{column for column, cell in enumerate(row) if cell.strip()} for row in rows[:60]]
    used = set().union(*filled)
    for position, (row, columns) in enumerate(zip(rows, filled, strict=False)):
        comment = bool(row) and row[0].startswith("# ") and len(columns) < len(used)
        # pandas and R leave the first name empty.
        if not comment and columns and (2 * len(columns) > len(used) or columns == used - {0}):
            if _holds_data(row, rows[position + 1 :]):
                raise InputError(
                    f"Row {position + 1} of {where} holds numbers where the column names should be; "
                    "add a header or set read.header_row."
                )
            return position
    if used:
        raise InputError(f"Cannot find the column names of {where}; set read.header_row.")
    raise InputError(f"The table is empty: {where} has no rows; check the input.")


def _holds_data(row: list[str], below: list[list[str]]) -> bool:
    """Years can name columns, but not beside labels that all recur in their own columns."""
    if any(re.fullmatch(r"\s*-?\d+[.,]\d+\s*", cell) for cell in row):
        return True
    labels = [(column, cell) for column, cell in enumerate(row) if not re.fullmatch(r"\s*-?\d*\s*", cell)]
    recur = all(
        any(other != row and other[column : column + 1] == [cell] for other in below)
        for column, cell in labels
    )
    return recur and bool(labels) and any(cell.strip().isdigit() for cell in row)


def column_names(header: list[str], width: int, where: str) -> list[str]:
    cells = [*header, *[""] * (width - len(header))][:width]
    names = [cell.strip() or f"{UNNAMED}{position}" for position, cell in enumerate(cells)]
    check_names(names, where)
    return names

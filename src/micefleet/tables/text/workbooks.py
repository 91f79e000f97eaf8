"""A sheet of a workbook as a table of text."""

import datetime
import io
from typing import Any

import pyarrow as pa

from micefleet.errors import InputError, suggestion
from micefleet.settings.read_options import Reading
from micefleet.tables import arrays
from micefleet.tables.files import File, with_partition
from micefleet.tables.text.cells import without_blank_rows
from micefleet.tables.text.header import column_names, find_header


def read_sheet(file: File, reading: Reading) -> pa.Table:
    try:
        import python_calamine as calamine
    except ImportError:
        raise InputError(f"Reading {file} needs an extra; run: pip install 'micefleet[excel]'") from None
    with file.read_as("a workbook", calamine.CalamineError):
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(file.open().read()))
        sheet = _sheet(book, _choose(book, reading.sheet, file))
        rows = [list(map(_as_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    position = find_header(rows, reading.header_row, str(file))
    names = column_names(rows[position], len(rows[position]), str(file))
    body = rows[position + 1 :]
    columns = {name: pa.array([row[n] or None for row in body], pa.string()) for n, name in enumerate(names)}
    return with_partition(without_blank_rows(arrays.table_of(columns), nulls_are_blank=True), file)


def _sheet(book: Any, name: str) -> Any:
    return book.get_sheet_by_name(name, load_merged_cells=False)


def _choose(book: Any, wanted: str | None, file: File) -> str:
    names = book.sheet_names
    if wanted is not None:
        if wanted not in names:
            raise InputError(f"{file} has no sheet {wanted!r}; {suggestion(wanted, names)}")
        return wanted
    tables = [name for name in names if min((sheet := _sheet(book, name)).height, sheet.width) > 1]
    if len(tables) > 1:
        raise InputError(
            f"{file} has tables on the sheets {', '.join(map(repr, tables))}; choose one with read.sheet."
        )
    return (tables or names)[0]


def _as_text(cell: Any) -> str:
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else repr(cell)
    return cell.isoformat() if isinstance(cell, datetime.date | datetime.time) else str(cell)

"""A sheet of a workbook as a table of text."""

import datetime
import io
from functools import partial
from typing import Any

import pyarrow as pa

from micefleet.errors import InputError, suggestion
from micefleet.settings.read_options import Reading
from micefleet.tables.files import File, with_partition
from micefleet.tables.text.cells import without_blank_rows
from micefleet.tables.text.header import Header, find_header


def read_sheet(file: File, reading: Reading) -> tuple[Header, pa.Table]:
    try:
        import python_calamine as calamine
    except ImportError:
        raise InputError(f"Reading {file} needs an extra; run: pip install 'micefleet[excel]'") from None
    with file.read_as("a workbook", calamine.CalamineError):
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(file.open().read()))
        sheet = _sheet(book, reading.sheet, file)
        rows = [list(map(_as_text, row)) for row in sheet.to_python(skip_empty_area=reading.header_row == 0)]
    header = find_header(rows, reading, str(file))
    body = list(zip(*rows[header.rows :], strict=True)) or [()] * len(header.names)
    columns = [pa.array([cell or None for cell in cells], pa.string()) for cells in body]
    table = without_blank_rows(pa.table(columns, list(header.names)), nulls_are_blank=True)
    return header, with_partition(table, file)


def _sheet(book: Any, wanted: str | None, file: File) -> Any:
    names, load = book.sheet_names, partial(book.get_sheet_by_name, load_merged_cells=False)
    if wanted is not None:
        if wanted not in names:
            raise InputError(f"{file} has no sheet {wanted!r}; {suggestion(wanted, names)}")
        return load(wanted)
    tables = [name for name in names if min((sheet := load(name)).height, sheet.width) > 1]
    if len(tables) > 1:
        raise InputError(
            f"{file} has tables on the sheets {', '.join(map(repr, tables))}; choose one with read.sheet."
        )
    return load((tables or names)[0])


def _as_text(cell: Any) -> str:
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else repr(cell)
    return cell.isoformat() if isinstance(cell, datetime.date | datetime.time) else str(cell)

"""CSV files and workbooks as a source, after one pass that counts rows and takes a census of cells."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, islice

import pyarrow as pa

from micefleet.errors import InputError
from micefleet.settings import Settings
from micefleet.tables import arrays, remarks
from micefleet.tables.files import File
from micefleet.tables.source import HeldPiece, Piece, Source
from micefleet.tables.text import cells
from micefleet.tables.text.census import Census, gather
from micefleet.tables.text.conventions import is_coded, spell
from micefleet.tables.text.delimited import CsvPiece, cut_files
from micefleet.tables.text.header import UNNAMED, Header
from micefleet.tables.text.quotes import CellsError
from micefleet.tables.text.workbooks import read_sheet
from micefleet.tasks import Mapper

#: Pieces, their header, their cells, and how many blank rows they left out.
Surveyed = tuple[Sequence[Piece], Header, dict[str, Census], int]
_FILES_PER_TASK = 64
_TOTALS = ("total", "totals", "grand total", "sum")


def open_text(name: str, files: list[File], format_name: str, settings: Settings, mapper: Mapper) -> Source:
    coded = frozenset(column for column, options in settings.columns.items() if is_coded(options))
    if format_name == "excel":
        return _joined(name, (_survey_sheet(file, settings, coded) for file in files), settings)

    def read(quoting: str | None) -> Source:
        batches = [files[first : first + _FILES_PER_TASK] for first in range(0, len(files), _FILES_PER_TASK)]
        cut = mapper(partial(cut_files, settings.read.model_copy(update={"quoting": quoting})), batches)
        filled = [replace(piece, coded=coded) for found in cut for piece in found if piece.size]
        source = _joined(name, mapper(partial(_survey_csv, settings), _tasks(filled)), settings)
        source.notes += remarks.on_quoting(
            {piece.dialect.quoting for piece in filled} - {settings.read.quoting}
        )
        return source

    try:
        return read(settings.read.quoting)
    except CellsError as error:
        # The first escape can lie far below the rows that the dialect was judged by.
        for quoting in () if settings.read.quoting else error.quotings:
            with suppress(InputError):
                return read(quoting)
        raise


def _joined(name: str, surveyed: Iterator[Surveyed], settings: Settings) -> Source:
    pieces: list[Piece] = []
    census: dict[str, Census] = defaultdict(Census)
    headers, rows, blank_rows = set(), 0, 0
    for counted, header, found, blank in surveyed:
        for column, seen in found.items():
            census[column].add(seen, rows)
        pieces += counted
        headers.add(header)
        rows, blank_rows = rows + sum(piece.rows for piece in counted), blank_rows + blank
    # Rows of data that were taken for names have little in common from file to file.
    unsure = [set(header.names) for header in headers if header.doubtful or not header.rows]
    if any(each != unsure[0] for each in unsure) and (
        settings.read.header_row == 0 or not all(2 * len(each & unsure[0]) > len(each) for each in unsure)
    ):
        raise InputError(
            f"The files of {name} begin with different rows; set read.header_row to 1 if those are column "
            "names, or to 0 if they are data, with as many cells in every file."
        )
    names = [c for c, seen in census.items() if not c.startswith(UNNAMED) or seen.first.keys() - {"empty"}]
    first = census[names[0]] if names else Census()
    if first.last.lower().rstrip(":") in _TOTALS and (first.words or Counter())[first.last] <= 1:
        raise InputError(
            f"The last row of {name} is labelled {first.last!r}, like a row of totals; delete it."
        )
    source = Source(name, pieces, pa.schema([(column, pa.string()) for column in names]))
    source.spell = partial(spell, {column: census[column] for column in names})
    source.notes = remarks.on_rows(headers, blank_rows)
    return source


def _tasks(pieces: list[CsvPiece]) -> Iterator[list[CsvPiece]]:
    """A large piece by itself, or small ones with the same columns."""
    for (small, *_), run in groupby(pieces, lambda p: (p.small, p.dialect.header, [*p.file.partition])):
        while task := list(islice(run, _FILES_PER_TASK if small else 1)):
            yield task


def _survey_csv(settings: Settings, pieces: list[CsvPiece]) -> Surveyed:
    tables = [piece.parsed() for piece in pieces]
    counted = [replace(piece, rows=table.num_rows) for piece, table in zip(pieces, tables, strict=True)]
    settled = cells.settle(arrays.stack(tables), pieces[0].coded) if pieces[0].small else tables[0]
    return counted, pieces[0].dialect.header, gather(settled, settings), sum(map(cells.blank_rows, tables))


def _survey_sheet(file: File, settings: Settings, coded: frozenset[str]) -> Surveyed:
    header, table = read_sheet(file, settings.read)
    census = gather(cells.settle(table, coded), settings)
    return [HeldPiece(table, file.key)], header, census, cells.blank_rows(table)

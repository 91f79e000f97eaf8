"""CSV files and workbooks as a source, after one pass that counts rows and gathers census."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, islice

import pyarrow as pa

from micefleet.errors import InputError
from micefleet.settings import Settings
from micefleet.tables import arrays
from micefleet.tables.files import File
from micefleet.tables.source import HeldPiece, Piece, Source
from micefleet.tables.text import cells
from micefleet.tables.text.census import Census, gather
from micefleet.tables.text.conventions import is_coded, spell
from micefleet.tables.text.delimited import CsvPiece, cut_files
from micefleet.tables.text.header import UNNAMED
from micefleet.tables.text.workbooks import read_sheet
from micefleet.tasks import Mapper

Surveyed = tuple[Sequence[Piece], dict[str, Census]]
_FILES_PER_TASK = 64
_TOTALS = ("total", "totals", "grand total", "sum")


def open_text(name: str, files: list[File], format_name: str, settings: Settings, mapper: Mapper) -> Source:
    coded = frozenset(column for column, options in settings.columns.items() if is_coded(options))
    if format_name == "excel":
        surveyed: Iterator[Surveyed] = (_survey_sheet(file, settings, coded) for file in files)
    else:
        batches = [files[first : first + _FILES_PER_TASK] for first in range(0, len(files), _FILES_PER_TASK)]
        cut = mapper(partial(cut_files, settings.read), batches)
        filled = [replace(piece, coded=coded) for found in cut for piece in found if piece.size]
        surveyed = mapper(partial(_survey_csv, settings), _tasks(filled))
    pieces: list[Piece] = []
    census: dict[str, Census] = defaultdict(Census)
    rows = 0
    for counted, found in surveyed:
        for column, seen in found.items():
            census[column].add(seen, rows)
        pieces += counted
        rows += sum(piece.rows for piece in counted)
    names = [
        column
        for column, seen in census.items()
        if not column.startswith(UNNAMED) or seen.first.keys() - {"empty"}
    ]
    source = Source(name, pieces, pa.schema([(column, pa.string()) for column in names]))
    source.spell = partial(spell, dict(census))
    if rows and names:
        _refuse_totals(name, census[names[0]])
    return source


def _tasks(pieces: list[CsvPiece]) -> Iterator[list[CsvPiece]]:
    """A large piece by itself, or small ones with the same columns."""
    for (small, *_), run in groupby(pieces, lambda p: (p.small, p.dialect.names, [*p.file.partition])):
        while task := list(islice(run, _FILES_PER_TASK if small else 1)):
            yield task


def _survey_csv(settings: Settings, pieces: list[CsvPiece]) -> Surveyed:
    tables = [piece.parsed() for piece in pieces]
    counted = [replace(piece, rows=table.num_rows) for piece, table in zip(pieces, tables, strict=True)]
    settled = cells.settle(arrays.stack(tables), pieces[0].coded) if pieces[0].small else tables[0]
    return counted, gather(settled, settings)


def _survey_sheet(file: File, settings: Settings, coded: frozenset[str]) -> Surveyed:
    table = read_sheet(file, settings.read)
    return [HeldPiece(table, file.key)], gather(cells.settle(table, coded), settings)


def _refuse_totals(name: str, first_column: Census) -> None:
    label = first_column.last
    if label.lower().rstrip(":") in _TOTALS and (first_column.words or Counter())[label] <= 1:
        raise InputError(f"The last row of {name} is labelled {label!r}, like a row of totals; delete it.")

"""CSV files and workbooks as a source, after one pass that counts rows and gathers evidence."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import pyarrow as pa

from micefleet.errors import InputError
from micefleet.settings import Settings
from micefleet.tables.files import File
from micefleet.tables.source import HeldPiece, Piece, Source
from micefleet.tables.text import cells
from micefleet.tables.text.delimited import PIECE_BYTES, CsvPiece, cut_files
from micefleet.tables.text.evidence import Evidence, gather
from micefleet.tables.text.header import UNNAMED
from micefleet.tables.text.spelling import spell
from micefleet.tables.text.workbooks import read_sheet
from micefleet.tasks import Mapper

Surveyed = tuple[Piece, dict[str, Evidence]]
_FILES_PER_TASK = 64
_TOTALS = ("total", "totals", "grand total", "sum")


def open_text(name: str, files: list[File], format_name: str, settings: Settings, mapper: Mapper) -> Source:
    if format_name == "excel":
        surveyed: Iterator[Surveyed] = (_survey_sheet(file, settings) for file in files)
    else:
        batches = [files[first : first + _FILES_PER_TASK] for first in range(0, len(files), _FILES_PER_TASK)]
        uncounted = [piece for found in mapper(partial(cut_files, settings.read), batches) for piece in found]
        surveyed = (
            each for found in mapper(partial(_survey_csv, settings), _tasks(uncounted)) for each in found
        )
    pieces, rows = [], 0
    evidence: dict[str, Evidence] = defaultdict(Evidence)
    for piece, found in surveyed:
        for column, seen in found.items():
            evidence[column].add(seen, rows)
        pieces.append(piece)
        rows += piece.rows
    names = [
        column
        for column, seen in evidence.items()
        if not column.startswith(UNNAMED) or seen.first.keys() - {"empty"}
    ]
    semicolons = any(isinstance(piece, CsvPiece) and piece.dialect.separator == ";" for piece in pieces)
    source = Source(name, pieces, pa.schema([(column, pa.string()) for column in names]))
    source.spell = partial(spell, dict(evidence), semicolons)
    if rows and names:
        _refuse_totals(source, evidence[names[0]])
    return source


def _tasks(pieces: list[CsvPiece]) -> Iterator[list[CsvPiece]]:
    task, size = [], 0
    for number, piece in enumerate(pieces, 1):
        task.append(piece)
        size += piece.end_byte - piece.first_byte
        if size >= PIECE_BYTES // 2 or len(task) == _FILES_PER_TASK or number == len(pieces):
            yield task
            task, size = [], 0


def _survey_csv(settings: Settings, pieces: list[CsvPiece]) -> list[Surveyed]:
    tables = [(piece, piece.settled()) for piece in pieces if piece.end_byte > piece.first_byte]
    return [(replace(piece, rows=table.num_rows), gather(table, settings)) for piece, table in tables]


def _survey_sheet(file: File, settings: Settings) -> Surveyed:
    table = read_sheet(file, settings.read)
    return HeldPiece(table, file.key), gather(cells.settle(table), settings)


def _refuse_totals(source: Source, first_column: Evidence) -> None:
    piece, start, stop = source.part(source.rows - 1, source.rows).cuts[0]
    table, name = piece.read(start, stop, {}, True), source.layout.names[0]
    label = str(table[name].cast(pa.string())[0].as_py()).strip() if name in table.column_names else ""
    if label.lower().rstrip(":") in _TOTALS and (first_column.words or {}).get(label, 1) == 1:
        raise InputError(
            f"The last row of {source.name} is labelled {label!r}, like a row of totals; delete it."
        )

"""Stata, SPSS and SAS files, with their value labels and missing codes."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from micefleet.errors import InputError
from micefleet.settings.read_options import Reading
from micefleet.tables import arrays
from micefleet.tables.files import File, with_partition
from micefleet.tables.source import Source, check_names, common_layout
from micefleet.tables.spool import Spool, SpooledPiece

_CELLS_PER_CHUNK = 2_000_000


def open_labelled(name: str, files: list[File], format_name: str, reading: Reading) -> Source:
    """A column whose every value has a label becomes a category. Declared missing codes become gaps."""
    spool = Spool()
    pieces: list[SpooledPiece] = []
    labels: dict[str, dict[Any, str]] = {}
    ordered: set[str] = set()
    for file in files:
        for table, about in _chunks(file, format_name, reading, spool):
            pieces.append(spool.keep(with_partition(table, file), file.key))
            ordered |= {column for column, measure in about.variable_measure.items() if measure == "ordinal"}
            for column, named in about.variable_value_labels.items():
                labels[column] = labels.get(column, {}) | _real_labels(
                    named, about.missing_ranges.get(column, []), table[column].type
                )
    for piece in pieces:
        table = piece.read(0, piece.rows, {}, True)
        for column in labels.keys() & set(table.column_names):
            if (
                not labels[column]
                or not set(table[column].unique().drop_null().to_pylist()) <= labels[column].keys()
            ):
                del labels[column]
    if labels:
        pieces = [
            spool.keep(_labelled(p.read(0, p.rows, {}, True), labels, ordered), p.file_name) for p in pieces
        ]
    source = Source(name, list(pieces), common_layout([piece.schema for piece in pieces]))
    source.chosen_orders = set(labels)
    return source


def _chunks(file: File, format_name: str, reading: Reading, spool: Spool) -> Iterator[tuple[pa.Table, Any]]:
    try:
        import pyreadstat
    except ImportError:
        raise InputError(
            f"Reading {file} needs an extra; run: pip install 'micefleet[stats-files]'"
        ) from None
    sas = pyreadstat.read_xport if file.key.lower().endswith(".xpt") else pyreadstat.read_sas7bdat
    read: Any = {"stata": pyreadstat.read_dta, "spss": pyreadstat.read_sav, "sas": sas}[format_name]
    # By default, the encoding that the file declares.
    given: dict[str, Any] = {} if reading.codec == "utf-8" else {"encoding": reading.codec}
    errors = pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, pa.ArrowTypeError
    with file.read_as(format_name, *errors, remedy="repair it, or set read.encoding or read.format"):
        path = str(file) if file.folder.is_local else spool.copy(file.open())
        codes = {"user_missing": True} if format_name == "spss" else {}
        _, about = read(path, metadataonly=True, **codes, **given)
        check_names(about.column_names, str(file))
        rows = _CELLS_PER_CHUNK // max(1, about.number_columns)
        try:
            for frame, _ in pyreadstat.read_file_in_chunks(read, path, chunksize=rows, **given):
                columns = {
                    name: arrays.single(pa.array(cells, from_pandas=True)) for name, cells in frame.items()
                }
                yield (
                    arrays.table_of({name: _blanks_as_gaps(cells) for name, cells in columns.items()}),
                    about,
                )
        except OverflowError:
            chunks = partial(pyreadstat.read_file_in_chunks, read, path, chunksize=rows, **given)
            raise InputError(
                f"Column {_overflowing(chunks, about.column_names)!r} of {file} has a date or time outside "
                "the years 1 to 9999; correct it, or declare it a missing value in the file."
            ) from None


def _overflowing(chunks: Callable[..., Iterator[Any]], names: list[str]) -> str:
    """The reader does not say which column it failed on, so halve them until one is left."""
    while half := names[: len(names) // 2]:
        try:
            deque(chunks(usecols=half), maxlen=0)
            names = names[len(half) :]
        except OverflowError:
            names = half
    return names[0]


def _blanks_as_gaps(cells: pa.Array) -> pa.Array:
    if cells.null_count == len(cells):
        return pa.nulls(len(cells))
    return pc.if_else(pc.equal(cells, ""), None, cells) if arrays.is_text(cells.type) else cells


def _real_labels(
    named: dict[Any, str], missing: list[dict[str, Any]], arrow_type: pa.DataType
) -> dict[Any, str]:
    """Without the labels of missing codes, which in Stata are letters."""
    return {
        code: label
        for code, label in named.items()
        if isinstance(code, str) == arrays.is_text(arrow_type)
        and not any(each["lo"] <= code <= each["hi"] for each in missing)
    }


def _labelled(table: pa.Table, labels: dict[str, dict[Any, str]], ordered: set[str]) -> pa.Table:
    for position, name in enumerate(table.column_names):
        if name in labels:
            codes, texts = zip(*sorted(labels[name].items()), strict=True)
            if len(set(texts)) < len(texts):
                texts = tuple(f"{text} ({code})" for code, text in zip(codes, texts, strict=True))
            known = pa.array(codes)
            indices = pc.index_in(arrays.cast(arrays.single(table[name]), known.type), known)
            table = table.set_column(
                position,
                name,
                pa.DictionaryArray.from_arrays(indices, pa.array(texts), ordered=name in ordered),
            )
    return table

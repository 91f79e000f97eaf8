"""Stata, SPSS and SAS files, with their value labels and missing codes."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from micefleet.errors import InputError
from micefleet.tables import arrays
from micefleet.tables.files import File, with_partition
from micefleet.tables.source import Source, check_names, common_layout
from micefleet.tables.spool import Spool, SpooledPiece

_CELLS_PER_CHUNK = 2_000_000


def open_labelled(name: str, files: list[File], format_name: str) -> Source:
    """A column whose every value has a label becomes a category. Declared missing codes become gaps."""
    spool = Spool()
    pieces: list[SpooledPiece] = []
    labels: dict[str, dict[Any, str]] = {}
    ordered: set[str] = set()
    for file in files:
        for table, about in _chunks(file, format_name, Path(spool.folder.name)):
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


def _chunks(file: File, format_name: str, scratch: Path) -> Iterator[tuple[pa.Table, Any]]:
    try:
        import pyreadstat
    except ImportError:
        raise InputError(
            f"Reading {file} needs an extra; run: pip install 'micefleet[stats-files]'"
        ) from None
    sas = pyreadstat.read_xport if file.key.lower().endswith(".xpt") else pyreadstat.read_sas7bdat
    read: Any = {"stata": pyreadstat.read_dta, "spss": pyreadstat.read_sav, "sas": sas}[format_name]
    path = str(file)
    if not file.folder.is_local:
        with Path(path := str(scratch / "download")).open("wb") as copy:
            shutil.copyfileobj(file.open(), copy, 1 << 24)
    errors = pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError, pa.ArrowTypeError
    with file.read_as(format_name, *errors):
        _, about = read(path, metadataonly=True, **({"user_missing": True} if format_name == "spss" else {}))
        check_names(about.column_names, str(file))
        rows = _CELLS_PER_CHUNK // max(1, about.number_columns)
        for frame, _ in pyreadstat.read_file_in_chunks(read, path, chunksize=rows):
            columns = {
                name: arrays.single(pa.array(cells, from_pandas=True)) for name, cells in frame.items()
            }
            yield arrays.table_of({name: _blanks_as_gaps(cells) for name, cells in columns.items()}), about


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

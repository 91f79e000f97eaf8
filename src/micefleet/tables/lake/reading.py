"""The live rows of one snapshot. Workers find them once, and note which they are with a bit for each row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import xxhash

from micefleet.errors import InputError
from micefleet.locations import Location
from micefleet.notes import Note
from micefleet.tables import arrays, parquet
from micefleet.tables.cache import BUDGET_BYTES
from micefleet.tables.files import File, file_at
from micefleet.tables.lake import adapter
from micefleet.tables.lake.addresses import Address, split_partition
from micefleet.tables.lake.columns import Condition, Identity, Stored, conditions, field_id, fixed_by
from micefleet.tables.source import Source
from micefleet.tasks import Mapper

_BYTES_PER_TASK = 256_000_000
_FILES_PER_TASK = 64
_ROWS_PER_SCAN = 1_000_000


class NoRows(InputError):
    """No file of the snapshot can hold the rows that were asked for."""


@dataclass(frozen=True)
class DataFile:
    url: str
    size: int
    #: The values that its partition gives to every row.
    constants: Mapping[Identity, Any] = field(default_factory=dict)
    #: Each gives the positions of some deleted rows.
    deletes: Sequence[Callable[[DataFile], np.ndarray]] = ()

    def find(self) -> File:
        folder, _, name = self.url.rpartition("/")
        if not (file := file_at(Location(folder), name)):
            raise InputError(
                f"{self.url} is part of the table, but is missing; restore it, or run again if the table "
                "has just been vacuumed."
            )
        return file

    def shaped(self, table: pa.Table, columns: Sequence[Stored]) -> pa.Table:
        """Rows of this file, with these of the table's columns."""
        fields, cells, rows = list(table.schema), table.columns, table.num_rows
        found = [
            each.repeated(self.constants[each.identity], rows)
            if each.identity in self.constants
            else each.taken(fields, cells, rows)
            for each in columns
        ]
        return pa.Table.from_arrays(found, names=[each.name for each in columns])

    def scan(self, columns: Sequence[Stored]) -> Iterator[pa.Table]:
        """Some columns of every row, deleted or not."""
        with (file := self.find()).read_as("Parquet", remedy="restore it"):
            reader = parquet.reader_of(file)
            fields = list(reader.schema_arrow)
            # Without any column, a batch would not tell whether the file has ids.
            places = {0} | {place for each in columns if (place := each.place(fields)) is not None}
            for batch in reader.iter_batches(_ROWS_PER_SCAN, columns=[fields[n].name for n in places]):
                yield self.shaped(pa.Table.from_batches([batch]), columns)


class Snapshot(Protocol):
    """One version of a table."""

    #: What the manifest says of it.
    about: dict[str, Any]
    notes: tuple[Note, ...]
    columns: list[Stored]
    #: The column for each name that a partition's folder can have.
    partitions: dict[str, str]

    def files(self, wanted: Sequence[Condition]) -> list[DataFile]:
        """In the order of writing, those that may have such rows."""


@dataclass(frozen=True)
class LivePiece(parquet.ParquetPiece):
    """`rows` counts those that are kept."""

    origin: DataFile = field(kw_only=True, compare=False)
    columns: Sequence[Stored] = field(kw_only=True, compare=False)
    #: A bit for each row, unless all are kept.
    kept: bytes | None = field(kw_only=True, compare=False)

    def _decode(self) -> pa.Table:
        table = super()._decode()
        if self.kept is not None:
            table = table.filter(
                pa.Array.from_buffers(pa.bool_(), table.num_rows, [None, pa.py_buffer(self.kept)])
            )
        with self.file.read_as("the table's types", remedy="restore it"):
            return self.origin.shaped(table, self.columns)


def plan(
    table: Address, path: Location, where: Mapping[str, Any]
) -> tuple[Snapshot, list[Condition], list[DataFile]]:
    """From the metadata alone: the present snapshot, what is asked of its rows, and the files to look in."""
    snapshot: Snapshot = adapter(table.format).Snapshot(table.root)
    folder, partition = split_partition(Location(path.url.removeprefix(table.root.url)))
    plain = folder.url in ("", "/data" * (table.format == "iceberg")) and not any(
        "*" in v for v in partition.values()
    )
    if not plain or not partition.keys() <= snapshot.partitions.keys():
        example = "".join(f"/{name}=VALUE" for name in list(snapshot.partitions)[:1])
        raise InputError(
            f"{path} lies within the {table.format.title()} table {table.root}, whose files include deleted "
            f"rows; give the table{example and f' or a partition, as TABLE{example}'}. To choose other "
            "rows, set read.where."
        )
    asked = [*((snapshot.partitions[name], value) for name, value in partition.items()), *where.items()]
    wanted = conditions(snapshot.columns, asked)
    files = [
        file
        for file in snapshot.files(wanted)
        if all(
            c.admits(file.constants[c.column.identity]) for c in wanted if c.column.identity in file.constants
        )
    ]
    if not files:
        chosen = " where " + " and ".join(f"{name} is {value}" for name, value in asked) if asked else ""
        raise NoRows(f"The table is empty: {table.root} has no rows{chosen}; check the input.")
    return snapshot, wanted, files


def open_table(table: Address, path: Location, where: Mapping[str, Any], mapper: Mapper) -> Source:
    snapshot, wanted, files = plan(table, path, where)
    columns = tuple(column for column in snapshot.columns if column.name not in fixed_by(wanted))
    surveyed = list(mapper(partial(_survey, columns, wanted), _batches(files)))
    small = sum(size for _, size in surveyed) <= BUDGET_BYTES
    pieces = [replace(piece, small_table=small) for found, _ in surveyed for piece in found]
    source = Source(str(path), [*pieces], pa.schema((column.name, column.type) for column in columns))
    source.original["snapshot"] = {"format": table.format, "table": table.root.url, **snapshot.about}
    source.notes = snapshot.notes
    # Of the rows alone, so that a commit to another partition leaves it as it is.
    stamp = xxhash.xxh3_128(repr(columns).encode())
    for piece in pieces:
        stamp.update(repr((piece.origin, piece.groups, piece.window, piece.kept)).encode())
    source.stamp = stamp.hexdigest()
    source.local_paths = [str(p.file) for p in pieces[:1] + pieces[-1:] if p.file.folder.is_local]
    return source


def _batches(files: list[DataFile]) -> Iterator[list[DataFile]]:
    batch: list[DataFile] = []
    for file in files:
        batch.append(file)
        if (
            len(batch) == _FILES_PER_TASK
            or sum(each.size for each in batch) > _BYTES_PER_TASK
            or file is files[-1]
        ):
            yield batch
            batch = []


def _survey(
    columns: Sequence[Stored], wanted: Sequence[Condition], files: list[DataFile]
) -> tuple[list[LivePiece], int]:
    """The pieces that have live rows, and about how many bytes they decode to."""
    live, total = [], 0
    for data in files:
        pieces, schemas, size = parquet.survey([data.find()])
        if any(all(field_id(f) is None for f in s) for s in schemas) and not any(
            c.identity[1] for c in columns
        ):
            raise InputError(f"{data.url} has no field ids, and its table no name mapping; rewrite the file.")
        kept, origin, start = _kept(data, wanted, sum(p.rows for p in pieces)), replace(data, deletes=()), 0
        for piece in pieces:
            own = kept[start : (start := start + piece.rows)]
            if rows := int(np.count_nonzero(own)):
                bits = None if rows == piece.rows else np.packbits(own, bitorder="little").tobytes()
                live.append(
                    LivePiece(
                        piece.file,
                        piece.groups,
                        rows,
                        piece.window,
                        origin=origin,
                        columns=columns,
                        kept=bits,
                    )
                )
        total += size
    return live, total


def _kept(data: DataFile, wanted: Sequence[Condition], rows: int) -> np.ndarray:
    kept = np.ones(rows, bool)
    for deleted in data.deletes:
        kept[deleted(data)] = False
    for each in wanted if rows else ():
        if each.column.identity not in data.constants:
            found = (arrays.single(each.holds(table.column(0))) for table in data.scan([each.column]))
            kept &= np.concatenate(list(map(arrays.trues_of, found)))
    return kept

"""A table of any origin as a sequence of pieces, and ranges of its rows that can travel to workers."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, Protocol

import pyarrow as pa

from micefleet.errors import InputError
from micefleet.limits import MAX_COLUMNS
from micefleet.notes import Note
from micefleet.schema import Original, Spellings
from micefleet.settings import Settings
from micefleet.tables import arrays

_CELLS_PER_PART = 4_000_000


class Piece(Protocol):
    """Consecutive rows that are decoded together."""

    @property
    def rows(self) -> int: ...

    @property
    def file_name(self) -> str: ...

    def cut(self, start: int, stop: int) -> tuple[Piece, int, int]:
        """What a worker needs to read these rows, and where in it they lie."""

    def read(self, start: int, stop: int, spellings: Spellings, again: bool) -> pa.Table:
        """The rows, with whichever columns this piece has. `again` says that they will be asked for again."""


@dataclass(frozen=True)
class HeldPiece:
    """Rows in memory."""

    table: pa.Table
    file_name: str = ""

    @property
    def rows(self) -> int:
        return self.table.num_rows

    def cut(self, start: int, stop: int) -> tuple[Piece, int, int]:
        return HeldPiece(self.table.slice(start, stop - start)), 0, stop - start

    def read(self, start: int, stop: int, spellings: Spellings, again: bool) -> pa.Table:
        return self.table.slice(start, stop - start)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled slice would drag along the buffers of the whole table.
        return _held_from_bytes, (arrays.to_bytes(self.table),)


def _held_from_bytes(content: bytes) -> HeldPiece:
    return HeldPiece(arrays.from_bytes(content))


@dataclass(frozen=True)
class Part:
    """Rows `start` to `stop` of a source."""

    start: int
    stop: int
    cuts: tuple[tuple[Piece, int, int], ...]

    def read(self, layout: pa.Schema, spellings: Spellings, again: bool = False) -> pa.Table:
        """The rows, with the columns and types of `layout`."""
        found = []
        for piece, start, stop in self.cuts:
            found.append(piece.read(start, stop, spellings, again))
            if found[-1].num_rows != stop - start:
                raise InputError(f"{piece.file_name} changed while it was being read; run again.")
        # Small files of one schema are converted together.
        tables = [arrays.stack(list(alike)) for _, alike in groupby(found, lambda table: table.schema)]
        if spellings:
            from micefleet.tables.text.cells import decode

            tables = [decode(table, spellings) for table in tables]
        return arrays.stack([_fit(table, layout) for table in tables]) if tables else layout.empty_table()


def _fit(table: pa.Table, layout: pa.Schema) -> pa.Table:
    if table.schema.equals(layout):
        return table
    present = dict(zip(table.column_names, table.columns, strict=True))
    columns = []
    for wanted in layout:
        column = present[wanted.name] if wanted.name in present else pa.nulls(table.num_rows)
        # A column with no values can have any type, but a dictionary still tells of levels.
        both_coded = pa.types.is_dictionary(column.type) and pa.types.is_dictionary(wanted.type)
        if column.null_count == len(column) and not (both_coded and column.type.value_type != pa.null()):
            column = pa.nulls(len(column), wanted.type)
        try:
            columns.append(column if column.type == wanted.type else column.cast(wanted.type))
        except pa.ArrowInvalid, pa.ArrowNotImplementedError:
            raise InputError(
                f"Column {wanted.name!r} is {column.type} in one part of the input and cannot be read as "
                f"{wanted.type}, as it is elsewhere; give it one type throughout."
            ) from None
    return pa.Table.from_arrays(columns, schema=layout)


@dataclass(frozen=True)
class Spelled:
    """The types of a source's columns once their text is read, how it is read, and what to say of that."""

    layout: pa.Schema
    spellings: Spellings
    notes: Mapping[str, Sequence[Note]] = field(default_factory=dict)


@dataclass
class Source:
    name: str
    pieces: list[Piece]
    #: Names and types of all columns, index levels included. Those of text files come from `spell`.
    layout: pa.Schema
    #: Which columns of `layout` are levels of the index.
    index: list[str] = field(default_factory=list)
    #: What else it takes to give the input back. Goes into `Schema.original`.
    original: Original = field(default_factory=lambda: Original())
    #: Columns whose dictionaries are in an order that someone chose.
    chosen_orders: set[str] = field(default_factory=set)
    stamp: str | None = None
    local_paths: list[str] = field(default_factory=list)
    #: Text files: settles types and spellings, given the settings and those of a training table.
    spell: Callable[[Source, Settings, Spellings], Spelled] | None = None
    notes: tuple[Note, ...] = ()

    @cached_property
    def offsets(self) -> list[int]:
        return [0, *accumulate(piece.rows for piece in self.pieces)]

    @property
    def rows(self) -> int:
        return self.offsets[-1]

    def describe(self) -> str:
        return self.name

    def part(self, start: int, stop: int) -> Part:
        cuts = []
        for number in range(bisect_right(self.offsets, start) - 1, len(self.pieces)):
            piece, offset = self.pieces[number], self.offsets[number]
            if offset >= stop:
                break
            if piece.rows:
                cuts.append(piece.cut(max(start - offset, 0), min(stop - offset, piece.rows)))
        return Part(start, stop, tuple(cuts))

    def parts(self) -> Iterator[Part]:
        """All rows in parts of a task's worth, cut so that no file's piece is decoded twice."""
        size = max(1000, _CELLS_PER_PART // len(self.layout))
        start = 0
        for number, (piece, stop) in enumerate(zip(self.pieces, self.offsets[1:], strict=True), 1):
            while isinstance(piece, HeldPiece) and stop - start > 2 * size:
                yield self.part(start, start + size)
                start += size
            if stop > start and (stop - start >= size // 2 or number % 256 == 0 or stop == self.rows):
                yield self.part(start, stop)
                start = stop

    def locate(self, row: int) -> str:
        """A row of the table in the user's terms: counted from 1 below the header, in its own file."""
        name = self.pieces[bisect_right(self.offsets, row) - 1].file_name
        if all(piece.file_name == name for piece in self.pieces):
            return f"row {row + 1}"
        first = next(number for number, piece in enumerate(self.pieces) if piece.file_name == name)
        return f"row {row + 1 - self.offsets[first]} of {name}"


def check_names(names: list[str], where: str) -> None:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{where} has {len(names):,} columns, past the limit of {MAX_COLUMNS:,}; drop some.")
    if len(set(names)) < len(names):
        repeated = next(name for position, name in enumerate(names) if name in names[:position])
        raise InputError(
            f"{where} has a duplicate column name, {repeated!r}; rename or drop one of the columns."
        )


def common_layout(schemas: list[pa.Schema]) -> pa.Schema:
    """Every column of any schema, in order of appearance, with a type that holds all its values."""
    found: dict[str, dict[pa.DataType, None]] = {}
    for schema in schemas:
        for column in schema:
            found.setdefault(column.name, {})[column.type] = None
    return pa.schema([(name, _common_type(name, list(kinds))) for name, kinds in found.items()])


def _common_type(name: str, given: list[pa.DataType]) -> pa.DataType:
    given = [kind for kind in given if kind != pa.null()] or [pa.null()]
    plain = [arrays.plain_type(kind) for kind in given]
    # Few of Arrow's kernels take views.
    wide = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
    plain = [wide.get(str(kind), kind) for kind in plain]
    common = plain[0]
    try:
        if len(plain) > 1:
            common = pa.unify_schemas(
                [pa.schema([(name, kind)]) for kind in plain], promote_options="permissive"
            )[0].type
    except pa.ArrowTypeError, pa.ArrowInvalid:
        listed = " and ".join(sorted(set(map(str, plain))))
        raise InputError(
            f"Column {name!r} is {listed} in different parts of the input; give it one type."
        ) from None
    if all(pa.types.is_dictionary(kind) for kind in given):
        # Wide indices, since the dictionaries of several pieces add up.
        return pa.dictionary(pa.int32(), common, any(kind.ordered for kind in given))
    return common

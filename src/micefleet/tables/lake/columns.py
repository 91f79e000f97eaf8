"""A table's columns as its metadata has them, and how to find them in files that were written earlier."""

import datetime
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyarrow import types

from micefleet.errors import InputError, suggestion
from micefleet.tables import arrays

#: A column's field id in files, if that tells it, and its names in files that have no ids.
Identity = tuple[int | None, tuple[str, ...]]


@dataclass(frozen=True)
class Stored:
    name: str
    type: pa.DataType
    identity: Identity
    children: tuple[Stored, ...] = ()
    #: Its value in files that were written before it was added.
    default: Any = None

    @classmethod
    def of(cls, field: pa.Field, identify: Callable[[pa.Field], tuple[Identity, Any]]) -> Stored:
        """`identify` gives a field's identity and default."""
        kind = field.type
        inner = (
            [kind.key_field, kind.item_field]
            if types.is_map(kind)
            else map(kind.field, range(kind.num_fields))
        )
        children = tuple(cls.of(each, identify) for each in inner)
        if types.is_struct(kind):
            kind = pa.struct([(child.name, child.type) for child in children])
        elif children:
            kind = (pa.map_ if types.is_map(kind) else pa.list_)(*(child.type for child in children))
        identity, default = identify(field)
        return cls(field.name, kind, identity, children, default)

    def place(self, fields: Sequence[pa.Field]) -> int | None:
        """Which of a file's fields this is. A column that was dropped and added again is another."""
        (number, names), ids = self.identity, list(map(field_id, fields))
        if number is not None and any(each is not None for each in ids):
            return ids.index(number) if number in ids else None
        # Spark takes no heed of case.
        alike = [place for place, each in enumerate(fields) if each.name.lower() in map(str.lower, names)]
        return min(alike, key=lambda place: fields[place].name not in names, default=None)

    def taken(self, fields: Sequence[pa.Field], columns: Sequence[Any], rows: int) -> Any:
        """This column of a file's rows, in the table's present type."""
        if (place := self.place(fields)) is None:
            return self.repeated(self.default, rows)
        cells = columns[place]
        return self._converted(arrays.single(cells)) if self.children else cells.cast(self.type)

    def repeated(self, value: Any, rows: int) -> pa.Array:
        return pa.nulls(rows, self.type) if value is None else pa.repeat(pa.scalar(value, self.type), rows)

    def _converted(self, cells: pa.Array) -> pa.Array:
        if not self.children:
            return cells.cast(self.type)
        if types.is_struct(self.type):
            inner = [child.taken(list(cells.type), cells.flatten(), len(cells)) for child in self.children]
            return pa.StructArray.from_arrays(inner, fields=list(self.type), mask=cells.is_null())
        # Offsets must begin at 0 to go with a mask.
        cells = pa.concat_arrays([cells])
        values = cells.values.flatten() if types.is_map(self.type) else [cells.values]
        inner = [child._converted(each) for child, each in zip(self.children, values, strict=True)]
        maker = pa.MapArray if types.is_map(self.type) else pa.ListArray
        return maker.from_arrays(cells.offsets.cast(pa.int32()), *inner, type=self.type, mask=cells.is_null())


def field_id(field: pa.Field) -> int | None:
    found = (field.metadata or {}).get(b"PARQUET:field_id")
    return None if found is None else int(found)


@dataclass(frozen=True)
class Condition:
    """A column equals `value` or, if there is an `end`, lies from one up to the other."""

    column: Stored
    value: Any
    end: Any = None

    @property
    def comparisons(self) -> list[tuple[str, Any]]:
        return [("=", self.value)] if self.end is None else [(">=", self.value), ("<", self.end)]

    def admits(self, constant: Any) -> bool:
        if (value := pa.scalar(constant, self.column.type).as_py()) is None:
            return False
        return value == self.value if self.end is None else self.value <= value < self.end

    def holds(self, cells: Any) -> Any:
        import pyarrow.compute as pc

        value = pa.scalar(self.value, self.column.type)
        if self.end is None:
            return pc.equal(cells, value)
        return pc.and_(pc.greater_equal(cells, value), pc.less(cells, pa.scalar(self.end, self.column.type)))


def conditions(columns: Sequence[Stored], where: Sequence[tuple[str, Any]]) -> list[Condition]:
    """A date that is asked of a timestamp means that whole day, in UTC."""
    known: Mapping[str, Stored] = {column.name: column for column in columns}
    found = []
    for name, value in where:
        if name not in known:
            raise InputError(f"The table has no column {name!r} to choose rows by; {suggestion(name, known)}")
        kind, text = known[name].type, str(value)
        try:
            if types.is_timestamp(kind) and re.fullmatch(r"\d{4}-\d\d-\d\d", text):
                start = datetime.datetime.fromisoformat(text).replace(
                    tzinfo=datetime.UTC if kind.tz else None
                )
                found.append(Condition(known[name], start, start + datetime.timedelta(1)))
            else:
                found.append(Condition(known[name], arrays.from_texts([text]).cast(kind)[0].as_py()))
        except ValueError, pa.ArrowException:
            raise InputError(
                f"Column {name!r} is {kind}, which {text!r} is not; correct the path or read.where."
            ) from None
    return found


def fixed_by(wanted: Sequence[Condition]) -> set[str]:
    """The columns to leave out: one value throughout predicts nothing, and is a new level every night."""
    return {each.column.name for each in wanted if each.end is None}

"""What an export holds: whole tables, flags on their imputed cells, those cells alone, or mice's form."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from micefleet.errors import InputError, suggestion
from micefleet.schema import Schema, Stripe
from micefleet.tables import arrays, portable
from micefleet.tables.outputs import to_arrow
from micefleet.tables.stripes import saved_layout
from micefleet.tasks import Mapper

LAYOUTS = ("tables", "flags", "cells", "mice")


class Completed(Protocol):
    """A run's completed tables."""

    @property
    def schema(self) -> Schema: ...

    @property
    def m(self) -> int: ...

    @property
    def stripe_count(self) -> int: ...

    @property
    def masks(self) -> Mapping[str, Any]:
        """By name, the columns that had gaps to fill."""

    def mask(self, name: str, stripe: int) -> np.ndarray: ...

    def stripe(self, imputation: int, number: int) -> Stripe: ...


@dataclass(frozen=True)
class Layout:
    """Makes the rows of each file of an export."""

    name: str
    completed: Completed
    #: The columns that identify a row. With none, its number is added.
    key: tuple[str, ...]
    #: The columns whose observed times need more than microseconds.
    fine_times: tuple[str, ...] = ()

    @property
    def counter(self) -> str:
        """The column that tells the tables apart."""
        return ".imp" if self.name == "mice" else self._unused("imputation")

    @property
    def pieces(self) -> list[tuple[int, int]]:
        """Each table's number with each stripe's."""
        count = self.completed.m + (self.name == "mice")
        return [(table, stripe) for table in range(count) for stripe in range(self.completed.stripe_count)]

    def rows(self, number: int, stripe_number: int) -> pa.Table:
        """A stripe of one table, without `counter`."""
        completed, schema = self.completed, self.completed.schema
        stripe = completed.stripe(max(0, number - (self.name == "mice")), stripe_number)
        if self.name == "mice" and not number:
            stripe = _incomplete(completed, stripe, stripe_number)
        table = to_arrow(schema, stripe)
        if self.name != "tables":
            table = self._marked(table.replace_schema_metadata(), stripe, stripe_number)
        for name in self.fine_times:
            table = table.append_column(
                self._unused(f"{name}_nanoseconds"), portable.nanoseconds(table[name])
            )
        return table

    def numbered(self, table: pa.Table, number: int) -> pa.Table:
        return table.add_column(0, self.counter, arrays.from_numpy(np.full(len(table), number, np.int32)))

    def _marked(self, table: pa.Table, stripe: Stripe, stripe_number: int) -> pa.Table:
        import pyarrow.compute as pc

        rows = np.arange(stripe.start, stripe.stop)
        if self.name == "mice":
            return table.add_column(0, ".id", arrays.from_numpy(rows + 1))
        # Every column takes part, so that a night with no gap in one has the same columns as any other.
        names = [column.name for column in self.completed.schema.columns if column.name not in self.key]
        imputed = dict.fromkeys(names, np.zeros(len(rows), bool))
        for name in self.completed.masks:
            imputed[name] = self.completed.mask(name, stripe_number) & ~stripe.gaps.get(name, imputed[name])
        if not self.key:
            table = table.add_column(0, self._unused("row"), arrays.from_numpy(rows))
        if self.name == "flags":
            for name in names:
                table = table.append_column(self._unused(f"{name}_imputed"), pa.array(imputed[name]))
            return table
        kept = np.flatnonzero(np.any([np.zeros(len(rows), bool), *imputed.values()], axis=0))
        cells = {name: arrays.single(table[name]) for name in table.column_names}
        places = {name: arrays.from_numpy(kept, ~imputed[name][kept]) for name in names}
        return arrays.table_of({n: pc.take(each, places.get(n, kept)) for n, each in cells.items()})

    def _unused(self, name: str) -> str:
        taken = {each.casefold() for each in _types(self.completed).names}
        while name.casefold() in taken:
            name += "_"
        return name


def lay_out(
    completed: Completed, name: str, key: str | Sequence[str] | None, microseconds: bool, mapper: Mapper
) -> Layout:
    """Refuses a key that would join wrongly. With `microseconds`, it finds the times that need more."""
    if name not in LAYOUTS:
        raise InputError(f"There is no layout {name!r}; {suggestion(name, LAYOUTS)}")
    keys, fields = tuple(dict.fromkeys([key] if isinstance(key, str) else key or ())), _types(completed)
    if keys and name not in ("flags", "cells"):
        raise InputError(f"The layout {name!r} takes no key; choose flags or cells, or leave the key out.")
    if name == "mice" and (taken := {".imp", ".id"} & set(fields.names)):
        raise InputError(f"The table has a column {taken.pop()!r}, which the layout 'mice' adds; rename it.")
    for each in keys:
        if each not in fields.names:
            raise InputError(
                f"The table has no column {each!r} to be a key; {suggestion(each, fields.names)}"
            )
        if each in completed.masks or (each in completed.schema and completed.schema[each].missing):
            raise InputError(f"Column {each!r} has gaps, so it cannot be a key; choose a complete column.")
    times = [field.name for field in fields if microseconds and portable.has_nanoseconds(field.type)]
    if not keys and not times:
        return Layout(name, completed, keys)
    hashes, fine = zip(
        *mapper(partial(_survey, completed, keys, times), range(completed.stripe_count)), strict=True
    )
    if keys:
        _require_unique(completed, keys, hashes)
    return Layout(
        name, completed, keys, tuple(each for each in times if any(each in found for found in fine))
    )


def _types(completed: Completed) -> pa.Schema:
    return saved_layout(completed.schema.original["types"])


def _incomplete(completed: Completed, stripe: Stripe, number: int) -> Stripe:
    return replace(
        stripe, gaps=stripe.gaps | {name: completed.mask(name, number) for name in completed.masks}
    )


def _survey(
    completed: Completed, key: Sequence[str], times: Collection[str], number: int
) -> tuple[np.ndarray, set[str]]:
    """A hash of each row's key, and which of the `times` have digits beyond microseconds."""
    from pandas.util import hash_pandas_object

    table = to_arrow(completed.schema, _incomplete(completed, completed.stripe(0, number), number))
    fine = {name for name in times if arrays.to_numpy(portable.nanoseconds(table[name]).drop_null()).any()}
    if not key:
        return np.zeros(0), fine
    return hash_pandas_object(table.select(key).to_pandas(ignore_metadata=True), index=False).to_numpy(), fine


def _require_unique(completed: Completed, key: Sequence[str], hashes: Sequence[np.ndarray]) -> None:
    ordered = np.concatenate(hashes)
    ordered.sort()
    # Two keys can share a hash, so the rows themselves decide.
    for repeated in np.unique(ordered[1:][ordered[1:] == ordered[:-1]]):
        seen: dict[str, int] = {}
        for number, found in enumerate(hashes):
            if not len(places := np.flatnonzero(found == repeated)):
                continue
            table = to_arrow(completed.schema, stripe := completed.stripe(0, number)).select(key)
            for place in places:
                row = stripe.start + int(place) + 1
                if (first := seen.setdefault(repr(table.slice(place, 1).to_pylist()), row)) != row:
                    raise InputError(
                        f"Rows {first} and {row} have the same {' and '.join(map(repr, key))}, so a join on "
                        "that key would mix them up; add columns to the key until it is unique."
                    )

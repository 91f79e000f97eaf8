"""An export to a table: workers write its files, and one commit puts them in place of a partition."""

import datetime
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol
from uuid import uuid4

import pyarrow as pa
from pyarrow import types

from micefleet.errors import InputError
from micefleet.locations import Location
from micefleet.tables import arrays, portable
from micefleet.tables.lake import adapter
from micefleet.tables.lake.addresses import enclosing_table, folder_names, is_catalog, split_partition
from micefleet.tables.layouts import Layout
from micefleet.tasks import Mapper

#: The property that marks a table as an export, and keeps layouts from being mixed in it.
LAYOUT_PROPERTY = "micefleet.layout"
_CONFLICTS = 10
Partition = Mapping[str, pa.Scalar]


@dataclass(frozen=True)
class Written:
    #: Below `Target.folder`.
    key: str
    size: int
    rows: int
    #: The column that tells the tables apart, and its value.
    counter: tuple[str, int]


class Target(Protocol):
    """A table that exists. `open` finds one, and `create` makes one, unless another writer just has."""

    #: Where data files go.
    folder: Location
    #: Whether data files hold the partition's columns too.
    stores_partition: bool

    @property
    def schema(self) -> pa.Schema: ...

    @property
    def properties(self) -> Mapping[str, str]: ...

    @property
    def partitioned_by(self) -> list[str]: ...

    def holds(self, partition: Partition) -> bool: ...

    def add_columns(self, columns: pa.Schema) -> None: ...

    def replace(self, partition: Partition, files: Sequence[Written]) -> None: ...


def persist(commit: Callable[[], object], *conflicts: type[Exception]) -> None:
    """Commit, and again each time that another writer comes first."""
    for _ in range(_CONFLICTS):
        with suppress(*conflicts):
            commit()
            return
    commit()


def export(
    layout: Layout,
    destination: Location,
    format: str,
    given: Mapping[str, Any],
    overwrite: bool,
    mapper: Mapper,
) -> list[str]:
    root, named = _table_and_partition(destination, format)
    if named and given:
        raise InputError(
            f"{destination} names a partition already; give the table's own path with partition."
        )
    values = dict(named or given)
    # A column that has never held a value has no type yet. It is added on the first night that it has.
    columns = pa.schema(field for field in _rows(layout, (0, 0)).schema if not types.is_null(field.type))
    for name, value in values.items():
        if type(value) not in (str, int, datetime.date) or value == "" or name == layout.counter:
            raise InputError(
                f"Cannot partition by {name}={value!r}; give a new name, and text, an integer or a date."
            )
        if (place := columns.get_field_index(name)) < 0:
            columns = columns.append(pa.field(name, pa.scalar(value).type))
        elif types.is_timestamp(columns[place].type):
            columns = columns.set(place, pa.field(name, pa.date32()))
    target = _open(root, format) or _create(root, format, columns, list(values), layout.name)
    if (theirs := target.properties.get(LAYOUT_PROPERTY)) != layout.name:
        held = f"the layout {theirs!r}" if theirs else "other data than an export"
        raise InputError(
            f"{root} holds {held}; export to a new table, "
            f"or to one whose property {LAYOUT_PROPERTY} is {layout.name!r}."
        )
    partition = _typed(target, root, values)
    if not overwrite and target.holds(partition):
        place_name = f"{root}/{folder_names(values)}".rstrip("/")
        raise InputError(f"{place_name} already holds an export; choose another, or overwrite it.")
    if added := [field for field in columns if field.name not in target.schema.names]:
        target.add_columns(pa.schema(added))
    stored = pa.schema(f for f in target.schema if target.stores_partition or f.name not in partition)
    # Readers take the values from the commit, and differ in how they escape a path.
    stem = re.sub(r"%\w\w", "_", f"{folder_names(values)}/part-{uuid4().hex}".lstrip("/"))
    write = partial(_write, layout, target.folder, stem, stored, partition)
    files = [file for file in mapper(write, layout.pieces) if file]
    target.replace(partition, files)
    return [file.key for file in files]


def remove(destination: Location, format: str) -> None:
    root, values = _table_and_partition(destination, format)
    target = _open(root, format)
    if (
        target
        and LAYOUT_PROPERTY in target.properties
        and target.holds(partition := _typed(target, root, values))
    ):
        target.replace(partition, [])


def _table_and_partition(destination: Location, format: str) -> tuple[Location, dict[str, str]]:
    root, values = split_partition(destination)
    table = enclosing_table([root])
    if table and format == "iceberg" and values and root == table.root / "data":
        root = table.root
    if table and (table.root, table.format) != (root, format):
        raise InputError(
            f"{destination} lies within the {table.format.title()} table {table.root}; give that table and "
            "its format, or a folder outside it."
        )
    return root, values


def _open(root: Location, format: str) -> Target | None:
    return adapter(format).Target.open(root) if enclosing_table([root]) else None


def _create(
    root: Location, format: str, columns: pa.Schema, partitioned_by: list[str], layout: str
) -> Target:
    """The table comes before its files, which would otherwise pass for a folder of Parquet."""
    found = [] if is_catalog(root) else [entry.key for entry in root.entries() if entry.size]
    if target := _open(root, format):
        return target
    if foreign := [key for key in found if not key.startswith((".", "_delta_log/", "metadata/v1."))]:
        raise InputError(f"{root} holds other files, such as {foreign[0]}; export to an empty folder.")
    return adapter(format).Target.create(root, columns, partitioned_by, {LAYOUT_PROPERTY: layout})


def _typed(target: Target, root: Location, values: Mapping[str, Any]) -> Partition:
    if set(values) != set(target.partitioned_by):
        raise InputError(
            f"{root} is partitioned by {' and '.join(target.partitioned_by) or 'nothing'}, and the export by "
            f"{' and '.join(values) or 'nothing'}; name one whole partition, or export to a new table."
        )
    partition = {}
    for name in target.partitioned_by:
        kind = target.schema.field(name).type
        try:
            partition[name] = pa.scalar(str(values[name])).cast(kind)
        except pa.ArrowException:
            raise InputError(
                f"Column {name!r} of {root} is {kind}, which {values[name]!r} is not; correct the partition."
            ) from None
    return partition


def _rows(layout: Layout, piece: tuple[int, int]) -> pa.Table:
    return portable.portable(layout.numbered(layout.rows(*piece), piece[0]), lake=True)


def _write(
    layout: Layout,
    folder: Location,
    stem: str,
    stored: pa.Schema,
    partition: Partition,
    piece: tuple[int, int],
) -> Written | None:
    import pyarrow.compute as pc

    table = _rows(layout, piece)
    if not (count := table.num_rows):
        return None
    cells = {name: arrays.single(table[name]) for name in table.column_names}
    for name, value in partition.items():
        if name in cells:
            # The layout `cells` has blanked what was observed.
            own = cells[name].drop_null() if layout.name == "cells" else cells[name]
            try:
                within = pc.all(pc.equal(own, value.cast(own.type)), skip_nulls=False, min_count=0).as_py()
            except pa.ArrowException:
                within = False
            if not within:
                raise InputError(
                    f"Column {name!r} has values other than the partition's, {value}; correct the partition."
                )
        cells[name] = pa.repeat(value, count)
    columns = [_fitted(cells.get(field.name, pa.nulls(count)), field) for field in stored]
    content = portable.as_parquet(pa.Table.from_arrays(columns, schema=stored))
    key = f"{stem}-{piece[0]:05}-{piece[1]:05}.parquet"
    folder.put(key, content)
    return Written(key, len(content), count, (layout.counter, piece[0]))


def _fitted(cells: pa.Array, field: pa.Field) -> pa.Array:
    """The cells in the type that the table has for them, if that changes no value."""
    own, wanted = (portable.portable_type(kind, lake=True) for kind in (cells.type, field.type))
    if cells.null_count and not field.nullable:
        raise InputError(f"Column {field.name!r} has gaps, which the table forbids; let it hold nulls.")
    if own == wanted or cells.null_count == len(cells):
        return arrays.cast(cells, field.type)
    numbers = all(types.is_integer(t) or types.is_floating(t) or types.is_decimal(t) for t in (own, wanted))
    try:
        if numbers or (types.is_nested(own) and types.is_nested(wanted)):
            fitted = cells.cast(field.type)
            if fitted.cast(own).equals(cells):
                return fitted
    except pa.ArrowException:
        pass
    raise InputError(
        f"Column {field.name!r} is {own} in this run, and its values do not fit the table's {wanted}; "
        "correct the input's type, or export to a new table."
    )

"""Delta Lake's log, by way of deltalake."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Self

import pyarrow as pa
from deltalake import DeltaTable, Schema
from deltalake.exceptions import CommitFailedError, DeltaError, DeltaProtocolError
from deltalake.transaction import AddAction

from micefleet.errors import InputError, StoreError
from micefleet.locations import Location, without_secrets
from micefleet.tables.lake.writing import Partition, Written, persist

#: Settings and marks of columns that ask more of a writer than plain Parquet files.
_DEMANDING = (
    "delta.columnMapping.",
    "delta.constraints.",
    "delta.generationExpression",
    "delta.identity.",
    "delta.invariants",
)


@contextmanager
def _reaching(root: Location) -> Iterator[None]:
    try:
        yield
    except (DeltaError, OSError) as error:
        cause = without_secrets(" ".join(str(error).split()))[:300].rstrip(".")
        kind = InputError if isinstance(error, DeltaProtocolError) else StoreError
        raise kind(f"Cannot use the Delta table {root}: {cause}.") from None


def _options() -> dict[str, str]:
    plain = any("ENDPOINT" in name and value.startswith("http://") for name, value in os.environ.items())
    return {"allow_http": "true"} if plain else {}


def _load(root: Location) -> DeltaTable:
    return DeltaTable(root.url, storage_options=_options())


def _equal_to(partition: Partition) -> list[tuple[str, str, str]] | None:
    return [(name, "=", value.cast(pa.string()).as_py()) for name, value in partition.items()] or None


class Target:
    stores_partition = False

    def __init__(self, root: Location) -> None:
        self.folder = root
        self._refresh()

    @classmethod
    def open(cls, root: Location) -> Self:
        return cls(root)

    @classmethod
    def create(
        cls, root: Location, columns: pa.Schema, partitioned_by: list[str], properties: Mapping[str, str]
    ) -> Self:
        with _reaching(root), suppress(CommitFailedError):
            DeltaTable.create(
                root.url,
                columns,
                mode="ignore",
                partition_by=partitioned_by,
                configuration=properties,
                storage_options=_options(),
                raise_if_key_not_exists=False,
            )
        return cls(root)

    def _refresh(self) -> None:
        with _reaching(self.folder):
            self._table = table = _load(self.folder)
        self.schema, metadata = pa.schema(table.schema().to_arrow()), table.metadata()
        self.properties, self.partitioned_by = metadata.configuration, metadata.partition_columns

    def holds(self, partition: Partition) -> bool:
        with _reaching(self.folder):
            return bool(self._table.file_uris(file_pruning_predicate=_equal_to(partition)))

    def add_columns(self, columns: pa.Schema) -> None:
        def commit() -> None:
            self._refresh()
            self._table.alter.add_columns(Schema.from_arrow(columns).fields)

        with _reaching(self.folder):
            persist(commit, CommitFailedError)
        self._refresh()

    def replace(self, partition: Partition, files: Sequence[Written]) -> None:
        marks = [
            *self.properties,
            *(mark for field in self._table.schema().fields for mark in field.metadata),
        ]
        if demand := next((mark for mark in marks if mark.startswith(_DEMANDING)), None):
            raise InputError(
                f"{self.folder} has {demand}, which micefleet cannot uphold; export to a new table."
            )
        values = {name: text for name, _, text in _equal_to(partition) or ()}
        now = int(time.time() * 1000)
        actions = [AddAction(f.key, f.size, values, now, True, _statistics(f)) for f in files]

        def commit() -> None:
            self._refresh()
            self._table.create_write_transaction(
                [*actions], "overwrite", self._table.schema(), self.partitioned_by, _equal_to(partition)
            )

        with _reaching(self.folder):
            persist(commit, CommitFailedError)


def _statistics(file: Written) -> str:
    """Enough for readers to skip the other imputations' files."""
    counter = dict([file.counter])
    return json.dumps(
        {
            "numRecords": file.rows,
            "minValues": counter,
            "maxValues": counter,
            "nullCount": dict.fromkeys(counter, 0),
        }
    )

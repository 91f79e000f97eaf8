"""Delta Lake's log, by way of deltalake."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self
from urllib.parse import unquote

import pyarrow as pa
from deltalake import DeltaTable, Schema
from deltalake.exceptions import CommitFailedError, DeltaError, DeltaProtocolError, TableNotFoundError
from deltalake.transaction import AddAction

from micefleet.errors import InputError, StoreError
from micefleet.locations import Location, without_secrets
from micefleet.tables.lake.addresses import url_of
from micefleet.tables.lake.columns import Condition, Identity, Stored
from micefleet.tables.lake.deletes import in_delta_vector
from micefleet.tables.lake.reading import DataFile
from micefleet.tables.lake.writing import Partition, Written, persist

_READER_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}
_READER_FEATURES |= {"typeWidening", "typeWidening-preview", "variantType", "variantType-preview"}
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
        lasting = isinstance(error, DeltaProtocolError | TableNotFoundError) or "Unsupported" in cause
        kind = InputError if lasting else StoreError
        raise kind(f"Cannot use the Delta table {root}: {cause}.") from None


def _options() -> dict[str, str]:
    plain = any("ENDPOINT" in name and value.startswith("http://") for name, value in os.environ.items())
    return {"allow_http": "true"} if plain else {}


def _load(root: Location) -> DeltaTable:
    return DeltaTable(root.url, storage_options=_options())


def _equal_to(partition: Partition) -> list[tuple[str, str, str]] | None:
    return [(name, "=", value.cast(pa.string()).as_py()) for name, value in partition.items()] or None


class Snapshot:
    notes = ()

    def __init__(self, root: Location) -> None:
        with _reaching(root):
            self._root, self._table = root, _load(root)
            protocol, metadata = self._table.protocol(), self._table.metadata()
            schema = pa.schema(self._table.schema().to_arrow())
        if unknown := set(protocol.reader_features or ()) - _READER_FEATURES:
            raise InputError(
                f"The Delta table {root} has the feature {min(unknown)}, which micefleet does not read; "
                "copy its rows to a table without it."
            )
        mode = metadata.configuration.get("delta.columnMapping.mode", "none")

        def identify(field: pa.Field) -> tuple[Identity, None]:
            marks = {} if mode == "none" else field.metadata or {}
            number = marks.get(b"delta.columnMapping.id") if mode == "id" else None
            name = marks.get(b"delta.columnMapping.physicalName", field.name.encode()).decode()
            return (number and int(number), (name,)), None

        self.about = {"version": self._table.version()}
        self.columns = [Stored.of(field, identify) for field in schema]
        self.partitions = {name: name for name in metadata.partition_columns}

    def files(self, wanted: Sequence[Condition]) -> list[DataFile]:
        with _reaching(self._root):
            actions = pa.table(self._table.get_add_actions())
            if not actions.num_rows:
                return []
            terms = [(c.column.name, sign, value) for c in wanted for sign, value in c.comparisons]
            # By name, which however it is escaped is the same in both lists. Rows are checked later.
            names = set(map(_file_name, self._table.file_uris(file_pruning_predicate=terms or None)))
        needed = {"path", "size_bytes", "modification_time", "partition", "deletion_vector"}
        listed = actions.select(sorted(needed & set(actions.column_names))).to_pylist()
        listed = [each for each in listed if _file_name(each["path"]) in names]
        return list(
            map(self._file, sorted(listed, key=lambda each: (each["modification_time"], each["path"])))
        )

    def _file(self, action: dict[str, Any]) -> DataFile:
        constants = {
            c.identity: action["partition"][c.name] for c in self.columns if c.name in self.partitions
        }
        if (vector := action.get("deletion_vector")) and vector["storageType"] == "p":
            vector["pathOrInlineDv"] = self._url(vector["pathOrInlineDv"])
        deletes = [partial(in_delta_vector, self._root.url, vector)] if vector else []
        return DataFile(self._url(action["path"]), action["size_bytes"], constants, deletes)

    def _url(self, path: str) -> str:
        """A shallow clone has whole URLs."""
        url = url_of(unquote(path))
        return url if url.startswith("/") or "://" in url else f"{self._root}/{url}"


def _file_name(path: str) -> str:
    return unquote(unquote(path.rpartition("/")[2]))


class Target:
    stores_partition = False

    def __init__(self, root: Location) -> None:
        self.folder = root
        self._refresh()

    @classmethod
    def open(cls, root: Location) -> Self | None:
        # The log may hold only the draft of a first commit, whose writer is still busy or was killed.
        with _reaching(root):
            exists = DeltaTable.is_deltatable(root.url, _options())
        return cls(root) if exists else None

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

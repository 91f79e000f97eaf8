"""Iceberg's metadata, by way of pyiceberg."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, Self

import pyarrow as pa
from pyiceberg.catalog import Catalog
from pyiceberg.exceptions import (
    CommitFailedException,
    NoSuchTableError,
    TableAlreadyExistsError,
    ValidationException,
)
from pyiceberg.expressions import (
    AlwaysTrue,
    And,
    BooleanExpression,
    EqualTo,
    GreaterThanOrEqual,
    LessThan,
    Reference,
)
from pyiceberg.expressions.literals import literal
from pyiceberg.manifest import DataFileContent, FileFormat, ManifestContent, ManifestEntry
from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.schema import Schema, assign_fresh_schema_ids
from pyiceberg.table import ManifestGroupPlanner, Table
from pyiceberg.table.delete_file_index import DeleteFileIndex
from pyiceberg.table.metadata import new_table_metadata
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER
from pyiceberg.transforms import DayTransform, IdentityTransform, VoidTransform

from micefleet.errors import InputError
from micefleet.locations import Location
from micefleet.notes import Note
from micefleet.tables.lake import deletes
from micefleet.tables.lake.addresses import is_catalog, url_of
from micefleet.tables.lake.columns import Condition, Identity, Stored, field_id
from micefleet.tables.lake.iceberg_catalogs import FolderCatalog, LocationIO, catalog_of, reaching
from micefleet.tables.lake.reading import DataFile
from micefleet.tables.lake.writing import Partition, Written, persist

_UNCONFIRMED = Note(
    "newest_metadata",
    "The Iceberg table was read from its newest metadata file. Only its catalog knows that this was "
    "committed; to ask it, name the table as iceberg://CATALOG/NAMESPACE.TABLE",
)
_COMPARISONS: dict[str, Any] = {"=": EqualTo, ">=": GreaterThanOrEqual, "<": LessThan}


def _all_of(comparisons: Iterable[tuple[str, str, Any]]) -> BooleanExpression:
    terms = [_COMPARISONS[sign](Reference(name), literal(value)) for name, sign, value in comparisons]
    return And(AlwaysTrue(), AlwaysTrue(), *terms)


def _equal_to(partition: Partition) -> BooleanExpression:
    return _all_of((name, "=", value.as_py()) for name, value in partition.items())


def _lacks_its_catalog(table: Table) -> bool:
    """Whether a table that a catalog keeps was opened by its path."""
    return isinstance(table.catalog, FolderCatalog) and table.metadata_location.rpartition("/")[2][0] != "v"


class Snapshot:
    def __init__(self, root: Location) -> None:
        with reaching(root):
            catalog, name = catalog_of(root)
            try:
                self._root, self._table = root, catalog.load_table(name)
            except NoSuchTableError:
                raise InputError(f"The catalog has no table {root}; check its name.") from None
        table = self._table
        # As text, since many readers of JSON would round it.
        self.about = {"id": str(table.metadata.current_snapshot_id), "metadata": table.metadata_location}
        self.notes = (_UNCONFIRMED,) if _lacks_its_catalog(table) else ()
        self._names = dict(_mapped_names(table.name_mapping() or ()))
        self.columns = self._columns(table.schema())
        self.partitions = {
            field.name: table.schema().find_field(field.source_id).name
            for field in table.spec().fields
            if isinstance(field.transform, IdentityTransform | DayTransform)
        }

    def _columns(self, schema: Schema) -> list[Stored]:
        def identify(field: pa.Field) -> tuple[Identity, Any]:
            number = field_id(field) or 0
            return (number, self._names.get(number, ())), schema.find_field(number).initial_default

        return [Stored.of(field, identify) for field in schema.as_arrow()]

    def files(self, wanted: Sequence[Condition]) -> list[DataFile]:
        """pyiceberg's own plan refuses equality deletes."""
        table, positional, equal = self._table, DeleteFileIndex(), []
        rows = _all_of((c.column.name, sign, value) for c in wanted for sign, value in c.comparisons)
        with reaching(self._root):
            manifests = snapshot.manifests(table.io) if (snapshot := table.current_snapshot()) else []
            planner = ManifestGroupPlanner(table.metadata, table.io, rows)
            data = planner.plan_manifest_entries(m for m in manifests if m.content == ManifestContent.DATA)
            entries = sorted(chain(*data), key=lambda e: (e.sequence_number or 0, e.data_file.file_path))
            # A delete file's statistics do not tell which rows it can delete, so none is skipped.
            for manifest in (m for m in manifests if m.content == ManifestContent.DELETES):
                for entry in manifest.fetch_manifest_entry(table.io):
                    if entry.data_file.content == DataFileContent.EQUALITY_DELETES:
                        equal.append(entry)
                    else:
                        positional.add_delete_file(entry, entry.data_file.partition)
        return [self._with_deletes(entry, positional, equal) for entry in entries]

    def _with_deletes(
        self, entry: ManifestEntry, positional: DeleteFileIndex, equal: list[ManifestEntry]
    ) -> DataFile:
        file, sequence, specs = entry.data_file, entry.sequence_number or 0, self._table.specs()
        found: list[Any] = []
        for each in positional.for_data_file(sequence, file, file.partition):
            read = deletes.in_puffin if each.file_format == FileFormat.PUFFIN else deletes.by_position
            found.append(partial(read, self._file(each), file.file_path))
        for each in (e.data_file for e in equal if (e.sequence_number or 0) > sequence):
            everywhere = all(isinstance(f.transform, VoidTransform) for f in specs[each.spec_id].fields)
            if everywhere or (each.spec_id, each.partition) == (file.spec_id, file.partition):
                found.append(
                    partial(deletes.by_equality, self._file(each), self._by_ids(each.equality_ids or []))
                )
        constants: dict[Identity, Any] = {
            (field.source_id, self._names.get(field.source_id, ())): file.partition[place]
            for place, field in enumerate(specs[file.spec_id].fields)
            if isinstance(field.transform, IdentityTransform)
        }
        return replace(self._file(file), constants=constants, deletes=found)

    def _file(self, file: Any) -> DataFile:
        if file.file_format not in (FileFormat.PARQUET, FileFormat.PUFFIN):
            raise InputError(
                f"{self._root} has {file.file_format.name} files, which micefleet does not read; "
                "rewrite them as Parquet."
            )
        files = self._table.io if isinstance(self._table.io, LocationIO) else LocationIO()
        return DataFile(files.url(file.file_path), file.file_size_in_bytes)

    def _by_ids(self, ids: list[int]) -> list[Stored]:
        if not ids or not set(ids) <= self._every_column.keys():
            raise InputError(f"{self._root} deletes rows by a nested field; compact the table first.")
        return [self._every_column[number] for number in ids]

    @cached_property
    def _every_column(self) -> dict[int | None, Stored]:
        """A column that was dropped still tells which rows were deleted."""
        earlier = chain(*map(self._columns, self._table.metadata.schemas))
        return {column.identity[0]: column for column in (*earlier, *self.columns)}


def _mapped_names(fields: Iterable[Any]) -> Iterator[tuple[int, tuple[str, ...]]]:
    for field in fields:
        yield field.field_id, tuple(field.names)
        yield from _mapped_names(field.fields)


class Target:
    stores_partition = True

    def __init__(self, root: Location, table: Table) -> None:
        self._root, self._table = root, table
        self.folder = Location.parse(url_of(table.location())) / "data"
        self.properties = table.properties
        self.partitioned_by = [
            table.schema().find_field(f.source_id).name if f.transform == IdentityTransform() else str(f)
            for f in table.spec().fields
        ]
        if _lacks_its_catalog(table) or (not is_catalog(root) and self.folder != root / "data"):
            raise InputError(
                f"{root} belongs to a catalog, or is a copy, so its readers would miss a commit made by its "
                "path; name it as iceberg://CATALOG/NAMESPACE.TABLE, or export to a new table."
            )

    @classmethod
    def open(cls, root: Location) -> Self | None:
        with reaching(root), suppress(NoSuchTableError):
            catalog, name = catalog_of(root)
            return cls(root, catalog.load_table(name))
        return None

    @classmethod
    def create(
        cls, root: Location, columns: pa.Schema, partitioned_by: list[str], properties: Mapping[str, str]
    ) -> Self:
        with reaching(root):
            schema = assign_fresh_schema_ids(Catalog._convert_schema_if_needed(columns))
            ids = {field.name: field.field_id for field in schema.fields}
            spec = PartitionSpec(
                *(
                    PartitionField(ids[name], n, IdentityTransform(), name)
                    for n, name in enumerate(partitioned_by, 1000)
                )
            )
            catalog, name = catalog_of(root)
            with suppress(CommitFailedException, TableAlreadyExistsError):
                if isinstance(catalog, FolderCatalog):
                    catalog.write(
                        new_table_metadata(schema, spec, UNSORTED_SORT_ORDER, root.url, dict(properties)), 1
                    )
                else:
                    catalog.create_table(name, schema, partition_spec=spec, properties=dict(properties))
            return cls(root, catalog.load_table(name))

    @property
    def schema(self) -> pa.Schema:
        return self._table.schema().as_arrow()

    def holds(self, partition: Partition) -> bool:
        with reaching(self._root):
            return any(self._table.scan(_equal_to(partition)).plan_files())

    def add_columns(self, columns: pa.Schema) -> None:
        def commit() -> None:
            self._table.refresh().update_schema().union_by_name(columns).commit()

        with reaching(self._root):
            persist(commit, CommitFailedException)

    def replace(self, partition: Partition, files: Sequence[Written]) -> None:
        paths = [f"{self._table.location().rstrip('/')}/data/{file.key}" for file in files]

        def commit() -> None:
            with self._table.refresh().transaction() as transaction:
                transaction.delete(_equal_to(partition))
                if paths:
                    transaction.add_files(paths, check_duplicate_files=False)

        with reaching(self._root), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Delete operation did not match|Merge on read")
            persist(commit, CommitFailedException, ValidationException)

"""Iceberg's metadata, by way of pyiceberg."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import pyarrow as pa
from pyiceberg.catalog import Catalog
from pyiceberg.exceptions import (
    CommitFailedException,
    NoSuchTableError,
    TableAlreadyExistsError,
    ValidationException,
)
from pyiceberg.expressions import AlwaysTrue, And, BooleanExpression, EqualTo, Reference
from pyiceberg.expressions.literals import literal
from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.schema import assign_fresh_schema_ids
from pyiceberg.table import Table
from pyiceberg.table.metadata import new_table_metadata
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER
from pyiceberg.transforms import IdentityTransform

from micefleet.errors import InputError
from micefleet.locations import Location
from micefleet.tables.lake.iceberg_catalogs import FolderCatalog, catalog_of, reaching, url_of
from micefleet.tables.lake.writing import Partition, Written, persist


def _equal_to(partition: Partition) -> BooleanExpression:
    terms: list[Any] = [EqualTo(term=Reference(n), value=literal(v.as_py())) for n, v in partition.items()]
    return And(AlwaysTrue(), AlwaysTrue(), *terms)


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
        if isinstance(table.catalog, FolderCatalog) and (
            not table.metadata_location.rpartition("/")[2].startswith("v") or self.folder != root / "data"
        ):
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

"""Finding an Iceberg table, in a catalog or by its folder, with files reached as all others are."""

import copy
import io
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
from pyiceberg.catalog import Catalog, load_catalog
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.exceptions import CommitFailedException
from pyiceberg.io import FileIO, InputFile, OutputFile
from pyiceberg.serializers import FromInputFile, ToOutputFile
from pyiceberg.table import CommitTableResponse, Table
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.update import update_table_metadata

from micefleet.errors import InputError, StoreError
from micefleet.locations import Location, without_secrets
from micefleet.tables.files import File, file_at
from micefleet.tables.lake.addresses import is_catalog, metadata_files, url_of


class _Object(InputFile, OutputFile):
    def __init__(self, location: str, url: str) -> None:
        super().__init__(location)
        folder, _, self.name = url.rpartition("/")
        self.folder = Location.parse(folder)

    def _file(self) -> File:
        if not (file := file_at(self.folder, self.name)):
            raise FileNotFoundError(f"{self.folder / self.name} is missing")
        return file

    def __len__(self) -> int:
        return self._file().size

    def exists(self) -> bool:
        return bool(file_at(self.folder, self.name))

    def open(self, seekable: bool = True) -> Any:
        # Of a data file, only the footer is wanted.
        return (
            self._file().open()
            if self.name.endswith(".parquet")
            else pa.BufferReader(self.folder.get(self.name))
        )

    def to_input_file(self) -> InputFile:
        return self

    def create(self, overwrite: bool = False) -> Any:
        return _Upload(self, overwrite)


class _Upload(io.BytesIO):
    def __init__(self, target: _Object, overwrite: bool) -> None:
        self._target, self._overwrite = target, overwrite

    def close(self) -> None:
        if not self.closed:
            folder, name, content = self._target.folder, self._target.name, self.getvalue()
            super().close()
            if self._overwrite:
                folder.put(name, content)
            elif not folder.create(name, content):
                raise FileExistsError(name)


class LocationIO(FileIO):
    #: Of a table that was copied or is mounted elsewhere: the folder that its metadata names, and its own.
    moved = "", ""

    def url(self, path: str) -> str:
        url, (old, new) = url_of(path), self.moved
        return new + url.removeprefix(old) if url.startswith(f"{old}/") else url

    def new_input(self, location: str) -> _Object:
        return _Object(location, self.url(location))

    def new_output(self, location: str) -> _Object:
        return self.new_input(location)

    def delete(self, location: str | InputFile | OutputFile) -> None:
        found = self.new_input(location if isinstance(location, str) else location.location)
        found.folder.delete([found.name])


class FolderCatalog(NoopCatalog):
    """A table that is its own catalog, as Hadoop's are: to create vN.metadata.json is to commit."""

    def __init__(self, root: Location) -> None:
        super().__init__("folder")
        self.root, self.folder = root, root / "metadata"

    def load_table(self, identifier: Any = None) -> Table:
        files, versions = LocationIO(), self._versions()

        def read(name: str) -> TableMetadata:
            return FromInputFile.table_metadata(files.new_input(f"{self.folder}/{name}"))

        newest, *rivals = versions[max(versions)]
        metadata = read(newest)
        # A table that was dropped can leave files with higher numbers than its successor's.
        oldest = [name for name in versions[min(versions)] if name != newest and not name.startswith("v")]
        if rivals or any(read(name).table_uuid != metadata.table_uuid for name in oldest):
            raise InputError(
                f"The files in {self.folder} do not tell which version of the table is current; name it in "
                "its catalog, as iceberg://CATALOG/NAMESPACE.TABLE."
            )
        files.moved = url_of(metadata.location), self.root.url
        return Table(("folder", self.root.url), metadata, f"{self.folder}/{newest}", files, self)

    def commit_table(self, table: Table, requirements: Any, updates: Any) -> CommitTableResponse:
        current = self.load_table()
        for requirement in requirements:
            requirement.validate(current.metadata)
        metadata = update_table_metadata(
            current.metadata, updates, metadata_location=current.metadata_location
        )
        return self.write(metadata, _version(current.metadata_location.rpartition("/")[2]) + 1)

    def write(self, metadata: TableMetadata, version: int) -> CommitTableResponse:
        path = f"{self.folder}/v{version}.metadata.json"
        try:
            ToOutputFile.table_metadata(metadata, LocationIO().new_output(path))
        except FileExistsError:
            raise CommitFailedException(f"Another writer has made version {version}") from None
        # Some readers trust the hint, so a slow writer must not leave an old one.
        hinted = 0
        while hinted != (hinted := max(self._versions())):
            self.folder.put("version-hint.text", str(hinted).encode())
        return CommitTableResponse.model_validate({"metadata": metadata, "metadata-location": path})

    def _versions(self) -> dict[int, list[str]]:
        versions: dict[int, list[str]] = {}
        for name in metadata_files(self.root):
            versions.setdefault(_version(name), []).append(name)
        return versions


def _version(name: str) -> int:
    return int(re.findall(r"\d+", name)[0])


def catalog_of(root: Location) -> tuple[Catalog, str]:
    """The catalog, and the table's name in it."""
    if not is_catalog(root):
        return FolderCatalog(root), ""
    catalog, name = root.url.removeprefix("iceberg://").split("/")
    loaded = load_catalog(catalog, **{"py-io-impl": f"{__name__}.LocationIO"})
    # Its tables keep it alive. A copy shares its connections, and closes them once the last has gone.
    weakref.finalize(loaded, copy.copy(loaded).close)
    return loaded, name


@contextmanager
def reaching(root: Location) -> Iterator[None]:
    """Catalogs raise the errors of whichever client they use."""
    try:
        yield
    except InputError, StoreError:
        raise
    except Exception as error:
        cause = re.sub(r"//[^\s/]*@", "//", without_secrets(str(error).partition("\n")[0]))[:300].rstrip(".")
        raise StoreError(f"Cannot use the Iceberg table {root} ({type(error).__name__}): {cause}.") from None

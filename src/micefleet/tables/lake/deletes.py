"""The ways in which a table marks rows of a file as deleted. Each gives their positions, on a worker."""

import base64
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from micefleet.errors import InputError
from micefleet.tables import arrays
from micefleet.tables.lake.columns import Stored
from micefleet.tables.lake.reading import DataFile

_PORTABLE_BITMAP = struct.pack("<I", 1681511377)
_PATH = Stored("file_path", pa.string(), (None, ("file_path",)))
_POSITION = Stored("pos", pa.int64(), (None, ("pos",)))


def in_delta_vector(root: str, vector: Mapping[str, Any], data: DataFile) -> np.ndarray:
    """deltalake would load the vectors of the whole table at once, with a byte for each row."""
    from pyroaring import BitMap64

    text, size = vector["pathOrInlineDv"], vector["sizeInBytes"]
    if vector["storageType"] == "i":
        content = base64.z85decode(text)[:size]
    else:
        if vector["storageType"] == "u":
            text = (
                f"{root}/{text[:-20]}".rstrip("/")
                + f"/deletion_vector_{UUID(bytes=base64.z85decode(text[-20:]))}.bin"
            )
        file, start = DataFile(text, 0).find(), (vector["offset"] or 0) + 4
        with file.read_as("a deletion vector", remedy="restore it"):
            content = file.open().read_at(size + 4, start)
        content = content[:-4] if content[-4:] == struct.pack(">I", zlib.crc32(content[:-4])) else b""
    positions = BitMap64.deserialize(content[4:]) if content.startswith(_PORTABLE_BITMAP) else None
    if positions is None or len(positions) != vector["cardinality"]:
        raise InputError(f"The deletion vector of {data.url} is damaged; restore the table.")
    return np.array(positions.to_array(), np.int64)


def in_puffin(deletes: DataFile, path: str, data: DataFile) -> np.ndarray:
    from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
    from pyiceberg.table.puffin import PuffinFile

    with (file := deletes.find()).read_as("deletion vectors", ValueError, remedy="restore it"):
        vectors = deletion_vectors_from_puffin_file(PuffinFile(file.open().read()))
    return _joined([each.to_vector().to_numpy() for each in vectors if each.referenced_data_file == path])


def by_position(deletes: DataFile, path: str, data: DataFile) -> np.ndarray:
    import pyarrow.compute as pc

    tables = deletes.scan([_PATH, _POSITION])
    return _joined([table["pos"].filter(pc.equal(table["file_path"], path)).to_numpy() for table in tables])


def by_equality(deletes: DataFile, columns: Sequence[Stored], data: DataFile) -> np.ndarray:
    """The rows that equal a deleted one in these columns, where a null equals a null."""
    import pyarrow.compute as pc

    found, start = [], 0
    for table in data.scan(columns):
        for gone in deletes.scan(columns):
            # A join matches no nulls, so it is of each value's first place among the deleted.
            levels = [_comparable(cells) for cells in gone.columns]
            left, right = (
                pa.table({str(n): pc.index_in(_comparable(side[n]), each) for n, each in enumerate(levels)})
                for side in (table, gone)
            )
            left = left.append_column("row", arrays.from_numpy(np.arange(start, start + len(table))))
            found.append(left.join(right, right.column_names, join_type="left semi")["row"].to_numpy())
        start += len(table)
    return _joined(found)


def _comparable(cells: pa.ChunkedArray) -> pa.Array:
    array = arrays.single(cells)
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def _joined(positions: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, int), *positions], dtype=np.int64)

"""A store's Zarr arrays, a whole chunk at a time. A missing chunk is refused, not read as the fill value.

zarr-python does the work, except on the numbers and masks of completed tables: `write_buffer` and
`read_buffer` handle those without it, and `python -m benchmarks.chunks` measures what that saves.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa

from micefleet.locations import Location
from micefleet.store.sealed import damaged, fetch, load_record, save_record

TEXT = "str"
_CRC_BYTES = 4
#: Has an empty file for each array with a time that nanoseconds cannot hold.
FAR_TIMES = "state/far"
_FARTHEST = np.timedelta64(106_750, "D")


@dataclass(frozen=True)
class Array:
    path: str
    #: A NumPy dtype, or `TEXT`.
    dtype: str
    #: By dimension name. Chunks are one entry wide in all but the last dimension.
    shape: Mapping[str, int]
    chunk: int
    attributes: Mapping[str, Any] = field(default_factory=dict)
    #: Whether it holds floats with few digits.
    rounded: bool = False
    #: If it holds times, their NumPy unit.
    time_unit: str = ""

    @property
    def compressed(self) -> bool:
        # Measured floats hardly compress, and trying costs more than the rest of a write.
        return self.rounded or not self.dtype.startswith("float")

    def key(self, *index: int) -> str:
        return f"{self.path}/" + ".".join([*["c"] * (not self.rounded), *map(str, index)])

    def buffer(self) -> tuple[np.ndarray, np.ndarray]:
        """Room for a chunk and its checksum, and the chunk's values within it."""
        room = np.zeros(self.chunk * np.dtype(self.dtype).itemsize + _CRC_BYTES, np.uint8)
        return room, room[:-_CRC_BYTES].view(self.dtype)

    def encoded(self, room: np.ndarray) -> memoryview:
        if self.compressed:
            packed = pa.Codec("zstd", 1).compress(room[:-_CRC_BYTES].data)
            room = np.concatenate([np.frombuffer(packed, np.uint8), room[-_CRC_BYTES:]])
        room[-_CRC_BYTES:].view("<u4")[0] = google_crc32c.value(room[:-_CRC_BYTES].data)
        return room.data

    def write_buffer(self, store: Location, room: np.ndarray, *index: int) -> None:
        if self.time_unit:
            # The size of NaT overflows, and stays below all others.
            farthest = np.abs(np.frombuffer(room, np.int64, self.chunk)).max()
            if farthest > _FARTHEST.astype(f"m8[{self.time_unit}]").astype(np.int64):
                store.put(f"{FAR_TIMES}/{self.path}", b"")
        store.put(self.key(*index), self.encoded(room))

    def read_buffer(self, store: Location, *index: int) -> np.ndarray:
        """A whole chunk of numbers, read-only."""
        key = self.key(*index)
        stored = fetch(store, key)
        content = stored[:-_CRC_BYTES]
        if not content or google_crc32c.value(content) != int.from_bytes(stored[-_CRC_BYTES:], "little"):
            raise damaged(store, key, "fails its checksum")
        try:
            if self.compressed:
                content = pa.decompress(content, self.chunk * np.dtype(self.dtype).itemsize, "zstd")
            return np.frombuffer(memoryview(content).toreadonly(), self.dtype, self.chunk)
        except OSError, ValueError:
            raise damaged(store, key, "cannot be decoded") from None

    def write(self, store: Location, values: Any, *index: int) -> None:
        from micefleet.store import zarr_format

        store.put(self.key(*index), zarr_format.encode(self, values))

    def read(self, store: Location, *index: int) -> Any:
        """A whole chunk as Zarr's users see it: an array, or a list of texts."""
        from micefleet.store import zarr_format

        content = fetch(store, self.key(*index))
        try:
            values = zarr_format.decode(self, content)
        except zarr_format.UNREADABLE:
            raise damaged(store, self.key(*index), "fails its checksum or cannot be decoded") from None
        return values.tolist() if self.dtype == TEXT else values


def write_vector(store: Location, array: Array, values: Any) -> None:
    """An array of one chunk. No other program can read a store in memory, so a record does there."""
    if store.memory:
        save_record(store, array.path, values)
    elif len(values):
        array.write(store, values, 0)


def read_vector(store: Location, path: str) -> Any:
    if store.memory:
        return load_record(store, path)
    from micefleet.store import zarr_format

    document = fetch(store, key := f"{path}/zarr.json")
    try:
        dtype, size = zarr_format.vector_layout(bytes(document))
    except zarr_format.UNREADABLE:
        raise damaged(store, key, "is not readable") from None
    if size:
        return Array(path, dtype, {}, size).read(store, 0)
    return [] if dtype == TEXT else np.empty(0, dtype)

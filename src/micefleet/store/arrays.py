"""Zarr version 3 arrays, a whole chunk at a time.

Every writer here owns whole chunks, so this is all of Zarr that a store needs. Unlike the library, it
refuses a missing chunk rather than read it as the fill value, and it writes without a copy.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa

from micefleet.locations import Location
from micefleet.store.sealed import damaged, fetch

TEXT = "str"
_CRC_BYTES = 4
Metadata = dict[str, Any]


@dataclass(frozen=True)
class Array:
    path: str
    #: A NumPy dtype, or `TEXT`.
    dtype: str
    #: By dimension name. Chunks are one entry wide in all but the last dimension.
    shape: Mapping[str, int]
    chunk: int
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def compressed(self) -> bool:
        # Measured floats hardly compress, and trying costs more than the rest of a write.
        return not self.dtype.startswith("float")

    def metadata(self) -> Metadata:
        text = self.dtype == TEXT
        codecs = [
            {"name": "vlen-utf8", "configuration": {}}
            if text
            else {"name": "bytes", "configuration": {"endian": "little"}},
            *(
                [{"name": "zstd", "configuration": {"level": 1, "checksum": False}}]
                if self.compressed
                else []
            ),
            {"name": "crc32c"},
        ]
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(self.shape.values()),
            "dimension_names": list(self.shape),
            "data_type": "string" if text else self.dtype,
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": [1] * (len(self.shape) - 1) + [self.chunk]},
            },
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": "" if text else {"f": "NaN", "b": False}.get(self.dtype[0], 0),
            "codecs": codecs,
            "attributes": dict(self.attributes),
        }

    def key(self, *index: int) -> str:
        return f"{self.path}/" + ".".join(["c", *map(str, index)])

    def buffer(self) -> tuple[np.ndarray, np.ndarray]:
        """Room for a chunk and its checksum, and the chunk's values within it."""
        room = np.zeros(self.chunk * np.dtype(self.dtype).itemsize + _CRC_BYTES, np.uint8)
        return room, room[:-_CRC_BYTES].view(self.dtype)

    def write_buffer(self, store: Location, room: np.ndarray, *index: int) -> None:
        if self.compressed:
            packed = pa.Codec("zstd", 1).compress(room[:-_CRC_BYTES].data)
            room = np.concatenate([np.frombuffer(packed, np.uint8), room[-_CRC_BYTES:]])
        room[-_CRC_BYTES:].view("<u4")[0] = google_crc32c.value(room[:-_CRC_BYTES].data)
        store.put(self.key(*index), room.data)

    def write(self, store: Location, values: Any, *index: int) -> None:
        if self.dtype == TEXT:
            room = _length_prefixed([*values, *[""] * (self.chunk - len(values))])
        else:
            room, cells = self.buffer()
            cells[: len(values)] = values
        self.write_buffer(store, room, *index)

    def read(self, store: Location, *index: int) -> Any:
        """A whole chunk: a read-only array, or a list of texts."""
        key = self.key(*index)
        stored = fetch(store, key)
        content = stored[:-_CRC_BYTES]
        if not content or google_crc32c.value(content) != int.from_bytes(stored[-_CRC_BYTES:], "little"):
            raise damaged(store, key, "fails its checksum")
        try:
            if self.compressed:
                content = pa.CompressedInputStream(pa.BufferReader(pa.py_buffer(content)), "zstd").read()
            return _texts(content) if self.dtype == TEXT else np.frombuffer(content, self.dtype, self.chunk)
        except (OSError, ValueError):
            raise damaged(store, key, "cannot be decoded") from None


def read_vector(store: Location, path: str) -> Any:
    """An array that was written as one chunk."""
    metadata = json.loads(bytes(fetch(store, f"{path}/zarr.json")))
    (size,), dtype = metadata["shape"], metadata["data_type"].replace("string", TEXT)
    return (
        Array(path, dtype, {}, size).read(store, 0) if size else [] if dtype == TEXT else np.empty(0, dtype)
    )


def _texts(content: Any) -> list[str]:
    texts, at = [], 4
    for _ in range(int.from_bytes(content[:4], "little")):
        start = at + 4
        at = start + int.from_bytes(content[at:start], "little")
        texts.append(str(content[start:at], "utf-8"))
    return texts


def _length_prefixed(texts: Sequence[str]) -> np.ndarray:
    encoded = (len(each := text.encode()).to_bytes(4, "little") + each for text in texts)
    return np.frombuffer(b"".join([len(texts).to_bytes(4, "little"), *encoded, bytes(_CRC_BYTES)]), np.uint8)


def group(**attributes: Any) -> Metadata:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def write_metadata(store: Location, path: str, metadata: Metadata) -> None:
    store.put(f"{path}/zarr.json".lstrip("/"), json.dumps(metadata, allow_nan=False).encode())


def consolidated(path: str, nodes: Mapping[str, Metadata]) -> Metadata:
    """A group's metadata with a copy of all below it, so that readers need no listing."""
    prefix = f"{path}/".lstrip("/")
    below = {
        name.removeprefix(prefix): node
        for name, node in nodes.items()
        if name != path and name.startswith(prefix)
    }
    return nodes[path] | {
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": below}
    }

"""What zarr-python makes of a store's arrays: their metadata, and the bytes of their chunks.

Zarr works on objects in memory here, and a `Location` moves them. So every write passes the lease's guard,
and a missing chunk is never read as the fill value. The import is slow: make it where it is needed.
"""

import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import zarr
from zarr.buffer import default_buffer_prototype
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.errors import ZarrUserWarning
from zarr.storage import MemoryStore, StorePath

lazy from micefleet.store.arrays import Array

#: What Zarr raises on metadata or a chunk that it cannot make sense of.
UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, AssertionError, RuntimeError)
_DOCUMENT = "zarr.json"
_settings_lock = threading.Lock()


@lru_cache(maxsize=256)
def bare_metadata(dtype: str, compressed: bool, shape: tuple[tuple[str, int], ...], chunk: int) -> Any:
    """Cached, because a wide table has thousands of arrays that differ only in their attributes."""
    # A script that takes chunks of floats for raw bytes must not find the compressed ones.
    keys: Any = {"name": "v2" if compressed and dtype.startswith("float") else "default", "separator": "."}
    return zarr.create_array(
        MemoryStore(),
        shape=[size for _, size in shape],
        dimension_names=[name for name, _ in shape],
        chunks=(*[1] * (len(shape) - 1), chunk),
        dtype=dtype,
        fill_value=np.nan if dtype.startswith("float") else None,
        compressors=[*[ZstdCodec(level=1)] * compressed, Crc32cCodec()],
        chunk_key_encoding=keys,
        zarr_format=3,
    ).metadata


def _store_of(objects: Mapping[str, Any]) -> MemoryStore:
    buffer = default_buffer_prototype().buffer
    return MemoryStore({key: buffer.from_bytes(content) for key, content in objects.items()})


def _one_chunk(array: Array, store: MemoryStore) -> Any:
    metadata = bare_metadata(array.dtype, array.compressed, (("entry", array.chunk),), array.chunk)
    return zarr.Array(zarr.AsyncArray(metadata, StorePath(store), {"write_empty_chunks": True}))


def _only_chunk(array: Array) -> str:
    return array.key(0).rpartition("/")[2]


def encode(array: Array, values: Any) -> bytes:
    """A chunk that starts with these values."""
    objects: dict[str, Any] = {}
    chunk = _one_chunk(array, MemoryStore(objects))
    chunk[: len(values)] = np.asarray(values, chunk.dtype)
    return objects[_only_chunk(array)].to_bytes()


def decode(array: Array, content: Any) -> np.ndarray:
    return _one_chunk(array, _store_of({_only_chunk(array): content}))[:]


@lru_cache(maxsize=256)
def vector_layout(document: bytes) -> tuple[str, int]:
    """The dtype and length in the metadata of an array that has one dimension. Chains' logs share most."""
    array = zarr.open_array(_store_of({_DOCUMENT: document}), mode="r", zarr_format=3)
    (length,) = array.shape
    return "str" if array.dtype.kind == "T" else array.dtype.name, length


@contextmanager
def _quiet_and_compact() -> Iterator[None]:
    # Both settings are the whole process's. Indented JSON takes several times as long to write.
    with _settings_lock, warnings.catch_warnings(), zarr.config.set({"json_indent": None}):
        warnings.filterwarnings("ignore", "Consolidated metadata is currently not part", ZarrUserWarning)
        yield


def documents(groups: Mapping[str, Mapping[str, Any]], arrays: Iterable[Array]) -> dict[str, bytes]:
    """By key, the `zarr.json` of these arrays, of groups with these attributes, and of the root.

    The root and the groups just below it hold a copy of all below them, so that readers need no listing.
    """
    objects: dict[str, Any] = {}

    def describe(path: str, metadata: Any) -> None:
        objects[f"{path}/{_DOCUMENT}"] = metadata.to_buffer_dict(default_buffer_prototype())[_DOCUMENT]

    with _quiet_and_compact():
        store = MemoryStore(objects)
        group = zarr.create_group(store, zarr_format=3).metadata
        for path, attributes in groups.items():
            describe(path, type(group)(attributes=dict(attributes)))
        for array in arrays:
            bare = bare_metadata(array.dtype, array.compressed, tuple(array.shape.items()), array.chunk)
            describe(array.path, bare.update_attributes(dict(array.attributes)))
        for path, member in zarr.consolidate_metadata(store, zarr_format=3).groups():
            describe(path, member.metadata)
    return {key: content.to_bytes() for key, content in objects.items()}


def same_meaning(found: bytes, expected: bytes) -> bool:
    """Whether Zarr reads two documents alike, since writers differ in the defaults that they spell out."""

    def meaning(document: bytes) -> Any:
        return zarr.open(_store_of({_DOCUMENT: document}), mode="r", zarr_format=3).metadata.to_dict()

    try:
        return found == expected or meaning(found) == meaning(expected)
    except (*UNREADABLE, FileNotFoundError):
        return False

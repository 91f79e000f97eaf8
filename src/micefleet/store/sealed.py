"""Bytes that prove they are whole, and nested records of arrays saved without pickle."""

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from micefleet.errors import DamageError
from micefleet.locations import Location

SEAL_BYTES = 8
_ARRAY = "\0array"
_READS_AT_ONCE = 8
_BYTES_AT_ONCE = 32 << 20


def damaged(store: Location, key: str, cause: str) -> DamageError:
    return DamageError(store.url, key, cause)


def fetch(store: Location, key: str, start: int | None = None, stop: int | None = None) -> memoryview:
    """An object, or a range of one, that must exist."""
    try:
        content = store.get(key, start, stop)
    except FileNotFoundError:
        raise damaged(store, key, "is missing") from None
    except EOFError:
        content = memoryview(b"")
    if start is not None and stop is not None and len(content) != stop - start:
        raise damaged(store, key, "is truncated")
    return content


def overlapped(
    store: Location, read: Callable[[Any], Any], items: Iterable[Any], size: int = 1
) -> Iterator[Any]:
    """`map`, but with a few requests of `size` bytes under way at once where they wait for a network."""
    count = min(_READS_AT_ONCE, _BYTES_AT_ONCE // size)
    if store.is_local or store.memory or count < 2:
        yield from map(read, items)
        return
    remaining = iter(items)
    with ThreadPoolExecutor(count) as threads:
        while batch := list(islice(remaining, count)):
            yield from threads.map(read, batch)


def seal(piece: np.ndarray, place: int = 0) -> None:
    """Write into the last bytes a checksum of the others, and of where the piece belongs."""
    piece[-SEAL_BYTES:] = np.frombuffer(xxhash.xxh3_64_digest(piece[:-SEAL_BYTES].data, place), np.uint8)


def unseal(piece: memoryview, store: Location, key: str, place: int = 0) -> memoryview:
    content = piece[:-SEAL_BYTES]
    if xxhash.xxh3_64_digest(content, place) != piece[-SEAL_BYTES:]:
        raise damaged(store, key, "fails its checksum")
    return content


def save_record(store: Location, key: str, record: Any) -> None:
    store.put(key, _sealed(record).data)


def record_size(record: Any) -> int:
    return len(_sealed(record))


def record_digest(record: Any) -> str:
    return _sealed(record)[-SEAL_BYTES:].tobytes().hex()


def _sealed(record: Any) -> np.ndarray:
    """A JSON header, then the bytes of the arrays that it points to."""
    arrays: list[np.ndarray] = []

    def point_to(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            raise TypeError(f"A store holds only numbers, text and arrays, not {type(value).__name__}.")
        order = "F" if np.isfortran(value) else "C"
        arrays.append(value.ravel(order).view(np.uint8))  # type: ignore[arg-type]
        return {_ARRAY: [value.dtype.str, value.shape, order]}

    header = json.dumps(record, default=point_to).encode()
    head = np.frombuffer(len(header).to_bytes(8, "little") + header, np.uint8)
    content = np.concatenate([head, *arrays, np.empty(SEAL_BYTES, np.uint8)])
    seal(content)
    return content


def load_record(store: Location, key: str) -> Any:
    content = unseal(fetch(store, key), store, key)
    offset = header_end = 8 + int.from_bytes(content[:8], "little")

    def follow(node: dict[str, Any]) -> Any:
        nonlocal offset
        if _ARRAY not in node:
            return node
        dtype, shape, order = node[_ARRAY]
        array = np.ndarray(shape, dtype, content, offset, order=order).copy(order)
        offset += array.nbytes
        return array

    return json.loads(bytes(content[8:header_end]), object_hook=follow)

"""Numbers that identify groups and new rows, whatever batch they come in."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from micefleet.design.expressions import Values
from micefleet.numerics.jit import kernel
from micefleet.numerics.noise import random_bits
from micefleet.sampler.groups import key_of
from micefleet.schema import Column, Schema


def id_texts(ids: pa.ChunkedArray) -> pa.Array | None:
    """Ids as bytes of text, so that 7, 7.0 and "7" are one id. None for values that have no text."""
    try:
        if "binary" not in str(ids.type):
            ids = ids.cast(pa.large_string())
        return ids.cast(pa.large_binary()).combine_chunks()
    except pa.ArrowException:
        return None


def row_identities(start: int, rows: int, ids: pa.Array | None, columns: Iterable[np.ndarray]) -> np.ndarray:
    """A hash of each row's id and working values or, where it has no id, its place in the input.

    The values count too, so that the visits of one patient do not share their random numbers.
    """
    places = np.arange(start, start + rows)
    if ids is None or ids.null_count == rows:
        return places
    hashes = _hashes(ids)
    for values in columns:
        # Every NaN, and both zeros, must have the same bits.
        _mix(np.fmin(values + 0.0, np.inf).view(np.uint64), hashes)
    return np.where(_nulls(ids), places, hashes.view(np.int64))


def with_keys(
    schema: Schema, names: Sequence[str], working: Values, carried: pa.Table | None
) -> dict[str, np.ndarray]:
    return {**working, **{key_of(name): _group_keys(schema[name], working, carried) for name in names}}


def _group_keys(column: Column, working: Values, carried: pa.Table | None) -> np.ndarray:
    """A hash of each row's id, of 53 bits so that float64 holds it. NaN where the id is missing."""
    if column.categorical:
        keys = _keys(pa.chunked_array([pa.array(column.levels)]))
        return np.append(keys, np.nan)[np.fmin(working[column.name], len(keys)).astype(np.intp)]
    if column.modelled:
        values = working[column.name]
        return _keys(pa.chunked_array([pa.array(column.to_stored(values), mask=np.isnan(values))]))
    assert carried is not None
    return _keys(carried[column.name])


def _keys(ids: pa.ChunkedArray) -> np.ndarray:
    if (texts := id_texts(ids)) is None or texts.null_count == len(ids):
        return np.full(len(ids), np.nan)
    return np.where(_nulls(texts), np.nan, _hashes(texts) >> np.uint64(11))


def _nulls(ids: pa.Array) -> np.ndarray:
    return np.from_dlpack(ids.is_null().cast(pa.uint8())).view(bool)


def _hashes(ids: pa.Array) -> np.ndarray:
    _, offsets, content = ids.buffers()
    hashes = np.empty(len(ids), np.uint64)
    ends = np.frombuffer(offsets, np.int64, len(ids) + 1, 8 * ids.offset)
    _hash_texts(np.frombuffer(content or b"", np.uint8).copy(), ends.copy(), hashes)
    return hashes


@kernel
def _hash_texts(content: np.ndarray, ends: np.ndarray, hashes: np.ndarray) -> None:
    for row in range(len(hashes)):
        bits = np.uint64(0)
        for at in range(ends[row], ends[row + 1]):
            bits = random_bits(bits, np.uint64(content[at]) + np.uint64(1))
        hashes[row] = bits


@kernel
def _mix(words: np.ndarray, hashes: np.ndarray) -> None:
    for row in range(len(hashes)):
        hashes[row] = random_bits(hashes[row] ^ words[row], np.uint64(1))

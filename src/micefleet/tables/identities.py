"""Numbers that identify new rows, whatever batch they come in."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from micefleet.numerics.jit import kernel
from micefleet.numerics.noise import random_bits
from micefleet.tables import arrays


def id_texts(ids: pa.ChunkedArray) -> pa.Array | None:
    """Ids as bytes of text, so that 7, 7.0 and "7" are one id. None for values that have no text."""
    array = arrays.single(ids)
    try:
        if not (arrays.is_text(array.type) or "binary" in str(array.type)):
            array = array.cast(pa.large_string())
        return array.cast(pa.large_binary())
    except pa.ArrowException:
        return None


def row_identities(start: int, rows: int, ids: pa.Array | None, columns: Iterable[np.ndarray]) -> np.ndarray:
    """A hash of each row's id and working values or, where it has no id, its place in the input.

    The values count too, so that the visits of one patient do not share their random numbers.
    """
    places = np.arange(start, start + rows)
    if ids is None or ids.null_count == rows:
        return places
    _, offsets, content = ids.buffers()
    hashes = np.empty(rows, np.uint64)
    ends = np.frombuffer(offsets, np.int64, rows + 1, 8 * ids.offset)
    _hash_texts(np.frombuffer(content or b"", np.uint8).copy(), ends.copy(), hashes)
    for values in columns:
        # Every NaN, and both zeros, must have the same bits.
        _mix(np.fmin(values + 0.0, np.inf).view(np.uint64), hashes)
    return np.where(arrays.nulls_of(ids), places, hashes.view(np.int64))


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

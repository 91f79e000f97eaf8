"""Numbers that identify groups and new rows, whatever batch they come in."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from micefleet.design.expressions import Values
from micefleet.numerics.jit import kernel
from micefleet.numerics.noise import random_bits
from micefleet.sampler.groups import key_of
from micefleet.schema import Column, Schema

# Keeps the places of rows with no id apart from ids that count from zero.
_NO_ID = np.uint64(0xA5 << 56)
_MINUS, _ZERO, _MOST_DIGITS = ord("-"), ord("0"), 20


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
    return np.where(_nulls(ids), places, _with_values(_hashes(ids, _hash_texts), columns))


def grouped_identities(keys: Sequence[np.ndarray], columns: Iterable[np.ndarray]) -> np.ndarray:
    """A hash of each row's groups and working values. Rows of a group that are alike are still told apart."""
    hashes = _with_values(np.zeros(len(keys[0]), np.uint64), (*keys, *columns))
    order = np.argsort(hashes, kind="stable")
    hashes[order] += np.arange(len(order)) - hashes[order].searchsorted(hashes[order])
    return hashes


def row_hashes(rows: int, columns: Iterable[np.ndarray], carried: Iterable[pa.ChunkedArray]) -> np.ndarray:
    """Of each row's working values and carried cells. Nested cells do not count."""
    hashes = np.zeros(rows, np.uint64)
    for cells in carried:
        if (texts := id_texts(cells)) is not None and texts.null_count < rows:
            _mix(_hashes(texts, _text_words) * ~_nulls(texts) + _NO_ID * _nulls(texts), hashes)
    return _with_values(hashes, columns)


def _with_values(hashes: np.ndarray, columns: Iterable[np.ndarray]) -> np.ndarray:
    for values in columns:
        # Every NaN, and both zeros, must have the same bits.
        _mix(np.fmin(values + 0.0, np.inf).view(np.uint64), hashes)
    return hashes.view(np.int64)


def with_keys(
    schema: Schema, names: Sequence[str], working: Values, carried: pa.Table | None
) -> dict[str, np.ndarray]:
    return {**working, **{key_of(name): group_keys(schema[name], working, carried) for name in names}}


def group_keys(column: Column, working: Values, carried: pa.Table | None) -> np.ndarray:
    """A hash of each row's id, of 53 bits so that float64 holds it. NaN where the id is missing.

    7, 7.0 and "7" have one key, so that a group is known again in a table that was read otherwise.
    """
    if column.categorical:
        keys = np.append(_spread(_level_words(column.levels)), np.nan)
        return keys.take(np.fmin(working[column.name], len(column.levels)).astype(np.intp))
    if column.modelled:
        values = working[column.name]
        words, gaps = _number_words(column.to_stored(values)), np.isnan(values)
    else:
        assert carried is not None
        words, gaps = _carried_words(carried[column.name])
    keys = _spread(words)
    keys[gaps] = np.nan
    return keys


def outermost_keys(ids: Sequence[str], values: Values, start: int) -> np.ndarray:
    """The key of each row's first id that is known or, with none, one made from its place in the input."""
    keys = values[key_of(ids[0])].copy()
    for name in ids[1:]:
        np.copyto(keys, values[key_of(name)], where=np.isnan(keys))
    lone = np.flatnonzero(np.isnan(keys))
    keys[lone] = _spread((start + lone).astype(np.uint64) ^ _NO_ID)
    return keys


def keys_within(keys: np.ndarray, outer: np.ndarray) -> np.ndarray:
    """A key for each pair of a key and a whole number, such as another key. NaN where `keys` is."""
    words = np.fmax(keys, 0).astype(np.uint64)
    _mix(np.fmax(outer + 1, 0).astype(np.uint64), hashes := np.zeros(len(keys), np.uint64))
    return np.where(np.isnan(keys), np.nan, _spread(words ^ hashes))


def _spread(words: np.ndarray) -> np.ndarray:
    _mix(words, hashes := np.zeros(len(words), np.uint64))
    return (hashes >> np.uint64(11)).view(np.int64).astype(np.float64)


def _number_words(numbers: np.ndarray) -> np.ndarray:
    """A whole number as itself, and any other as its bits."""
    if numbers.dtype.kind != "f":
        return numbers.astype(np.int64).view(np.uint64)
    numbers = numbers.astype(np.float64, copy=False)
    whole = np.where(np.abs(numbers) < 2.0**63, numbers, 0).astype(np.int64)
    return np.where(whole == numbers, whole, numbers.view(np.int64)).view(np.uint64)


def _level_words(levels: Sequence[object]) -> np.ndarray:
    labels = (int(each) if isinstance(each, float) and each.is_integer() else each for each in levels)
    texts = [str(label).encode(errors="surrogatepass") for label in labels]
    ends, words = np.cumsum([0, *map(len, texts)]), np.empty(len(texts), np.uint64)
    _text_words(np.frombuffer(b"".join(texts), np.uint8).copy(), ends, words)
    return words


def _carried_words(ids: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """And the gaps. Arrow's own conversions to NumPy would import pandas."""
    kind = ids.type.value_type if pa.types.is_dictionary(ids.type) else ids.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        dtype = "int64" if pa.types.is_integer(kind) else "float64"
        cells = ids.cast(kind).cast(dtype, safe=False).combine_chunks()
        numbers = np.frombuffer(cells.buffers()[1], dtype, len(cells), 8 * cells.offset)
        return _number_words(numbers), _nulls(cells) | np.isnan(numbers)
    if (texts := id_texts(ids)) is None or texts.null_count == len(ids):
        return np.zeros(len(ids), np.uint64), np.ones(len(ids), bool)
    return _hashes(texts, _text_words), _nulls(texts)


def _nulls(ids: pa.Array) -> np.ndarray:
    return np.from_dlpack(ids.is_null().cast(pa.uint8())).view(bool)


def _hashes(ids: pa.Array, digest: Callable[..., None]) -> np.ndarray:
    _, offsets, content = ids.buffers()
    hashes = np.empty(len(ids), np.uint64)
    ends = np.frombuffer(offsets, np.int64, len(ids) + 1, 8 * ids.offset)
    digest(np.frombuffer(content or b"", np.uint8).copy(), ends.copy(), hashes)
    return hashes


@kernel
def _hash_texts(content: np.ndarray, ends: np.ndarray, hashes: np.ndarray) -> None:
    for row in range(len(hashes)):
        bits = np.uint64(0)
        for at in range(ends[row], ends[row + 1]):
            bits = random_bits(bits, np.uint64(content[at]) + np.uint64(1))
        hashes[row] = bits


@kernel
def _text_words(content: np.ndarray, ends: np.ndarray, words: np.ndarray) -> None:
    """The number that a text spells in plain digits, or else a hash of it, eight bytes at a time."""
    for row in range(len(words)):
        start, stop = ends[row], ends[row + 1]
        at = first = start + (start < stop and content[start] == _MINUS)
        word = np.uint64(0)
        while at < stop and _ZERO <= content[at] < _ZERO + 10:
            word = word * np.uint64(10) + np.uint64(content[at] - _ZERO)
            at += 1
        if at == stop and 0 < stop - first <= _MOST_DIGITS and (content[first] != _ZERO or stop == start + 1):
            words[row] = word if first == start else np.uint64(0) - word
            continue
        bits = random_bits(np.uint64(stop - start), np.uint64(1))
        for first in range(start, stop, 8):
            word = np.uint64(0)
            for at in range(first, min(first + 8, stop)):
                word = word << np.uint64(8) | np.uint64(content[at])
            bits = random_bits(bits ^ word, np.uint64(1))
        words[row] = bits


@kernel
def _mix(words: np.ndarray, hashes: np.ndarray) -> None:
    for row in range(len(hashes)):
        hashes[row] = random_bits(hashes[row] ^ words[row], np.uint64(1))

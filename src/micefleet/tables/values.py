"""One Arrow column as numbers or as labels, with the column's settings applied."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from micefleet.errors import InputError
from micefleet.schema import Label
from micefleet.settings import ColumnSettings
from micefleet.tables import arrays

_TRUTH = {"true": True, "false": False, "1": True, "0": False}


def numbers(array: pa.Array, options: ColumnSettings) -> tuple[np.ndarray, np.ndarray]:
    """Stored values, with anything at all in the gaps, and where the gaps are."""
    array = arrays.cast(array, arrays.plain_type(array.type))
    values, gaps = arrays.to_numpy(array), arrays.nulls_of(array)
    if values.dtype.kind == "f":
        gaps |= np.isnan(values)
    for code in options.missing_codes:
        with suppress(ValueError, OverflowError), np.errstate(over="ignore"):
            if values.dtype.kind == "M":
                gaps |= values == np.datetime64(str(code))
            elif values.dtype.kind != "m" and (number := as_label(code, array.type)) is not None:
                gaps |= values == (float(number) if values.dtype.kind == "f" else number)
    return values, gaps


def labels(array: pa.Array, options: ColumnSettings) -> tuple[np.ndarray, list[Label | None]]:
    """Each row's position in a list of labels. The list can repeat, and None in it stands for a gap."""
    if array.null_count == len(array) and not types.is_dictionary(array.type):
        return np.zeros(len(array), np.int32), [None]
    encoded = (array.cast(pa.float32()) if types.is_float16(array.type) else array).dictionary_encode()
    dictionary = encoded.dictionary
    found = (dictionary if _is_plain(dictionary.type) else dictionary.cast(pa.string())).to_pylist()
    if types.is_floating(dictionary.type):
        found = [label if label == label else None for label in found]
    if options.merge or options.missing_codes:
        found = list(map(_relabelling(array.type, options), found))
    positions = arrays.to_numpy(encoded.indices)
    if encoded.null_count:
        # Arithmetic, because a choice on scattered gaps mispredicts its branches.
        positions = positions + arrays.nulls_of(encoded) * (np.int32(len(found)) - positions)
    return positions, [*found, None]


def label_type(arrow_type: pa.DataType, options: ColumnSettings) -> pa.DataType:
    """The type of a column's labels: its own, unless levels are merged under names that it cannot hold."""
    plain = arrays.plain_type(arrow_type)
    return pa.string() if any(as_label(name, plain) is None for name in options.merge) else plain


def declared_levels(name: str, arrow_type: pa.DataType, options: ColumnSettings) -> list[Label]:
    target = label_type(arrow_type, options)
    levels: dict[Label, None] = {}
    for level in options.levels or ():
        if (label := as_label(level, target)) is None:
            raise InputError(
                f"Column {name!r} holds {target} values, so {level!r} cannot be a level; correct its levels."
            )
        levels[label] = None
    return list(levels)


def as_label(given: Label, arrow_type: pa.DataType) -> Label | None:
    """A value from the settings as a column of this type would hold it; None if it cannot."""
    if types.is_null(arrow_type):
        return given
    text = str(int(given)) if isinstance(given, float) and given.is_integer() else str(given)
    if types.is_boolean(arrow_type):
        return _TRUTH.get(text.lower())
    if arrays.is_text(arrow_type):
        return text
    try:
        if types.is_integer(arrow_type):
            number = int(given if isinstance(given, bool) else text)
            limits = np.iinfo(arrays.stored_dtype(arrow_type))
            return number if limits.min <= number <= limits.max else None
        if types.is_floating(arrow_type):
            return float(np.dtype(f"f{arrow_type.byte_width}").type(given))
        return pa.array([text]).cast(arrow_type).cast(pa.string())[0].as_py()
    except ValueError, pa.ArrowNotImplementedError:
        return None


def can_be_labels(arrow_type: pa.DataType) -> bool:
    return (
        _is_plain(arrow_type)
        or types.is_decimal(arrow_type)
        or types.is_date(arrow_type)
        or types.is_timestamp(arrow_type)
    )


def _is_plain(arrow_type: pa.DataType) -> bool:
    tests = (arrays.is_text, types.is_boolean, types.is_integer, types.is_floating, types.is_null)
    return any(test(arrow_type) for test in tests)


def _relabelling(arrow_type: pa.DataType, options: ColumnSettings) -> Callable[[Any], Label | None]:
    own, target = arrays.plain_type(arrow_type), label_type(arrow_type, options)
    changes = {
        as_label(old, own): as_label(new, target) for new, olds in options.merge.items() for old in olds
    }
    changes |= {as_label(code, own): None for code in options.missing_codes}
    changes[None] = None
    return lambda label: (
        changes[label] if label in changes else label if own == target else as_label(label, target)
    )

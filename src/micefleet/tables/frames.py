"""pandas DataFrames to Arrow and back, exactly. A *form* is the JSON note that restores a column's dtype."""

import base64
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from micefleet.errors import InputError
from micefleet.tables import arrays, objects
from micefleet.tables.source import HeldPiece, Source, check_names, common_layout

Form = dict[str, Any]
_UNIFORM = "string bytes floating integer mixed-integer-float decimal boolean empty"
_ARROW_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def open_pandas(frame: pd.DataFrame) -> Source:
    index = frame.index
    ranged = isinstance(index, pd.RangeIndex)
    table, note = frame_to_arrow(frame, keep_index=not ranged)
    source = Source("pandas DataFrame", [HeldPiece(table)], common_layout([table.schema]))
    source.index = table.column_names[frame.shape[1] :]
    source.original["frame"] = note
    source.chosen_orders = set(table.column_names)
    if ranged:
        source.original["range"] = [index.start, index.step, None]
    return source


def frame_to_arrow(frame: pd.DataFrame, keep_index: bool) -> tuple[pa.Table, dict[str, Any]]:
    """The columns and then the index levels, with the note that `frame_from_arrow` needs."""
    names = [str(label) for label in frame.columns]
    check_names(names, "The table")
    cells = {name: series for name, (_, series) in zip(names, frame.items(), strict=True)}
    for number, label in enumerate(frame.index.names if keep_index else ()):
        name = f"__index_level_{number}__" if label is None else str(label)
        while name in cells:
            name += "_"
        cells[name] = frame.index.get_level_values(number)
    converted = {name: _to_arrow(values, name, name in names) for name, values in cells.items()}
    note = {
        "forms": {name: form for name, (_, form) in converted.items()},
        "columns": pack_index(frame.columns),
        "index": _index_note(frame.index),
    }
    return arrays.table_of({name: array for name, (array, _) in converted.items()}), note


def frame_from_arrow(table: pa.Table, note: dict[str, Any], rows: pd.RangeIndex) -> pd.DataFrame:
    """`rows` is the index unless the table holds one."""
    labels = unpack_index(note["columns"])
    cells = [_from_arrow(table[name], note["forms"][name]) for name in table.column_names]
    frame = pd.DataFrame(dict(enumerate(cells[: len(labels)])), copy=False)
    frame.columns = labels
    frame.index = _index_from(cells[len(labels) :] or [rows], note["index"])
    return frame


def pack_index(index: pd.Index) -> dict[str, Any]:
    if isinstance(index, pd.RangeIndex):
        return {**_index_note(index), "range": [index.start, index.stop, index.step]}
    levels = [_to_arrow(index.get_level_values(number), "labels", False) for number in range(index.nlevels)]
    table = arrays.table_of({str(number): array for number, (array, _) in enumerate(levels)})
    content = base64.b64encode(arrays.to_bytes(table)).decode()
    return {**_index_note(index), "levels": content, "forms": [form for _, form in levels]}


def unpack_index(packed: dict[str, Any]) -> pd.Index:
    if "range" in packed:
        return _index_from([pd.RangeIndex(*packed["range"])], packed)
    table = arrays.from_bytes(base64.b64decode(packed["levels"]))
    return _index_from(list(map(_from_arrow, table.columns, packed["forms"], strict=True)), packed)


def _index_note(index: pd.Index) -> dict[str, Any]:
    names, frequency = objects.dumps(list(index.names)), getattr(index, "freqstr", None)
    return {"names": names, "multi": isinstance(index, pd.MultiIndex), "frequency": frequency}


def _index_from(levels: list[Any], note: dict[str, Any]) -> pd.Index:
    names = objects.loads(note["names"])
    levels = [
        level if isinstance(level, pd.Index) else pd.Index(level, dtype=level.dtype, tupleize_cols=False)
        for level in levels
    ]
    if note["multi"]:
        return pd.MultiIndex.from_arrays(levels, names=names)
    index = levels[0].set_names(names)
    if note["frequency"] and isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        try:
            return type(index)(index, freq=note["frequency"])
        except ValueError:  # Custom business days do not survive as text.
            return index
    return index


def _to_arrow(values: pd.Series | pd.Index, name: str, is_column: bool) -> tuple[pa.Array, Form]:
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        codes = values.array.codes.astype(np.int32)
        array = pa.DictionaryArray.from_arrays(
            arrays.from_numpy(codes, codes < 0),
            category_labels(dtype.categories),
            ordered=bool(dtype.ordered),
            safe=False,
        )
        return array, {
            "dtype": "category",
            "categories": pack_index(dtype.categories),
            "ordered": bool(dtype.ordered),
        }
    if isinstance(dtype, pd.SparseDtype):
        array, form = _to_arrow(pd.Series(np.asarray(values)), name, is_column)
        return array, {**form, "sparse": objects.dumps(dtype.fill_value)}
    if isinstance(dtype, np.dtype):
        cells = values.to_numpy()
        if dtype.kind in "iuf" and dtype.itemsize <= 8:
            return arrays.from_numpy(cells.astype(dtype.newbyteorder("="), copy=False)), {"dtype": dtype.name}
        if dtype.kind not in "bmM":
            array, form = _objects_to_arrow(cells.astype(object, copy=False), name, is_column)
            return array, {**form, "dtype": dtype.name if dtype.kind == "c" else "object"}
    try:
        array = arrays.single(pa.array(values, from_pandas=True))
    except _ARROW_ERRORS:
        raise InputError(
            f"Column {name!r} has the dtype {dtype}, which Arrow cannot hold; convert or drop it."
        ) from None
    if isinstance(dtype, pd.StringDtype):
        return array, {"dtype": "string", "storage": dtype.storage, "nan": dtype.na_value is not pd.NA}
    if isinstance(dtype, pd.ArrowDtype):
        return array, {"dtype": "arrow", "type": arrays.schema_to_text(pa.schema([("", array.type)]))}
    return array, {"dtype": "native" if isinstance(dtype, pd.DatetimeTZDtype) else str(dtype)}


def category_labels(categories: pd.Index) -> pa.Array:
    """Numbers, booleans and text as they are; anything else, such as intervals, as text."""
    if categories.inferred_type in ("string", "integer", "floating", "boolean"):
        return arrays.single(pa.array(categories))
    labels = [str(label) for label in categories]
    return pa.array(labels if len(set(labels)) == len(labels) else list(map(repr, categories)), pa.string())


def _objects_to_arrow(cells: np.ndarray, name: str, is_column: bool) -> tuple[pa.Array, Form]:
    try:
        gaps = pd.isna(cells)
    except ArithmeticError:
        raise InputError(f"Column {name!r} holds a signalling NaN; replace it with a gap.") from None
    present = cells[~gaps]
    form: Form = {"gap": objects.dumps(cells[gaps][0] if gaps.any() else None)}
    inferred = pd.api.types.infer_dtype(present)
    try:
        array = arrays.single(pa.array(cells, mask=gaps, from_pandas=True))
        if inferred in _UNIFORM.split() and (is_column or inferred != "mixed-integer-float"):
            return array, form
        if (
            inferred in ("date", "datetime", "time", "timedelta")
            and array.drop_null().to_pylist() == present.tolist()
        ):
            return array, form
        if all(isinstance(cell, np.ndarray) for cell in present):
            return array, {**form, "ndarrays": True}
        if arrays.is_storable(array.type) and objects.dumps(array.drop_null().to_pylist()) == objects.dumps(
            present.tolist()
        ):
            return array, form
    except _ARROW_ERRORS:
        pass
    words = [row for row, cell in enumerate(cells) if isinstance(cell, str)]
    numbers = sum(isinstance(cell, Real) for cell in present)
    if words and numbers >= len(words) and numbers + len(words) == len(present):
        form["stray"] = [words[0], cells[words[0]]]
    try:
        texts = [None if gap else objects.dumps(cell) for cell, gap in zip(cells, gaps, strict=True)]
    except TypeError as error:
        raise InputError(
            f"Column {name!r} holds {error} objects, which cannot be stored; convert or drop it."
        ) from None
    return pa.array(texts, pa.large_string()), {**form, "tagged": True}


def _from_arrow(column: pa.ChunkedArray, form: Form) -> pd.Series:
    series = _dense_from_arrow(column, form)
    if "sparse" in form:
        return series.astype(pd.SparseDtype(series.dtype, objects.loads(form["sparse"])))
    return series


def _dense_from_arrow(column: pa.ChunkedArray, form: Form) -> pd.Series:
    name = form["dtype"]
    if name == "category":
        return pd.Series(_categorical(arrays.single(column), form), copy=False)
    if name == "native":
        return column.to_pandas()
    if name == "arrow":
        wanted = arrays.schema_from_text(form["type"])[0].type
        return pd.Series(
            pd.arrays.ArrowExtensionArray(arrays.cast(arrays.single(column), wanted)), copy=False
        )
    if "gap" in form:
        return pd.Series(_objects_from_arrow(column, form), dtype=object).astype(name)
    if name == "string":
        dtype = pd.StringDtype(form["storage"], np.nan if form["nan"] else pd.NA)
    else:
        dtype = pd.api.types.pandas_dtype(name)
    if not isinstance(dtype, np.dtype):
        return pd.Series(dtype.__from_arrow__(column), copy=False)
    if column.null_count and dtype.kind in "iub":
        return nullable(column)
    return pd.Series(np.require(column.to_numpy(), dtype, "W"), copy=False)


def nullable(column: pa.ChunkedArray) -> pd.Series:
    """Integers or booleans in the pandas dtype that has room for gaps."""
    return pd.Series(pd.api.types.pandas_dtype(nullable_name(column.type)).__from_arrow__(column), copy=False)


def nullable_name(arrow_type: pa.DataType) -> str:
    return str(arrow_type).replace("uint", "UInt").replace("int", "Int").replace("bool", "boolean")


def _objects_from_arrow(column: pa.ChunkedArray, form: Form) -> np.ndarray:
    if form.get("ndarrays") or (arrays.is_text(column.type) and not form.get("tagged")):
        cells = np.require(column.to_numpy(), object, "W")
    else:
        listed = column.to_pylist()
        if form.get("tagged"):
            listed = [text and objects.loads(text) for text in listed]
        cells = np.fromiter(listed, object, len(listed))
    if column.null_count:
        cells[column.is_null().to_numpy()] = objects.loads(form["gap"])
    return cells


def _categorical(array: pa.Array, form: Form) -> pd.Categorical:
    encoded = array.dictionary_encode()
    if "categories" not in form:
        return pd.Categorical(encoded.dictionary_decode().to_pandas())
    categories, labels = unpack_index(form["categories"]), encoded.dictionary.to_pylist()
    known = {label: code for code, label in enumerate(category_labels(categories).to_pylist())}
    if known.keys() >= set(labels) and not form.get("relabelled"):
        recode = np.array([*(known[label] for label in labels), -1], np.int32)
    else:
        categories = pd.Index([categories[known[label]] if label in known else label for label in labels])
        recode = np.array([*range(len(labels)), -1], np.int32)
    codes = recode.take(encoded.indices.cast(pa.int32()).fill_null(-1).to_numpy())
    return pd.Categorical.from_codes(
        codes, dtype=pd.CategoricalDtype(categories, form["ordered"]), validate=False
    )

"""Completed tables as a Hive-style folder of Parquet or CSV files."""

import json
import re
from collections.abc import Callable
from functools import partial
from itertools import product

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from micefleet.errors import InputError
from micefleet.locations import Location
from micefleet.schema import Schema, Stripe
from micefleet.tables import arrays
from micefleet.tables.outputs import to_arrow
from micefleet.tasks import Mapper

_OWN_KEY = re.compile(r"imputation_*=\d+/part-(\d{5,}|unfinished)\.(parquet|csv|csv\.gz)")
#: Object stores cannot rename a folder, and readers heed no _SUCCESS. So until every part is written, each
#: folder holds a file that makes a reader fail. Spark takes any bytes as CSV, but not as gzip.
_BLOCKERS = {"parquet": ("parquet",), "csv": ("csv", "csv.gz")}
_BLOCKER_CONTENT = b'\xff\xfe\xff This export is unfinished. Run it again.\n\xff,"\xff\n'
#: Signed numbers are left alone: a spreadsheet does not run them.
_FORMULA, _NUMBER = r"^(\s*[=+\-@]|[\t\r])", r"^[+-]?[\d.]+([eE][+-]?\d+)?$"


def export(
    schema: Schema,
    read: Callable[[int, int], Stripe],
    m: int,
    stripe_count: int,
    destination: Location,
    format: str,
    mapper: Mapper,
    overwrite: bool = False,
) -> list[str]:
    """Write `read(imputation, stripe)` for every pair, and return the keys of the files."""
    if format not in ("parquet", "csv"):
        raise InputError(f"Cannot export as {format!r}; choose parquet or csv.")
    earlier = _earlier_keys(destination, overwrite)
    taken = {column.name.casefold() for column in schema.columns}
    folder = next(name for n in range(len(taken) + 1) if (name := "imputation" + "_" * n) not in taken)
    folders = {(f"{folder}={number}", format) for number in range(m)}
    folders |= {(key.partition("/")[0], key.split(".")[1]) for key in earlier}
    blockers = sorted(f"{name}/part-unfinished.{end}" for name, kind in folders for end in _BLOCKERS[kind])
    for key in blockers:
        destination.put(key, _BLOCKER_CONTENT)
    destination.delete(sorted(set(earlier) - set(blockers)))
    destination.drop_partial_writes([name for name, _ in folders])
    write = partial(_write, schema, read, destination, folder, format)
    keys = list(mapper(write, product(range(m), range(stripe_count))))
    destination.delete(blockers)
    return keys


def _earlier_keys(destination: Location, overwrite: bool) -> list[str]:
    """The files of an earlier export, if it may be replaced."""
    keys = [entry.key for entry in destination.entries() if not entry.key.rpartition("/")[2].startswith(".")]
    if foreign := [key for key in keys if not _OWN_KEY.fullmatch(key)]:
        raise InputError(f"{destination} holds other files, such as {foreign[0]}; export to an empty folder.")
    if keys and not overwrite and not any("/part-unfinished." in key for key in keys):
        raise InputError(f"{destination} already holds an export; choose another folder, or overwrite it.")
    return keys


def _write(
    schema: Schema,
    read: Callable[[int, int], Stripe],
    destination: Location,
    folder: str,
    format: str,
    which: tuple[int, int],
) -> str:
    table = to_arrow(schema, read(*which))
    sink = pa.BufferOutputStream()
    if format == "parquet":
        # Trying a dictionary on measurements takes most of the writer's time, and saves nothing.
        repeating = [f.name for f in table.schema if not types.is_floating(f.type)]
        pq.write_table(table, sink, use_dictionary=repeating)
    else:
        from pyarrow import csv

        names = _inert(pa.array(table.column_names)).to_pylist()
        csv.write_csv(pa.table([_for_csv(arrays.single(column)) for column in table.columns], names), sink)
    key = f"{folder}={which[0]}/part-{which[1]:05}.{format}"
    destination.put(key, memoryview(sink.getvalue()).cast("B"))
    return key


def _for_csv(array: pa.Array) -> pa.Array:
    if types.is_dictionary(array.type):
        return _for_csv(array.dictionary).take(array.indices)
    if types.is_duration(array.type):
        return pa.array(array.to_pandas().astype("string"))
    if arrays.is_text(array.type):
        return _inert(array)
    if (
        arrays.stored_dtype(array.type) is not None
        or types.is_boolean(array.type)
        or types.is_null(array.type)
    ):
        return array
    return _inert(pa.array([_as_text(cell) for cell in array.to_pylist()], pa.string()))


def _as_text(cell: object) -> str | None:
    if isinstance(cell, bytes):
        return cell.hex()
    if isinstance(cell, list | dict):
        return json.dumps(cell, default=_as_text, ensure_ascii=False)
    return None if cell is None else str(cell)


def _inert(texts: pa.Array) -> pa.Array:
    """An apostrophe before text that a spreadsheet would run as a formula."""
    import pyarrow.compute as pc

    risky = pc.match_substring_regex(texts, _FORMULA)
    if not pc.any(risky).as_py():
        return texts
    risky = pc.and_not(risky, pc.match_substring_regex(texts, _NUMBER))
    return pc.if_else(risky, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)

"""Exports: to a folder of Parquet or CSV files, or to a Delta or Iceberg table."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from micefleet.errors import InputError, suggestion
from micefleet.locations import Entry, Location
from micefleet.tables import portable
from micefleet.tables.lake import writing
from micefleet.tables.lake.addresses import enclosing_table, folder_names, is_catalog, locate
from micefleet.tables.layouts import Completed, Layout, lay_out
from micefleet.tasks import Mapper

FORMATS = ("parquet", "csv", "delta", "iceberg")
_OWN_KEY = re.compile(r"(imputation_*=\d+/part|long)-(\d{5,}(-\d{5,})?|unfinished)\.(parquet|csv|csv\.gz)")
#: Object stores cannot rename a folder, and readers heed no _SUCCESS. So until every part is written, each
#: folder holds a file that makes a reader fail. Spark takes any bytes as CSV, but not as gzip.
_BLOCKERS = {"parquet": ("parquet",), "csv": ("csv", "csv.gz")}
_BLOCKER_CONTENT = b'\xff\xfe\xff This export is unfinished. Run it again.\n\xff,"\xff\n'


def is_table_format(format: str) -> bool:
    """Whether an export is a commit to a table, which needs no marker and must be given none."""
    return format in ("delta", "iceberg")


def export(
    completed: Completed,
    destination: str | os.PathLike[str],
    mapper: Mapper,
    format: str = "parquet",
    layout: str = "tables",
    overwrite: bool = False,
    partition: Mapping[str, Any] | None = None,
    key: str | Sequence[str] | None = None,
) -> list[str]:
    """Returns the keys of the files that were written."""
    folder = destination_of(destination, format)
    laid_out = lay_out(completed, layout, key, format != "csv", mapper)
    if is_table_format(format):
        return writing.export(laid_out, folder, format, partition or {}, overwrite, mapper)
    if partition:
        folder /= folder_names(partition)
    if table := enclosing_table([folder]):
        raise InputError(
            f"{folder} lies within the {table.format.title()} table {table.root}, which would ignore loose "
            f"files; export to another folder, or in the table's format."
        )
    own, foreign = _contents(folder)
    if foreign:
        raise InputError(f"{folder} holds other files, such as {foreign[0]}; export to an empty folder.")
    if own and not overwrite and not any("-unfinished." in name for name in own):
        raise InputError(f"{folder} already holds an export; choose another folder, or overwrite it.")
    blockers = _clear(folder, own, (_key(laid_out, format, piece) for piece in laid_out.pieces))
    keys = list(mapper(partial(_write, laid_out, folder, format), laid_out.pieces))
    folder.delete(blockers)
    return keys


def remove_export(destination: Location, format: str) -> None:
    """Delete an export's own files or, in one commit, its partition of a table. Others' data stays."""
    if is_table_format(format):
        writing.remove(destination, format)
    else:
        destination.delete(_clear(destination, _contents(destination)[0], ()))


def destination_of(destination: str | os.PathLike[str], format: str) -> Location:
    """Checks a destination without reaching it. Unlike `Location.parse`, it takes a catalog's table."""
    if format not in FORMATS:
        raise InputError(f"Cannot export as {format!r}; {suggestion(format, FORMATS)}")
    folder = locate(destination)
    if is_catalog(folder) and format != "iceberg":
        raise InputError(f"{folder} is a table in an Iceberg catalog; export to it with the format iceberg.")
    return folder


def _contents(folder: Location) -> tuple[list[str], list[str]]:
    """The files of an earlier export, and any others."""
    keys = [entry.key for entry in folder.entries() if not _is_ignored(entry)]
    return [key for key in keys if _OWN_KEY.fullmatch(key)], [
        key for key in keys if not _OWN_KEY.fullmatch(key)
    ]


def _is_ignored(entry: Entry) -> bool:
    """Hidden files, and the empty objects by which consoles and Hadoop mark a folder."""
    marker = not entry.size and re.fullmatch(r"(imputation_*=\d+)?(/|_\$folder\$)?", entry.key)
    return bool(marker) or entry.key.rpartition("/")[2].startswith(".")


def _clear(folder: Location, earlier: list[str], coming: Iterable[str]) -> list[str]:
    """Block every folder that has or will have parts, and delete the earlier ones. Returns the blockers."""
    kinds = {(key.partition("-")[0], key.split(".")[1]) for key in (*earlier, *coming)}
    blockers = sorted(f"{stem}-unfinished.{end}" for stem, kind in kinds for end in _BLOCKERS[kind])
    for key in blockers:
        folder.put(key, _BLOCKER_CONTENT)
    folder.delete(sorted(set(earlier) - set(blockers)))
    folder.drop_partial_writes([stem.rpartition("/")[0] for stem, _ in kinds])
    return blockers


def _key(layout: Layout, format: str, piece: tuple[int, int]) -> str:
    # Readers skip a folder whose name begins with a dot, so `.imp` stays a column.
    if layout.name == "mice":
        return f"long-{piece[0]:05}-{piece[1]:05}.{format}"
    return f"{layout.counter}={piece[0]}/part-{piece[1]:05}.{format}"


def _write(layout: Layout, folder: Location, format: str, piece: tuple[int, int]) -> str:
    table, key = layout.rows(*piece), _key(layout, format, piece)
    if layout.name == "mice":
        table = layout.numbered(table, piece[0])
    if format == "csv":
        folder.put(key, portable.as_csv(table))
    else:
        folder.put(key, portable.as_parquet(portable.portable(table, lake=False)))
    return key

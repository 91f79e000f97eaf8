"""Columns of the kind `drop`, which are left in the input."""

from dataclasses import replace

import pyarrow as pa

from micefleet.errors import InputError
from micefleet.settings import Settings
from micefleet.tables.source import Source


def without_dropped(source: Source, settings: Settings) -> Source:
    dropped = settings.dropped.intersection(source.layout.names).difference(source.index)
    if not dropped:
        return source
    kept, original = [field for field in source.layout if field.name not in dropped], source.original.copy()
    if len(kept) == len(source.index):
        raise InputError("Every column has the kind drop; keep at least one.")
    if note := original.get("frame"):
        from micefleet.tables.frames import pack_index, unpack_index

        labels = unpack_index(note["columns"])
        original["frame"] = note | {
            "forms": {name: form for name, form in note["forms"].items() if name not in dropped},
            "columns": pack_index(labels[[str(label) not in dropped for label in labels]]),
        }
    if noted := original.get("pandas_metadata"):
        columns = [each for each in noted["columns"] if each.get("field_name") not in dropped]
        original["pandas_metadata"] = noted | {"columns": columns}
    return replace(source, layout=pa.schema(kept), original=original)

"""Dask DataFrames: computed once onto the client's disk, since a graph need not give the same rows twice."""

import sys
from typing import Any

import dask
import pandas as pd

from micefleet.tables.frames import frame_to_arrow, pack_index, unpack_index
from micefleet.tables.source import Source, common_layout
from micefleet.tables.spool import Spool, SpooledPiece


def open_dask(frame: Any) -> Source:
    spool = Spool()

    def keep(partition: pd.DataFrame) -> tuple[SpooledPiece, dict[str, Any]]:
        table, note = frame_to_arrow(partition, keep_index=True)
        return spool.keep(table), note

    partitions = frame.to_delayed()
    if client := _current_client():
        futures = client.compute(partitions)[::-1]
        spooled = [keep(futures.pop().result()) for _ in partitions]
    else:
        tasks = [dask.delayed(keep)(partition) for partition in partitions]
        spooled = list(dask.compute(*tasks, scheduler="threads"))
    pieces, notes = zip(*([each for each in spooled if each[0].rows] or spooled), strict=True)
    source = Source("Dask DataFrame", list(pieces), common_layout([piece.schema for piece in pieces]))
    source.index = source.layout.names[len(frame.columns) :]
    forms = {name: _common_form([note["forms"][name] for note in notes]) for name in notes[0]["forms"]}
    source.original["frame"] = {**notes[0], "forms": forms}
    source.chosen_orders = set(forms)
    return source


def _current_client() -> Any:
    try:
        return sys.modules["distributed"].default_client()
    except KeyError, ValueError:
        return None


def _common_form(forms: list[dict[str, Any]]) -> dict[str, Any]:
    """Partitions can differ in their categories, or hold as floats what others hold as integers."""
    if all(form == forms[0] for form in forms):
        return forms[0]
    if all(form["dtype"] == "category" for form in forms):
        first, *others = (unpack_index(form["categories"]) for form in forms)
        return {**forms[0], "categories": pack_index(first.append(others).unique().sort_values())}
    return forms[0] if len({form["dtype"] for form in forms}) == 1 else {"dtype": "native"}

"""Notes on how text was read, wherever another route or another reader could take it otherwise."""

from collections.abc import Collection
from typing import Any

from micefleet.errors import counted
from micefleet.notes import Note
lazy from micefleet.tables.text.census import Census
lazy from micefleet.tables.text.header import Header

_QUOTINGS = {
    "backslash": "a backslash is taken to escape a quote, as Spark writes",
    "none": "cells are taken to be unquoted, with a backslash as their escape, as Snowflake writes",
}


def on_quoting(guessed: Collection[str | None]) -> tuple[Note, ...]:
    return tuple(
        Note("quoting", f"{text} (see read.quoting)", {"quoting": quoting})
        for quoting, text in _QUOTINGS.items()
        if quoting in guessed
    )


def on_rows(headers: Collection[Header], blank_rows: int) -> tuple[Note, ...]:
    notes = []
    if titles := max((header.titles for header in headers), default=0):
        text = f"left out as a title: {counted(titles, 'row')} above the column names (see read.header_row)"
        notes.append(Note("title_rows", text, {"rows": titles}))
    if doubtful := [header.rows for header in headers if header.doubtful]:
        row = min(doubtful)
        text = f"row {row} is taken for the column names; if it is data, set read.header_row to 0"
        notes.append(Note("doubtful_header", text, {"row": row}))
    if blank_rows:
        text = (
            f"left out: {counted(blank_rows, 'blank row')}; to impute such rows, write NA in them, "
            "or pass Parquet or a DataFrame"
        )
        notes.append(Note("blank_rows", text, {"rows": blank_rows}))
    return tuple(notes)


def on_labels(seen: Census, spelling: dict[str, Any], unremarkable: Collection[str]) -> list[Note]:
    """Of a column that is read as text. `unremarkable` are the gap marks whose meaning is not in doubt."""
    notes, marks = [], sorted(seen.marks.keys() - {*unremarkable, "None"})
    if gaps := [mark for mark in marks if mark in spelling["gaps"]]:
        cells = sum(seen.marks[mark] for mark in gaps)
        text = f"{_listed(gaps)} is read as a gap, in {counted(cells, 'cell')} (see read.real_levels)"
        notes.append(Note("gap_marks", text, {"marks": gaps, "cells": cells}))
    if levels := [mark for mark in marks if mark not in gaps]:
        text = f"{_listed(levels)} is read as a level; if it is a gap, list it in missing_codes"
        notes.append(Note("marks_as_levels", text, {"marks": levels}))
    if merged := spelling["labels"]:
        variant, usual = min(merged.items())
        text = f"variants of a label are one level, as {variant!r} is read as {usual!r}"
        notes.append(Note("merged_labels", text, {"variants": len(merged)}))
    return notes


def on_held_text(seen: Census, spelling: dict[str, Any], declared: bool) -> list[Note]:
    """Of a text column in a table that has types. `declared` says that its kind was not left to us."""
    counts, notes = seen.counts, []
    if spelling["type"] != "text":
        text = f"its text is read as {'dates' if counts['date'] else 'numbers'}"
        return (
            [] if declared else [Note("text_as_numbers", f"{text}; to keep labels, set its kind to nominal")]
        )
    if "empty" in seen.first:
        notes.append(Note("blank_text", "blank text is read as a gap"))
    if counts["spaced"]:
        notes.append(Note("padded_labels", "spaces around its labels are dropped"))
    if not declared and counts["number"] + counts["date"] > counts["word"] and not counts["code"]:
        held, kind = ("dates", "datetime") if counts["date"] > counts["number"] else ("numbers", "continuous")
        text = f"it holds {held} as text, which are read as labels; if they are not, set its kind to {kind}"
        notes.append(Note("values_as_labels", text, {"kind": kind}))
    return notes


def on_variants(variants: dict[str, str]) -> list[Note]:
    return [
        Note("similar_labels", f"{variant!r} and {usual!r} are two levels; to make them one, use merge")
        for variant, usual in sorted(variants.items())[:1]
    ]


def _listed(marks: list[str]) -> str:
    return " or ".join(map(repr, marks))

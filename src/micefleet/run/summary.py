"""A finished run in a few lines."""

from collections.abc import Iterator, Mapping
from typing import Any

from micefleet.errors import counted
from micefleet.notes import Note
from micefleet.settings import ColumnSettings
from micefleet.store.layout import RunSpec

#: A wide table has this note on every column, so it is told once.
_SELECTED = "predictors_selected"
_VERDICTS = {True: "converged", False: "NOT converged", None: "convergence not judged"}


def summarise(spec: RunSpec, manifest: Mapping[str, Any]) -> str:
    lines: list[str] = []
    filled = selecting = 0
    for each in manifest["columns"]:
        left = manifest["gaps_left"].get(each["column"], 0) if each["method"] else each["missing"]
        filled += each["missing"] - left
        selecting += any(note["code"] == _SELECTED for note in each["notes"])
        lines += _column_lines(each, left, spec.settings.column(each["column"]))
    if selecting:
        lines.append(f"Predictors were selected for {selecting:,} columns; the audit log lists them.")
    notes = [*spec.schema.notes, *(Note(**each) for each in manifest.get("notes", []))]
    lines += (f"{note.text[:1].upper()}{note.text[1:]}." for note in notes)

    how = f"{counted(manifest['sweeps'], 'sweep')}, {_VERDICTS[manifest['convergence']['converged']]}"
    if applied := manifest.get("applied"):
        how = f"from the models of {applied['run']}"
    columns = sum(bool(each["method"]) for each in manifest["columns"])
    head = f"{counted(manifest['m'], 'imputation')} of {counted(spec.schema.rows, 'row')}: "
    head += f"{counted(filled, 'gap')} filled in {counted(columns, 'column')}, {how}."
    return "\n".join([head, *lines])


def _column_lines(described: Mapping[str, Any], left: int, given: ColumnSettings) -> Iterator[str]:
    name, carried = described["column"], described["kind"] == "id"
    said = "; ".join(note["text"] for note in described["notes"] if note["code"] != _SELECTED)
    if left:
        why = "outside only_where" if given.only_where else "derive has no value there"
        why = f"it is carried through, as {said}" if carried else why
        why = why if carried or described["method"] else "ids of groups are not imputed"
        yield f"Column {name!r} still has {counted(left, 'gap')}: {why}."
    if said and not (left and carried):
        yield f"Column {name!r}: {'carried through, as ' * carried}{said}."

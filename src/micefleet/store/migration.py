"""What format 1 holds, turned into what format 2 holds.

Each record tells its own format, and is converted whenever it is read. So opening a store writes nothing,
and a store that a crash has left with records of both formats is whole.
"""

import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from micefleet.methods import Record
from micefleet.notes import Note
from micefleet.schema import Schema

#: The only release that wrote format 1.
FIRST_RELEASE = "0.1.0"
#: The settings that it lacked, each with the value that does what it did.
IMPLIED_SETTINGS: Mapping[str, Any] = {"discover": ()}
#: Its notes had no codes. These are all that it could write.
_NOTES = {
    "identifier": r"it is an identifier",
    "unobserved": r"it has no observed value",
    "declared_id": r"its kind is set to id",
    "unsuited_type": r"values of type .* cannot be imputed",
    "many_values": r"it has over .* distinct values, .*",
    "free_text": r"it is free text",
    "untrained": r"the run was not trained on it",
    "mixed_types": r"it holds nested values .*",
    "method_replaced": r"too many levels or parameters .*",
    "predictors_selected": r"\d+ predictors selected",
    "outliers": r"rows outside .* are not fitted on",
    "unseen_levels": r"levels that training never saw .*",
}
_TALLIES = ("beyond_donors", "rules_unmet")


def _notes(words: str) -> list[dict[str, Any]]:
    def code(text: str) -> str:
        return next((code for code, pattern in _NOTES.items() if re.fullmatch(pattern, text)), "other")

    return [asdict(Note(code(text), text)) for text in words.split("; ") if text]


def _settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {**saved, **{key: list(value) for key, value in IMPLIED_SETTINGS.items()}}


def spec(saved: dict[str, Any]) -> dict[str, Any]:
    columns = [
        {key: value for key, value in column.items() if key != "reason"} | {"notes": _notes(column["reason"])}
        for column in saved["schema"]["columns"]
    ]
    schema = saved["schema"] | {"columns": columns, "notes": []}
    return saved | {"schema": schema, "settings": _settings(saved["settings"]), "release": FIRST_RELEASE}


def manifest(saved: dict[str, Any]) -> dict[str, Any]:
    columns = [column | {"notes": _notes(column["note"])} for column in saved["columns"]]
    return saved | {"columns": columns, "settings": _settings(saved["settings"])}


def checkpoint(saved: Record) -> Record:
    """All else was laid out by a plan that was not stored. A chain works it out again from its cells."""
    kept = {key: saved[key] for key in ("sweeps", "log", "parts", "environments")}
    return kept | {"draws": {}, "memories": {}, "cross": None, "peak": None}


def events(saved: Mapping[str, str | int]) -> dict[str, str | int]:
    """The events of one update. A log is never rewritten, so its older entries have tallies in words."""
    return {
        code: int(event.split()[0]) if code in _TALLIES and isinstance(event, str) else event
        for code, event in saved.items()
    }


def columns_read_otherwise(schema: Schema) -> list[str]:
    """Of a table that the first release read, the columns with a label that is now trimmed or a gap."""
    return [
        column.name
        for column in schema.columns
        if any(
            isinstance(each, str) and (each != each.strip() or each in ("", "?")) for each in column.levels
        )
    ]

"""The settings `groups` and `time`, checked against the schema before anything is written."""

from micefleet.errors import InputError, suggestion
from micefleet.schema import Column, Schema
from micefleet.settings import Settings


def check_declared(schema: Schema, settings: Settings) -> None:
    names = settings.groups or ()
    for name in names:
        _observed(schema, name, "groups")
        if names.count(name) > 1:
            raise InputError(f"Column {name!r} is twice in groups; list it once.")
    if settings.time is not None:
        _check_time(schema, settings.time, names)


def _check_time(schema: Schema, name: str, names: tuple[str, ...]) -> None:
    column = _observed(schema, name, "time")
    if name in names:
        raise InputError(f"Column {name!r} is both in groups and the time; take it out of one of the two.")
    if not column.modelled:
        raise InputError(
            f"Column {name!r} is carried through ({column.reason}), so it cannot be the time; "
            "set its kind to continuous, datetime or ordinal."
        )
    if column.kind == "nominal":
        raise InputError(
            f"Column {name!r} is nominal, so it has no order in time; "
            "set its kind to ordinal, and list its levels in order."
        )


def _observed(schema: Schema, name: str, key: str) -> Column:
    if name not in schema:
        raise InputError(
            f"The table has no column {name!r}, which {key} names; {suggestion(name, schema.positions)}"
        )
    if schema[name].missing == schema.rows:
        raise InputError(
            f"Column {name!r} has no observed value, so the setting {key} cannot use it; name another column."
        )
    return schema[name]

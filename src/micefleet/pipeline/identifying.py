"""Labels that name groups are carried with the rows. As a category's levels they would be metadata."""

import json
import re
from dataclasses import replace
from functools import cache, partial

from micefleet.pipeline.ingestion import Ingestion
from micefleet.planning.groups.finding import find_grouping
from micefleet.schema import Column, Schema
from micefleet.settings import Settings
from micefleet.tables import kinds, profile

# Larger groups that are only found, such as towns, stay categories: new rows may have gaps in them.
_ROWS_OF_A_PERSON = 20


def with_ids_carried(ingestion: Ingestion) -> Schema:
    schema, settings = ingestion.spec.schema, ingestion.spec.settings
    names = [each.name for each in schema.modelled if _may_name_people(each, schema.rows, settings)]
    if names and settings.groups is None:
        margins, _, _, rows = ingestion.survey(None)
        grouping = find_grouping(schema, margins, settings, rows, cache(partial(rows.sample, schema)))
        names = [name for name in names if grouping and name in grouping.unfilled]
    if not names:
        return schema
    carried = {name: settings.column(name).model_copy(update={"kind": "id"}) for name in names}
    settings = settings.model_copy(update={"columns": settings.columns | carried})
    schema = profile(ingestion.source, settings, ingestion.workers.map)
    columns = (replace(c, notes=(kinds.IDENTIFYING,)) if c.name in names else c for c in schema.columns)
    return replace(schema, columns=tuple(columns))


def _may_name_people(column: Column, rows: int, settings: Settings) -> bool:
    if (
        column.kind != "nominal"
        or len(column.levels) <= kinds.FEW_LABELS
        or _has_a_use(column.name, settings)
    ):
        return False
    if settings.groups is not None:
        return column.name in settings.groups
    personal = rows <= _ROWS_OF_A_PERSON * len(column.levels) or kinds.is_named_for_people(column.name)
    return personal and "groups" in settings.discover and not column.missing


def _has_a_use(name: str, settings: Settings) -> bool:
    """Whether a setting other than `groups` names the column."""
    others = {key: each for key, each in settings.defining().items() if key not in ("groups", "read")}
    return is_mentioned(name, json.dumps(others, ensure_ascii=False))


def is_mentioned(name: str, text: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))

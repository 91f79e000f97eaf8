"""`micefleet inspect`, and the job file that it drafts."""

import re
import textwrap
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from micefleet import pipeline
from micefleet.cli import display
from micefleet.cli.flags import settings_from
from micefleet.cluster import connect
from micefleet.errors import InputError
from micefleet.orchestration.contract import column_types
from micefleet.planning.footprint import readable
from micefleet.sampler.groups import Grouping
from micefleet.schema import Column, Schema
from micefleet.settings import Settings
from micefleet.settings.job_file import to_yaml
from micefleet.tables.lake.addresses import locate
from micefleet.tables.sql import is_database

_MOST_LISTED_LEVELS = 50
_SIZES = ("placement", "live_chains", "blocks", "memory_bytes", "scratch_bytes", "store_bytes")
_NEXT_STEPS = """
# Remove the # from what you need. docs/jobs.md explains every key.
# schedule: {cron: "30 2 * * *", timezone: UTC, days_back: 1}
# wait: {marker: _SUCCESS, timeout_minutes: 120}
# pool:
#   main: {formula: "outcome ~ exposure + age", family: gaussian}
# checks: {convergence: fail, findings: warn, missing_rate_jump: {action: warn, max: 0.1}}
# exports:
#   - to: completed/date={date}/
# alerts: {webhook_env: MICEFLEET_ALERT_WEBHOOK}
"""


def inspect(options: Namespace) -> None:
    settings = settings_from(options)
    if options.write and Path(options.write).exists():
        raise InputError(f"{options.write} already exists; name a new file for --write.")
    with connect(settings.cluster) as workers:
        found = pipeline.inspect(options.input, settings, workers)
    rows, columns, needs = found.schema.rows, found.plan.describe(), found.footprint
    if options.write:
        Path(options.write).parent.mkdir(parents=True, exist_ok=True)
        Path(options.write).write_text(
            draft_job(options.input, found.schema, settings, found.plan.found, found.plan.grouping),
            encoding="utf-8",
        )
    if options.json:
        display.show_json(
            {
                "rows": rows,
                "columns": columns,
                "found": found.plan.found,
                **_as_settings(found.plan.grouping),
                **{name: getattr(needs, name) for name in _SIZES},
            }
        )
        return
    display.show(f"{rows:,} rows and {len(columns):,} columns\n")
    display.show_rows([_with_share(column, rows) for column in columns])
    if found.plan.grouping and found.plan.grouping.found:
        display.show("\nFound, as the settings groups and time take them:")
        display.show(textwrap.indent(to_yaml(_as_settings(found.plan.grouping)), "  ").rstrip())
    if found.plan.found:
        display.show("\nFound, as the settings pin and ignore take them:\n  " + "\n  ".join(found.plan.found))
    display.show(
        f"\nPlan: {settings.m} chains, {needs.live_chains} at a time; blocks: {needs.blocks:,}; "
        f"placement: {needs.placement}.\nEach worker needs {readable(needs.memory_bytes)} of memory and "
        f"{readable(needs.scratch_bytes)} of scratch disk. The store needs {readable(needs.store_bytes)}."
    )
    if options.write:
        display.show(f"Wrote {options.write}.")


def _with_share(column: dict[str, Any], rows: int) -> dict[str, Any]:
    first = {name: column[name] for name in ("column", "kind", "missing")}
    return {**first, "percent": round(100 * column["missing"] / rows, 1)} | {
        name: column[name] for name in ("method", "note")
    }


def _as_settings(grouping: Grouping | None) -> dict[str, Any]:
    return {"groups": list(grouping.keyed if grouping else ()), "time": grouping.time if grouping else None}


def draft_job(
    table: str,
    schema: Schema,
    settings: Settings,
    found: Sequence[str] = (),
    grouping: Grouping | None = None,
) -> str:
    """A job that holds later nights to the kinds, levels, types, groups, shapes and rules of this one."""
    chosen = settings.model_dump(mode="json", exclude_defaults=True)
    overrides, types = chosen.pop("columns", {}), column_types(schema)
    pinned = {
        column.name: _pinned(column, schema.rows, overrides.get(column.name, {})) for column in schema.columns
    }
    if grouping and set(grouping.imputed).isdisjoint(grouping.found):
        chosen |= {key: each for key, each in _as_settings(grouping).items() if each is not None}
    elif grouping:
        # Declared ids would keep their gaps. So these are found again, which a number's kind would prevent.
        pinned |= {name: overrides.get(name, {}) for name in grouping.keyed if not schema[name].categorical}
    job = {
        "input": re.sub(
            r"(?<==)\d{4}-\d\d-\d\d(?=/|$)", "{date}", str(table if is_database(table) else locate(table))
        ),
        "output": "imputed/date={date}/",
        "m": settings.m,
        **chosen,
        **({"pin": list(dict.fromkeys((*settings.pin, *found)))} if found else {}),
        "columns": {name: options for name, options in pinned.items() if options},
        "contract": {
            "min_rows": max(schema.rows // 2, 1),
            "columns": {column.name: types.get(column.name, "any") for column in schema.columns},
        },
    }
    return to_yaml(job) + _NEXT_STEPS


def _pinned(column: Column, rows: int, given: dict[str, Any]) -> dict[str, Any]:
    # A column that is empty tonight may well be worth imputing tomorrow.
    if column.missing == rows:
        return given
    listed = 0 < len(column.levels) <= _MOST_LISTED_LEVELS and "merge" not in given
    return {"kind": column.kind, **({"levels": list(column.levels)} if listed else {}), **given}

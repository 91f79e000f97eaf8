"""Results on standard output, and progress on standard error."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

lazy import pandas as pd

from micefleet import logs
from micefleet.records import to_records
from micefleet.tasks import Progress


def show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(logs.printable(text).encode(encoding, "backslashreplace").decode(encoding))


def show_json(content: Any) -> None:
    print(json.dumps(content, indent=1, allow_nan=False))


def show_frame(frame: pd.DataFrame, as_json: bool = False) -> None:
    if as_json:
        show_json(to_records(frame))
    else:
        show_rows(to_records(frame))


def show_rows(rows: Sequence[Mapping[str, Any]]) -> None:
    """Aligned columns, with numbers to the right."""
    columns = []
    for name in rows[0] if rows else ():
        cells = [name, *(_cell(row[name]) for row in rows)]
        align = str.rjust if any(isinstance(row[name], int | float) for row in rows) else str.ljust
        width = max(map(len, cells))
        columns.append([align(cell, width) for cell in cells])
    show("\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True)) or "Nothing to show.")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    return "" if value is None else str(value).replace("\n", "\\n")


@contextmanager
def progress() -> Iterator[Progress]:
    """A bar with the time left on a terminal, and log lines elsewhere."""
    if logs.as_json() or not sys.stderr.isatty():
        with logs.narrated(write=logging.getLogger("micefleet").info) as lines:
            yield lines
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        "{task.description:12}",
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        "gone,",
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, "left", console=Console(stderr=True), transient=True) as bar:
        task, shown = bar.add_task("Opening", total=None), ("", 0)

        def update(stage: str, done: int, total: int) -> None:
            nonlocal shown
            if (stage, total) != shown:
                shown = stage, total
                bar.reset(task, description=stage, total=total, completed=done)
            bar.update(task, completed=done)

        with logs.narrated(update):
            yield update

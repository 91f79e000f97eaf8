"""What Prefect's pages show of a night. The store holds the same, so a failure here is only logged."""

import contextvars
import logging
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from prefect.artifacts import create_progress_artifact, create_table_artifact, update_progress_artifact

from micefleet.orchestration.night import Night
from micefleet.settings.job import slug
from micefleet.tasks import Progress

_UPDATE_SECONDS = 2
#: Where on the bar each stage begins and ends. Any other stage is part of reading.
_SPANS = {"Imputing": (15, 85), "Writing": (85, 99)}
log = logging.getLogger("micefleet.artifacts")


@contextmanager
def _optional() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("Prefect did not take an artifact (%s)", type(error).__name__)


def as_text(text: str) -> str:
    """Prefect renders cells as Markdown. With character references, a name makes no link, image or tag."""
    return re.sub(
        r"[<>&*`\\|\n]|~(?=~)|\](?=[(\[:])|(?<!\w)_|:(?=//)", lambda found: f"&#{ord(found[0])};", text
    )


def _table(night: Night, key: str, description: str, rows: Sequence[Mapping[str, Any]]) -> None:
    cells = [
        {name: as_text(cell) if isinstance(cell, str) else cell for name, cell in row.items()} for row in rows
    ]
    with _optional():
        create_table_artifact(cells, f"{night.job.name}-{key}", as_text(f"{night.date}: {description}"))


def show_results(night: Night) -> None:
    for name, terms in night.pooled.items():
        _table(night, f"pooled-{slug(name)}", night.job.pool[name].formula or "means", terms)
    if night.gates:
        _table(
            night,
            "checks",
            "quality gates",
            [{k: v for k, v in asdict(gate).items() if k != "signs"} for gate in night.gates],
        )
    _table(
        night, "findings", f"{len(night.findings)} findings; see {night.results}/report.html", night.findings
    )


@contextmanager
def progress_bar(night: Night, lines: Progress) -> Iterator[Progress]:
    """Reports come from Dask's event loop, which must not wait for Prefect. A thread passes them on."""
    latest: tuple[str, int, int] | None = None
    ended, succeeded = threading.Event(), False

    def report(stage: str, done: int, total: int) -> None:
        nonlocal latest
        latest = stage, done, total

    def pass_on() -> None:
        bar: Any = None

        def show(percent: float) -> None:
            nonlocal bar
            with _optional():
                if bar:
                    update_progress_artifact(bar, percent)
                else:
                    bar = create_progress_artifact(percent, f"{night.job.name}-progress", str(night.date))

        shown = None
        show(0.0)
        while not ended.wait(_UPDATE_SECONDS):
            if latest and latest != shown:
                stage, done, total = shown = latest
                lines(stage, done, total)
                first, last = _SPANS.get(stage, (0, 15))
                show(first + (last - first) * done / max(total, 1))
        if succeeded:
            show(100.0)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(pass_on,), daemon=True)
    thread.start()
    try:
        yield report
        succeeded = True
    finally:
        ended.set()
        thread.join(10)

"""Log lines on standard error: plain, or one JSON object each with MICEFLEET_LOG_FORMAT=json."""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable
from datetime import UTC, datetime

from micefleet.errors import InputError, QualityError, StoreError

#: Errors whose message says it all, so that no traceback is shown.
EXPLAINED = (InputError, QualityError, StoreError)
_PREFECT_FIELDS = ("flow_run_name", "flow_run_id", "task_run_name")
_PROGRESS_SECONDS = 10


def as_json() -> bool:
    return os.environ.get("MICEFLEET_LOG_FORMAT", "").lower() == "json"


def printable(text: str) -> str:
    """Without the control characters by which a column's name could command a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


class Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        # Prefect logs these at every level that they pass through, and then once more as a final state.
        if isinstance(error, EXPLAINED):
            return
        try:
            # Looked up each time, since a progress bar takes over the stream while it is shown.
            print(self.format(record), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC)
        context = {name: getattr(record, name) for name in _PREFECT_FIELDS if hasattr(record, name)}
        if not as_json():
            level = record.levelname.capitalize() if record.levelno > logging.INFO else ""
            names = (context.get("flow_run_name"), context.get("task_run_name"), level)
            text = ": ".join([*filter(None, names), super().format(record)])
            return printable(f"{moment.astimezone():%H:%M:%S} {text}")
        if record.exc_info:
            context["exception"] = logging.Formatter().formatException(record.exc_info)
        fields = {"time": moment.isoformat(), "level": record.levelname, "logger": record.name}
        return json.dumps({**fields, "message": record.getMessage(), **context}, default=str)


def configure() -> None:
    root = logging.getLogger()
    if not any(isinstance(handler, Handler) for handler in root.handlers):
        root.addHandler(Handler())
    logging.getLogger("micefleet").setLevel(logging.INFO)


class ProgressLines:
    """Progress as a line when a stage begins, and then every few seconds with the time left."""

    def __init__(self, write: Callable[[str], None], clock: Callable[[], float] = time.monotonic) -> None:
        self._write, self._clock = write, clock
        self._stage, self._began, self._first, self._written = "", 0.0, 0, 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        now, left = self._clock(), ""
        if stage != self._stage:
            self._stage, self._began, self._first = stage, now, done
        elif now - self._written < _PROGRESS_SECONDS or done <= self._first:
            return
        else:
            left = f", about {(total - done) * (now - self._began) / (done - self._first):,.0f} s left"
        self._written = now
        self._write(f"{stage}: {done:,} of {total:,}{left}")

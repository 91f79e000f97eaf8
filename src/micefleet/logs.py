"""Log lines on standard error: plain, or one JSON object each with MICEFLEET_LOG_FORMAT=json."""

import json
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from datetime import UTC, datetime

from micefleet.errors import InputError, QualityError, StoreError
from micefleet.tasks import Progress

#: Errors whose message says it all, so that no traceback is shown.
EXPLAINED = (InputError, QualityError, StoreError)
_PREFECT_FIELDS = ("flow_run_name", "flow_run_id", "task_run_name")
_PROGRESS_SECONDS = 8
_narrator: ContextVar[Progress | None] = ContextVar("narrator", default=None)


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
    """Progress as a line when a stage begins, if `eager`, and whenever `repeat` is called."""

    def __init__(
        self, write: Callable[[str], None], eager: bool = True, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._write, self._eager, self._clock = write, eager, clock
        self._opened = self._began = clock()
        self._first, self._latest = 0, ("", 0, 0)

    def __call__(self, stage: str, done: int, total: int) -> None:
        before, self._latest = self._latest[0], (stage, done, total)
        if stage != before:
            self._began, self._first = self._clock(), done
            if self._eager:
                self._write(f"{stage}: {done:,} of {total:,}")

    def repeat(self) -> None:
        (stage, done, total), now = self._latest, self._clock()
        if done == total:
            self._write(f"Still at work after {now - self._opened:,.0f} s")
        elif done <= self._first:
            self._write(f"{stage}: {done:,} of {total:,}")
        else:
            left = (total - done) * (now - self._began) / (done - self._first)
            self._write(f"{stage}: {done:,} of {total:,}, about {left:,.0f} s left")


def _tell_caller(line: str) -> None:
    """A script or notebook seldom sets up logging, and would then see nothing."""
    log = logging.getLogger("micefleet")
    if log.level == logging.NOTSET and not log.isEnabledFor(logging.INFO):
        print(f"micefleet: {line}", file=sys.stderr, flush=True)
    else:
        log.info("%s", line)


@contextmanager
def narrated(
    progress: Progress | None = None, write: Callable[[str], None] | None = None
) -> Iterator[Progress]:
    """Break the silence of long work with a line every few seconds, unless someone else follows it.

    That is whoever gave a `progress` of their own, or began narrating further out.
    """
    with ExitStack() as stack:
        # A caller's own `progress` hears of that call alone, and not of any that begins within it.
        inner = (lambda *_: None) if progress else _narrator.get()
        if not inner:
            inner = lines = ProgressLines(write or _tell_caller, eager=bool(write))
            stack.callback((ended := threading.Event()).set)

            def keep_telling() -> None:
                while not ended.wait(_PROGRESS_SECONDS):
                    lines.repeat()

            threading.Thread(target=copy_context().run, args=(keep_telling,), daemon=True).start()
        stack.callback(_narrator.reset, _narrator.set(inner))
        yield progress or inner
